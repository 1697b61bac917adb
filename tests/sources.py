"""Small datasets of every kind, whose labels number their samples, and ways to compare what loaders give."""

import gzip
import io

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_flatten
from torchvision import transforms as T

import dali_torch as dt
from tests.cifar import random_split, write_archive
from tests.records import example, write_records

AUGMENT = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])


def jpeg(seed, size=(40, 48)):
    stream = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(stream, "JPEG")
    return stream.getvalue()


def numbers(folder, count, first=0, **options):
    """Batches are tensors of the numbers from `first` on."""
    path = write_records(folder / f"numbers-{first}", [example(id=first + number) for number in range(count)])
    return dt.TFRecordDataset(path, features=dt.Int64("id"), **options)


def picture_files(folder, count, first=0, bad=()):
    payloads = [example(id=n, image=jpeg(n)[: 700 if n in bad else None]) for n in range(first, first + count)]
    return [
        write_records(folder / f"pictures-{first}" / "a", payloads[:7]),
        write_records(folder / f"pictures-{first}" / "b", payloads[7:]),
    ]


def open_pictures(path, transform=AUGMENT, **options):
    return dt.TFRecordDataset(path, features=(dt.Image("image", transform), dt.Int64("id")), **options)


def pictures(folder, count, first=0, bad=(), **options):
    return open_pictures(picture_files(folder, count, first, bad), **options)


def compressed(folder, count):
    paths = picture_files(folder, count)
    for path in paths:
        path.write_bytes(gzip.compress(path.read_bytes()))
    return open_pictures(paths)


def image_folder(folder, count, transform=AUGMENT, **options):
    for number in range(count):
        (folder / "folder" / f"{number:03}").mkdir(parents=True)
        (folder / "folder" / f"{number:03}" / "picture.jpg").write_bytes(jpeg(number))
    return dt.ImageFolder(folder / "folder", transform, **options)


def cifar(folder, count, transform=AUGMENT):
    write_archive(folder / "cifar", "CIFAR100", (random_split("CIFAR100", count)[0], list(range(count))))
    return dt.CIFAR100(folder / "cifar", transform=transform, download=False, verify=False)


def labels(batches):
    """The labels of some batches, in one list."""
    return [label for batch in batches for label in (batch if torch.is_tensor(batch) else batch[1]).tolist()]


def assert_same(actual, expected):
    (leaves, structure), (expected_leaves, expected_structure) = tree_flatten(actual), tree_flatten(expected)
    assert structure == expected_structure
    torch.testing.assert_close(leaves, expected_leaves, rtol=0, atol=0)


def flip_bit(path, byte, bit=0):
    content = bytearray(path.read_bytes())
    content[byte] ^= 1 << bit
    path.write_bytes(content)
