"""Memory that processes share, without /dev/shm and without a name that could be left behind."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from dali_torch.native.jit import U8

_CAPACITY = 1 << 40  # The file is sparse: only the pages that are written take memory.
_MADV_POPULATE_READ = 22  # Linux 5.14 and later.
_EXTENT = 1 << 20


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
        self._populated: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (DupFd(self.descriptor),)

    def view(self, offset: int, size: int) -> U8:
        """A new array over some bytes. It stays valid after this object has gone."""
        mapping = self._mapping
        if mapping is None or len(mapping) < offset + size:
            mapping = self._mapping = mmap.mmap(self.descriptor, max(2 * (offset + size), mmap.PAGESIZE))
            self._populated = set()
        return np.frombuffer(mapping, np.uint8, size, offset)

    def populate(self, offset: int, size: int) -> None:
        """A hint that this process will write some bytes of a view.

        Pages that another process has written are then mapped in runs, at a quarter of the cost of a fault for each.
        """
        if sys.platform == "linux" and self._mapping is not None:
            for extent in set(range(-(-offset // _EXTENT), (offset + size) // _EXTENT)) - self._populated:
                self._populated.add(extent)
                with suppress(OSError, ValueError):
                    self._mapping.madvise(_MADV_POPULATE_READ, extent * _EXTENT, _EXTENT)
