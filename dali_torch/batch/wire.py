"""Protobuf's wire format, read plainly. It is for messages of few fields: batches of Examples have kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

VARINT, FIXED64, DELIMITED, _GROUP_START, _GROUP_END, FIXED32 = range(6)


class Malformed(Exception):
    """Bytes that break protobuf's wire format."""


def varint(data: memoryview, at: int = 0) -> tuple[int, int]:
    """The value at a position, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value % 2**64, at + count + 1
    raise Malformed


def fields(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, wire type and contents of each field outside groups."""
    at = groups = 0
    while at < len(data):
        tag, start = varint(data, at)
        number, wire = divmod(tag, 8)
        if wire == VARINT:
            at = varint(data, start)[1]
        elif wire == DELIMITED:
            size, start = varint(data, start)
            at = start + size
        else:
            at = start + {FIXED64: 8, FIXED32: 4}.get(wire, 0)
            groups += (wire == _GROUP_START) - (wire == _GROUP_END)
        if not 0 < number < 2**29 or wire > FIXED32 or at > len(data) or groups < 0:
            raise Malformed
        if not groups:
            yield number, wire, data[start:at]
    if groups:
        raise Malformed


def parts(messages: Iterable[memoryview], field: int, kind: int = DELIMITED) -> list[memoryview]:
    """The contents of one field, each time that the messages have it."""
    return [part for data in messages for number, wire, part in fields(data) if (number, wire) == (field, kind)]
