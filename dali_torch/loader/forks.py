"""Keeping batches and open files sound across a fork. In the user's own children, only our objects are touched."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import threading
import weakref
from contextlib import suppress
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Heir:
    """A forked process and its descendants, which hold one end of a pipe until they exit or run another program."""

    def __init__(self) -> None:
        own, self.inherited = os.pipe()
        self._poll = select.poll()
        self._poll.register(own)
        weakref.finalize(self, os.close, own)

    @property
    def alive(self) -> bool:
        return not self._poll.poll(0)


class Lender(Protocol):
    def heirs_wanted(self) -> list[list[Heir]]:
        """For each piece of shared memory that the user holds, the list of those who may read it too."""


_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_forking = threading.local()
_cuda_objects: list[weakref.ref[Any]] = []
_spared: list[Any] = []
watch_forks = _lenders.add


def spare_in_children(value: T) -> T:
    """A forked process aborts if it collects a CUDA event, or a tensor of another stream, that was left in a cycle."""
    _cuda_objects.append(weakref.ref(value))
    if (count := len(_cuda_objects)) % 1024 == 0:
        _cuda_objects[:count] = [each for each in _cuda_objects[:count] if each() is not None]
    return value


def unshare_file_positions() -> None:
    """For a worker of ours. A file that the user opened before the fork has one position for all the processes, so a
    `seek` in one would move another's `read`. This gives each file that is open for reading a position of its own.
    """
    for number in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with suppress(OSError):
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(f"/proc/self/fd/{number}", flags)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)


def _before() -> None:
    _forking.heir = None
    if wanted := [heirs for lender in list(_lenders) for heirs in lender.heirs_wanted()]:
        _forking.heir = Heir()
        for heirs in wanted:
            heirs.append(_forking.heir)


def _in_parent() -> None:
    with suppress(AttributeError):
        os.close(vars(_forking).pop("heir", None).inherited)


def _in_child() -> None:
    _lenders.clear()
    _spared.extend(each() for each in _cuda_objects)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
