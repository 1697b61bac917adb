"""What a path on the command line stands for: TFRecords, tar shards, Parquet files or a folder of pictures."""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import dataclass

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
        files = list(dict.fromkeys(find_data(finder, paths, split))) if name is None else None
    except NotFound:
        if len(paths) > 1 or not finder.is_folder(paths[0]):
            raise
        on_hub = finder.get(inside(to_uri(paths[0]), "README.md")) and _has_parquet(finder, paths[0])
        if split is None and not on_hub:
            with suppress(NotFound):
                return find_pictures(paths[0])
        if not on_hub and not _has_parquet(finder, paths[0]):
            raise
        files = None
    if files is None:
        return Tables(find_parquet(finder, paths, split, name).files)
    for kind, is_named in ((Tars, is_tar_name), (Tables, is_parquet_name)):
        if named := [file for file in files if is_named(file.name)]:
            return kind(named)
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
