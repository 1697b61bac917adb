"""Many small reads from many local files, without the GIL."""

from __future__ import annotations

import ctypes
import math
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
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
_SLOW_SECONDS, _OPENERS, _MOST_AHEAD = 0.00025, 16, 4096
_SMALL_RECORD = 4096
_MOST_MAPPINGS = 16_384  # A quarter of what Linux allows a process.
pread: Any = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.intp, types.int64))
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
            count = pread(np.int32(descriptors[first]), to, size - done, offsets[first] + done)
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

        self._prepare(which)
        descriptors = self._descriptors[which]
        if (failed := gather(descriptors, offsets, sizes, buffer, starts)) >= 0:
            raise ReadFailed(failed)
        if descriptors.min(initial=0) < 0:
            closed = np.flatnonzero(descriptors < 0)
            closed = closed[which[closed].argsort(kind="stable")]
            self._read_closed(closed, which[closed], offsets[closed], sizes[closed], buffer, starts[closed])

    def reopen(self, number: int) -> None:
        """Read from now on what is at that file's path. Other threads may still be using the old one, which stays."""
        self._descriptors[number] = self._addresses[number] = -1
        self._checked[number] = -np.inf

    def _prepare(self, which: I64) -> None:
        oldest, now = self._checked.min(), time.monotonic()
        if oldest == -np.inf:
            unopened = np.unique(which[self._checked[which] == -np.inf]).tolist()
            if _overlapped_if_slow(partial(self._with_open, self._hold), unopened) and not self._opened_ahead:
                self._opened_ahead = True  # Otherwise each batch would wait a round trip for the few that are new.
                _overlapped(self._hold_ahead, np.flatnonzero(self._checked == -np.inf)[:_MOST_AHEAD].tolist())
        if oldest < now - _RECHECK_SECONDS and now >= self._next_checks:
            self._check_some(which)

    def _read_closed(self, rows: I64, which: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
        """`read`, for files that are not kept open. `which` is sorted, and `rows` are the caller's positions."""
        numbers, firsts = (each.tolist() for each in np.unique(which, return_index=True))
        parts = dict(zip(numbers, map(slice, firsts, [*firsts[1:], len(rows)]), strict=True))

        def read_part(number: int, descriptor: int) -> None:
            part = parts[number]
            descriptors = np.full(part.stop - part.start, descriptor)
            if (failed := gather(descriptors, offsets[part], sizes[part], buffer, starts[part])) >= 0:
                raise ReadFailed(rows[part.start + failed])

        _overlapped_if_slow(partial(self._with_open, read_part), numbers)

    def _hold(self, number: int, descriptor: int) -> None:
        file = self._files[number]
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
                self._with_open(self._hold, number)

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

    def _with_open(self, use: Callable[[int, int], None], number: int) -> float:
        """Call `use` with a file's number and a descriptor of it. Gives the seconds that opening it took."""
        file, start = self._files[number], time.monotonic()
        try:
            descriptor = os.open(file.uri, os.O_RDONLY)
        except OSError as error:
            raise local_error(error, file.uri) from error
        try:
            seconds = time.monotonic() - start
            if not has_stamp(os.fstat(descriptor), file.stamp):
                raise changed(file.uri)
            use(number, descriptor)
            return seconds
        finally:
            os.close(descriptor)


def _overlapped_if_slow(open_file: Callable[[int], float], numbers: list[int]) -> bool:
    """Open files in turn until three in a row have been slow. Threads then take the rest, and it gives True."""
    slow = 0
    for done, number in enumerate(numbers):
        if slow == 3:
            _overlapped(open_file, numbers[done:])
            return True
        slow = slow + 1 if open_file(number) > _SLOW_SECONDS else 0
    return False


def _overlapped(open_file: Callable[[int], object], numbers: list[int]) -> None:
    with ThreadPoolExecutor(_OPENERS, "dali_torch-open") as pool:
        list(pool.map(open_file, numbers))
