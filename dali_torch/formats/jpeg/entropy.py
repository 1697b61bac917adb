"""Stepping through entropy-coded data without decoding its coefficients."""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg.header import EOI, RST0, SCAN, TABLES
from dali_torch.jit import I64, U8, U32, inline, kernel, load_be64, load_le64, store_le64

# More bytes than the longest MCU. A position is checked once an MCU, so that much must be readable past the end.
SLACK = 4096
# A position past any data: what a reader returns for a code that does not exist.
LOST = 1 << 40

# The next LOOK bits index a look-up table. An entry holds two steps of 16 bits: the low one takes as many symbols as
# the index shows, the high one takes only the first. A step is `bits taken | advance << 8`, where the advance counts
# AC coefficients, or is the size of a DC difference.
LOOK = 11
_END_OF_BLOCK = 128
_LONG_CODE = 0xFF00


@inline
def has_ff(word: Any) -> bool:
    return (~word - np.uint64(0x0101010101010101)) & word & np.uint64(0x8080808080808080) != 0


@inline
def peek(bits: U8, position: int) -> Any:
    """At least 57 bits from a bit position, at the top of a word."""
    return load_be64(bits, position >> 3) << np.uint64(position & 7)


@kernel
def unstuff(data: U8, header: I64, limit: int, restarts: I64) -> tuple[U8, int]:
    """The scan without stuffed zeros and restart markers, and its length, which is -1 if it is malformed.

    Stops once it has `limit` bytes. Notes in `restarts`, as far as there is room, where each marker stood.
    """
    limit = min(limit, len(data))
    bits = np.empty(limit + 8 + SLACK, np.uint8)
    at, size, seen = header[SCAN], 0, 0
    while size < limit:
        if at + 8 <= len(data):
            word = load_le64(data, at)
            store_le64(bits, size, word)
            if not has_ff(word):
                at, size = at + 8, size + 8
                continue
            while data[at] != 0xFF:
                at, size = at + 1, size + 1
        if at + 2 > len(data):
            return bits, -1
        bits[size] = data[at]
        if data[at] != 0xFF:
            at, size = at + 1, size + 1
        elif data[at + 1] == 0:
            at, size = at + 2, size + 1
        elif data[at + 1] == RST0 + seen % 8:
            if seen < len(restarts):
                restarts[seen] = size
            at, seen = at + 2, seen + 1
        elif data[at + 1] == EOI:
            break
        else:
            return bits, -1
    bits[size : size + SLACK] = 0
    return bits, size


@inline
def _step(table: int, length: int, symbol: int) -> int:
    if table < 4:
        return length + symbol | symbol << 8
    run, size = symbol >> 4, symbol & 15
    return length + size | (_END_OF_BLOCK if size == 0 and run != 15 else run + 1) << 8


@kernel
def look_up_tables(data: U8, header: I64, chained: bool) -> U32:
    """The look-up tables of a scan, one after another; empty if a Huffman table is invalid.

    Steps of several symbols are only worked out if `chained`: they repay that over a whole picture.
    """
    lookup, lengths = np.empty(8 << LOOK, np.uint32), np.empty(1 << LOOK, np.uint8)
    for table in range(8):
        counts = header[TABLES + table]
        if counts == 0:
            continue
        entries = lookup[table << LOOK : (table + 1) << LOOK]
        code, symbols, filled = 0, counts + 16, 0
        for length in range(1, 17):
            for _ in range(data[counts + length - 1]):
                symbol = np.int64(data[symbols])
                if code + 1 >= 1 << length or (symbol > 11 if table < 4 else symbol & 15 > 10):
                    return lookup[:0]
                if length <= LOOK:
                    start, filled = filled, (code + 1) << (LOOK - length)
                    entries[start:filled] = _step(table, length, symbol) * 0x10001  # type: ignore[arg-type]
                    lengths[start:filled] = length
                code, symbols = code + 1, symbols + 1
            code <<= 1
        entries[filled:] = _LONG_CODE * 0x10001
        lengths[filled:] = 16
        if chained and table >= 4:
            _chain(entries, lengths)
    return lookup


@inline
def _chain(entries: U32, lengths: U8) -> None:
    """Extend each low step by the further symbols whose codes lie wholly inside its index."""
    for index in range(1 << LOOK):
        step = entries[index] >> 16
        while step & 0xFF < LOOK and step >> 8 < 40:
            rest = index << (step & 0xFF) & (1 << LOOK) - 1
            if (step & 0xFF) + lengths[rest] > LOOK:
                break
            step += entries[rest] >> 16
        entries[index] = entries[index] & 0xFFFF0000 | step


@inline
def _long_step(data: U8, counts: int, table: int, word: Any) -> int:
    """The step for a code that is longer than the look-up tables show, or 0 if there is no such code."""
    first, symbols = 0, counts + 16
    for length in range(1, 17):
        code, count = np.int64(word >> np.uint64(64 - length)), np.int64(data[counts + length - 1])
        if code - first < count:
            return _step(table, length, np.int64(data[symbols + code - first]))  # type: ignore[arg-type]
        first, symbols = (first + count) << 1, symbols + count  # type: ignore[assignment]
    return 0


@inline
def _entry(lookup: U32, table: int, word: Any) -> Any:
    return np.int64(lookup[np.uint64(table << LOOK) + (word >> np.uint64(64 - LOOK))])


@inline
def _one_step(data: U8, header: I64, lookup: U32, table: int, word: Any) -> int:
    step = _entry(lookup, table, word) >> 16
    return _long_step(data, header[TABLES + table], table, word) if step == _LONG_CODE else step


@inline
def read_dc(data: U8, header: I64, lookup: U32, table: int, bits: U8, position: int) -> tuple[int, int]:
    """The position after a DC difference, or LOST, and the difference."""
    word = peek(bits, position)
    step = _one_step(data, header, lookup, table, word)
    if step == 0:
        return LOST, 0
    taken, span = step & 0xFF, 1 << (step >> 8)
    value = np.int64(word >> np.uint64(64 - taken)) & (span - 1)
    return position + taken, value - (span - 1) * (value < span >> 1)  # type: ignore[return-value]


@inline
def skip_ac(data: U8, header: I64, lookup: U32, table: int, bits: U8, position: int) -> int:
    """The position after the AC coefficients of a block, or LOST."""
    coefficient = 1
    while True:
        word = peek(bits, position)
        entry = _entry(lookup, table, word)
        while coefficient + (entry >> 8 & 0xFF) < 64:
            position, coefficient = position + (entry & 0xFF), coefficient + (entry >> 8 & 0xFF)
            # The next look-up comes from the old word, so that it does not wait for the load of the new one.
            entry = _entry(lookup, table, word << np.uint64(entry & 63))
            word = peek(bits, position)
        reached = coefficient + (entry >> 8 & 0xFF)
        if reached == 64 or _END_OF_BLOCK <= reached < _END_OF_BLOCK + 64:
            return position + (entry & 0xFF)
        step = _one_step(data, header, lookup, table, word)
        if step == 0:
            return LOST
        position, coefficient = position + (step & 0xFF), coefficient + (step >> 8)
        if coefficient >= 64:
            return position
