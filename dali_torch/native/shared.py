"""Memory that processes share, without /dev/shm and without a name that could be left behind."""

from __future__ import annotations

import errno
import os
import resource
import sys
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from dali_torch.native.jit import U8
from dali_torch.native.mapping import Mapping, advise, map_file, memory_file

_CAPACITY = 1 << 40  # The file is sparse: only the pages that are written take memory.
_MADV_POPULATE_READ = 22  # Linux 5.14 and later.
_MADV_COLLAPSE = 25  # Linux 6.1 and later.
_EXTENT = 2 << 20  # A huge page.


class SharedMemory:
    """It reaches a child process by fork, or among the arguments of a spawned one. It holds one descriptor."""

    def __init__(self, inherited: Any = None) -> None:
        self.descriptor: int = memory_file("dali_torch") if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, self.descriptor)
        if inherited is None:
            limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # It binds files in memory too.
            os.ftruncate(self.descriptor, _CAPACITY if limit < 0 else min(limit, _CAPACITY))
        self._capacity = os.fstat(self.descriptor).st_size
        self._mapping: Mapping | None = None
        self._populated: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (DupFd(self.descriptor),)

    def view(self, offset: int, size: int) -> U8:
        """A new array over some bytes. It stays valid after this object has gone."""
        mapping = self._mapping
        if mapping is None or len(mapping) < offset + size:
            if offset + size > self._capacity:
                cause = f"The loader needs {offset + size:,} bytes of shared memory, but `ulimit -f` allows"
                fix = "Raise it, or lower the batch size and DALI_TORCH_READ_AHEAD_MB."
                raise OSError(errno.EFBIG, f"{cause} {self._capacity:,}. {fix}")
            length = max(min(2 * (offset + size) + _EXTENT, self._capacity), 1)
            mapping = self._mapping = map_file(self.descriptor, length, writable=True)
            self._populated = set()
        return np.frombuffer(memoryview(mapping), np.uint8, size, offset)

    def populate(self, offset: int, size: int) -> None:
        """A hint that this process will write some bytes of a view.

        They then get huge pages, which take a sixth of the time to make. Failing that, they are mapped in runs.
        """
        if sys.platform == "linux" and self._mapping is not None:
            for extent in set(range(-(-offset // _EXTENT), (offset + size) // _EXTENT)) - self._populated:
                self._populated.add(extent)
                # A huge page is made only from a range that has a page already.
                for length, advice in (
                    (1, _MADV_POPULATE_READ),
                    (_EXTENT, _MADV_COLLAPSE),
                    (_EXTENT, _MADV_POPULATE_READ),
                ):
                    advise(self._mapping, extent * _EXTENT, length, advice)
