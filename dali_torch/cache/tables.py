"""A store of small values under keys of 16 bytes, shared by threads, processes and runs with no file lock.

`values` only grows: each entry is a checksum and a value. `index` is a hash table of (key, offset, size). A reader
trusts nothing until the checksum, which is seeded by the key, matches. So a race, a kill or damage costs a miss.
"""

from __future__ import annotations

import os
import shutil
import struct
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import xxhash

_SLOT = struct.Struct("<8sQ")  # The start of the key, and `offset << 24 | size`.
_SLOTS = 8
_BUCKET = _SLOTS * _SLOT.size
_BUCKETS = 1 << 19  # Whatever the cap, so that changing it loses nothing. The index is a sparse file.
_MAX_ENTRY = 1 << 24
_KEEP_FREE = 1 << 30  # Bytes of the disk that the store leaves alone.


def _checksum(key: bytes, value: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=int.from_bytes(key[8:], "little"))


class TableStore:
    """Holds about `limit` bytes of values at most. Once full it keeps what it has. Open one in each process."""

    def __init__(self, folder: Path, limit: int, buckets: int = _BUCKETS) -> None:
        self._buckets = buckets
        self._index = self._values = -1
        self.writable = False
        self._room = 0
        self._writing = threading.Lock()  # Threads share the file offset, which says where an entry landed.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._open(folder, os.O_RDWR | os.O_CREAT)
            size = os.fstat(self._values).st_size
            self._room = min(limit, size + shutil.disk_usage(folder).free - _KEEP_FREE)
            self.writable = size < self._room
        except OSError:
            with suppress(OSError):
                self._open(folder, os.O_RDONLY)

    def _open(self, folder: Path, flags: int) -> None:
        for name, extra in (("index", 0), ("values", os.O_APPEND)):
            descriptor = os.open(folder / name, flags | extra, 0o666)
            weakref.finalize(self, os.close, descriptor)
            if hasattr(os, "posix_fadvise"):  # Read-ahead would fill the page cache with the index's holes.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            setattr(self, f"_{name}", descriptor)

    def _bucket(self, key: bytes) -> tuple[int, bytes]:
        at = int.from_bytes(key[8:], "little") % self._buckets * _BUCKET
        return at, os.pread(self._index, _BUCKET, at).ljust(_BUCKET, b"\0")

    def get(self, key: bytes) -> bytes | None:
        if self._values < 0:
            return None
        try:
            bucket = self._bucket(key)[1]
            slot = bucket.find(key[:8])
            if slot % _SLOT.size:
                return None
            offset, size = divmod(_SLOT.unpack_from(bucket, slot)[1], _MAX_ENTRY)
            entry = os.pread(self._values, size, offset)
        except OSError:
            return None
        value = entry[8:]
        return value if entry[:8] == _checksum(key, value) else None

    def put(self, key: bytes, value: bytes) -> None:
        entry = _checksum(key, value) + value
        if not self.writable or len(entry) >= _MAX_ENTRY:
            return
        try:
            self.writable = os.fstat(self._values).st_size + len(entry) <= self._room
            if not self.writable:
                return
            with self._writing:
                os.write(self._values, entry)
                offset = max(os.lseek(self._values, 0, os.SEEK_CUR) - len(entry), 0)
            at, bucket = self._bucket(key)
            tags = [tag for tag, _ in _SLOT.iter_unpack(bucket)]
            slot = next((tags.index(tag) for tag in (key[:8], bytes(8)) if tag in tags), key[0] % _SLOTS)
            os.pwrite(self._index, _SLOT.pack(key[:8], offset * _MAX_ENTRY + len(entry)), at + slot * _SLOT.size)
        except (OSError, struct.error):
            self.writable = False
