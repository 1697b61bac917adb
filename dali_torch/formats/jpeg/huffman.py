"""Look-up tables for a JPEG's Huffman codes.

The next `LOOK` bits of a scan index a table. An entry has, from the lowest byte up: the bits that the symbol and its
value take, the zeros that come before its coefficient, and 16 bits to add to the bits taken to get that coefficient.
That works because the index holds the value's first bit, which is its sign.

Each Huffman table gives up to three. Long codes begin with `_PREFIX` ones: their entry in the first takes only those,
and the table at `LONG_CODES` has the rest. The table at `PAIRS` takes two symbols at once where it can. The first of
them is in an entry's upper half, as four coefficients of a byte each, and counts among the second's zeros.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.native.jit import I64, U8, inline, kernel
from dali_torch.native.vector import Array, Value, repeat, traced

LOOK, _PREFIX = 11, 6
TABLE = 1 << LOOK
LONG_CODES, PAIRS, ENTRIES = TABLE, 2 * TABLE, 3 * TABLE
END_OF_BLOCK, LONG_CODE, NO_CODE = 80, 144, 209  # What stands for the zeros in an entry that has no coefficient.
# What a table's symbols mean. In a progressive scan, the value of an end of block is the number of blocks that end.
DC, AC, PROGRESSIVE_AC = range(3)


@traced
def fill(entries: Array, start: Value, stop: Value, entry: Value) -> None:
    """Write `entry` from `start` to `stop`, and up to four places further."""

    def write(at: Value) -> tuple[Value, list[Value]]:
        entries.store(at, entry.repeated(4))
        return at + 4 < stop, [at + 4]

    repeat(write, start)


@kernel
def write_tables(data: U8, counts: int, kind: int, tables: I64, at: int) -> bool:
    """Write the first two tables for the code at `data[counts]`. False if it is invalid, or has unusual long codes."""
    code, symbols, filled, prefixed = 0, counts + 16, at, TABLE - (TABLE >> _PREFIX)
    for length in range(1, 17):
        if length == LOOK:
            fill(tables, filled, at + prefixed, NO_CODE << 8)
            fill(tables, at + max(code, prefixed), at + TABLE, _PREFIX | LONG_CODE << 8)
            at += LONG_CODES
            filled = at + (max(code - prefixed, 0) << _PREFIX)
        bits = length if length < LOOK else length - _PREFIX
        for _ in range(data[counts + length - 1]):
            symbol: Any = np.int64(data[symbols])
            own, half = code & (1 << bits) - 1, 1 << LOOK - 1 - bits
            if code + 1 >= 1 << length or (symbol > 11 if kind == DC else symbol & 15 > 10):
                return False
            if length >= LOOK and code >> length - LOOK < prefixed:
                return False
            zeros, size = symbol >> 4, symbol & 15
            negative, positive = 1 - (1 << size), 0
            if kind == DC:
                zeros = np.int64(length >= LOOK)  # A long code goes on from the place before the block.
            elif size == 0 and zeros != 15:
                size, zeros = zeros if kind == PROGRESSIVE_AC else 0, END_OF_BLOCK
                negative = positive = 1 << size
            entry = bits + size | zeros << 8
            fill(tables, filled, filled + half, entry | (negative - (own << size) & 0xFFFF) << 16)
            fill(tables, filled + half, filled + 2 * half, entry | (positive - (own << size) & 0xFFFF) << 16)
            code, symbols, filled = code + 1, symbols + 1, filled + 2 * half
        code <<= 1
    fill(tables, filled, at + TABLE, NO_CODE << 8)
    return True


@inline
def _signed(value: int) -> int:
    return (value + 0x8000 & 0xFFFF) - 0x8000


@inline
def write_pairs(tables: I64, at: int) -> None:
    """Write the third table from the first."""
    index = 0
    while index < TABLE:
        first = tables[np.uint64(at + index)]
        taken, zeros = first & 0xFF, first >> 8 & 0xFF
        if taken >= LOOK - 1 or zeros > 3:
            tables[np.uint64(at + PAIRS + index)], index = first, index + 1
            continue
        own = index >> LOOK - taken
        value = _signed(own + (first >> 16))
        lead, fits = taken | zeros + 1 << 8 | (value & 0xFF) << 32 + 8 * zeros, -128 <= value < 128
        for rest in range(at, at + TABLE, 1 << taken):
            second = tables[np.uint64(rest)]
            known = fits & (second == tables[np.uint64(rest + (1 << taken) - 1)]) & (second & 0xFF00 < LONG_CODE << 8)
            both = lead + (second - (own << 16 << (second & 31)) & 0xFFFFFFFF)
            tables[np.uint64(at + PAIRS + index)], index = both if known else first, index + 1


def peek(bits: Array, position: Value) -> Value:
    """At least 57 bits from a bit position, at the top of a word."""
    return bits.load(position >> 3, dtype=np.uint64).byteswap() << (position & 7)


_peek = traced(peek)


@inline
def read_symbol(tables: I64, at: int, bits: U8, position: int) -> tuple[int, int, int]:
    """The position after a symbol and its value, the zeros before it, and the value."""
    word = np.uint64(_peek(bits, position))
    entry = tables[np.uint64(at) + (word >> np.uint64(64 - LOOK))]
    if entry >> 8 & 0xFF == LONG_CODE:
        word, position = word << np.uint64(_PREFIX), position + _PREFIX
        entry = tables[np.uint64(at + LONG_CODES) + (word >> np.uint64(64 - LOOK))]
    return (
        position + (entry & 0xFF),
        entry >> 8 & 0xFF,
        _signed(np.int64(word >> np.uint64(-entry & 63)) + (entry >> 16)),
    )
