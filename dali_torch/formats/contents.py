"""What one Example holds, without its values: slow and plain, for inference and for error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dali_torch.batch.features import Bytes, Float32, Int64, ValueList

_KINDS: dict[int, type[ValueList]] = {1: Bytes, 2: Float32, 3: Int64}
_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)


class Malformed(Exception):
    """Bytes that break protobuf's wire format."""


@dataclass(frozen=True)
class Stored:
    """One stored list. `kind` is the feature class that reads it, or None if it has no kind."""

    kind: type[ValueList] | None = None
    count: int = 0
    size: int = 0  # Of all its strings together.
    head: bytes = b""  # How its first string begins.


@dataclass(frozen=True)
class Contents:
    features: dict[str, Stored]
    lists: dict[str, list[Stored]]


def read_contents(payload: bytes) -> Contents:
    """The keys, kinds and lengths in an Example or a SequenceExample. Raises `Malformed`."""
    message = memoryview(payload)
    features = {key: _stored(values) for key, values in _entries(_parts([message], 1))}
    try:
        lists = {key: [_stored([step]) for step in _parts(values, 1)] for key, values in _entries(_parts([message], 2))}
    except Malformed:
        if not features:
            raise
        lists = {}  # To an Example, field 2 is an unknown field, which may hold anything.
    return Contents(features, lists)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value % 2**64, at + count + 1
    raise Malformed


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, wire type and contents of each field outside groups."""
    at = groups = 0
    while at < len(data):
        tag, start = _varint(data, at)
        number, wire = divmod(tag, 8)
        if wire == _VARINT:
            at = _varint(data, start)[1]
        elif wire == _DELIMITED:
            size, start = _varint(data, start)
            at = start + size
        else:
            at = start + {_FIXED64: 8, _FIXED32: 4}.get(wire, 0)
            groups += (wire == _GROUP_START) - (wire == _GROUP_END)
        if not 0 < number < 2**29 or wire > _FIXED32 or at > len(data) or groups < 0:
            raise Malformed
        if not groups:
            yield number, wire, data[start:at]
    if groups:
        raise Malformed


def _parts(messages: Iterable[memoryview], field: int) -> list[memoryview]:
    return [part for data in messages for number, wire, part in _fields(data) if (number, wire) == (field, _DELIMITED)]


def _entries(maps: list[memoryview]) -> Iterator[tuple[str, list[memoryview]]]:
    for entry in _parts(maps, 1):
        keys = _parts([entry], 1)
        yield bytes(keys[-1]).decode(errors="surrogateescape") if keys else "", _parts([entry], 2)


def _stored(features: list[memoryview]) -> Stored:
    kind = None
    lists: list[memoryview] = []
    for number, wire, part in (field for feature in features for field in _fields(feature)):
        if wire == _DELIMITED and number in _KINDS:
            if kind is not _KINDS[number]:  # A later kind replaces an earlier one.
                kind, lists = _KINDS[number], []
            lists.append(part)
    wires = (_DELIMITED, _VARINT if kind is Int64 else _FIXED32 if kind is Float32 else _DELIMITED)
    chunks = [part for data in lists for number, wire, part in _fields(data) if number == 1 and wire in wires]
    if kind is Bytes:
        return Stored(kind, len(chunks), sum(map(len, chunks)), bytes(chunks[0][:16]) if chunks else b"")
    if any(len(chunk) % 4 if kind is Float32 else chunk and chunk[-1] >= 0x80 for chunk in chunks):
        raise Malformed
    values = np.frombuffer(b"".join(chunks), np.uint8)
    return Stored(kind, len(values) // 4 if kind is Float32 else int(np.count_nonzero(values < 0x80)))
