"""Runs many random scripts, and lists those that fail."""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.oracle.program import write_data
from tests.oracle.run import failures


def main():
    parser = argparse.ArgumentParser("python -m tests.oracle", description=__doc__)
    parser.add_argument("--scripts", type=int, default=1000, help="how many scripts to run")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed of the first script")
    parser.add_argument("--show", type=int, default=1, help="how many scripts to print for each kind of failure")
    arguments = parser.parse_args()

    seeds, start = defaultdict(list), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DALI_TORCH_CACHE"] = f"{folder}/cache"
        root = write_data(Path(folder))
        for failure in failures(root, range(arguments.first, arguments.first + arguments.scripts)):
            seeds[failure.kind].append(failure.script.seed)
            if len(seeds[failure.kind]) <= arguments.show:
                print(failure, end="\n\n", flush=True)
    for kind, failed in seeds.items():
        print(f"{len(failed):6} x {kind}. Seeds: {', '.join(map(str, failed[:20]))}")
    print(
        f"{sum(map(len, seeds.values()))} of {arguments.scripts} scripts failed, in {time.monotonic() - start:.0f} s."
    )
    return bool(seeds)


if __name__ == "__main__":
    sys.exit(main())
