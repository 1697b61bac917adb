"""Datasets with the attributes of torchvision's `DatasetFolder`, and its listing for remote folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torchvision
from torchvision.datasets.folder import default_loader, pil_loader

from dali_torch.sources.files import FileList, FileReader, FrozenFileList, RemotePath
from dali_torch.sources.labels import Labels, Memo
from dali_torch.sources.loaders import lazy_loader
from dali_torch.storage.files import File
from dali_torch.storage.readahead import FETCH_THREADS
from dali_torch.storage.stores import store_of, to_uri

FolderMemo = Memo[tuple[FrozenFileList, Labels]]


class _Field(Sequence[Any]):
    """One item of each row."""

    def __init__(self, rows: Sequence[Any], place: int) -> None:
        self._rows, self._place = rows, place

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index][self._place]


def frozen_samples(folder: Any, memo: FolderMemo, glance: bool = False) -> tuple[FrozenFileList, Labels]:
    def freeze(samples: list[Any]) -> tuple[FrozenFileList, Labels]:
        paths = [row[0] if isinstance(row[0], str) else os.fsdecode(row[0]) for row in samples]
        return FrozenFileList(paths, os.fspath(getattr(folder, "root", None) or "")), Labels.copied(
            [row[1] for row in samples]
        )

    return memo.get(folder.samples, freeze, glance)


def folder_reader(folder: Any, memo: FolderMemo, replaces: bool, frozen: bool) -> FileReader:
    live = FileList(_Field(folder.samples, 0)), Labels(_Field(folder.samples, 1))
    files, labels = frozen_samples(folder, memo) if frozen else live
    usual = folder.loader in (pil_loader, lazy_loader) or (
        folder.loader is default_loader and torchvision.get_image_backend() == "PIL"
    )
    return FileReader(files, labels, folder, None if usual else folder.loader, replaces)


def _children(folder: str) -> tuple[list[File], list[str]]:
    pages = list(store_of(folder).list(f"{folder}/", ""))
    files = [File(f"{folder}/{name}", *stamp) for page in pages for name, stamp in page.files.items() if stamp]
    return files, sorted({name for page in pages for name in page.folders})


def _walk(folder: str) -> Iterator[tuple[str, list[File]]]:
    files, folders = _children(folder)
    yield folder, sorted(files, key=lambda file: file.uri)
    for name in folders:
        yield from _walk(f"{folder}/{name}")


def remote_classes(root: str) -> list[str]:
    return _children(to_uri(root).removesuffix("/"))[1]


def remote_samples(root: str, classes: dict[str, int], keep: Callable[[str], bool]) -> list[tuple[str, int]]:
    """In the order that torchvision would list a local copy in."""

    def of_class(name: str) -> list[tuple[str, int]]:
        folders = sorted(_walk(f"{to_uri(root).removesuffix('/')}/{name}"), key=lambda folder: folder[0])
        return [(RemotePath.of(file), classes[name]) for _, files in folders for file in files if keep(file.uri)]

    with ThreadPoolExecutor(FETCH_THREADS) as pool:
        return [sample for samples in pool.map(of_class, sorted(classes)) for sample in samples]
