"""What reading from S3 costs in requests, bytes, mixing and planning.

    .ci/s3-server python -m benchmarks.s3_costs [SECTION ...]

Without .ci/s3-server the server is moto's. `requests` and `opening` go through a proxy that adds 20 ms to each request.
`mixing` and `planning` run the real order and read-ahead over made-up indexes, and fetch nothing.
"""

import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import dali_torch as dt
from benchmarks import script
from benchmarks.bucket import DELAY
from benchmarks.contenders import ours
from benchmarks.jobs import S3_PREFIX, SCRATCH
from dali_torch.batch.selection import Selection
from dali_torch.formats.tfrecord.framing import TFRecord
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import RankSchedule
from dali_torch.sources.records import Records
from dali_torch.sources.shards import Shard
from dali_torch.sources.tfrecord.reader import Examples, RecordReader
from dali_torch.storage.files import File
from dali_torch.storage.readahead import ReadAhead, budget
from tests import s3
from tests.records import example, write_index, write_records

BATCH, SHARDS, CLASSES = 256, 1024, 1000
IMAGENET_RECORDS, PICTURE_BYTES, TABULAR_BYTES = 1_281_167, 110_000, 180


@contextmanager
def served(folder: Path) -> Iterator[tuple[str, s3.ProxyProcess]]:
    with s3.server() as url, s3.Bucket(url) as bucket, s3.proxy_process(url, DELAY) as proxy:
        prefix = bucket.upload(folder, "records/")
        with patch.dict(os.environ, s3.environment(proxy.url) | {S3_PREFIX: prefix}):
            yield prefix, proxy


def totals(proxy: s3.ProxyProcess, method: str) -> np.ndarray:
    """Requests and bytes so far."""
    return np.array([sum(n for (kind, _), n in counter.items() if kind == method) for counter in proxy.counts()])


def requests(smoke: bool) -> script.Table:
    job = replace(script.prepared("s3-train", smoke), recipe=None)  # the pictures stay bytes
    size, rows = sum(map(os.path.getsize, job.data.records)), []
    with served(job.data.path / "records") as (_, proxy), tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        plain, cached = ours.dataset(job), ours.dataset(job, cache_dir=folder)
        runs = [("Shuffled epoch", plain, world_size) for world_size in (1, 2, 8)]
        runs += [("With `cache_dir`, first epoch", cached, 2), ("With `cache_dir`, second epoch", cached, 2)]
        for epoch, (name, dataset, world_size) in enumerate(runs):
            before = totals(proxy, "GET")
            for rank in range(world_size):
                with dt.DataLoader(dataset, job.batch, shuffle=True, rank=rank, world_size=world_size) as loader:
                    loader.set_epoch(epoch)
                    for _ in loader:
                        pass
            gets, fetched = totals(proxy, "GET") - before
            rows.append([name, str(world_size), str(gets), f"{gets / size * 1e6:.2f}", f"{fetched / size:.3f}x"])
    return [f"{size / 1e6:.0f} MB of pictures", "Ranks", "Data GETs", "GETs a MB", "Bytes fetched, all ranks"], rows


