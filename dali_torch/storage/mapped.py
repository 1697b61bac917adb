"""Gathering small records from mapped files, safely.

A `pread` for each record costs about 1,000 ns, several times what parsing a small one does. Copying from a mapping is
quick, but kills the process with SIGBUS if the file has shrunk. So the kernel does the copy: one `pwritev` takes many
records from the mappings, at about 150 ns each, and answers a missing page with an error.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from dali_torch.native.jit import I64, U8, kernel, prefetch
from dali_torch.native.scratch import Scratch
from dali_torch.native.shared import SharedMemory

_VECTORS = 128  # Records a call: as many as can be prefetched into the first-level cache.
_CACHE_LINE = 64
_pwritev: Any = types.ExternalFunction("pwritev", types.intp(types.int32, types.uintp, types.int32, types.int64))
_scratch = Scratch(SharedMemory)


@kernel
def _write_all(descriptor: int, addresses: I64, sizes: I64) -> bool:
    vectors, written = np.empty((_VECTORS, 2), np.int64), 0
    for first in range(0, len(sizes), _VECTORS):
        count, total = min(_VECTORS, len(sizes) - first), 0
        for row in range(count):
            address, size = addresses[first + row], sizes[first + row]
            vectors[row, 0], vectors[row, 1], total = address, size, total + size
            for line in range(address & -_CACHE_LINE, address + min(size, 16 * _CACHE_LINE), _CACHE_LINE):
                prefetch(line)
        if _pwritev(np.int32(descriptor), vectors.ctypes.data, np.int32(count), written) != total:
            return False
        written += total
    return True


def gather_mapped(addresses: I64, sizes: I64, total: int) -> U8 | None:
    """The ranges, joined. None if one cannot be read, or if the process's limits leave no shared memory."""
    try:
        joined = _scratch.take(total)
    except OSError:
        return None
    return joined if _write_all(_scratch.memory.descriptor, addresses, sizes) else None
