"""Many small reads from many local files, without the GIL."""

from __future__ import annotations

import os
import resource
import time
import weakref
from typing import Any

import numpy as np
from numba import types

from dali_torch.jit import I64, U8, kernel
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File, local_error, local_file

_RECHECK_SECONDS = 1.0
_pread: Any = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.intp, types.int64))
_held: set[int] = set()  # By all `OpenFiles` of the process.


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
    """The argument is the row."""


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        _held.discard(descriptor)
        os.close(descriptor)


class OpenFiles:
    """Keeps files open, up to a quarter of the process's descriptors, and opens others for each read. Thread-safe."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._descriptors = np.full(len(files), -1)
        self._checked = np.full(len(files), -np.inf)
        self._opened: list[int] = []
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        weakref.finalize(self, _close, self._opened)

    def __reduce__(self) -> tuple[type[OpenFiles], tuple[list[File]]]:
        return OpenFiles, (self._files,)

    def read(self, which: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
        """Read a range of file `which[i]` to `buffer[starts[i]:]`. Raises `ReadFailed`, or a `DataError` for a file."""
        now = time.monotonic()
        if self._checked.min() < now - _RECHECK_SECONDS:
            for number in np.unique(which[self._checked[which] < now - _RECHECK_SECONDS]).tolist():
                self._check(number)
                self._checked[number] = now
        descriptors = self._descriptors[which]
        if (failed := gather(descriptors, offsets, sizes, buffer, starts)) >= 0:
            raise ReadFailed(failed)
        if descriptors.min(initial=0) < 0:
            closed = np.flatnonzero(descriptors < 0)
            closed = closed[which[closed].argsort(kind="stable")]
            self._read_closed(closed, which[closed], offsets[closed], sizes[closed], buffer, starts[closed])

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
        descriptor = self._open(number)
        if self._descriptors[number] < 0 and len(_held) < self._most:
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
        if local_file(file.uri, os.fstat(descriptor)) != file:
            os.close(descriptor)
            raise changed(file.uri)
        return descriptor
