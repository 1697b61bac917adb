"""One measurement of one contender, in a fresh process that dies, with all its workers, before the next begins.

`python -m benchmarks.trial MODULE` imports a contender's libraries once, then forks a process for each request on
standard input. That process has an empty DALI_TORCH_CACHE unless the request names one. It times, by `Job.start`:

steady  Whole consecutive epochs after a warm-up. The consumer only counts samples, so no queue is fuller when the
        clock starts than when it stops. A slow contender is stopped early, after an even number of batches, because
        two workers deliver in pairs.
first   From the first `iter()` to the last batch of the first epoch.
cold    The same, opening the files included, after they were dropped from the page cache.
"""

import gc
import importlib
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.batches import Batch
from benchmarks.jobs import SCRATCH, Job
from benchmarks.suites import JOBS

SECONDS = 1.5  # the least that a steady measurement takes
CAP = {"steady": 3.0, "first": 6.0, "cold": 6.0}
PATIENCE = 300  # long enough to compile kernels or convert a data set

Message = dict[str, Any]


def epochs(loader: Iterable[Batch], count: int) -> Iterator[Batch]:
    """Epoch after epoch. A loader may also be endless itself."""
    while True:
        samples = 0
        for batch in loader:
            samples += len(batch[-1])
            yield batch
        if samples != count:
            raise ValueError(f"an epoch had {samples} samples, not {count}")


def consume(batches: Iterator[Batch], count: int, least: float, most: float) -> tuple[int, Batch]:
    """Takes whole epochs for `least` seconds, or what comes in `most`. Gives the samples taken and the last batch."""
    samples, start = 0, time.perf_counter()
    for step, batch in enumerate(batches, 1):
        size = len(batch[-1])
        samples += size
        elapsed = time.perf_counter() - start
        if (elapsed >= least and samples % count < size) or (elapsed >= most and step % 2 == 0):
            break
    return samples, batch


def evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(contender: ModuleType, job: Job, settings: Message, pace: float, mark: Callable[[], None]) -> Message:
    """`pace` scales every duration. `mark` is called when the clock starts and when it stops."""
    if hasattr(contender, "prepare"):
        contender.prepare(job)
    if hasattr(contender, "measure"):
        return contender.measure(job, pace * CAP[job.start])
    if job.start == "cold":
        evict(job.data.path)
    opened = time.perf_counter()
    run = contender.build(job, **settings)
    batches, count = epochs(run.loader, job.data.count), job.data.count
    try:
        if job.start == "steady":
            gc.collect()  # the one that follows the imports takes up to half of a measurement
            next(batches)  # compiling and filling buffers must not use up the warm-up
            consume(batches, count, pace * SECONDS / 3, math.inf if run.fills_cache else pace * SECONDS)
            if run.fills_cache and (job.source == "s3" or getattr(job, "store", "")):
                consume(batches, count, 0, math.inf)  # fetching ahead begins, and its buffer fills, in the second epoch
        mark()
        start = opened if job.start == "cold" else time.perf_counter()
        samples, last = consume(batches, count, pace * SECONDS * (job.start == "steady"), pace * CAP[job.start])
        seconds = time.perf_counter() - start
        mark()
        job.check(last)
    finally:
        if hasattr(run.loader, "close"):
            run.loader.close()
    return {"samples": samples, "seconds": seconds, "rate": samples / seconds, "notes": run.notes}


def child(contender: ModuleType, job: Job, settings: Message, pace: float, pipe: Connection) -> None:
    os.setsid()
    try:
        pipe.send(measure(contender, job, settings, pace, lambda: pipe.send({"mark": True})))
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"})
    signal.pause()


def kill(leader: BaseProcess) -> None:
    """Waits for the whole group, but not for ever: where nothing reaps orphans, it never empties."""
    with suppress(ProcessLookupError):
        for _ in range(30):
            os.killpg(leader.pid, signal.SIGKILL)
            leader.join()
            time.sleep(0.01)


def trial(contender: ModuleType, job: Job, settings: Message, pace: float) -> Iterator[Message]:
    """Marks, and then a result or an error."""
    pipe, child_end = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=child, args=(contender, job, settings, pace, child_end)
    )
    process.start()
    child_end.close()
    try:
        while "mark" in (message := pipe.recv() if pipe.poll(PATIENCE) else {"error": "timed out"}):
            yield message
    except EOFError:
        message = {"error": "its process died"}
    finally:
        kill(process)
    yield message


def serve(contender: ModuleType, request: Message) -> Iterator[Message]:
    """A request without settings asks which are worth trying."""
    job = JOBS[request["job"]].tiny() if request["smoke"] else JOBS[request["job"]]
    if "settings" not in request:
        yield {"variants": contender.variants(job), "version": contender.VERSION}
        return
    with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="cache-") as cache:
        os.environ.update({"DALI_TORCH_CACHE": cache, **request["environment"]})
        yield from trial(contender, job, request["settings"], 0.0 if request["smoke"] else 1.0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
    # Not sys.stdin, which a forked process closes.
    for line in os.fdopen(os.dup(0)):
        for reply in serve(contender, json.loads(line)):
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
