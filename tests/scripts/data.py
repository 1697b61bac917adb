"""Tiny datasets whose samples show their numbers, and ways to read what a loader gave."""

import multiprocessing

import numpy as np
import PIL.Image
import pytest
from torchvision import transforms as T

import dali_torch as dt
from tests.cifar import write_archive
from tests.records import example, write_records
from tests.sources import jpeg

SIZE = 40
AUGMENT = T.Compose([T.RandomCrop(8), T.RandomHorizontalFlip(), T.PILToTensor()])

needs_fork = pytest.mark.skipif(
    multiprocessing.get_all_start_methods()[0] != "fork", reason="only forked workers get lambdas and changed globals"
)


def write_data(root):
    """Picture `n` of "folder" and "cifar" has red `n` and label `n // 10`. Record `n` has the id `n`."""
    pictures = np.random.default_rng(0).integers(0, 256, (SIZE, 32, 32, 3), np.uint8)
    for number, picture in enumerate(pictures):
        picture[..., 0] = number
        for name in ("folder", "jpegs"):
            (root / name / f"class{number // 10}").mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(picture).save(root / "folder" / f"class{number // 10}" / f"{number:02}.png")
        (root / "jpegs" / f"class{number // 10}" / f"{number:02}.jpg").write_bytes(jpeg(number))
    write_archive(root / "cifar", "CIFAR100", (pictures, [number // 10 for number in range(SIZE)]))
    records = [example(id=number, image=jpeg(number), other=jpeg(number + 1)) for number in range(SIZE)]
    write_records(root / "all.tfrecord", records)
    write_records(root / "half0.tfrecord", records[: SIZE // 2])
    write_records(root / "half1.tfrecord", records[SIZE // 2 :])
    return root


def folder(root, transform=AUGMENT, **options):
    return dt.ImageFolder(root / "folder", transform, **options)


def cifar(root, transform=AUGMENT, kind=dt.CIFAR100, **options):
    return kind(root / "cifar", transform=transform, download=False, verify=False, **options)


def records(root, name="all", **options):
    """A batch is a tensor of ids."""
    return dt.TFRecordDataset(root / f"{name}.tfrecord", features=dt.Int64("id"), **options)


def numbers(batches):
    """The numbers of the samples, in one list."""
    columns = (batch[0][:, 0, 0, 0] if isinstance(batch, tuple | list) else batch for batch in batches)
    return [number for column in columns for number in column.tolist()]


def labels(batches):
    return [label for batch in batches for label in batch[1].tolist()]


class WithIndex(dt.ImageFolder):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)
