"""What a path on the command line stands for: record files, or a folder of pictures."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from dali_torch.cli.output import inside
from dali_torch.sources.tfrecord.pairing import find_data
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File, file_at
from dali_torch.storage.paths import Finder
from dali_torch.storage.stores import is_remote, to_uri


@dataclass(frozen=True)
class Pictures:
    """An image folder, with torchvision's numbering of its classes."""

    root: str
    classes: list[str]
    files: list[File]
    labels: list[int]


def find_pictures(folder: str) -> Pictures:
    from dali_torch.datasets.folder import ImageFolder

    dataset = ImageFolder(root := inside(to_uri(folder), ""))
    # A broken link gets a stand-in, so that it is reported with the other bad pictures.
    files = [
        File(str(path), *path.stamp) if is_remote(path) else file_at(path) or File(path, 1, "")
        for path, _ in dataset.samples
    ]
    return Pictures(root, dataset.classes, files, dataset.targets)


def find_source(finder: Finder, paths: list[str], split: str | None) -> list[File] | Pictures:
    """A folder with no record files directly in it may be an image folder."""
    try:
        return list(dict.fromkeys(find_data(finder, paths, split)))
    except NotFound:
        uri = to_uri(paths[0])
        if len(paths) == 1 and split is None and (is_remote(uri) or os.path.isdir(uri)):
            with suppress(NotFound):
                return find_pictures(uri)
        raise


def total_size(files: list[File]) -> int:
    return sum(file.size for file in files)
