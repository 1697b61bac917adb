"""FFCV, on its own file format, into which the pictures are first re-encoded at their full size."""

import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ffcv import fields, transforms
from ffcv.fields import decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

from benchmarks.batches import CHANNELS_LAST, CONVERTED, NO_CRC, Batch, Run
from benchmarks.jobs import MEAN, STD, Data, Job

VERSION = f"ffcv {version('ffcv')}"
REPEATS = 50  # it allocates its batches anew each epoch, which would weigh too much in epochs as short as these
CHANGES = {"png": "decodes lossy JPEG in place of PNG", "progressive": "decodes baseline JPEG in place of progressive"}


def converted(data: Data) -> Path:
    return data.path / "pictures.beton"


def quality(data: Data) -> int:
    """Its default, unless the originals have less, when that would only give it more bytes to decode."""
    return 75 if data.pictures == "4:2:0" else 90


def prepare(job: Job) -> None:
    data, partial = job.data, job.data.path / "partial.beton"
    if not converted(data).exists():
        columns = {"image": fields.RGBImageField("jpg", jpeg_quality=quality(data)), "label": fields.IntField()}
        DatasetWriter(str(partial), columns, num_workers=2).from_indexed_dataset(ImageFolder(data.path / "folder"))
        partial.rename(converted(data))
        os.sync()  # else the write-back would run beside a measurement


def endless(loader: Loader) -> Iterator[Batch]:
    while True:
        yield from loader


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"workers": 2}]


def build(job: Job, workers: int) -> Run:
    size = (job.size, job.size)
    if job.recipe == "train":
        crop = [decoders.RandomResizedCropRGBImageDecoder(size), transforms.RandomHorizontalFlip()]
    else:
        crop = [decoders.CenterCropRGBImageDecoder(size, job.size / job.short_side)]
    normalise = transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
    loader = Loader(
        str(converted(job.data)),
        batch_size=job.batch,
        num_workers=workers,
        order=OrderOption.RANDOM if job.shuffle else OrderOption.SEQUENTIAL,
        indices=np.tile(np.arange(job.data.count), REPEATS),
        pipelines={"image": [*crop, normalise], "label": [decoders.IntDecoder()]},
    )
    notes = [f"{CONVERTED} (re-encoded at quality {quality(job.data)}, 4:2:0)", "area resize", NO_CRC, CHANNELS_LAST]
    if job.data.pictures in CHANGES:
        notes.insert(1, CHANGES[job.data.pictures])
    return Run(endless(loader), notes + ["compiles in its first epoch"] * (job.start != "steady"))
