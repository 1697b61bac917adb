"""Spans of a buffer, copied into `bytes` objects."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections import deque
from typing import Any

from dali_torch.native.jit import I64, U8

_LONG = 1 << 18  # Bytes whose copy is worth releasing the GIL for.
_WORTH_KEEPING = 1 << 14
_MOST_KEPT = 128 << 20
_empty_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _references(strings: deque[Any]) -> int:
    return sys.getrefcount(strings[0])


_ONLY_OURS = _references(deque([object()]))


class Copier(threading.local):
    """Each thread holds on to its large strings, and lets go of an unused one just before it makes another.

    When a whole batch of them is freed at once, glibc returns the memory to the system, and the page faults of the next
    batch cost more than reading it. Freed one at a time, each is the memory of the next.
    """

    def __init__(self) -> None:
        self._kept: deque[bytes] = deque()
        self._size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, ()

    def __call__(self, buffer: U8, starts: I64, stops: I64) -> list[bytes]:
        """A span that starts below 0 and stops at 0 is empty."""
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        if len(buffer) < 1024 * len(starts):  # Slicing bytes saves more than this copy costs.
            data = buffer.tobytes()
            return [data[start:stop] for start, stop in spans]
        view = buffer.data
        return [
            view[start:stop].tobytes() if stop - start < _WORTH_KEEPING else self._large(buffer[start:stop])
            for start, stop in spans
        ]

    def _large(self, data: U8) -> bytes:
        kept, freed = self._kept, 0
        while kept and (self._size - freed > _MOST_KEPT or (freed < len(data) and _references(kept) <= _ONLY_OURS)):
            freed += len(kept.popleft())
        if len(data) < _LONG:
            string = data.tobytes()
        else:
            string = _empty_bytes(None, len(data))
            ctypes.memmove(string, data.ctypes.data, len(data))
        kept.append(string)
        self._size += len(string) - freed
        return string
