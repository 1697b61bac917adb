"""The list of a block cache's entries and their total size, which all its writers share under a lock.

The file is a header and then a row for each entry, each with a checksum. It only restates the names of the entries'
files, so when it is missing or damaged it is written again from them.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

_HEADER = struct.Struct("<QQQ")  # rows, bytes used, and the next row to offer for eviction
_ROW = struct.Struct("<16sQ")
_SLOT = 32  # a header or a row, and its checksum
_OVERHEAD = 4096  # an entry's checksum and row, and the unused end of its last disk block
_PATIENCE_SECONDS = 5
_stuck: set[Path] = set()  # ledgers that this process has waited for in vain


class Entry(NamedTuple):
    key: bytes
    size: int

    @property
    def cost(self) -> int:
        return self.size + _OVERHEAD


class Ledger:
    """Valid only inside `locked`. Its rows are offered for eviction in turn, round and round."""

    def __init__(self, descriptor: int, scan: Callable[[], Iterable[Entry]]) -> None:
        self._descriptor, self._scan = descriptor, scan
        self.rows, self.used, self._next_row = self._read(0, _HEADER) or self._rebuild()

    @classmethod
    @contextmanager
    def locked(cls, path: Path, scan: Callable[[], Iterable[Entry]]) -> Iterator[Ledger]:
        """`scan` gives the entries that are on disk. The lock is on a new descriptor, so it also excludes threads."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(descriptor, path)
            try:
                yield cls(descriptor, scan)
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        finally:
            os.close(descriptor)

    def add(self, entry: Entry) -> None:
        self._write(1 + self.rows, _with_checksum(_ROW.pack(*entry)))
        self.rows, self.used = self.rows + 1, self.used + entry.cost
        self._save()

    def offer(self, evict: Callable[[Entry], bool]) -> None:
        """Offer the next entry to `evict`, and strike it out if that says it is gone. There must be one."""
        self._next_row %= self.rows
        row, last = self._read(1 + self._next_row, _ROW), self._read(self.rows, _ROW)
        if row is None or last is None:
            self._rebuild()
            return
        if evict(Entry(*row)):
            self._write(0, bytes(_SLOT))  # the next two writes are not atomic: a kill between them forces a rebuild
            self._write(1 + self._next_row, _with_checksum(_ROW.pack(*last)))
            self.rows, self.used = self.rows - 1, self.used - Entry(*row).cost
        self._next_row += 1
        self._save()

    def _rebuild(self) -> tuple[int, int, int]:
        self._write(0, bytes(_SLOT))  # on a full disk this fails before the scan
        entries = list(self._scan())
        self._write(1, b"".join(_with_checksum(_ROW.pack(*entry)) for entry in entries))
        self.rows, self.used, self._next_row = len(entries), sum(entry.cost for entry in entries), 0
        self._save()
        return self.rows, self.used, self._next_row

    def _save(self) -> None:
        self._write(0, _with_checksum(_HEADER.pack(self.rows, self.used, self._next_row)))

    def _read(self, slot: int, layout: struct.Struct) -> tuple[Any, ...] | None:
        data = os.pread(self._descriptor, _SLOT, slot * _SLOT)
        return layout.unpack_from(data) if data == _with_checksum(data[: layout.size]) else None

    def _write(self, slot: int, data: bytes) -> None:
        write_all(self._descriptor, memoryview(data), slot * _SLOT)


def _lock(descriptor: int, path: Path) -> None:
    """A holder that was stopped, or whose node died, may never let go. It is waited for once."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if path in _stuck or time.monotonic() > deadline:
                _stuck.add(path)
                raise OSError(errno.EAGAIN, "another process keeps it locked") from None
            time.sleep(0.002)
        else:
            _stuck.discard(path)
            return


def write_all(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def _with_checksum(data: bytes) -> bytes:
    return data + xxhash.xxh3_64_digest(data)
