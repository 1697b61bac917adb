"""The memory in which a worker of torch's loader sends its batches, used again once the receiver has let go.

torch gives each batch fresh shared memory, and to make, zero and free its pages costs more than decoding a JPEG does.
Here a worker keeps its files, and sends each under a new descriptor with an `flock`. The system holds that lock until
the last copy and the last mapping of the descriptor have gone, in whatever process, so a file that can be locked again
is one that nobody can read.
"""

from __future__ import annotations

import fcntl
import os
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from dali_torch.batch.memory import Recycled
from dali_torch.integrations.torch_internals import storage_of_file
from dali_torch.native.jit import U8
from dali_torch.native.shared import SharedMemory

_MOST_KEPT = 32  # Beyond these, the file that was used longest ago is left to its receiver.
_SPARE = 4  # Unused files of one size that are kept.


class _File:
    def __init__(self, room: int) -> None:
        self.memory, self.room, self.size = SharedMemory(), room, 0
        self.address = self.memory.view(0, room).ctypes.data
        self.array: Callable[[], U8 | None] = lambda: None  # What the worker's own tensors keep alive.

    @property
    def free(self) -> bool:
        if self.array() is not None:
            return False
        try:
            fcntl.flock(self.memory.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.memory.descriptor, fcntl.LOCK_UN)
        return True

    def locked_storage(self) -> torch.UntypedStorage:
        descriptor = os.open(f"/proc/self/fd/{self.memory.descriptor}", os.O_RDWR)  # `dup` would share our lock.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            return storage_of_file(descriptor, self.size)
        finally:
            os.close(descriptor)


class Outbox(Recycled):
    """An `Allocate` for one process. It needs Linux."""

    def __init__(self) -> None:
        self._files: list[_File] = []  # The last was used last.

    def take(self, size: int) -> U8:
        room = 1 << (size - 1).bit_length()  # Only the pages that are written take memory.
        unused = [file for file in self._files if file.room == room and file.free]
        file = unused[-1] if unused else _File(room)
        dropped = [file, *unused[:-_SPARE]]
        self._files = [*(each for each in self._files if each not in dropped), file][-_MOST_KEPT:]
        file.size, file.array = size, weakref.ref(array := file.memory.view(0, size))
        file.memory.populate(0, size)
        return array

    def seal(self, tensor: Tensor) -> bool:
        """Make a tensor over this memory one that torch sends without a copy. False for any other tensor."""
        address = tensor.untyped_storage().data_ptr()
        file = next((each for each in self._files if each.address == address), None)
        if file is not None:
            tensor.set_(file.locked_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return file is not None
