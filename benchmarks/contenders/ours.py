"""dali_torch, through its public API and with its default settings."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
import torchvision

import dali_torch as dt
import dali_torch.images.routing
from benchmarks.batches import Batch, Run
from benchmarks.contenders.compose import recipe
from benchmarks.jobs import LABEL, Field, Job
from dali_torch import DataLoader, TFRecordDataset  # the package is lazy, and no clock may cover an import

VERSION = f"dali_torch on torch {torch.__version__} and numba {version('numba')}"


def variants(job: Job) -> list[dict[str, Any]]:
    return [{}]


def feature(field: Field) -> Any:
    kind = {"int": dt.Int64, "float": dt.Float32, "byte": dt.Bytes}[field.kind]
    if field.sequence:
        return kind(field.key, sequence=True)
    return kind(field.key, shape=(None,) if field.ragged else field.shape)


def dataset(job: Job, local: bool = False, **options: Any) -> Any:
    data = job.data
    if job.source == "cifar":
        return dt.CIFAR10(data.path, transform=recipe(job), download=False, verify=False, **options)
    if job.source == "folder":
        return dt.ImageFolder(data.path / "folder", transform=recipe(job), **options)
    if job.recipe:
        features = (*(dt.Image("image", transform=recipe(job)) for _ in range(job.views)), feature(LABEL))
    else:
        features = tuple(map(feature, data.fields))
    if job.source == "mix":
        halves = [TFRecordDataset(data.records[half::2], features=features) for half in range(2)]
        return dt.Mix(halves, weights=[0.5, 0.5], epoch_size=data.count, **options)
    files = data.s3_records if job.source == "s3" and not local else data.records
    return TFRecordDataset(files, features=features, **options)


def through_dali_iterator(loader: Any, job: Job) -> Iterator[Batch]:
    keys = [field.key for field in job.data.fields]
    iterator = dt.DALIGenericIterator(loader, keys, auto_reset=True)
    while True:
        for (batch,) in iterator:
            yield [batch[key] for key in keys]


def build(job: Job, interface: str = "own", local: bool = False) -> Run:
    if interface == "torch":
        shuffled = dataset(job, shuffle=job.shuffle)
        workers = {} if job.source == "cifar" else {"num_workers": 2, "persistent_workers": True}
        loader = torch.utils.data.DataLoader(shuffled, job.batch, **workers)
    elif interface in ("list", "adopted"):
        folder = torchvision.datasets.ImageFolder(job.data.path / "folder", recipe(job))
        listed = dt.ImageList([path for path, _ in folder.samples], folder.targets, folder.transform)
        loader = DataLoader(listed if interface == "list" else dt.from_dataset(folder), job.batch, job.shuffle)
    else:
        loader = DataLoader(dataset(job, local), batch_size=job.batch, shuffle=job.shuffle)
    if interface == "dali":
        loader = through_dali_iterator(loader, job)
    return Run(loader, fills_cache=job.data.gzip or job.data.pictures not in (None, "cifar"))
