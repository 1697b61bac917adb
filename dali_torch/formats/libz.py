"""The system's zlib, for what Python's module leaves out: stopping where a deflate block ends."""

from __future__ import annotations

import ctypes
import ctypes.util
import weakref
import zlib
from ctypes import c_char_p, c_int, c_uint, c_ulong, c_void_p
from functools import cache
from typing import Any

WINDOW = 1 << 15  # How far back a deflate stream can refer.
_NO_FLUSH, _BLOCK = 0, 5
_OK, _STREAM_END, _NO_PROGRESS = 0, 1, -5
_BETWEEN_BLOCKS = 128  # Its low bits, which are 0 here, count those of the last byte that belong to the next block.


class _Stream(ctypes.Structure):
    _fields_ = (
        *(("next_in", c_void_p), ("avail_in", c_uint), ("total_in", c_ulong)),
        *(("next_out", c_void_p), ("avail_out", c_uint), ("total_out", c_ulong)),
        *(("msg", c_char_p), ("state", c_void_p), ("zalloc", c_void_p), ("zfree", c_void_p), ("opaque", c_void_p)),
        *(("data_type", c_int), ("adler", c_ulong), ("reserved", c_ulong)),
    )


@cache
def _library() -> Any:
    try:
        return ctypes.CDLL("libz.so.1")
    except OSError:
        return ctypes.CDLL(ctypes.util.find_library("z") or "libz.dylib")


class Inflater:
    """Inflates GZIP or ZLIB members, and checks their checksums. It does not hold the GIL."""

    def __init__(self, step: int) -> None:
        self._zlib, self._stream, self._out = _library(), _Stream(), ctypes.create_string_buffer(step)
        self._pointer = ctypes.byref(self._stream)
        if self._zlib.inflateInit2_(self._pointer, zlib.MAX_WBITS | 32, b"1", ctypes.sizeof(_Stream)):  # Either header.
            raise MemoryError
        weakref.finalize(self, self._zlib.inflateEnd, self._pointer).atexit = False
        self.ended = False  # Whether the last call finished a member.
        self.fault: str | None = None

    def inflate(self, data: bytes, at: int, one_block: bool) -> tuple[bytes, int]:
        """At most `step` plain bytes from `data[at:]`, and the position after what they used."""
        stream = self._stream
        stream.next_in, stream.avail_in = (ctypes.cast(c_char_p(data), c_void_p).value or 0) + at, len(data) - at
        stream.next_out, stream.avail_out = ctypes.addressof(self._out), len(self._out)
        status = self._zlib.inflate(self._pointer, _BLOCK if one_block else _NO_FLUSH)
        self.ended = status == _STREAM_END
        if self.ended:
            self._zlib.inflateReset(self._pointer)
        elif status not in (_OK, _NO_PROGRESS):
            self.fault = (stream.msg or b"it cannot be inflated").decode()
        return ctypes.string_at(self._out, len(self._out) - stream.avail_out), len(data) - stream.avail_in

    @property
    def between_blocks(self) -> bool:
        """Whether the next block of this member begins with the next byte."""
        return not self.ended and self._stream.data_type == _BETWEEN_BLOCKS

    def window(self) -> bytes:
        """The last `WINDOW` plain bytes of this member, with zeros before its start."""
        window, size = ctypes.create_string_buffer(WINDOW), c_uint()
        self._zlib.inflateGetDictionary(self._pointer, window, ctypes.byref(size))
        return window.raw[: size.value].rjust(WINDOW, b"\0")
