"""Pillow's antialiased resize of packed pixels, on the CPU.

Blending rows is plain vector work. Columns are blended by the same code, in strips of `LANES` rows that are turned.
Whole vectors are read and written, so a source needs `SPARE` bytes after its end, and an output `SPARE_ROWS` more.
"""

from __future__ import annotations

import numpy as np

from dali_torch.images.window import WEIGHT_BITS
from dali_torch.native.jit import I32, I64, U8, inline, kernel
from dali_torch.native.packed import interleave, narrow, transpose_bytes
from dali_torch.native.vector import LANES, Array, Value, aligned, concatenate, repeat, shuffle, traced

SPARE, SPARE_ROWS = 4 * LANES, 3
_LINE = 4 * LANES  # The bytes that are blended at once.


def _channel(pixels: Value, channel: int) -> Value:
    byte = np.arange(len(pixels))
    return shuffle(pixels, 0, np.where(byte % 4, len(pixels), byte + channel)).view(np.int32)


@traced
def _blend(
    source: Array, at: Value, offsets: Array, weights: Array, first: Value, stop: Value, out: Array, to: Value
) -> None:
    """`LANES` pixels: over the taps from `first` to `stop`, the sum of those at `at + offset`, times the weight."""

    def add(tap: Value, *sums: Value) -> tuple[Value, list[Value]]:
        halves, weight = [source.load(at + offsets.load(tap) + half, 32) for half in (0, 32)], weights.load(tap)
        terms = [_channel(pixels, channel) * weight for pixels in halves for channel in range(3)]
        return tap + 1 < stop, [tap + 1, *map(Value.__add__, sums, terms)]

    half_a_level = first.astype(np.int32).repeated(8).like(1 << WEIGHT_BITS - 1)
    levels = [total >> WEIGHT_BITS for total in repeat(add, first, *[half_a_level] * 6)[1:]]
    for half, (red, green, blue) in zip((0, 32), (levels[:3], levels[3:]), strict=True):
        out.store(to + half, transpose_bytes(narrow(narrow(red, green), narrow(blue, blue))))


@traced
def _turn(source: Array, at: Value, stride: Value, last: Value, out: Array, to: Value, pitch: Value) -> None:
    """Write 8 rows of 4 pixels as 4 rows of 8. Rows after number `last` repeat it."""
    rows = [source.load(at + last.minimum(row) * stride, 4, np.int32) for row in range(8)]
    a, b, c, d = map(concatenate, rows[:4], rows[4:])
    for number, halves in enumerate(zip(interleave(a, b), interleave(c, d), strict=True)):
        for line, pixels in enumerate(interleave(*halves, np.int64), 2 * number):
            out.store(to + pitch * line, pixels)


@inline
def inside(index: int, origin: int, extent: int) -> int:
    """The nearest of `extent` lines from `origin`, counted from there."""
    return min(max(index - origin, 0), extent - 1)


@inline
def reach(firsts: I64, count: int, origin: int, extent: int) -> tuple[int, int]:
    """The first line that a filter of `count` taps reads, of `extent` lines from `origin`, and how many it reads."""
    low, high = extent - 1, 0
    for first in firsts:
        if first >= 0:
            low, high = min(low, inside(first, origin, extent)), max(high, inside(first + count - 1, origin, extent))
    return low, max(high - low, 0) + 1


@kernel
def _offsets(firsts: I64, count: int, origin: int, extent: int, stride: int) -> I64:
    offsets = np.empty(len(firsts) * count, np.int64)
    for tap in range(count):
        for line in range(len(firsts)):
            offsets[np.uint64(line * count + tap)] = inside(firsts[line] + tap, origin, extent) * stride
    return offsets


@kernel
def resize_down(source: U8, stride: int, top: int, extent: int, rows: I64, weights: I32, out: U8, pitch: int) -> None:
    """The source has `extent` rows from row `top`. `stride` and `pitch` are the bytes between rows."""
    count = weights.shape[1]
    offsets = _offsets(rows, count, top, extent, stride)
    for row in range(len(rows)):
        for at in range(0, pitch, _LINE):
            _blend(source, at, offsets, weights, row * count, (row + 1) * count, out, row * pitch + at)


@kernel
def resize_across(
    source: U8, stride: int, left: int, extent: int, columns: I64, weights: I32, rows: int, out: U8
) -> None:
    """The source's rows have `extent` pixels from column `left`."""
    count, pitch = weights.shape[1], 4 * len(columns)
    offsets = _offsets(columns, count, left, extent, _LINE)
    strip, blended = aligned((extent + 3) * _LINE, np.uint8), aligned((len(columns) + 7) * _LINE, np.uint8)
    for top in range(0, rows, LANES):
        for y in range(top, top + LANES, 8):
            for x in range(0, extent, 4):
                _turn(source, y * stride + 4 * x, stride, rows - 1 - y, strip, x * _LINE + 4 * (y - top), _LINE)
        for x in range(len(columns)):
            _blend(strip, 0, offsets, weights, x * count, (x + 1) * count, blended, x * _LINE)
        for x in range(len(columns) - 1 & -8, -1, -8):  # From the right, since a row's end may run into the next row.
            for y in range(top, min(top + LANES, rows), 4):
                _turn(blended, x * _LINE + 4 * (y - top), _LINE, 7, out, y * pitch + 4 * x, pitch)
