"""What one Example holds, without its values: slow and plain, for inference and for error messages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dali_torch.batch.features import Bytes, Float32, Int64, ValueList
from dali_torch.batch.wire import DELIMITED, FIXED32, VARINT, fields, parts
from dali_torch.batch.wire import Malformed as Malformed

_KINDS: dict[int, type[ValueList]] = {1: Bytes, 2: Float32, 3: Int64}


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
    features = {key: _stored(values) for key, values in _entries(parts([message], 1))}
    try:
        lists = {key: [_stored([step]) for step in parts(values, 1)] for key, values in _entries(parts([message], 2))}
    except Malformed:
        if not features:
            raise
        lists = {}  # To an Example, field 2 is an unknown field, which may hold anything.
    return Contents(features, lists)


def _entries(maps: list[memoryview]) -> Iterator[tuple[str, list[memoryview]]]:
    for entry in parts(maps, 1):
        keys = parts([entry], 1)
        yield bytes(keys[-1]).decode(errors="surrogateescape") if keys else "", parts([entry], 2)


def _stored(features: list[memoryview]) -> Stored:
    kind = None
    lists: list[memoryview] = []
    for number, wire, part in (field for feature in features for field in fields(feature)):
        if wire == DELIMITED and number in _KINDS:
            if kind is not _KINDS[number]:  # A later kind replaces an earlier one.
                kind, lists = _KINDS[number], []
            lists.append(part)
    wires = (DELIMITED, VARINT if kind is Int64 else FIXED32 if kind is Float32 else DELIMITED)
    chunks = [part for data in lists for number, wire, part in fields(data) if number == 1 and wire in wires]
    if kind is Bytes:
        return Stored(kind, len(chunks), sum(map(len, chunks)), bytes(chunks[0][:16]) if chunks else b"")
    if any(len(chunk) % 4 if kind is Float32 else chunk and chunk[-1] >= 0x80 for chunk in chunks):
        raise Malformed
    values = np.frombuffer(b"".join(chunks), np.uint8)
    return Stored(kind, len(values) // 4 if kind is Float32 else int(np.count_nonzero(values < 0x80)))
