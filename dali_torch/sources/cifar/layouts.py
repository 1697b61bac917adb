"""Which files make up each version of CIFAR, and how to read a split from a folder or an archive of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torchvision

from dali_torch.errors import DataError
from dali_torch.formats import cifar, tar
from dali_torch.storage.download import md5_of

SIZE_LIMIT = 2 << 30
"""Of an archive, packed or unpacked. The official ones hold under 200 MB."""


@dataclass(frozen=True, eq=False)
class Cifar:
    """One split: `data` is uint8 `[N, 32, 32, 3]` and belongs to the caller; `source` is where it was read."""

    data: np.ndarray
    targets: list[int]
    classes: list[str]
    source: str


@dataclass(frozen=True)
class CifarLayout:
    """One version of one data set. `md5s` has the archive's and each file's, or is empty."""

    folder: str
    archive: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    meta: str
    md5s: Mapping[str, str]
    parse_batch: Callable[[bytes, str, int], tuple[np.ndarray, list[int]]]
    parse_classes: Callable[[bytes, str], list[str]]

    def batches(self, train: bool) -> tuple[str, ...]:
        return self.train if train else self.test

    def files(self, train: bool | None = None) -> tuple[str, ...]:
        """The files that one split needs, or both."""
        return (*(self.train + self.test if train is None else self.batches(train)), self.meta)


@dataclass(frozen=True)
class Files:
    """The contents of some of a layout's files, by name."""

    layout: CifarLayout
    contents: Mapping[str, bytes]
    source: str

    def parse(self, train: bool, verify: bool) -> Cifar:
        layout, source = self.layout, self.source
        if verify and layout.md5s:
            for name in layout.files(train):
                if (found := md5_of(self.contents[name])) != layout.md5s[name]:
                    raise DataError(
                        f"its md5 is {found}, not {layout.md5s[name]}. "
                        "Copy or download it again, or pass verify=False if it is other data in the same layout.",
                        f"{source}/{name}",
                    )
        classes = layout.parse_classes(self.contents[layout.meta], f"{source}/{layout.meta}")
        batches = [layout.parse_batch(self.contents[n], f"{source}/{n}", len(classes)) for n in layout.batches(train)]
        data = cifar.interleave([pictures for pictures, _ in batches])
        return Cifar(data, [label for _, labels in batches for label in labels], classes, self.source)

    def check(self, verify: bool) -> Files:
        """These files, if both splits can be read from them."""
        for train in (True, False):
            self.parse(train, verify)
        return self


def torchvision_class(name: str) -> type[torchvision.datasets.CIFAR10]:
    if name not in ("CIFAR10", "CIFAR100"):
        raise ValueError(f"The name is {name!r}. It must be 'CIFAR10' or 'CIFAR100'.")
    return getattr(torchvision.datasets, name)


def python_layout(name: str) -> CifarLayout:
    known = torchvision_class(name)
    train, test, meta = dict(known.train_list), dict(known.test_list), known.meta
    return CifarLayout(
        folder=known.base_folder,
        archive=known.filename,
        train=tuple(train),
        test=tuple(test),
        meta=meta["filename"],
        md5s={**train, **test, meta["filename"]: meta["md5"], known.filename: known.tgz_md5},
        parse_batch=cifar.parse_python_batch,
        parse_classes=partial(cifar.parse_python_classes, key=meta["key"]),
    )


def binary_layout(name: str) -> CifarLayout:
    python = python_layout(name)
    folder, meta, label_bytes = {
        "CIFAR10": ("cifar-10-batches-bin", "batches.meta.txt", 1),
        "CIFAR100": ("cifar-100-binary", "fine_label_names.txt", 2),
    }[name]
    return CifarLayout(
        folder=folder,
        archive=python.archive.replace("python", "binary"),
        train=tuple(f"{file}.bin" for file in python.train),
        test=tuple(f"{file}.bin" for file in python.test),
        meta=meta,
        md5s={},
        parse_batch=partial(cifar.parse_binary_batch, label_bytes=label_bytes),
        parse_classes=cifar.parse_binary_classes,
    )


def read_path(path: Path, layouts: Sequence[CifarLayout], train: bool | None) -> Files | None:
    """One split's files, or both's, from an archive or an unpacked folder. None if they are not all there."""
    try:
        if os.path.isfile(path):
            with path.open("rb") as stream:
                return read_archive(stream, str(path), layouts, train)
        for layout in layouts:
            if all(os.path.isfile(path / name) for name in layout.files(train)):
                return Files(layout, {name: (path / name).read_bytes() for name in layout.files(train)}, str(path))
    except OSError as error:
        raise DataError(f"it cannot be read ({error}). Check its permissions and its disk.", str(path)) from error
    return None


def read_archive(stream: BinaryIO, source: str, layouts: Sequence[CifarLayout], train: bool | None) -> Files:
    wanted = {name for layout in layouts for name in layout.files(train)}
    contents = tar.read_members(stream, source, wanted, SIZE_LIMIT)
    absent = [[name for name in layout.files(train) if name not in contents] for layout in layouts]
    if [] in absent:
        return Files(layouts[absent.index([])], contents, source)
    expected = " or ".join(layout.archive for layout in layouts)
    nearest = min(absent, key=len)
    raise DataError(f"it does not hold {', '.join(nearest)}. Use {expected}.", source)
