"""The two commands that index tars, start-up included. wds2idx takes one file, so two of them run at a time."""

import filecmp
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import environments
from benchmarks.batches import Run
from benchmarks.jobs import SCRATCH
from benchmarks.suites.shards import ShardJob

VERSION = "wds2idx of DALI, on GNU tar"


def variants(job: ShardJob) -> list[dict[str, Any]]:
    return [{}]


def index(job: ShardJob, tool: str) -> Any:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        originals = {f"{folder}/{n}.tar": file for n, file in enumerate(job.files() * job.links)}
        for link, file in originals.items():
            os.link(file, link)
        python = environments.DALI.python()
        commands = {
            "dali_torch": [[sys.executable, "-m", "dali_torch", "index", folder]],
            "wds2idx": [[python, python.with_name("wds2idx"), link, f"{link}.idx"] for link in originals],
        }
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(subprocess.check_output, commands[tool]))
        try:
            yield (range(job.data.count * job.links),)
        finally:  # when the clock has stopped
            assert all(filecmp.cmp(f"{a}.idx", f"{b}.idx", shallow=False) for a, b in originals.items()), "wrong index"


def build(job: ShardJob, tool: str) -> Run:
    return Run(index(job, tool))
