"""Indexes that we build, and inflated copies of compressed files, kept in the cache for every rank and later runs."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from dali_torch.cache.root import cache_root
from dali_torch.errors import DataError
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.formats.tfrecord.index import pack_index, unpack_index
from dali_torch.native.jit import I64
from dali_torch.storage.disk import stamp_of, write_atomically
from dali_torch.storage.files import File

FREE_RESERVE = 256 << 20  # Inflating stops before it leaves less than this on the disk.
_CHECK_EVERY = 64 << 20

# The plain bytes to read, and their record boundaries.
Indexed = tuple[File, I64]


def is_compressed(file: File) -> bool:
    return tfrecord.is_compressed(file.read(0, min(file.size, tfrecord.SNIFF_SIZE)), file.uri)


def load(file: File) -> Indexed | None:
    """What the cache has for this version of the file, if it is sound."""
    # An inflated copy's index is keyed by the copy, so a copy that was altered has none, and is made again.
    plain = file
    with suppress(OSError):
        plain = _as_file(_path("inflated", file, ".tfrecord"))
    try:
        offsets = unpack_index(_path("indexes", plain, ".index").read_bytes(), _key(plain), plain.size)
    except OSError:
        return None
    return None if offsets is None else (plain, offsets)


def try_build(file: File, chunks: Callable[[File], Iterable[bytes]]) -> Indexed | None:
    """Index a file, and inflate it if need be. None while another thread or process is doing so."""
    with ExitStack() as stack:
        lock = _path("indexes", file, ".lock")
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            return None
        except (OSError, NotImplementedError):
            pass  # Without a lock, work may be repeated but is still right.
        if found := load(file):
            return found
        if is_compressed(file):
            plain, offsets = _inflate(file, chunks(file))
        else:
            plain, offsets = file, tfrecord.scan(chunks(file), file.uri)
        with suppress(OSError), write_atomically(_path("indexes", plain, ".index")) as saved:
            saved.write_bytes(pack_index(offsets, _key(plain)))
        return plain, offsets


def _inflate(file: File, chunks: Iterable[bytes]) -> Indexed:
    path = _path("inflated", file, ".tfrecord")
    try:
        with write_atomically(path) as partial, partial.open("wb") as copy:
            offsets = tfrecord.scan(_copied(tfrecord.inflate(chunks, file.uri), copy), file.uri)
        return _as_file(path), offsets
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"it is compressed, and its inflated copy cannot be written in {path.parent} ({error.strerror or error}). "
            "Set DALI_TORCH_CACHE to a writable folder with room.",
            file.uri,
        ) from error


def _copied(chunks: Iterable[bytes], copy: BinaryIO) -> Iterator[bytes]:
    unchecked = 0
    for chunk in chunks:
        yield chunk  # First, so that junk is refused before it is written.
        unchecked += copy.write(chunk)
        if unchecked >= _CHECK_EVERY:
            unchecked = 0
            if shutil.disk_usage(copy.name).free < FREE_RESERVE:
                raise OSError("the disk is nearly full")


def _key(file: File) -> bytes:
    return os.fsencode(f"{file.uri}\0{file.size}\0{file.version}")


def _path(folder: str, file: File, suffix: str) -> Path:
    return cache_root().absolute() / folder / (hashlib.sha256(_key(file)).hexdigest()[:32] + suffix)


def _as_file(path: Path) -> File:
    return File(str(path), *stamp_of(path.stat()))
