"""Memory that processes share, without /dev/shm and without a name that could be left behind."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from dali_torch.jit import U8

_CAPACITY = 1 << 40  # The file is sparse: only the pages that are written take memory.


class SharedMemory:
    """It reaches a child process by fork, or among the arguments of a spawned one."""

    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self.descriptor: int = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("dali_torch")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, _CAPACITY)
        self._mapping: mmap.mmap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (DupFd(self.descriptor),)

    def view(self, offset: int, size: int) -> U8:
        """A new array over some bytes. It stays valid after this object has gone."""
        mapping = self._mapping
        if mapping is None or len(mapping) < offset + size:
            mapping = self._mapping = mmap.mmap(self.descriptor, max(2 * (offset + size), mmap.PAGESIZE))
        return np.frombuffer(mapping, np.uint8, size, offset)