def opening(smoke: bool) -> script.Table:
    count = 8 if smoke else SHARDS
    with tempfile.TemporaryDirectory() as folder:
        shard = write_records(Path(folder, "shard"), [example(label=0)] * (IMAGENET_RECORDS // SHARDS))
        index, links = write_index(shard), Path(folder, "records")
        links.mkdir()
        for number in range(count):
            for source, suffix in ((shard, ""), (index, ".idx")):
                os.link(source, links / f"part-{number:05}.tfrecord{suffix}")
        with served(links) as (prefix, proxy):
            start = time.perf_counter()
            dataset = dt.TFRecordDataset(f"{prefix}part-*.tfrecord", features=(dt.Int64("label"),))
            seconds = time.perf_counter() - start
            counts = [str(totals(proxy, method)[0]) for method in ("LIST", "GET", "HEAD")]
    header = ["Indexed shards", "Records", "Seconds to open", "Listing pages of 1,000 keys", "GETs", "HEADs"]
    return header, [[f"{count:,}", f"{len(dataset):,}", f"{seconds:.1f}", *counts]]


class Simulated(RecordReader):
    """Equal shards of records whose sizes vary by a half either way."""

    def __init__(self, count: int, record_bytes: int) -> None:
        sizes = np.random.default_rng(0).integers(record_bytes // 2, record_bytes * 3 // 2, -(-count // SHARDS))
        offsets = np.concatenate([[0], sizes.cumsum()])
        files = [File(f"s3://simulated/{number}", int(offsets[-1]), "") for number in range(SHARDS)]
        self.records = Records([Shard(file.uri, file, offsets, TFRecord()) for file in files], None)
        super().__init__(Examples(self.records), Selection(dt.Record()), replaces=False)

    def schedule(self, rank: int, world_size: int) -> RankSchedule:
        epoch = Epoch(0, 0, True, self.lanes(True, world_size, budget()))
        return RankSchedule(self, epoch, Deal(self.size, 0, BATCH, rank, world_size, "split"))


def mixing(smoke: bool) -> script.Table:
    dataset, random, rows = Simulated(IMAGENET_RECORDS, PICTURE_BYTES), np.random.default_rng(0), []

    def classes(ids: np.ndarray) -> int:
        return len(np.unique(ids * CLASSES // dataset.size))

    uniform = np.mean([classes(random.choice(dataset.size, BATCH, replace=False)) for _ in range(1000)])
    for world_size in (1, 8):
        counts = [
            classes(schedule.samples(step * BATCH + np.arange(BATCH))[0])
            for schedule in (dataset.schedule(rank, world_size) for rank in range(world_size))
            for step in range(2 if smoke else schedule.steps - 2)
        ]
        mean = np.mean(counts)
        schedule = dataset.schedule(0, world_size)
        gets = plan_windows(dataset, schedule, schedule.deal.share) / (schedule.deal.share * dataset.remote_bytes / 1e6)
        shares = f"{mean / uniform:.0%}", f"{gets:.2f}"
        rows.append([str(world_size), f"{mean:.0f}", str(min(counts)), f"{uniform:.0f}", *shares])
    header = ["Ranks", f"Classes in a batch of {BATCH}", "Fewest", "Uniform shuffle", "Share of uniform"]
    return [*header, "GETs a MB"], rows


def plan_windows(dataset: Simulated, schedule: RankSchedule, count: int) -> int:
    """Plans the fetches of a rank's `count` samples, and gives their number."""
    fetches = 0

    def submit(_: Any) -> Future[None]:
        nonlocal fetches
        fetches, done = fetches + 1, Future[None]()
        done.set_result(None)
        return done

    ahead = ReadAhead(dataset, budget(), submit)
    ahead.start(schedule, 0)
    for first in range(0, count, schedule.epoch.lanes.window):
        ahead.release(first)
        ahead.claim(first, min(first + BATCH, count))
    return fetches


def planning(smoke: bool) -> script.Table:
    rows = []
    for record_bytes, world_size in ((PICTURE_BYTES, 1024), (TABULAR_BYTES, 1024), (TABULAR_BYTES, 8)):
        dataset = Simulated(10**5 if smoke else 10**8, record_bytes)
        schedule = dataset.schedule(world_size // 2, world_size)
        share = schedule.deal.share
        tracemalloc.start()
        plan_windows(dataset, schedule, share)  # also compiles
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.perf_counter()
        fetches = plan_windows(dataset, schedule, share)
        seconds = time.perf_counter() - start
        memory = [f"{size / 1e6:,.0f}" for size in (peak, dataset.records.bounds.nbytes)]
        sizes = [f"{number:,}" for number in (dataset.size, record_bytes, world_size, fetches)]
        rows.append([*sizes, f"{seconds:.2f}", *memory])
        del dataset, schedule
    header = ["Records", "Bytes each", "Ranks", "GETs a rank", "Seconds to plan a rank's epoch", "Planning MB"]
    return [*header, "Index MB"], rows


if __name__ == "__main__":
    script.main(__doc__, requests, opening, mixing, planning)
