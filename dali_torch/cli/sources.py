"""What a path on the command line stands for: TFRecords, tar shards, Parquet files or a folder of pictures."""

from __future__ import annotations

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from dali_torch.cli.output import inside
from dali_torch.errors import DataError
from dali_torch.sources.parquet.layout import find_parquet, is_parquet_name
from dali_torch.sources.tfrecord.pairing import find_data
from dali_torch.sources.webdataset.shards import is_tar_name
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


@dataclass(frozen=True)
class Tars:
    files: list[File]


@dataclass(frozen=True)
class Tables:
    files: list[File]


Source = list[File] | Tars | Tables | Pictures  # A plain list holds TFRecords.


def find_pictures(folder: str) -> Pictures:
    from dali_torch.datasets.folder import ImageFolder

    dataset = ImageFolder(root := inside(to_uri(folder), ""))
    # A broken link gets a stand-in, so that it is reported with the other bad pictures.
    files = [
        File(str(path), *path.stamp) if is_remote(path) else file_at(path) or File(path, 1, "")
        for path, _ in dataset.samples
    ]
    return Pictures(root, dataset.classes, files, dataset.targets)


def find_source(finder: Finder, paths: list[str], split: str | None, name: str | None = None) -> Source:
    """Names tell the format, else the first file's start. A folder with no data directly in it has other layouts."""
    try:
        return _find_source(finder, paths, split, name)
    except DataError as error:
        cause = re.sub(r"\b(split|name)=(?!\w)", r"--\1", error.cause).partition(" Or give the files, and take")[0]
        raise type(error)(cause, error.file, error.record) from None


def _find_source(finder: Finder, paths: list[str], split: str | None, name: str | None) -> Source:
    try:
        found = [find_data(finder, path, split) for path in paths] if name is None else None
    except NotFound:
        if len(paths) > 1 or not finder.is_folder(paths[0]):
            raise
        on_hub = finder.get(inside(to_uri(paths[0]), "README.md")) and _has_parquet(finder, paths[0])
        if split is None and not on_hub:
            with suppress(NotFound):
                return find_pictures(paths[0])
        if not on_hub and not _has_parquet(finder, paths[0]):
            raise
        found = None
    if found is None:
        return Tables(find_parquet(finder, paths, split, name).files)
    files = list(dict.fromkeys(chain(*found)))
    for kind, is_named in ((Tars, is_tar_name), (Tables, is_parquet_name)):
        if any(is_named(file.name) for file in files):
            # A folder's other files describe the data. One that is named on its own is data, whatever its name.
            chosen = ([file for file in own if is_named(file.name)] or own for own in found)
            return kind(list(dict.fromkeys(chain(*chosen))))
    head = _head(files[0]) if files else b""
    return Tars(files) if head[257:262] == b"ustar" else Tables(files) if head[:4] == b"PAR1" else files


def _has_parquet(finder: Finder, folder: str) -> bool:
    with suppress(NotFound):
        return bool(finder.find(inside(to_uri(folder), "**/*"), is_parquet_name))
    return False


def _head(file: File) -> bytes:
    """Inflated if need be. Whatever is wrong with the file is reported when it is read."""
    with suppress(DataError, zlib.error):
        head = file.read(0, min(file.size, 4096))
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, 512) if head[:3] == b"\x1f\x8b\x08" else head
    return b""


def files_of(source: Source) -> list[File]:
    return source if isinstance(source, list) else source.files


def total_size(files: list[File]) -> int:
    return sum(file.size for file in files)
