"""Rows of unknown sizes in the read-ahead buffer, which gives each a slot of a size that is fixed beforehand.

The rows of one fetch share their slots. A slot begins with its row's place and size, and the rest of all the slots is
one stream, in which the rows follow one another. A place is counted in that stream, from the slot's own part of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_torch.formats.parquet.rows import PREFIX, Strings, packed_sizes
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
def reserve(sizes: I64, slots: U8, stride: int, row: int, used: int) -> tuple[I64, int]:
    """Fill the headers from number `row` on. Gives each row's place in the stream, or -1, and the bytes then `used`."""
    places, room = np.full(len(sizes), -1, np.int64), stride - HEADER
    for at in range(len(sizes)):
        fits = 0 <= sizes[at] <= len(slots) // stride * room - used
        store_le64(slots, (row + at) * stride, np.uint64(used - (row + at) * room))
        store_le64(slots, (row + at) * stride + 8, np.uint64(sizes[at] if fits else LEFT_OUT))
        if fits:
            places[at], used = used, used + sizes[at]
    return places, used


@kernel
def _append(data: U8, starts: I64, sizes: I64, rows: I64, slots: U8, stride: int, places: I64) -> None:
    prefix = np.empty(8, np.uint8)
    for at in range(len(rows)):
        if places[at] >= 0:
            size = sizes[rows[at]]
            store_le64(prefix, 0, np.uint64(size))
            _move(slots, 0, stride, places[at], prefix, 0, PREFIX, True)
            _move(slots, 0, stride, places[at] + PREFIX, data, starts[rows[at]], size, True)
            places[at] += PREFIX + max(size, 0)


def put(strings: Sequence[Strings], rows: I64, slots: U8, stride: int, row: int, used: int) -> int:
    """Pack some rows of a piece into the slots from number `row` on. Gives the bytes of the stream then `used`."""
    places, used = reserve(packed_sizes(strings, rows), slots, stride, row, used)
    for each in strings:
        _append(each.data, each.starts, each.sizes, rows, slots, stride, places)
    return used


def packed(strings: Sequence[Strings], rows: I64) -> tuple[U8, I64]:
    """Some rows of a piece, one after another, and their sizes. They are the stream of one large slot."""
    sizes = packed_sizes(strings, rows)
    slot, places = np.empty(HEADER + sizes.sum() + 1, np.uint8), sizes.cumsum() - sizes
    for each in strings:
        _append(each.data, each.starts, each.sizes, rows, slot, len(slot), places)
    return slot[HEADER:-1], sizes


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
