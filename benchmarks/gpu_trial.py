"""One contender's measurements on one job, in a process of its own, so that a crash or a hang ends only that."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, repeat
from multiprocessing.connection import Connection
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.batches import check
from benchmarks.environments import UnavailableError
from benchmarks.gpu_contenders import CONTENDERS, Batches
from benchmarks.jobs import Job
from dali_torch import get_device
from dali_torch.order.ranks import core_share

Step = Callable[[Tensor, Tensor], Any]


@dataclass(frozen=True)
class GpuJob(Job):
    cores: int | None = None  # if not all may be used
    trains: bool = False  # whether it is timed beside a training step too


def resnet_step(device: torch.device) -> Step:
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(images: Tensor, labels: Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def rate(batches: Batches, step: Step, count: int, seconds: float, device: torch.device) -> float:
    """Samples a second, over whole multiples of `count` batches. The device is idle at both ends of the clock."""
    settle = torch.get_device_module(device).synchronize
    settle(device)
    samples, start = 0, time.perf_counter()
    while not samples or time.perf_counter() - start < seconds:
        for images, labels in islice(batches, count):
            step(images, labels)
            samples += len(labels)
    settle(device)
    return samples / (time.perf_counter() - start)


def measure(name: str, job: GpuJob, device_name: str, seconds: float) -> dict[str, Any]:
    if job.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.cores])
        torch.set_num_threads(job.cores)
    device, epoch = get_device(device_name), job.data.count // job.batch
    turn = min(epoch, max(core_share(), 8))  # Each of torch's workers makes whole batches, so they come in bursts.
    found: dict[str, Any] = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"}
    if device.type == "cuda":
        torch.cuda.set_device(device)
    train = resnet_step(device) if job.trains else None
    if train:
        images = torch.randn(job.batch, 3, job.size, job.size, device=device)
        resident = repeat((images, torch.zeros(job.batch, dtype=torch.int64, device=device)))
        rate(resident, train, turn // 2, 0, device)
        # Before there is a loader, whose workers and threads may slow the step for a while after it is closed.
        found["resident"] = rate(resident, train, turn, seconds, device)

    with contextlib.closing(CONTENDERS[name](job, device)) as batches:
        first = next(batches)
        assert all(column.device == device for column in first), "the batch is not on the device"
        check([column.cpu() for column in first], job)
        # Each part follows one that takes batches as fast as they come, so none starts on a full prefetch queue.
        rate(batches, lambda *_: None, epoch if name.startswith("ours") else turn, seconds / 3, device)
        found["alone"] = rate(batches, lambda *_: None, turn, seconds, device)
        if train:
            rate(batches, train, 2, 0, device)
            found["beside"] = rate(batches, train, turn, seconds, device)
    return found


def _report(pipe: Connection, *arguments: Any) -> None:
    os.setsid()  # so that its workers can be ended with it
    try:
        pipe.send(measure(*arguments))
    except ModuleNotFoundError as error:
        pipe.send(f"{error.name} is not installed")
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def trial(name: str, job: GpuJob, device_name: str, seconds: float, timeout: float) -> dict[str, Any]:
    """It forks, so the caller must not have touched CUDA. Raises `UnavailableError`."""
    context = multiprocessing.get_context("fork")
    results, pipe = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(pipe, name, job, device_name, seconds))
    process.start()
    deadline = time.monotonic() + timeout
    try:
        while not results.poll(0.1) and process.is_alive():
            if time.monotonic() > deadline:
                raise UnavailableError(f"took over {timeout:.0f} seconds")
        found = results.recv() if results.poll() else f"crashed with exit code {process.exitcode}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    if isinstance(found, str):
        raise UnavailableError(found)
    return found
