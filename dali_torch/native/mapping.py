"""Mapping a file without holding a descriptor, as Python's `mmap` does for each mapping."""

import ctypes
import mmap
import os
import tempfile
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2

Mapping = ctypes.Array[ctypes.c_ubyte]


def memory_file(name: str) -> int:
    """The descriptor of a new file in no folder. It asks libc, since conda's Pythons lack `os.memfd_create`."""
    if not hasattr(_libc, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def map_file(descriptor: int, size: int, writable: bool, flags: int = mmap.MAP_SHARED) -> Mapping:
    """The file's first bytes, as a buffer that stays mapped while anything refers to it."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE * writable, flags, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, size).atexit = False  # Threads may still be reading at exit.
    return mapping


def advise(mapping: Mapping, offset: int, size: int, advice: int) -> None:
    """`madvise`. A system that does not know the advice ignores it."""
    if offset + size <= len(mapping):
        _libc.madvise(ctypes.addressof(mapping) + offset, size, advice)
