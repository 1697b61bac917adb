"""The two commands that index a file, start-up included."""

import filecmp
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks.batches import NO_CRC, Batch, Run
from benchmarks.jobs import SCRATCH, Job

TFRECORD = distribution("tfrecord")
VERSION = f"tfrecord {TFRECORD.version}"


def variants(job: Job) -> list[dict[str, Any]]:
    return [{}]


def index(job: Job, tool: str) -> Iterator[Batch]:
    (original,) = job.data.records
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        path = Path(folder) / "data.tfrecord"
        path.hardlink_to(original)
        arguments = {
            "dali_torch": ["-m", "dali_torch", "index", path],
            # As a script, because its package imports torch.
            "tfrecord": [TFRECORD.locate_file("tfrecord/tools/tfrecord2idx.py"), path, f"{path}.idx"],
        }
        subprocess.run([sys.executable, *arguments[tool]], check=True)
        try:
            yield (range(job.data.count),)
        finally:  # when the clock has stopped
            assert filecmp.cmp(f"{path}.idx", f"{original}.idx", shallow=False), "the index is wrong"


def build(job: Job, tool: str) -> Run:
    return Run(index(job, tool), [NO_CRC] * (tool == "tfrecord"))
