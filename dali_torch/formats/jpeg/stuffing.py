"""Dropping the bytes of a scan that are not its data."""

from __future__ import annotations

from dali_torch.formats.jpeg.header import RST0
from dali_torch.native.jit import I64, U8, kernel
from dali_torch.native.numba_internals import trailing_zeros
from dali_torch.native.vector import Array, Value, fill_with, traced

# More bytes than 16 blocks can take. A position is checked that seldom, so that much must be readable past the end.
SLACK = 4096
_CHUNK = 64


@traced
def _copy_chunk(target: Array, to: Value, source: Array, at: Value) -> Value:
    """Gives a bit for each byte that is 0xFF."""
    chunk = source.load(at, _CHUNK)
    target.store(to, chunk)
    return (chunk.like(0xFE) < chunk).bits()


@kernel
def unstuff(data: U8, at: int, bits: U8, restarts: I64) -> tuple[int, int]:
    """Copy the scan at `data[at]` without stuffed zeros and restart markers, as far as `bits` has room before `SLACK`.

    Gives its length, and where the marker after it stands, or -1 if it got to none. `restarts` gets the place of each
    restart marker. One for which it has no room ends the scan.
    """
    limit, size, seen, end = len(bits) - SLACK, 0, 0, -1
    while size < limit:
        if at + _CHUNK <= len(data):
            found = _copy_chunk(bits, size, data, at)
            if not found:
                at, size = at + _CHUNK, size + _CHUNK
                continue
            at, size = at + trailing_zeros(found), size + trailing_zeros(found)
        if at + 2 > len(data):
            break
        bits[size] = data[at]
        if data[at] != 0xFF:
            at, size = at + 1, size + 1
        elif data[at + 1] == 0:
            at, size = at + 2, size + 1
        elif seen < len(restarts) and data[at + 1] == RST0 + seen % 8:
            restarts[seen], at, seen = size, at + 2, seen + 1
        else:
            end = at
            break
    size = min(size, limit)
    fill_with(bits[size : size + SLACK], 0)
    return size, end
