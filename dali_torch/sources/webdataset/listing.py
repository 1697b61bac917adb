"""The members of a plain tar file, read in place from its headers. Large bodies are passed over."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dali_torch.errors import DataError
from dali_torch.formats.webdataset.headers import BLOCK, BODY, SIZE
from dali_torch.formats.webdataset.members import NO_STOP, Members, list_members
from dali_torch.native.jit import U8
from dali_torch.storage.disk import local_error
from dali_torch.storage.files import CHUNK_BYTES, File
from dali_torch.storage.parallel import current_progress

_LEAST_WINDOW = 8 << 10  # It takes in a label or a caption, and the header after it.
_WORTH_SKIPPING = 32 << 10
_LOCAL_WINDOW = 64 << 10
_STRETCHES, _LEAST_STRETCH = 8, 4 << 20
_SEARCH_WINDOW, _LONGEST_SEARCH = 64 << 10, 512 << 10
_MAGIC, _MAGIC_AT = np.frombuffer(b"ustar", np.uint8), 257


class Windows:
    """A `Read` that takes little after a long jump, and twice as much after each short one, though not past `stop`."""

    def __init__(self, file: File, at: int = 0, stop: int = NO_STOP, progress: Callable[[int], None] | None = None):
        self._file, self._stop, self._progress = file, stop, progress
        self._end, self._length = at, 0

    def __call__(self, at: int, size: int) -> U8:
        self._length = _LEAST_WINDOW if at - self._end >= _WORTH_SKIPPING else max(2 * self._length, _LEAST_WINDOW)
        self._length = min(self._length, CHUNK_BYTES, max(self._stop - at, _LEAST_WINDOW))
        length = max(size, self._length if self._file.remote else _LOCAL_WINDOW)
        window = np.empty(max(min(length, self._file.size - at), 0), np.uint8)
        self._file.read_into(min(at, self._file.size), window.data)
        if self._progress:
            self._progress(max(at + len(window) - self._end, 0))
        self._end = at + len(window)
        return window


def members_in(file: File) -> Members:
    progress = current_progress()
    if file.remote:
        return _side_by_side(file, progress) or _stretch(file, progress, 0, NO_STOP)
    try:
        descriptor = os.open(file.uri, os.O_RDONLY)
    except OSError as error:
        raise local_error(error, file.uri) from error
    try:  # The last read is through `file`, which notices a change.
        return list_members(Windows(file, progress=progress), file.uri, descriptor=descriptor)
    finally:
        os.close(descriptor)


def _stretch(file: File, progress: Callable[[int], None], at: int, stop: int) -> Members:
    return list_members(Windows(file, at, stop, progress), file.uri, at, stop)


def _side_by_side(file: File, progress: Callable[[int], None]) -> Members | None:
    """Each header tells where the next is, so one walk waits for one request at a time. Several begin in mid-file.

    What looks like a header there may lie in a body. So each stretch counts only from the member that the one before
    it ended with. None if it does not have that member, or met damage.
    """
    count = min(file.size // _LEAST_STRETCH, _STRETCHES)
    if count < 2:
        return None
    with ThreadPoolExecutor(count, "dali_torch-open") as pool:
        found = pool.map(partial(_next_header, file), (file.size * part // count & -BLOCK for part in range(1, count)))
        starts = [0, *filter(None, found)]
        try:
            parts = list(pool.map(partial(_stretch, file, progress), starts, [*starts[1:], NO_STOP]))
        except DataError as error:
            if type(error) is not DataError:  # Its subclasses are the store's own faults.
                raise
            return None
    kept = parts[:1]
    for before, part in pairwise(parts):
        if before.size is not None:
            break
        with suppress(IndexError):
            row = np.flatnonzero((part.table[:, [BODY, SIZE]] == before.table[-1, [BODY, SIZE]]).all(1))[0]
            kept.append(replace(part, table=part.table[row + 1 :]))
            continue
        return None
    return Members.joined(kept, kept[-1].size)


def _next_header(file: File, start: int) -> int | None:
    for at in range(start, start + _LONGEST_SEARCH, _SEARCH_WINDOW):
        blocks = np.frombuffer(file.read(at, _SEARCH_WINDOW), np.uint8).reshape(-1, BLOCK)
        for block in np.flatnonzero((blocks[:, _MAGIC_AT:][:, : len(_MAGIC)] == _MAGIC).all(1))[:1].tolist():
            return at + block * BLOCK
    return None
