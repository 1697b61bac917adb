"""Rows of unknown sizes in the read-ahead buffer, which gives each a slot of a size that is fixed beforehand.

The rows of one fetch share their slots. A slot begins with its row's place and size, and the rest of all the slots is
one stream, in which the rows follow one another. A place is counted in that stream, from the slot's own part of it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.native.jit import I64, U8, copy_bytes, inline, kernel, load_le64, store_le64

HEADER = 16
LEFT_OUT = -1  # The size of a row that did not fit or could not be decoded. Its reader must get it by itself.


@inline
def _move(slots: U8, slot: int, stride: int, place: int, flat: U8, at: int, size: int, inward: bool) -> None:
    room = stride - HEADER
    slot, within = slot + place // room * stride, place % room
    while size > 0:
        count = min(size, room - within)
        if inward:
            copy_bytes(slots, slot + HEADER + within, flat, at, count)
        else:
            copy_bytes(flat, at, slots, slot + HEADER + within, count)
        slot, within, at, size = slot + stride, 0, at + count, size - count


@kernel
def put(packed: U8, sizes: I64, slots: U8, stride: int, row: int, used: int) -> int:
    """Store rows from number `row` on, after `used` bytes of the stream. Gives the bytes that are then used."""
    at, room = 0, stride - HEADER
    for size in sizes:
        fits = 0 <= size <= len(slots) // stride * room - used
        store_le64(slots, row * stride, np.uint64(used - row * room))
        store_le64(slots, row * stride + 8, np.uint64(size if fits else LEFT_OUT))
        if fits:
            _move(slots, 0, stride, used, packed, at, size, True)
            used += size
        row, at = row + 1, at + max(size, 0)
    return used


@kernel
def measure(slots: U8, places: I64, strides: I64, sizes: I64) -> int:
    """Note the size of the row in each slot whose place is not negative. Gives where the last of their bytes ends."""
    end = 0
    for row in range(len(places)):
        if places[row] >= 0:
            sizes[row] = np.int64(load_le64(slots, places[row] + 8))
            later = (np.int64(load_le64(slots, places[row])) + sizes[row]) // (strides[row] - HEADER)
            end = max(end, places[row] + (max(later, 0) + 1) * strides[row])
    return end


@kernel
def get(slots: U8, places: I64, strides: I64, sizes: I64, out: U8, starts: I64) -> None:
    for row in range(len(places)):
        if sizes[row] > 0:
            place: Any = np.int64(load_le64(slots, places[row]))
            _move(slots, places[row], strides[row], place, out, starts[row], sizes[row], False)
