"""What the loader costs beside its throughput (Linux only, with two cores).

    python -m benchmarks.overheads [SECTION ...]

loop    A launch-bound loop on one core, alone and fed by one image worker on the other.
serial  The CPU time of all the training process's threads for a batch, which caps what more workers can give.
start   Fresh processes: the first batch, with nothing and with everything compiled, and the command line's help.
stages  A picture's cost on one core, against libjpeg-turbo's for as many blocks as its crop has.
frames  Our CPU kernels against the torch operations that give the same pixels on any device.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import simplejpeg
import torch

import dali_torch as dt
from benchmarks import script
from benchmarks.contenders import ours
from benchmarks.contenders.compose import recipe
from benchmarks.environments import ROOT
from benchmarks.jobs import Job
from benchmarks.suites import JOBS
from benchmarks.trial import epochs
from dali_torch.formats.jpeg.header import read_header
from dali_torch.formats.jpeg.seek import build_table
from dali_torch.images.decode import Decoded, Encoded
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.rescale import UNCHANGED
from dali_torch.images.plan import plan
from dali_torch.images.render import render, render_all, unpack
from dali_torch.native.background import SWITCH
from dali_torch.order.draws import Draws

SLACK = 1.4  # a step of the loop, over the time that the worker needs for a batch
WHOLE, FLOOR = "libjpeg-turbo on the whole picture", "libjpeg-turbo, its share for the crop's blocks"
SETTLING, TIMED = 3, 7  # steps in each turn; during the first the worker starts or comes to rest

# `ours` is not used for tables, since it imports torchvision.
FIRST_BATCH = """
import sys, time, torch
marks = [time.perf_counter()]
if sys.argv[1] != "tabular":
    import torchvision
marks.append(time.perf_counter())
import dali_torch as dt
from benchmarks.script import prepared
job = prepared(sys.argv[1], sys.argv[2] == "True")
if job.recipe:
    from benchmarks.contenders.ours import dataset
    data = dataset(job)
else:
    kinds = {"int": dt.Int64, "float": dt.Float32}
    data = dt.TFRecordDataset(job.data.records, features=tuple(kinds[f.kind](f.key, f.shape) for f in job.data.fields))
loader = dt.DataLoader(data, job.batch, shuffle=True)
batches = iter(loader)
next(batches)
marks.append(time.perf_counter())
from dali_torch.native.background import compiling
while job.recipe and compiling():
    batches = iter(loader) if next(batches, None) is None else batches
