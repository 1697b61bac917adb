"""Finds the records of a damaged stream, where indexing stops at the first fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from dali_torch.formats.tfrecord.framing import FRAMING, HEADER, size_at
from dali_torch.native.jit import I64, U8, kernel


class Found(NamedTuple):
    """Records with sound headers, in a buffer that begins at byte `offset` of the stream."""

    buffer: U8
    offset: int
    starts: I64
    sizes: I64


@kernel
def _find(data: U8, starts: I64, sizes: I64) -> tuple[int, int, int]:
    """Returns the count of whole records, where the search stopped, and how many bytes it needs from there."""
    at = count = 0
    while at + HEADER <= len(data):
        size = size_at(data, at)
        if size < 0:
            at += 1
            continue
        if size > len(data) - at:
            return count, at, size
        starts[count], sizes[count] = at, size
        count, at = count + 1, at + size
    return count, at, HEADER


def salvage(chunks: Iterable[bytes], batch_bytes: int) -> Iterator[Found]:
    """Bytes that lie in no record are damage. After a bad header, the search goes on a byte at a time."""
    held, offset, needed = bytearray(), 0, HEADER
    for chunk in chain(chunks, [None]):
        held += chunk or b""
        if chunk is None or len(held) >= max(needed, batch_bytes):
            buffer = np.frombuffer(held, np.uint8)
            starts, sizes = np.empty((2, len(held) // FRAMING + 1), np.int64)
            count, used, needed = _find(buffer, starts, sizes)
            if count:
                yield Found(buffer, offset, starts[:count], sizes[:count])
            held, offset = held[used:], offset + used
