"""Many small reads from many local files, without the GIL."""

from __future__ import annotations

import math
import os
import resource
import time
import weakref
from typing import Any

import numpy as np
from numba import types

from dali_torch.environment import positive_number
from dali_torch.native.jit import I64, U8, kernel
from dali_torch.native.scratch import PrivateMemory, Scratch
from dali_torch.storage.disk import local_error, stamp_of
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File
from dali_torch.storage.mapped import gather_mapped, map_file, unmap

_RECHECK_SECONDS = 1.0
_SMALL_RECORD = 4096
_MOST_MAPPINGS = 16_384  # A quarter of what Linux allows a process.
_pread: Any = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.intp, types.int64))
_held: set[int] = set()  # The descriptors that all `OpenFiles` of this process keep open.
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


def _close(descriptors: list[int], mappings: list[tuple[int, int]]) -> None:
    unmap(mappings)
    for descriptor in descriptors:
        _held.discard(descriptor)
        os.close(descriptor)


def _worth_mapping(files: list[File], mean_size: float) -> bool:
    """Mapped pages are the page cache's, but count as resident. For data that cannot stay there, faults cost more."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = positive_number("DALI_TORCH_MAP_GB", memory / 2**31) * 2**30
    return mean_size <= _SMALL_RECORD and len(files) <= _MOST_MAPPINGS and sum(file.size for file in files) <= limit


class OpenFiles:
    """Reads records of about `mean_size` bytes. Thread-safe.

    Files of small records are mapped. Others stay open, up to a quarter of the process's descriptors, or else are
    opened for each read. A file in use is checked once a second for having been changed.
    """

    def __init__(self, files: list[File], mean_size: float = math.inf) -> None:
        self._files, self._mean_size, self._maps = files, mean_size, _worth_mapping(files, mean_size)
        self._descriptors, self._addresses = np.full(len(files), -1), np.full(len(files), -1)
        self._checked = np.where([file.size > 0 and not file.remote for file in files], -np.inf, np.inf)
        self._opened: list[int] = []
        self._mappings: list[tuple[int, int]] = []
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        # Not at exit, when threads may still be reading.
        weakref.finalize(self, _close, self._opened, self._mappings).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._files, self._mean_size)

    def read_joined(self, which: I64, offsets: I64, sizes: I64, starts: I64, total: int) -> U8:
        """`read`, where each range starts as the one before ends."""
        if self._maps:
            self._check_due(which)
            addresses = self._addresses[which]
            if addresses.min() > 0 and (joined := gather_mapped(addresses + offsets, sizes, total)) is not None:
                return joined
        buffer = read_buffer.take(total)
        self.read(which, offsets, sizes, buffer, starts)
        return buffer

    def read(self, which: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
        """Read a range of file `which[i]` to `buffer[starts[i]:]`. Raises `ReadFailed`, or a `DataError` for a file."""
        self._check_due(which)
        descriptors = self._descriptors[which]
        if (failed := gather(descriptors, offsets, sizes, buffer, starts)) >= 0:
            raise ReadFailed(failed)
        if descriptors.min(initial=0) < 0:
            closed = np.flatnonzero(descriptors < 0)
            closed = closed[which[closed].argsort(kind="stable")]
            self._read_closed(closed, which[closed], offsets[closed], sizes[closed], buffer, starts[closed])

    def _check_due(self, which: I64) -> None:
        now = time.monotonic()
        if self._checked.min() < now - _RECHECK_SECONDS:
            for number in np.unique(which[self._checked[which] < now - _RECHECK_SECONDS]).tolist():
                self._check(number)
                self._checked[number] = now

    def _read_closed(self, rows: I64, which: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
        numbers, firsts = np.unique(which, return_index=True)
        for number, first, last in zip(
            numbers.tolist(), firsts.tolist(), [*firsts[1:].tolist(), len(rows)], strict=True
        ):
            descriptor, part = self._open(number), slice(first, last)
            try:
                failed = gather(np.full(last - first, descriptor), offsets[part], sizes[part], buffer, starts[part])
            finally:
                os.close(descriptor)
            if failed >= 0:
                raise ReadFailed(rows[first + failed])

    def _check(self, number: int) -> None:
        descriptor, size = self._open(number), self._files[number].size
        if self._maps and self._addresses[number] < 0 and (address := map_file(descriptor, size)) > 0:
            self._mappings.append((address, size))
            self._addresses[number] = address
        if self._addresses[number] < 0 and self._descriptors[number] < 0 and len(_held) < self._most:
            _held.add(descriptor)
            self._opened.append(descriptor)
            self._descriptors[number] = descriptor
        else:
            os.close(descriptor)

    def _open(self, number: int) -> int:
        file = self._files[number]
        try:
            descriptor = os.open(file.uri, os.O_RDONLY)
        except OSError as error:
            raise local_error(error, file.uri) from error
        if stamp_of(os.fstat(descriptor)) != (file.size, file.version):
            os.close(descriptor)
            raise changed(file.uri)
        return descriptor
