"""Memory that a thread reads into again and again, since page faults on fresh memory cost more than the read."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from dali_torch.native.jit import U8

_ALWAYS_KEPT = 32 << 20


class PrivateMemory:
    """`SharedMemory`'s `view`, for one process. Growing loses the contents."""

    def __init__(self) -> None:
        self._bytes = memoryview(b"")

    def view(self, offset: int, size: int) -> U8:
        if len(self._bytes) <= offset + size:
            self._bytes = np.empty(2 * (offset + size) + 1, np.uint8).data  # Only the pages in use take memory.
        return np.frombuffer(self._bytes, np.uint8, size, offset)


class Scratch(threading.local):
    """Each thread's memory is reused once nothing refers to it, and dropped once it is far larger than needed."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._process, self._most = make, 0, 0
        self._lent: Callable[[], object] = lambda: None
        self.memory: Any = None

    @property
    def in_use(self) -> bool:
        return self._lent() is not None

    def take(self, size: int) -> U8:
        """The first `size` bytes of `memory`."""
        wasteful = self._most > max(4 * size, _ALWAYS_KEPT)
        if wasteful or self._process != os.getpid() or self.in_use:
            self.memory, self._process, self._most = self._make(), os.getpid(), 0
        buffer = self.memory.view(0, size)  # It is the base of every view of it, so it outlives them all.
        self._lent, self._most = weakref.ref(buffer), max(self._most, size)
        return buffer
