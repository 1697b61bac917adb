"""How well `dt.RLDS` mixes episodes and the memory that it takes, and what capped gzip takes (Linux only).

    python -m benchmarks.episodes [SECTION ...]

The job is `rlds`. More episodes are the same ones named several times in the split, so the order and the tables in
memory have their true size. Memory is anonymous and shared PSS, summed over the training process and its workers. S3 is
SeaweedFS on loopback.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

import dali_torch as dt
from benchmarks import bucket, script
from benchmarks.contenders.ours import dataset
from benchmarks.contenders.ours_tfds import steps
from benchmarks.jobs import Job
from benchmarks.memory import POLL_SECONDS, resident
from benchmarks.suites.tfds import folder
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import RankSchedule
from dali_torch.sources.readable import reader_of
from dali_torch.storage.readahead import budget
from tests import s3

PART, EPOCHS = "train[:40%]", {"Local": 20, "S3": 4}


@contextmanager
def on_s3(job: Job) -> Iterator[str]:
    with bucket.server() as (url, _), s3.Bucket(url) as store:
        prefix = store.upload(folder(job.data), "episodes/")
        with patch.dict(os.environ, s3.environment(url)):
            yield prefix


def mixing(smoke: bool) -> script.Table:
    job, random, rows = script.prepared("rlds", smoke), np.random.default_rng(0), []
    with on_s3(job) as remote:
        for place, path in (("Local", None), ("S3", remote)):
            data = steps(job, path, "+".join(["train"] * 5))
            reader, episodes = reader_of(data), np.repeat(np.arange(len(data.episode_lengths)), data.episode_lengths)
            uniform = np.mean([len(set(random.choice(episodes, job.batch, replace=False))) for _ in range(1000)])
            for world_size in (1, 8):
                epoch = Epoch(0, 0, True, reader.lanes(True, world_size, budget()))
                deals = [Deal(len(data), 0, job.batch, rank, world_size, "drop") for rank in range(world_size)]
                ids = [RankSchedule(reader, epoch, deal).samples(np.arange(deal.share))[0] for deal in deals]
                mean = np.mean([len(set(batch)) for batch in episodes[np.concatenate(ids)].reshape(-1, job.batch)])
                counts = f"{episodes[-1] + 1:,}", str(world_size), f"{mean:.0f}", f"{uniform:.0f}"
                rows.append([place, *counts, f"{mean / uniform:.0%}"])
    return ["Data", "Episodes", "Ranks", f"Episodes in a batch of {job.batch}", "Uniform shuffle", "Share"], rows


def train(job: Job, path: str | None, split: str, epochs: int, pipe: Connection) -> None:
    """Sends the episodes' count after each epoch."""
    multiprocessing.set_start_method(None, force=True)  # the platform's, as in a user's script
    data = steps(job, path, split)
    with dt.DataLoader(data, job.batch, shuffle=True) as loader:
        for _ in range(epochs):
            for _ in loader:
                pass
            pipe.send(len(data.episode_lengths))


def peaks(place: str, job: Job, path: str | None, smoke: bool) -> script.Table:
    rows = []
    for times, epochs in ((1, 2 if smoke else EPOCHS[place]), (10, 1)):
        pipe, theirs = multiprocessing.Pipe()
        arguments = job, path, "+".join([PART] * times), epochs, theirs
        (process := multiprocessing.get_context("spawn").Process(target=train, args=arguments)).start()
        theirs.close()
        root, found = psutil.Process(process.pid), []
        for _ in range(epochs):
            found.append(resident(root)[0])
            while not pipe.poll():
                found[-1] = max(found[-1], resident(root)[0])
                time.sleep(POLL_SECONDS)
            episodes = pipe.recv()
        process.join()
        halves = max(found[: -(-epochs // 2)]), max(found[epochs // 2 :])
        rows.append([place, f"{episodes:,}", str(epochs), *(f"{size / 1e6:,.0f}" for size in halves)])
    return ["Data", "Episodes", "Epochs", "Peak MB, first half of the epochs", "Second half"], rows


def local_memory(smoke: bool) -> script.Table:
    return peaks("Local", script.prepared("rlds", smoke), None, smoke)


def remote_memory(smoke: bool) -> script.Table:
    with on_s3(job := script.prepared("rlds", smoke)) as path:
        return peaks("S3", job, path, smoke)


def read_capped(job: Job) -> None:
    multiprocessing.set_start_method(None, force=True)
    with dt.DataLoader(dataset(job), job.batch, shuffle=True) as loader:
        assert sum(len(batch[-1]) for batch in loader) == job.data.count


def capped(smoke: bool) -> script.Table:
    """Indexing and one epoch of gzip records, at ten times the cap on inflated copies."""
    rows = []
    for job in (script.prepared(name, smoke) for name in ("gzip-capped", "gzip-capped-arrays")):
        cache, peak = Path(os.environ["DALI_TORCH_CACHE"], job.name), np.zeros(3)
        with job.serving() as (settings, _), patch.dict(os.environ, settings, DALI_TORCH_CACHE=str(cache)):
            (process := multiprocessing.get_context("spawn").Process(target=read_capped, args=(job,))).start()
        while process.is_alive():
            with suppress(OSError, psutil.Error):  # Files and processes come and go.
                sizes = [sum(file.stat().st_size for file in top.rglob("*")) for top in (cache / "indexes", cache)]
                peak = np.maximum(peak, (sizes[1] - sizes[0], sizes[0], resident(psutil.Process(process.pid))[0]))
            time.sleep(POLL_SECONDS)
        assert process.exitcode == 0
        cap = float(settings["DALI_TORCH_INFLATED_CACHE_GB"]) * 1e9
        rows.append([job.name, *(f"{size / 1e6:,.0f}" for size in (cap, *peak))])
    return ["Job", "Cap, MB", "Peak of copies and access points", "Indexes", "Peak memory"], rows


if __name__ == "__main__":
    script.main(__doc__, mixing, local_memory, remote_memory, capped)
