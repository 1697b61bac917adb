"""Our loader on two ranks of a torchrun job, which meet at the end of each epoch. The rate is their sum."""

import os
import subprocess
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.batches import Batch, Run, check
from benchmarks.contenders import ours
from benchmarks.jobs import Job
from benchmarks.suites import JOBS

VERSION, variants = ours.VERSION, ours.variants


def epochs(job: Job) -> Iterator[Batch]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", __name__, job.name, str(job.data.count)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            for line in torchrun.stdout:
                if line.startswith("epoch "):
                    yield (range(int(line.split()[1])),)
        finally:
            torchrun.terminate()  # only the launcher can stop the ranks, which have sessions of their own
    raise RuntimeError("torchrun ended")


def build(job: Job) -> Run:
    return Run(epochs(job), fills_cache=True)


def rank_main(name: str, count: int) -> None:
    job = JOBS[name] if JOBS[name].data.count == count else JOBS[name].tiny()
    dist.init_process_group("gloo")
    loader = ours.build(job).loader
    for batch in loader:
        check(batch, job)
    while True:
        samples = torch.tensor(sum(len(batch[-1]) for batch in loader))
        dist.all_reduce(samples)
        assert samples == count, f"an epoch had {samples} samples, not {count}"
        if dist.get_rank() == 0:
            print("epoch", count, flush=True)


if __name__ == "__main__":
    rank_main(sys.argv[1], int(sys.argv[2]))
