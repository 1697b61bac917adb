"""Indexes that we build, and inflated copies of compressed files, kept in the cache for every rank and later runs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import xxhash

from dali_torch.cache.root import cache_root
from dali_torch.errors import DataError
from dali_torch.formats.compression import inflate
from dali_torch.formats.container import SNIFF_SIZE, Container
from dali_torch.native.jit import I64
from dali_torch.storage.disk import save, stamp_of, write_atomically
from dali_torch.storage.files import File, file_at

FREE_RESERVE = 256 << 20  # Inflating stops before it leaves less than this on the disk.
_CHECK_EVERY = 64 << 20
_MAGIC = b"DTINDEX1"  # Its last byte is the version.

# The plain bytes to read, and their record boundaries.
Indexed = tuple[File, I64]


def is_compressed(file: File, container: Container) -> bool:
    return container.is_compressed(file.read(0, min(file.size, SNIFF_SIZE)), file.uri)


def load(file: File, container: Container) -> Indexed | None:
    """What the cache has for this version of the file, if it is sound."""
    # An inflated copy's index is keyed by the copy, so a copy that was altered has none, and is made again.
    with suppress(OSError, DataError):
        plain = file_at(str(_path("inflated", file, container))) or file
        offsets = unpack_index(_path("indexes", plain, container).read_bytes(), _key(plain, container), plain.size)
        return None if offsets is None else (plain, offsets)
    return None


def try_build(file: File, container: Container, chunks: Callable[[File], Iterable[bytes]]) -> Indexed | None:
    """Index a file, and inflate it if need be. None while another thread or process is doing so."""
    with ExitStack() as stack:
        lock = _path("indexes", file, container).with_suffix(".lock")
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            return None
        except (OSError, NotImplementedError):
            pass  # Without a lock, work may be repeated but is still right.
        if found := load(file, container):
            return found
        if is_compressed(file, container):
            plain, offsets = _inflate(file, container, chunks(file))
        else:
            plain, offsets = file, container.scan(chunks(file), file.uri)
        with suppress(OSError):
            save(_path("indexes", plain, container), pack_index(offsets, _key(plain, container)))
        return plain, offsets


def _inflate(file: File, container: Container, chunks: Iterable[bytes]) -> Indexed:
    path = _path("inflated", file, container)
    try:
        with write_atomically(path) as partial, partial.open("wb") as copy:
            offsets = container.scan(_copied(inflate(chunks, file.uri), copy), file.uri)
        return File(str(path), *stamp_of(path.stat())), offsets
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


def pack_index(bounds: I64, key: bytes) -> bytes:
    """The magic, an XXH3-64 of `key` and of the rest, then the boundaries as little-endian int64."""
    body = bounds.astype("<i8", copy=False).tobytes()
    return _MAGIC + _checksum(body, key) + body


def unpack_index(data: bytes, key: bytes, data_size: int) -> I64 | None:
    """What `pack_index` was given. None if `data` is damaged, of another version or for another file."""
    body = memoryview(data)[16:]
    if data[:16] != _MAGIC + _checksum(body, key) or len(body) % 8:
        return None
    bounds = np.frombuffer(body, "<i8").astype(np.int64)
    rising = len(bounds) > 0 and bounds[0] == 0 and (bounds[1:] > bounds[:-1]).all()
    return bounds if rising and bounds[-1] == data_size else None


def _checksum(body: bytes | memoryview, key: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(key))


def _key(file: File, container: Container) -> bytes:
    return os.fsencode(f"{file.uri}\0{file.size}\0{file.version}\0{container.suffix}")


def _path(folder: str, file: File, container: Container) -> Path:
    suffix = ".index" if folder == "indexes" else container.suffix
    return cache_root().absolute() / folder / (xxhash.xxh3_128_hexdigest(_key(file, container)) + suffix)
