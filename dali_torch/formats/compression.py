"""GZIP and ZLIB streams, whatever they hold."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import xxhash
from isal import isal_zlib

from dali_torch.errors import DataError
from dali_torch.formats.libz import Inflater

# A file may inflate to the allowance plus the ratio times its compressed bytes. Deflate reaches 1,032 to 1.
INFLATION_ALLOWANCE = 2**31
INFLATION_RATIO = 200
RECORD_ALLOWANCE, _RECORDS_PER_BYTE = 2**22, 4
POINT_SPACING = 1 << 20  # The fewest plain bytes between access points.
_PLAIN_STEP = POINT_SPACING // 2
_INFLATE_STEP = 2**15  # Compressed bytes a call, which bounds its output at 33 MB.
_GZIP_FIRST, _GZIP_TRAILER, _ZLIB_TRAILER = 0x1F, 8, 4
_ZEROS = re.compile(rb"\0*")  # They may pad a member.


def most_records(compressed_size: int) -> int:
    """How many records a compressed file may hold. Each takes memory in the index, however well it compresses."""
    return RECORD_ALLOWANCE + _RECORDS_PER_BYTE * compressed_size


def too_many_records(name: str, most: int) -> DataError:
    cause = f"it holds more than {most:,} records, the limit for a compressed file of its size."
    return DataError(f"{cause} If it is sound, decompress it first.", name)


def begins_compressed(head: bytes) -> bool:
    try:
        zlib.decompressobj().decompress(head)
    except zlib.error:
        return head.startswith(b"\x1f\x8b\x08")
    return len(head) >= 8


class Point(NamedTuple):
    """A place from which a stream can be inflated, given the window of plain bytes before it."""

    packed: int  # Its position in the compressed stream,
    plain: int  # and in the plain one.
    trailer: int  # The bytes that follow its member's last block. 0 at the stream's start, which needs no window.
    window_digest: int
    packed_digest: int  # Of the compressed bytes from the point before to this one.


class AccessPoints:
    """Collects points that are at least `spacing` compressed bytes apart. The last one is the stream's end."""

    def __init__(self, spacing: int, keep: Callable[[bytes], object]) -> None:
        self.points, self._spacing, self._keep = [Point(0, 0, 0, 0, 0)], spacing, keep
        self._packed, self._plain, self._digest = 0, 0, xxhash.xxh3_64()

    @property
    def due(self) -> bool:
        last = self.points[-1]
        return self._plain - last.plain >= POINT_SPACING and self._packed - last.packed >= self._spacing

    def advance(self, packed: memoryview, plain: int) -> None:
        self._digest.update(packed)
        self._packed, self._plain = self._packed + len(packed), self._plain + plain

    def add(self, trailer: int = 0, window: bytes = b"") -> None:
        digests = xxhash.xxh3_64_intdigest(window), self._digest.intdigest()
        self.points.append(Point(self._packed, self._plain, trailer, *digests))
        self._digest.reset()
        self._keep(window)


def inflate(chunks: Iterable[bytes], name: str, points: AccessPoints | None = None) -> Iterator[bytes]:
    """The plain bytes of a GZIP or ZLIB stream of any number of members. Damage raises `zlib.error`."""
    inflater, room, trailer = Inflater(_PLAIN_STEP), INFLATION_ALLOWANCE, 0
    for chunk in map(bytes, chunks):
        at, plain = 0, b""
        while at < len(chunk) or (trailer and len(plain) == _PLAIN_STEP):
            start, plain, due = at, b"", bool(points and points.due)
            if not trailer and (at := _ZEROS.match(chunk, at).end()) < len(chunk):  # type: ignore[union-attr]
                trailer = _GZIP_TRAILER if chunk[at] == _GZIP_FIRST else _ZLIB_TRAILER
            if trailer:
                plain, at = inflater.inflate(chunk, at, one_block=due)
                trailer *= not inflater.ended
            room += INFLATION_RATIO * (at - start) - len(plain)
            if room < 0:
                limit = f"{INFLATION_ALLOWANCE >> 30} GiB plus {INFLATION_RATIO} times its size"
                raise DataError(f"it inflates past the limit of {limit}. If it is sound, decompress it first.", name)
            if plain:
                yield plain
            if inflater.fault:
                raise zlib.error(inflater.fault)
            if points:
                points.advance(memoryview(chunk)[start:at], len(plain))
                if due and trailer and inflater.between_blocks:
                    points.add(trailer, inflater.window())
    if trailer:
        raise zlib.error("it is cut short")
    if points:
        points.add()


def inflate_from(point: Point, window: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The plain bytes from a point on, of a stream that `inflate` has accepted. Damage raises `zlib.error`.

    ISA-L cannot find the points, but is quicker than zlib.
    """
    member = isal_zlib.decompressobj(-zlib.MAX_WBITS, window) if point.trailer else None
    skip = point.trailer
    try:
        for data in (chunk[at : at + _INFLATE_STEP] for chunk in chunks for at in range(0, len(chunk), _INFLATE_STEP)):
            while data:
                if not member:
                    data, skip = data[skip:].lstrip(b"\0"), max(skip - len(data), 0)
                    if not data:
                        break
                    member = isal_zlib.decompressobj(zlib.MAX_WBITS | 16 * (data[0] == _GZIP_FIRST))
                yield member.decompress(data)
                data, member = (member.unused_data, None) if member.eof else (b"", member)
    except isal_zlib.error as error:  # type: ignore[misc]
        raise zlib.error(str(error)) from None
