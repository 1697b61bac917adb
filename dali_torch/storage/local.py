"""Many small reads from many local files, without the GIL."""

from __future__ import annotations

import ctypes
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numba import types

from dali_torch.environment import positive_number
from dali_torch.errors import DataError
from dali_torch.native.jit import I64, U8, kernel
from dali_torch.native.mapping import Mapping, map_file
from dali_torch.native.scratch import PrivateMemory, Scratch
from dali_torch.storage.descriptors import keep, release
from dali_torch.storage.disk import has_stamp, local_error
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File, file_at
from dali_torch.storage.mapped import gather_mapped

_RECHECK_SECONDS, _CHECKING_SECONDS = 1.0, 0.02  # Of each such period, at most that long is spent on checks.
_SLOW_SECONDS, _OPENERS, _MOST_AHEAD = 0.0002, 16, 4096
_SMALL_RECORD = 4096
_MOST_MAPPINGS = 16_384  # A quarter of what Linux allows a process.
_pread: Any = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.intp, types.int64))
read_buffer = Scratch(PrivateMemory)


@kernel
def gather(descriptors: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> int:
    """Read ranges to `buffer[starts[i]:]`, unless the descriptor is negative. Gives the first that failed, or -1."""
    row = 0
    while row < len(sizes):
        first, size = row, sizes[row]
        row += 1
        while (
            row < len(sizes)
            and descriptors[row] == descriptors[first]
            and offsets[row] - offsets[first] == starts[row] - starts[first] == size
        ):
            row, size = row + 1, size + sizes[row]
        done = 0
        while descriptors[first] >= 0 and done < size:
            if starts[first] + size > len(buffer):
                return first
            to = buffer.ctypes.data + np.uintp(starts[first] + done)
            count = _pread(np.int32(descriptors[first]), to, size - done, offsets[first] + done)
            if count <= 0:
                while done >= sizes[first]:
                    first, done = first + 1, done - sizes[first]
                return first
            done += count
    return -1


class ReadFailed(Exception):
    """A range could not be read in full. The argument is its position among the ranges asked for."""


def _worth_mapping(files: list[File], mean_size: float) -> bool:
    """Mapped pages are the page cache's, but count as resident. For data that cannot stay there, faults cost more."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = positive_number("DALI_TORCH_MAP_GB", memory / 2**31) * 2**30
    return mean_size <= _SMALL_RECORD and len(files) <= _MOST_MAPPINGS and sum(file.size for file in files) <= limit


class OpenFiles:
    """Reads records of about `mean_size` bytes. Thread-safe.

    On a network mount, opening a file or asking about it takes a round trip. So each is opened once: files of small
    records are mapped, and others stay open. Only those for which no descriptor is left are opened for each read. A
    file in use is checked once a second for having been changed, or less often if the checks would slow the reading.
    """

    def __init__(self, files: list[File], mean_size: float = math.inf) -> None:
        self._files, self._mean_size, self._maps = files, mean_size, _worth_mapping(files, mean_size)
        self._descriptors, self._addresses = np.full(len(files), -1), np.full(len(files), -1)
        # When each was last checked: -inf if it has yet to be opened, and inf if it never needs a check.
        self._checked = np.where([file.size > 0 and not file.remote for file in files], -np.inf, np.inf)
        self._next_checks, self._opened_ahead = 0.0, False
        self._kept: list[int] = []
        self._mappings: list[Mapping] = []
        # Not at exit, when threads may still be reading.
        weakref.finalize(self, release, self._kept).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._files, self._mean_size)

    def read_joined(self, which: I64, offsets: I64, sizes: I64, starts: I64, total: int) -> U8:
        """`read` into a buffer of `total` bytes, in which each range starts as the one before ends."""
        if self._maps:
            self._prepare(which)
            addresses = self._addresses[which]
            if addresses.min() > 0 and (joined := gather_mapped(addresses + offsets, sizes, total)) is not None:
                return joined
        buffer = read_buffer.take(total)
        self.read(which, offsets, sizes, buffer, starts)
        return buffer

    def read(self, which: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
        """Read a range of file `which[i]` to `buffer[starts[i]:]`. Raises `ReadFailed`, or a `DataError` for a file."""

        def open_and_read(rows: I64) -> None:
            with self._opened(which[rows[0]]) as descriptor:
                failed = gather(np.full(len(rows), descriptor), offsets[rows], sizes[rows], buffer, starts[rows])
            if failed >= 0:
                raise ReadFailed(rows[failed])

        self._prepare(which)
        descriptors = self._descriptors[which]
        if (failed := gather(descriptors, offsets, sizes, buffer, starts)) >= 0:
            raise ReadFailed(failed)
        if descriptors.min(initial=0) < 0:
            closed = np.flatnonzero(descriptors < 0)
            closed = closed[which[closed].argsort(kind="stable")]
            _overlapped_if_slow(open_and_read, np.split(closed, np.flatnonzero(np.diff(which[closed])) + 1))

    def reopen(self, number: int) -> None:
        """Read from now on what is at that file's path. Other threads may still be using the old one, which stays."""
        self._descriptors[number] = self._addresses[number] = -1
        self._checked[number] = -np.inf

    def _prepare(self, which: I64) -> None:
        oldest, now = self._checked.min(), time.monotonic()
        if oldest == -np.inf:
            slow = _overlapped_if_slow(self._hold, np.unique(which[self._checked[which] == -np.inf]).tolist())
            if slow and not self._opened_ahead:  # A few more for each batch would each time cost a round trip.
                self._opened_ahead = True
                _overlapped_if_slow(self._hold_ahead, np.flatnonzero(self._checked == -np.inf)[:_MOST_AHEAD].tolist())
        if oldest < now - _RECHECK_SECONDS and now >= self._next_checks:
            self._check_some(which)

    def _hold(self, number: int) -> None:
        file = self._files[number]
        with self._opened(number) as descriptor:
            if self._maps:
                with suppress(OSError):
                    self._mappings.append(mapping := map_file(descriptor, file.size, writable=False))
                    self._addresses[number] = ctypes.addressof(mapping)
            if self._addresses[number] < 0 and (kept := keep(descriptor)) >= 0:
                self._kept.append(kept)
                self._descriptors[number] = kept
        self._checked[number] = time.monotonic() if file.version else np.inf

    def _hold_ahead(self, number: int) -> None:
        with suppress(DataError):  # It is raised again if the file is ever read.
            if self._checked[number] == -np.inf:
                self._hold(number)

    def _check_some(self, which: I64) -> None:
        """Check the files that have waited longest, and put off the next checks in proportion to the time taken."""
        start = time.monotonic()
        self._next_checks = start + _RECHECK_SECONDS  # So that other threads do not check too.
        due = np.unique(which[self._checked[which] < start - _RECHECK_SECONDS])
        try:
            for number in due[self._checked[due].argsort()].tolist():
                if file_at(self._files[number].uri) != self._files[number]:
                    raise changed(self._files[number].uri)
                self._checked[number] = start
                if time.monotonic() - start > _CHECKING_SECONDS:
                    break
        finally:
            self._next_checks = start + _RECHECK_SECONDS * (time.monotonic() - start) / _CHECKING_SECONDS

    @contextmanager
    def _opened(self, number: int) -> Iterator[int]:
        file = self._files[number]
        try:
            descriptor = os.open(file.uri, os.O_RDONLY)
        except OSError as error:
            raise local_error(error, file.uri) from error
        try:
            if not has_stamp(os.fstat(descriptor), file.stamp):
                raise changed(file.uri)
            yield descriptor
        finally:
            os.close(descriptor)


def _overlapped_if_slow(work: Callable[[Any], None], items: list[Any]) -> bool:
    """`work` on each item in turn, until two in a row have been slow. Threads then take the rest, and it gives True."""
    slow = 0
    for done, item in enumerate(items):
        if slow == 2:
            with ThreadPoolExecutor(_OPENERS, "dali_torch-open") as pool:
                list(pool.map(work, items[done:]))
            return True
        start = time.monotonic()
        work(item)
        slow = slow + 1 if time.monotonic() - start > _SLOW_SECONDS else 0
    return False
