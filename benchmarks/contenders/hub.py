"""Hugging Face's `datasets` in torch's DataLoader: converted to Arrow and mapped, or streamed from the Parquet."""

import os
from importlib.metadata import version
from typing import Any

import torch

import tests.clouds  # noqa: F401  (it keeps `datasets` off the network)
from benchmarks.batches import CONVERTED, Run, buffered, shuffle_buffer
from benchmarks.contenders.compose import recipe
from benchmarks.suites.shards import PREFIX, ShardJob

VERSION = f"datasets {version('datasets')}"


def variants(job: ShardJob) -> list[dict[str, Any]]:
    """`shards` is how many it reads at a time to fill its shuffle buffer."""
    return [{"streaming": True, "shards": shards} for shards in (1, 10)] + [{"streaming": False}] * (not job.store)


def build(job: ShardJob, streaming: bool, shards: int = 1) -> Run:
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_OFFLINE="0" if job.store else "1")
    import datasets  # It reads its endpoint when it is imported.

    transform, files = recipe(job), job.files(os.environ[PREFIX] if job.store else None)
    reader = datasets.IterableDataset if streaming else datasets.Dataset
    dataset = reader.from_parquet(files, **{} if streaming else {"cache_dir": str(job.data.path / "arrow")})

    def collate(samples: list[dict[str, Any]]) -> Any:
        return torch.utils.data.default_collate([(transform(s["image"].convert("RGB")), s["label"]) for s in samples])

    if streaming:
        dataset = dataset.shuffle(buffer_size=shuffle_buffer(job), max_buffer_input_shards=shards)
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": collate}
    loader = torch.utils.data.DataLoader(dataset, job.batch, shuffle=not streaming, **options)
    return Run(loader, [buffered(shuffle_buffer(job)) if streaming else CONVERTED])
