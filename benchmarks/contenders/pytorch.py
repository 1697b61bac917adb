"""torch's DataLoader, on torchvision's datasets or the `tfrecord` package's reader."""

import io
from collections.abc import Iterator
from importlib.metadata import version
from itertools import cycle
from typing import Any
from unittest import mock

import tfrecord
import torch
import torchvision
from PIL import Image

from benchmarks.batches import NO_CRC, Run, buffered, shuffle_buffer
from benchmarks.contenders.compose import recipe
from benchmarks.jobs import Job

VERSION = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "pillow", "tfrecord"))


class Records(torch.utils.data.IterableDataset):
    """Endless, with the files dealt to the workers."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        job, worker = self.job, torch.utils.data.get_worker_info()
        kinds = {field.key: field.kind for field in job.data.fields}
        files = cycle(job.data.records[worker.id :: worker.num_workers])
        examples = (example for file in files for example in tfrecord.tfrecord_loader(file, None, kinds))
        if job.shuffle:
            examples = tfrecord.shuffle_iterator(examples, shuffle_buffer(job))
        if not job.recipe:
            return (tuple(example[key] for key in kinds) for example in examples)
        transform = recipe(job)
        pictures = ((Image.open(io.BytesIO(e["image"])).convert("RGB"), e["label"]) for e in examples)
        return ((*(transform(picture) for _ in range(job.views)), label) for picture, label in pictures)


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"workers": 2}]


def build(job: Job, workers: int) -> Run:
    options = {"batch_size": job.batch, "num_workers": workers, "persistent_workers": True}
    if job.source == "cifar":
        with mock.patch("torchvision.datasets.cifar.check_integrity"):  # the archive is a look-alike
            dataset = torchvision.datasets.CIFAR10(job.data.path, transform=recipe(job))
    elif job.source == "folder":
        dataset = torchvision.datasets.ImageFolder(job.data.path / "folder", recipe(job))
    else:
        notes = [NO_CRC] + [buffered(shuffle_buffer(job))] * job.shuffle
        return Run(torch.utils.data.DataLoader(Records(job), **options), notes)
    return Run(torch.utils.data.DataLoader(dataset, shuffle=True, **options))
