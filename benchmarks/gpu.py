"""Runs the gpu test suite, then benchmarks loading onto the device. It needs no network, and ends within ten minutes.

The exit status is 0 if the suite passed and our loaders ran. A peer that fails is only reported.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from benchmarks import pictures
from benchmarks.environments import ROOT, UnavailableError
from benchmarks.gpu_trial import GpuJob, trial
from benchmarks.jobs import Data
from benchmarks.report import table
from dali_torch.order.ranks import core_share
from tests.cifar import random_split, write_archive
from tests.gpu.photos import encode, photo

TOTAL_SECONDS, SUITE_SECONDS, TRIAL_SECONDS = 570, 240, 90
CLASSES = 10

Trials = dict[tuple[str, str], list[dict[str, Any]]]  # by job and contender
Errors = dict[tuple[str, str], str]


@dataclass(frozen=True)
class Temporary(Data):
    folder: Path = Path()

    @property
    def path(self) -> Path:
        return self.folder / self.name


def jobs_in(folder: Path, smoke: bool) -> list[GpuJob]:
    cifar, photos = Temporary("cifar", 50_000, folder=folder), Temporary("imagenet", 16_384, folder=folder)
    recipe: dict[str, Any] = {"recipe": "train", "source": "folder", "ours": "ours ours-host"}
    jobs = [
        GpuJob("cifar", cifar, "torch dali", "cifar", 512, 32, "cifar"),
        GpuJob("auto-augment", cifar, "torch dali", "auto-augment", 512, 32, "cifar"),
        GpuJob("imagenet", photos, "torch torchvision-decoder dali", trains=True, **recipe),
        GpuJob("trivial-augment", photos, "torch dali", **recipe | {"recipe": "trivial-augment"}),
        *[GpuJob("timm", photos, "torch dali", **recipe | {"recipe": "timm"})] * bool(find_spec("timm")),
        GpuJob("imagenet-2-cores", photos, "torchvision-decoder dali", cores=2, **recipe),
    ]
    return [replace(job, data=replace(job.data, count=10), batch=5, size=32) for job in jobs] if smoke else jobs


def write_cifar(data: Data) -> None:
    images, labels = random_split("CIFAR10", data.count)
    write_archive(data.path, "CIFAR10", (images, labels), unpack=True)
    np.savez(data.path / "arrays.npz", images=images, labels=labels)


def write_photos(data: Data) -> str:
    """Says where the pictures came from."""
    public = os.environ.get("DALI_TORCH_TEST_DATA")
    if public and (Path(public) / pictures.IMAGENET).exists():
        source, pool = "the ImageNet sample", list(islice(pictures.originals(pictures.IMAGENET), data.count))
    else:
        # As in the ImageNet sample, three files in four have full colour resolution.
        drawn = (photo(n, *((375, 500) if n % 3 else (500, 375))) for n in range(min(data.count, 256)))
        source, pool = "drawn pictures", [encode(p, subsampling=0 if n % 4 else 2) for n, p in enumerate(drawn)]
    for number in range(data.count):
        file = data.path / "folder" / str(number % CLASSES) / f"{number:06}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pictures.distinct(pool[number % len(pool)], number // len(pool)))
    return f"{source}, {statistics.mean(map(len, pool)) / 1000:.0f} kB a file"


def suite_passes(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", "tests/gpu"]
    environment = os.environ | {"DALI_TORCH_TEST_DEVICE": device}
    try:
        return subprocess.run(command, cwd=ROOT, env=environment, timeout=SUITE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def entries(jobs: list[GpuJob]) -> list[tuple[GpuJob, str]]:
    return [(job, name) for job in jobs for name in f"{job.ours} {job.peers}".split()]


def alone(job: GpuJob, name: str, trials: Trials) -> float:
    return statistics.median([found["alone"] for found in trials[job.name, name]] or [0])


def fastest_peer(job: GpuJob, trials: Trials) -> float:
    return max(alone(job, name, trials) for name in job.peers.split())


def run(jobs: list[GpuJob], device: str, smoke: bool, deadline: float) -> tuple[Trials, Errors]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    trials: Trials = defaultdict(list)
    errors: Errors = {}
    for job, name in entries(jobs) * (1 if smoke else 3):
        key, left = (job.name, name), deadline - time.monotonic()
        outclassed = name in job.peers.split() and alone(job, name, trials) < fastest_peer(job, trials) / 2
        if key in errors or (trials[key] and (outclassed or left < TRIAL_SECONDS / 2)):
            continue
        print(*key, file=sys.stderr, flush=True)
        try:
            trials[key].append(trial(name, job, device, 0 if smoke else 2, min(max(left, 0), TRIAL_SECONDS)))
        except UnavailableError as error:
            errors[key] = str(error)
    return trials, errors


def row(job: GpuJob, name: str, trials: Trials, errors: Errors) -> list[str]:
    own, rate, peer = trials[job.name, name], alone(job, name, trials), fastest_peer(job, trials)
    beside = [found for found in own if "beside" in found]
    return [
        job.name,
        name,
        f"{rate:,.0f}" if own else "",
        f"{rate / peer:.2f}x" if own and peer else "",
        f"{statistics.median(found['beside'] for found in beside):,.0f}" if beside else "",
        f"{statistics.median(found['beside'] / found['resident'] for found in beside):.1%}" if beside else "",
        str(len(own)),
        errors.get((job.name, name), ""),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--smoke", action="store_true", help="tiny data and one round: the figures mean nothing")
    parser.add_argument("--no-suite", action="store_true", help="only the benchmarks")
    options = parser.parse_args()
    deadline = time.monotonic() + TOTAL_SECONDS
    if options.device != "cpu" and not torch.cuda.device_count():  # unlike is_available, this leaves fork usable
        parser.error("torch finds no CUDA device. `--device cpu --smoke` tries the command without one.")

    passed = options.no_suite or suite_passes(options.device)
    with tempfile.TemporaryDirectory(prefix="dali_torch-gpu-") as folder:
        os.environ["DALI_TORCH_CACHE"] = str(Path(folder) / "cache")
        jobs = jobs_in(Path(folder), options.smoke)
        write_cifar(jobs[0].data)
        source = write_photos(jobs[-1].data)
        trials, errors = run(jobs, options.device, options.smoke, deadline)

    header = [
        "Job",
        "Contender",
        "Alone",
        "To fastest peer",
        "Beside ResNet-50",
        "To resident batch",
        "Trials",
        "Error",
    ]
    device = next((found["device"] for own in trials.values() for found in own), options.device)
    print(table(header, [row(job, name, trials, errors) for job, name in entries(jobs)]))
    print(f"\nMedians in samples a second, on {device} with {core_share()} cores; {source}.")
    print(f"torch {torch.__version__}, torchvision {torchvision.__version__}.")
    print(f"The gpu suite {'was not run' if options.no_suite else 'passed' if passed else 'FAILED'}.")
    return int(not passed or any(name.startswith("ours") for _, name in errors))


if __name__ == "__main__":
    sys.exit(main())
