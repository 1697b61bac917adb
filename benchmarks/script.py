"""What the scripts that measure something other than throughput share."""

import argparse
import os
import tempfile
from collections.abc import Callable
from importlib import import_module

from benchmarks.jobs import SCRATCH, Job
from benchmarks.suites import JOBS

Table = tuple[list[str], list[list[str]]]


def prepared(name: str, smoke: bool) -> Job:
    """A job whose data has been written."""
    job = JOBS[name].tiny() if smoke else JOBS[name]
    if not job.data.complete.exists():
        import_module(job.data.writer).make(job.data)
    return job


def main(description: str, *sections: Callable[[bool], Table]) -> None:
    """Prints the table of each section. They share a DALI_TORCH_CACHE that starts empty."""
    from benchmarks.report import table

    named = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(named)} (default: all)")
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs, on tiny data")
    options = parser.parse_args()
    if unknown := {*options.sections} - {*named}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="cache-") as cache:
        os.environ["DALI_TORCH_CACHE"] = cache
        for name in options.sections or named:
            print(table(*named[name](options.smoke)), end="\n\n", flush=True)
