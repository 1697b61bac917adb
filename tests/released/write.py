"""Writes recorded.json. Run it only with the release's `dali_torch` (commit 3ac6eed) first on the path:

mkdir release && git archive 3ac6eed dali_torch | tar -x -C release
PYTHONPATH=release:. python -P -m tests.released.write
"""

import json
import os
import tempfile
from itertools import product
from pathlib import Path

from tests import s3
from tests.released import jobs

SEEDS, PLACES = (7, None), ("middle", "end")


def as_json(value):
    return json.loads(json.dumps(value))


def orders(roots):
    for (kind, root), seed, world_size in product(roots.items(), SEEDS, (1, 2, 3)):
        yield {"kind": kind, "seed": seed, "world_size": world_size}, jobs.orders(kind, root, seed, world_size)


def states(roots):
    for (kind, root), seed, world_size, place in product(roots.items(), SEEDS, (1, 2), PLACES):
        state = as_json(jobs.saved(kind, root, seed, world_size, place))
        layouts = [(world_size, jobs.BATCH_SIZE)]
        if (kind, place) != ("sampler", "middle"):  # A sampler's epoch must end on the ranks that began it.
            layouts.append((world_size + 1, 3))
        resumes = [{"layout": layout, "passes": jobs.resumed(kind, root, seed, *layout, state)} for layout in layouts]
        yield (
            {"kind": kind, "seed": seed, "world_size": world_size, "place": place},
            {"state": state, "resumes": resumes},
        )


def stateful(root):
    for kind, seed, workers, place in product(("records", "folder"), SEEDS, (0, 2), PLACES):
        state = as_json(jobs.stateful_saved(kind, root, seed, workers, place))
        passes = jobs.stateful_resumed(kind, root, seed, workers, as_json(state))
        yield {"kind": kind, "seed": seed, "workers": workers, "place": place}, {"state": state, "passes": passes}


def section(name, cases):
    """JSON with a line for each case."""
    lines = (json.dumps({"job": job, "gave": gave}, separators=(",", ":")) for job, gave in cases)
    return f'"{name}": [\n' + ",\n".join(lines) + "\n]"


def main():
    with tempfile.TemporaryDirectory() as folder, s3.server() as endpoint, s3.Bucket(endpoint) as bucket:
        os.environ.update(s3.environment(endpoint) | jobs.READ_AHEAD, DALI_TORCH_CACHE=f"{folder}/cache")
        root = jobs.write_data(Path(folder) / "data")
        roots = {**dict.fromkeys(jobs.LOCAL_KINDS, root), "s3": bucket.upload(root / "remote", "data/")}
        sections = {"orders": orders(roots), "states": states(roots), "stateful": stateful(root)}
        jobs.RECORDED.write_text("{\n" + ",\n".join(section(*item) for item in sections.items()) + "\n}\n")


if __name__ == "__main__":
    main()
