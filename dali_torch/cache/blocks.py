"""Fetched byte ranges, kept on local disk for other epochs, ranks and runs.

An entry is one file: the bytes, then their checksum. It is counted in the ledger before it is created, and is then
written in place. All writers of an entry write the same bytes, so readers need no lock, and a killed writer leaves
only a counted entry with a wrong checksum, which its next reader repairs.
"""

from __future__ import annotations

import functools
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from dali_torch.cache.ledger import Entry, Ledger, write_all
from dali_torch.environment import positive_number
from dali_torch.storage.files import File

DEFAULT_LIMIT_GB = 256
# Left free for checkpoints and logs: this much, or this share of a small disk.
_SPARE_BYTES, _SPARE_SHARE = 2 * 10**9, 0.05
# Entries that one write may consider for eviction, so that its cost does not grow with the cache.
_OFFERS = 32
_NAME = re.compile(r"([0-9a-f]{32})-([1-9][0-9]{0,17})\.block")


def block_cache_limit() -> int:
    """`DALI_TORCH_BLOCK_CACHE_GB` in bytes."""
    return int(positive_number("DALI_TORCH_BLOCK_CACHE_GB", DEFAULT_LIMIT_GB) * 10**9)


@dataclass(frozen=True)
class BlockCache:
    """A cache in `folder`/dali_torch-blocks, which is made on the first write.

    When full, it evicts only entries that nobody has used since this object was made. So new data displaces that of
    earlier runs at once, while data that does not fit keeps a fixed part, which hits every epoch. (Least recently used
    would evict most blocks of a shuffled epoch before their next use.) Make one for a dataset, and send it to workers.
    """

    folder: str | os.PathLike[str]
    limit_bytes: int
    _made_ns: int = field(default_factory=time.time_ns, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder).expanduser().absolute())

    def read_into(self, file: File, offset: int, view: memoryview) -> None:
        """As `file.read_into`. Only the very same range hits. A fault of the cache's disk is never an error."""
        if not view.nbytes:
            return file.read_into(offset, view)
        view = view.cast("B")
        entry = _entry(file, offset, len(view))
        if self._load(entry, view):
            if not file.version:
                _warn_unversioned(self._root)
            return
        file.read_into(offset, view)
        try:
            self._keep(entry, view)
        except OSError as error:
            _warn_once(self._root, error.strerror)

    def forget(self, file: File, offset: int, size: int) -> None:
        """Have the next read of this range fetch it again. The entry stays, empty, so the ledger stays right."""
        with suppress(OSError):
            os.close(os.open(self._path(_entry(file, offset, size)), os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))

    @property
    def _root(self) -> Path:
        return Path(self.folder, "dali_torch-blocks")

    def _path(self, entry: Entry) -> str:
        key = entry.key.hex()
        return f"{self._root}/{key[:2]}/{key}-{entry.size}.block"

    def _load(self, entry: Entry, view: memoryview) -> bool:
        with suppress(OSError), open(self._path(entry), "rb", buffering=0) as stream:
            if stream.readinto(view) == entry.size and stream.read(9) == _checksum(entry, view):
                _mark_used(stream.fileno())
                return True
        return False

    def _keep(self, entry: Entry, view: memoryview) -> None:
        path = self._path(entry)
        self._root.mkdir(parents=True, exist_ok=True)
        with Ledger.locked(self._root / "ledger", self._entries) as ledger:
            if not os.path.lexists(path):
                if not self._make_room(ledger, entry.cost):
                    return
                os.makedirs(os.path.dirname(path), exist_ok=True)
                ledger.add(entry)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            write_all(descriptor, view, 0)
            write_all(descriptor, memoryview(_checksum(entry, view)), entry.size)
            os.ftruncate(descriptor, entry.size + 8)
            _mark_used(descriptor)
        except OSError:
            os.ftruncate(descriptor, 0)
            raise
        finally:
            os.close(descriptor)

    def _make_room(self, ledger: Ledger, cost: int) -> bool:
        disk = shutil.disk_usage(self._root)
        room = disk.free - min(_SPARE_BYTES, disk.total * _SPARE_SHARE)
        limit = min(self.limit_bytes, ledger.used + room)
        for _ in range(min(_OFFERS, ledger.rows) if cost <= limit else 0):
            if ledger.used + cost <= limit or not ledger.rows:
                break
            ledger.offer(self._evict_if_stale)
        fits = ledger.used + cost <= limit
        if not fits:
            reason = "its disk is full" if limit < self.limit_bytes else "it is at its cap, DALI_TORCH_BLOCK_CACHE_GB"
            _warn_once(self._root, reason)
        return fits

    def _evict_if_stale(self, entry: Entry) -> bool:
        path = self._path(entry)
        with suppress(FileNotFoundError):
            if self._made_ns <= os.lstat(path).st_mtime_ns:
                return False
            os.unlink(path)
        return True

    def _entries(self) -> Iterator[Entry]:
        for path in self._root.glob("??/*.block"):
            if match := _NAME.fullmatch(path.name):
                yield Entry(bytes.fromhex(match[1]), int(match[2]))


def _entry(file: File, offset: int, size: int) -> Entry:
    return Entry(xxhash.xxh3_128_digest(ascii((file.uri, file.size, file.version, offset)).encode()), size)


def _checksum(entry: Entry, view: memoryview) -> bytes:
    """Seeded with the key, so that another entry's bytes do not pass."""
    return xxhash.xxh3_64_digest(view, seed=int.from_bytes(entry.key[:8], "little"))


def _mark_used(descriptor: int) -> None:
    now = time.time_ns()  # the kernel's own stamp is coarser, and can precede the making of the cache object
    try:
        os.utime(descriptor, ns=(now, now))
    except OSError:
        with suppress(OSError):
            os.utime(descriptor)  # all that is allowed on another user's file


@functools.cache
def _warn_unversioned(root: Path) -> None:
    logging.getLogger("dali_torch").warning(
        "%s serves files whose server gives neither an ETag nor a time. If one is replaced by another of the same size,"
        " the old samples go on being read: clear that folder then.",
        root,
    )


@functools.cache
def _warn_once(root: Path, reason: str | None) -> None:
    logging.getLogger("dali_torch").warning("%s: %s. What is not kept there is fetched again each epoch.", root, reason)
