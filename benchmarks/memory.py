"""Peak memory of a training process and its workers, at the usual size and at ten times the records (Linux only).

    python -m benchmarks.memory

Memory is PSS, summed over the process tree and sampled five times a second. File-backed pages are libraries and mapped
data, which the kernel can take back. The larger set is ten hard links to each file. So its indexes and order have their
true size, but its page cache and seek tables do not: ten times the distinct data would map more file-backed pages.
"""

import multiprocessing
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks import script
from benchmarks.jobs import Job

TIMES, SECONDS, POLL_SECONDS = 10, 3.0, 0.2


@contextmanager
def enlarged(job: Job) -> Iterator[Job]:
    data = job.data
    larger = replace(data, name=f"{data.name}-linked", count=TIMES * data.count, files=TIMES * data.files)
    shutil.rmtree(larger.path, ignore_errors=True)
    (larger.path / "records").mkdir(parents=True)
    try:
        for source, link in zip(data.records * TIMES, larger.records, strict=True):
            for suffix in ("", ".idx"):
                os.link(source + suffix, link + suffix)
        yield replace(job, data=larger)
    finally:
        shutil.rmtree(larger.path)


def train(job: Job, warm_up: int, least: float, pipe: Connection) -> None:
    """Sends None once everything is imported, waits for an answer, and then sends the samples a second."""
    from benchmarks.contenders import ours
    from benchmarks.trial import consume, epochs

    multiprocessing.set_start_method(None, force=True)  # the platform's, as in a user's script
    pipe.send(None)
    pipe.recv()
    with ours.build(job).loader as loader:
        batches = epochs(loader, job.data.count)
        for _ in range(-(-warm_up // job.batch)):
            next(batches)
        start = time.perf_counter()
        samples, _ = consume(batches, job.data.count, least, float("inf"))
        pipe.send(samples / (time.perf_counter() - start))


def resident(root: psutil.Process) -> tuple[int, int]:
    """Bytes of anonymous and shared memory, and of files."""
    sizes: Counter[str] = Counter()
    for process in (root, *root.children(recursive=True)):
        with suppress(OSError):  # it has just ended
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]:
                name, kilobytes, _ = line.split()
                sizes[name] += 1024 * int(kilobytes)
    return sizes["Pss_Anon:"] + sizes["Pss_Shmem:"], sizes["Pss_File:"]


def measure(job: Job, warm_up: int, least: float) -> list[str]:
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=train, args=(job, warm_up, least, theirs))
    process.start()
    theirs.close()
    pipe.recv()
    root = psutil.Process(process.pid)
    seen = [resident(root)]
    pipe.send(None)
    while not pipe.poll(POLL_SECONDS):
        seen.append(resident(root))
    rate = pipe.recv()
    process.join()
    megabytes = [f"{size / 1e6:,.0f}" for size in (seen[0][0], *map(max, zip(*seen, strict=True)))]
    return [job.name, f"{job.data.count:,}", str(job.batch), *megabytes, f"{rate:,.0f}"]


def peaks(smoke: bool) -> script.Table:
    rows = []
    for name in ("train", "tabular"):
        job = script.prepared(name, smoke)
        with enlarged(job) as larger:
            rows += [measure(each, job.data.count, 0.0 if smoke else SECONDS) for each in (job, larger)]
    header = ["Job", "Records", "Batch", "Anonymous MB after imports", "Peak anonymous and shared MB"]
    return [*header, "Peak file-backed MB", "Samples/s"], rows


if __name__ == "__main__":
    script.main(__doc__, peaks)