print(marks[1] - marks[0], marks[2] - marks[1], time.perf_counter() - marks[1])
"""


def seconds(work: Callable[..., Any], *arguments: Any, clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work(*arguments)
    return clock() - start


def take(batches: Iterable[Any], count: int | None = None) -> None:
    for _ in islice(batches, count):
        pass


@contextmanager
def warm_batches(job: Job, **options: Any) -> Iterator[tuple[dt.DataLoader, Iterator[Any]]]:
    """A loader and its endless batches, after an epoch has filled the caches."""
    with dt.DataLoader(ours.dataset(job), job.batch, shuffle=True, **options) as loader:
        take(loader)
        yield loader, epochs(loader, job.data.count)


def launches(count: int) -> None:
    value = torch.ones(8)
    for _ in range(count):
        value = torch.relu(value * 0.5 + 1)


def loop(smoke: bool) -> script.Table:
    job, cores = script.prepared("train", smoke), os.sched_getaffinity(0)
    job, (own, other) = replace(job, batch=min(job.batch, 64)), sorted(cores)[:2]
    steps: dict[bool, list[float]] = {False: [], True: []}
    os.sched_setaffinity(0, {own})  # the loader's threads inherit it
    try:
        with warm_batches(job, num_workers=1, worker_init_fn=lambda _: os.sched_setaffinity(0, {other})) as running:
            loader, batches = running
            take(batches, 4)
            count = int(SLACK * seconds(take, batches, 8) / 8 / min(seconds(launches, 1000) for _ in range(5)) * 1000)
            waited = loader.stats()["seconds"]["wait"]
            for fed in [False, True] * (1 if smoke else 6):
                times = [seconds(take, batches, int(fed)) + seconds(launches, count) for _ in range(SETTLING + TIMED)]
                steps[fed] += times[SETTLING:]
            waited = (loader.stats()["seconds"]["wait"] - waited) / len(steps[True]) * TIMED / (SETTLING + TIMED)
    finally:
        os.sched_setaffinity(0, cores)
    alone, fed = median(steps[False]), median(steps[True])
    header = ["Batch", "Step alone, ms", "Step with a batch, ms", "Of which getting it, ms", "Slower by"]
    return header, [[str(job.batch), *(f"{1e3 * t:.2f}" for t in (alone, fed, waited)), f"{fed / alone - 1:.1%}"]]


def serial(smoke: bool) -> script.Table:
    job, count, rows = script.prepared("train", smoke), 16, []
    for workers in (2, 14):
        with warm_batches(job, num_workers=workers) as (_, batches):
            take(batches, count // 2)  # every slab has been mapped by then
            cost = seconds(take, batches, count, clock=time.process_time) / count
        rows.append([str(workers), f"{1e3 * cost:.2f}", f"{job.batch / cost:,.0f}"])
    return ["Workers", f"Training process's CPU ms a batch of {job.batch}", "Images/s where workers stop helping"], rows


def python(*arguments: str, **variables: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def start(smoke: bool) -> script.Table:
    rows = []
    for name, what in {"tabular": "a table", "train": "pictures in TFRecords", "folder": "a folder"}.items():
        script.prepared(name, smoke)
        with tempfile.TemporaryDirectory() as folder:
            variables = {} if smoke else {"NUMBA_CACHE_DIR": folder, SWITCH: "1"}
            runs = [python("-c", FIRST_BATCH, name, str(smoke), **variables).split() for _ in range(1 if smoke else 2)]
        (_, cold, compiled), (vision, warm, _) = map(float, runs[0]), map(float, runs[-1])
        rows.append([f"First batch of {what}", *(f"{each:.2f}" for each in (cold, compiled, warm, vision))])
    helping = median(seconds(python, "-m", "dali_torch", "--help") for _ in range(5))
    rows.append(["`python -m dali_torch --help`, whole process", "", "", f"{helping:.2f}", ""])
    return [
        "Seconds after `import torch`",
        "Nothing compiled",
        "Until full speed",
        "Warm",
        "Plus `import torchvision`",
    ], rows


def frame_of(job: Job) -> Frame:
    return plan(recipe(job), 3, None, on_host=True).frame


def picture_stages(job: Job, files: list[np.ndarray]) -> Counter[str]:
    spent: Counter[str] = Counter()

    def timed(stage: str, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = work(*arguments, **options)
        spent[stage] += (time.perf_counter() - began) / len(files)
        return result

    pictures = timed("Read the headers", Encoded, files, "RGB")
    window = timed("Draw the crops", frame_of(job).place, pictures.sizes, Draws.at(0, np.arange(len(files))))
    areas = (np.ceil(window.boxes()[:, 2:] / 8) - window.boxes()[:, :2] // 8).prod(1) / np.ceil(
        pictures.sizes / 8
    ).prod(1)
    buffer = np.empty(4 * pictures.sizes.prod(1).max() + 4096, np.uint8)
    out, rescale = torch.empty(job.batch, 3 * job.size**2).zero_().numpy(), UNCHANGED.table(3)
    for row, box in enumerate(window.boxes()):
        region = timed("Find the seek table, and decode the crop", pictures.region, row, box)
        pixels = timed("Resize and flip", render, *region, window.fields[row], 0)
        timed("Normalise into the batch", unpack, pixels, rescale, False, out[row % job.batch])
    for file, share in zip(files, areas, strict=True):
        timed("For comparison: building the seek table", build_table, file, read_header(file))
        before = spent[WHOLE]
        timed(WHOLE, simplejpeg.decode_jpeg, file, "RGBX", buffer=buffer)
        spent[FLOOR] += (spent[WHOLE] - before) * share
    return spent


def stages(smoke: bool) -> script.Table:
    job = script.prepared("train", smoke)
    with warm_batches(job, num_workers=0) as (loader, _):
        before = loader.stats()["seconds"]
        whole = seconds(take, loader) / job.data.count
        reading = sum(loader.stats()["seconds"][stage] - before[stage] for stage in ("read", "parse")) / job.data.count
    files = [np.fromfile(file, np.uint8) for file, _ in job.data.labelled_files]
    picture_stages(job, files[: job.batch])
    spent = {"Whole loader, timed apart": whole, "Read, check and parse": reading, **picture_stages(job, files)}
    floor = spent[FLOOR]
    rows = [[stage, f"{1e6 * cost:,.0f}", f"{cost / floor:.2f}x"] for stage, cost in spent.items()]
    return ["Train recipe, one core", "µs a picture", "Against libjpeg-turbo"], rows


def frames(smoke: bool) -> script.Table:
    rows = []
    for name, shape in (("train", (32, 375, 500, 3)), ("cifar", (512, 32, 32, 3))):
        job, count = JOBS[name], 2 if smoke else shape[0]
        data = np.random.default_rng(0).integers(256, size=(count, *shape[1:]), dtype=np.uint8)
        pictures, frame = Decoded(data, np.arange(count)), frame_of(job)
        window = frame.place(pictures.sizes, Draws.at(0, pictures.ids))
        images, out = torch.from_numpy(data).permute(0, 3, 1, 2), np.empty((count, 3 * job.size**2), np.uint8)
        arguments = data.reshape(-1), pictures.layout, pictures.ids, window.fields, 0, UNCHANGED.table(3), False, out
        kernels = min(seconds(render_all, *arguments) for _ in range(3)) / count
        operations = min(seconds(frame.apply, images, window) for _ in range(3)) / count
        if not np.array_equal(frame.apply(images, window).flatten(1), out):
            raise AssertionError("render and Frame.apply disagree")
        costs = [f"{1e6 * cost:,.1f}" for cost in (kernels, operations)]
        rows.append([f"{name}, from {shape[1]} x {shape[2]}", *costs, f"{operations / kernels:.1f}x"])
    return ["Recipe's geometry", "`render`, µs a picture", "`Frame.apply` on the CPU", "Ratio"], rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    script.main(__doc__, loop, serial, start, stages, frames)
