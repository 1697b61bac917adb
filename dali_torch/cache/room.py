"""The cap on inflated copies, which all processes that share a cache keep together.

`leases/used` is at least the size of the folder, which is listed only when that number reaches the cap. The files used
longest ago then make room, apart from those that a live process names in a lease: a file that it keeps locked.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dali_torch.environment import number_at_least
from dali_torch.native.file_lock import locked
from dali_torch.storage import descriptors
from dali_torch.storage.disk import write_atomically

CAP = "DALI_TORCH_INFLATED_CACHE_GB"
FREE_RESERVE = 256 << 20  # Inflating stops before it leaves less than this on the disk.
_ABANDONED_SECONDS = 600  # A file that was left half-written.
_OURS = re.compile(r"[0-9a-f]{32}\.(?!lock)\w+|\.[0-9a-f]{32}\.part")
_turn = threading.Lock()  # Threads would otherwise poll for the file lock.
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def inflated_cap() -> int:
    return int(number_at_least(CAP, 64, 0) * 10**9)


class OverCap(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EDQUOT, f"data that is in use fills {CAP}")


class Room:
    """One dataset's part of `root`/inflated: the files whose names, without their endings, are `stems`."""

    def __init__(self, root: Path, stems: list[str]) -> None:
        self.root, self.folder, self._stems = root, root / "inflated", stems
        self._leases, self._own = root / "leases", set(stems)
        self._unused: list[tuple[int, int, str]] = []  # Time, size and name, with the oldest last.
        self._release: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Room, (self.root, self._stems)

    def lease(self) -> None:
        """Keep others from evicting these files, for as long as this object lives."""
        with _turn, suppress(OSError):
            if self._release is None:
                path = self._leases / f"{uuid.uuid4().hex}.lease"
                with write_atomically(path) as partial, partial.open("w") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    file.write("\n".join(self._stems))
                    kept = descriptors.keep(file.fileno())
                self._release = weakref.finalize(self, _end_lease, path, kept, os.getpid())

    def discard(self, suffix: str) -> None:
        """Delete those of our files that have this ending, unless another dataset is using them."""
        if self._release:
            self._release()
            self._release = None
        with suppress(OSError):
            for stem in self._own - self._leased():
                (self.folder / f"{stem}{suffix}").unlink(missing_ok=True)

    @contextmanager
    def writing(self, name: str, needed: bool = False) -> Iterator[Callable[[bytes], None]]:
        """Gives a function that appends to a new file. It raises `OverCap`, unless the file is `needed`."""
        self.lease()
        with write_atomically(self.folder / name) as partial, partial.open("wb") as file:

            def append(data: bytes) -> None:
                with self.claiming(len(data), needed):
                    file.truncate(file.tell() + len(data))  # So that a listing counts it from now on.
                file.write(data)

            yield append

    @contextmanager
    def claiming(self, size: int, needed: bool = False, kept: bool = True) -> Iterator[None]:
        """Make room for `size` more bytes, and count them if they are `kept`."""
        cap, count = inflated_cap(), self._leases / "used"
        with _turn, locked(count.with_suffix(".lock")):
            try:
                used = int(count.read_text())
            except (OSError, ValueError):
                used = self._list()
            short = size + FREE_RESERVE - shutil.disk_usage(self._leases).free
            if (excess := max(used + size - cap, short)) > 0:
                if sum(size for _, size, _ in self._unused) < excess or not kept:
                    used = self._list()
                    excess = max(used + size - cap, short)
                if sum(size for _, size, _ in self._unused) < excess and (short > 0 or not needed):
                    raise OSError(errno.ENOSPC, "the disk is nearly full") if short > 0 else OverCap()
                used -= self._evict(excess)
            count.write_text(str(used + size * kept))
            yield

    def _evict(self, wanted: int) -> int:
        freed = 0
        while self._unused and freed < wanted:
            _, size, name = self._unused.pop()
            with suppress(FileNotFoundError):
                (self.folder / name).unlink()
                freed += size
        return freed

    def _list(self) -> int:
        used, self._unused, leased = 0, [], self._own | self._leased()
        for name in filter(_OURS.fullmatch, os.listdir(self.folder) if self.folder.is_dir() else ()):
            with suppress(FileNotFoundError):
                status = (self.folder / name).lstat()
                used += status.st_size
                written = name.endswith(".part") and time.time() - status.st_mtime < _ABANDONED_SECONDS
                if not written and name.partition(".")[0] not in leased:
                    self._unused.append((status.st_mtime_ns, status.st_size, name))
        self._unused.sort(reverse=True)
        return used

    def _leased(self) -> set[str]:
        stems = set()
        for path in self._leases.glob("*.lease"):
            with suppress(OSError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    stems |= set(file.read().split())
                else:
                    path.unlink()
        return stems


def _end_lease(path: Path, descriptor: int, process: int) -> None:
    if process == os.getpid():
        with suppress(OSError):
            path.unlink()
    descriptors.release([descriptor] if descriptor >= 0 else [])
