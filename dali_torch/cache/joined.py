"""The index of a whole dataset in memory, of which all ranks and workers on a Linux machine can share one copy.

The copy is a sealed memory file, so nothing can damage it, and it goes with the last process that uses it. The process
that makes it leaves a link to its descriptor, under /proc, in the user's temporary folder.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dali_torch.cache.root import private_temporary_folder
from dali_torch.native.file_lock import locked
from dali_torch.native.jit import I64
from dali_torch.native.mapping import map_file, memory_file

_F_ADD_SEALS, _NO_CHANGES = 1033, 0b1110  # The seals against shrinking, growing and writing. conda's Pythons lack them.


class JoinedIndex:
    """`bounds` holds the record boundaries of one file after another. `notes` is whatever its maker added, as JSON."""

    def __init__(self, bounds: I64, notes: Any = None, descriptor: int | None = None) -> None:
        self.bounds, self.notes, self._descriptor = bounds, notes, descriptor
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being spawned gets the memory itself. Any other pickle may leave the machine."""
        if self._descriptor is None or get_spawning_popen() is None:
            return JoinedIndex, (self.bounds,)
        return _inherit, (DupFd(self._descriptor),)


class Sharing:
    """Finds or makes the machine's copy of the index that `keys` identify. Each step gives None where it cannot."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        # The temporary folder may be one that several machines mount.
        self._name = "index2-" + xxhash.xxh3_128_hexdigest(b"\0".join([socket.gethostname().encode(), *keys]))
        self._link: Path | None = None
        if sys.platform == "linux":
            with suppress(OSError):
                self._link = private_temporary_folder() / self._name

    @contextmanager
    def turn(self) -> Iterator[JoinedIndex | None]:
        """Waits while another process is making the copy, and gives the copy if there is one. Others then wait."""
        if self._link is None:
            yield None
            return
        with locked(self._link.with_suffix(".lock")):
            found = None
            with suppress(OSError):
                # The maker may have ended, and its process number have gone to another.
                if os.readlink(target := os.readlink(self._link)).startswith(f"/memfd:{self._name}"):
                    found = _mapped(os.open(target, os.O_RDONLY))
            yield found

    def make(self, parts: Iterable[I64], notes: Any) -> JoinedIndex | None:
        if self._link is None:
            return None
        text = json.dumps(notes).encode()
        text += b" " * (-len(text) % 8)
        with suppress(OSError), open(memory_file(self._name), "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(part.data for part in parts)
            file.flush()
            fcntl.fcntl(file, _F_ADD_SEALS, _NO_CHANGES)
            made = _mapped(descriptor := os.dup(file.fileno()))
            with suppress(OSError):  # Without the link, this process's workers still share it.
                self._link.unlink(missing_ok=True)
                self._link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
            return made
        return None


def _inherit(handle: Any) -> JoinedIndex:
    return _mapped(handle.detach())


def _mapped(descriptor: int) -> JoinedIndex:
    """The file holds the length of the notes, the notes and the bounds."""
    with ExitStack() as on_error:
        on_error.callback(os.close, descriptor)
        # Private pages stay shared until they are written. For a read-only array, numba would compile kernels anew.
        mapping = map_file(descriptor, os.fstat(descriptor).st_size, writable=True, flags=mmap.MAP_PRIVATE)
        on_error.pop_all()
    data = np.frombuffer(memoryview(mapping), np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return JoinedIndex(data[start:].view(np.int64), json.loads(data[8:start].tobytes()), descriptor)
