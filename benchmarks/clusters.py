"""What a cluster adds: files that are slow to open, and many ranks on one machine (Linux only).

    python -m benchmarks.clusters [slow_opens] [shared_index]

`slow_opens` reads 1,024 shards from the page cache, while each `open` and `stat` of one sleeps as on a network mount.
The two delays take turns, and the table has their medians. `shared_index` gives the memory that an index takes.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import dali_torch as dt
from benchmarks import script
from benchmarks.jobs import SCRATCH
from dali_torch.formats.tfrecord.index import format_index
from tests.records import example, frame

SHARDS, DELAY, USUAL_LIMIT, RANKS = 1024, 0.002, 1024, 4
ROUNDS, SECONDS = 3, 2.0


@contextmanager
def shards(record: bytes, records: int, count: int) -> Iterator[str]:
    """A glob of indexed shards. They are links to one file, so they take little disk."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        Path(folder, "seed").write_bytes(frame(record) * records)
        Path(folder, "seed.idx").write_bytes(format_index(np.arange(records + 1) * len(frame(record))))
        for number in range(count):
            for suffix in ("", ".idx"):
                os.link(f"{folder}/seed{suffix}", f"{folder}/shard-{number:05}{suffix}")
        yield f"{folder}/shard-*"


def delayed(call: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def slow(path: Any, *arguments: Any, **options: Any) -> Any:
        if seconds and "/shard-" in str(path):
            time.sleep(seconds)
        return call(path, *arguments, **options)

    return slow


def rate(dataset: Any, batch: int, delay: float, seconds: float) -> float:
    """Samples a second from a new loader, over as many epochs as fit, after its first batch."""
    with (
        patch.multiple(os, open=delayed(os.open, delay), stat=delayed(os.stat, delay)),
        dt.DataLoader(dataset, batch, shuffle=True) as loader,
    ):
        batches = chain.from_iterable(repeat(loader))
        next(batches)
        start, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            samples += len(next(batches)[0])
        return samples / elapsed


def slow_opens(smoke: bool) -> script.Table:
    """The last row lowers the hard limit for good, so that most shards cannot stay open."""
    hard, small, large = resource.getrlimit(resource.RLIMIT_NOFILE)[1], example(x=1), example(x=1, blob=bytes(10**5))
    kinds = [
        ("One integer, batch 4,096", small, 2000, 4096, hard),
        ("100 kB, batch 256", large, 100, 256, hard),
        (f"The same, with a hard limit of {USUAL_LIMIT:,} descriptors", large, 100, 256, USUAL_LIMIT),
    ]
    rows = []
    for name, record, records, batch, limit in kinds:
        resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_LIMIT, limit))
        with shards(record, records, 8 if smoke else SHARDS) as glob:
            dataset, seconds = dt.TFRecordDataset(glob, features=(dt.Int64("x"),)), 0.1 if smoke else SECONDS
            rounds = [[rate(dataset, batch, delay, seconds) for delay in (0, DELAY)] for _ in range(ROUNDS)]
        quick, slow = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{quick:,.0f}", f"{slow:,.0f}", f"{slow / quick:.0%}"])
    return ["Records", "Samples a second, no delay", f"At {DELAY * 1000:.0f} ms a call", "Share"], rows


def rank(glob: str, barrier: Any, results: Any) -> None:
    """Reports how much its proportional set size grew, in which a page that n processes share counts 1/n."""
    dt.TFRecordDataset(glob.replace("*", "00000"), features=(dt.Int64("x"),))  # So that imports do not count.
    barrier.wait()
    before, start = psutil.Process().memory_full_info().pss, time.perf_counter()
    dataset = dt.TFRecordDataset(glob, features=(dt.Int64("x"),))
    seconds = time.perf_counter() - start
    dataset.records.bounds.sum()  # Touches every page, as an epoch does.
    barrier.wait()
    results.put((len(dataset), psutil.Process().memory_full_info().pss - before, seconds))
    barrier.wait()


def shared_index(smoke: bool) -> script.Table:
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(RANKS), context.Queue()
    with shards(example(x=1), 100 if smoke else 100_000, 8 if smoke else 1000) as glob:
        ranks = [context.Process(target=rank, args=(glob, barrier, results)) for _ in range(RANKS)]
        for process in ranks:
            process.start()
        counts, grown, seconds = zip(*(results.get() for _ in ranks), strict=True)
        for process in ranks:
            process.join()
    row = [f"{counts[0]:,}", str(RANKS), f"{sum(grown) / 1e6:,.0f}", f"{max(seconds):.1f}"]
    return ["Records", "Ranks", "MB for all ranks together", "Seconds to open"], [row]


if __name__ == "__main__":
    script.main(__doc__, slow_opens, shared_index)
