"""Reading entropy-coded data: a block's coefficients, or only where it ends."""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg.header import EOI, RST0, SCAN, TABLES
from dali_torch.native.jit import I16, I64, U8, U32, inline, kernel, load_be64
from dali_torch.native.numba_internals import trailing_zeros
from dali_torch.native.vector import LANES, copy_to_ff

# More bytes than the longest MCU. A position is checked once an MCU, so that much must be readable past the end.
SLACK = 4096
# A position past any data: what a reader returns for a code that does not exist.
LOST = 1 << 40

# The next LOOK bits index a look-up table of steps. A step is `bits taken | advance << 8 | mask << 16`, where the
# advance counts AC coefficients, and the mask picks the value from the bits taken. Where codes are longer than
# the index, the upper bytes count such indexes before this one, and the symbols that have shorter codes.
LOOK = 11
_END_OF_BLOCK = 128
_LONG_CODE = 0xFF10
_CHUNK = 4 * LANES
_WORTH_PAIRING = 20_000  # Bytes. In a smaller file, pairing symbols costs more time than it saves.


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
    bits = np.empty(limit + _CHUNK + SLACK, np.uint8)
    at, size, seen = header[SCAN], 0, 0
    while size < limit:
        if at + _CHUNK <= len(data):
            plain = copy_to_ff(bits, size, data, at)
            if plain == _CHUNK:
                at, size = at + _CHUNK, size + _CHUNK
                continue
            at, size = at + plain, size + plain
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
def _step(length: int, symbol: int) -> int:
    run, size = symbol >> 4, symbol & 15
    return length + size | (_END_OF_BLOCK if size == 0 and run != 15 else run + 1) << 8 | (1 << size) - 1 << 16


@kernel
def look_up_tables(data: U8, header: I64) -> U32:
    """The look-up tables of a scan, one after another; empty if a Huffman table is invalid."""
    lookup = np.empty((8, 1 << LOOK), np.uint32)
    for table in range(8):
        counts = header[TABLES + table]
        if counts == 0:
            continue
        code, symbols, filled, shorter = 0, counts + 16, 0, 0
        for length in range(1, 17):
            for _ in range(data[counts + length - 1]):
                symbol = np.int64(data[symbols])
                if code + 1 >= 1 << length or (symbol > 11 if table < 4 else symbol & 15 > 10):
                    return lookup[:0]
                if length <= LOOK:
                    start, filled, shorter = filled, code + 1 << LOOK - length, shorter + 1
                    lookup[table, start:filled] = _step(length, symbol)  # type: ignore[arg-type]
                code, symbols = code + 1, symbols + 1
            code <<= 1
        for index in range(filled, 1 << LOOK):
            lookup[table, index] = _LONG_CODE | min(index - filled, 255) << 16 | (shorter & 0xFF) << 24
    return lookup


@inline
def _follows(step: Any, following: Any) -> bool:
    """Whether the LOOK bits that begin with `step`'s symbol also hold the whole code of the following one."""
    size: int = trailing_zeros((following >> 16) + 1)
    inside = (step & 0xFF) + (following & 0xFF) - size <= LOOK
    return inside & (step & 0xFF00 < 40 << 8) & (following & 0xFFFF != _LONG_CODE)


@kernel
def pair_tables(lookup: U32, header: I64, size: int) -> I64:
    """AC look-up tables whose steps take two symbols at once, where both codes fit in the LOOK bits of the index.

    The low 32 bits are a step over both, with the second symbol's mask. Bits 32 to 47 hold the first symbol's value,
    and the bits above them its advance. A step over one symbol has a first value of 0. `size` is the file's, in bytes.
    """
    pairs = np.empty((8, 1 << LOOK), np.int64)
    for table in range(4, 8):
        entries = lookup[table]
        for index in range(1 << LOOK if header[TABLES + table] else 0):
            pairs[table, index] = entries[index] | 1 << 48
        for index in range(1 << LOOK if size > _WORTH_PAIRING and header[TABLES + table] else 0):
            step = entries[index]
            following = entries[np.uint64(index << (step & 0xFF) & (1 << LOOK) - 1)]
            if _follows(step, following):
                first = _value(np.uint64(index) << np.uint64(64 - LOOK), step) & 0xFFFF | (step & 0xFF00) << 8
                pairs[table, index] = (step & 0xFFFF) + following | first << 32
    return pairs


@inline
def _long_step(data: U8, counts: int, entry: Any, word: Any) -> int:
    """The step for a code that is longer than the look-up tables show, or 0 if there is no such code."""
    beyond, symbols = entry >> 16 & 0xFF, counts + 16 + (entry >> 24)
    for length in range(LOOK + 1, 17):
        beyond, count = 2 * beyond + np.int64(word >> np.uint64(64 - length) & np.uint64(1)), data[counts + length - 1]
        if beyond < count:
            return _step(length, np.int64(data[symbols + beyond]))  # type: ignore[arg-type]
        beyond, symbols = beyond - count, symbols + count
    return 0


@inline
def _entry(lookup: U32 | I64, table: int, word: Any) -> Any:
    return np.int64(lookup[np.uint64(table), word >> np.uint64(64 - LOOK)])


@inline
def _one_step(data: U8, header: I64, lookup: U32, table: int, word: Any) -> int:
    step = _entry(lookup, table, word)
    return _long_step(data, header[TABLES + table], step, word) if step & 0xFFFF == _LONG_CODE else step


@inline
def _value(word: Any, step: Any) -> Any:
    mask = step >> 16 & 0xFFFF
    value = np.int64(word >> np.uint64(-step & 63)) & mask
    return value - (mask & (2 * value - mask) >> 63)  # Those with a leading 0 are negative.


@inline
def read_dc(data: U8, header: I64, lookup: U32, table: int, bits: U8, position: int) -> tuple[int, int]:
    """The position after a DC difference, or LOST, and the difference."""
    word = peek(bits, position)
    step = _one_step(data, header, lookup, table, word)
    return position + (step & 0xFF) if step else LOST, _value(word, step)


@inline
def _put(out: I16 | None, at: int, coefficient: int, value: int) -> None:
    if out is not None:
        out[np.uint64(at + coefficient * LANES)] = value


@inline
def read_ac(
    data: U8, header: I64, lookup: U32, pairs: I64, table: int, bits: U8, position: int, out: I16 | None, at: int
) -> int:
    """The position after a block, or LOST. Coefficient `k` goes to `out[at + k * LANES]`, which starts as zeros."""
    coefficient = 0
    while True:
        word = peek(bits, position)
        step = _entry(pairs, table, word)
        reached = coefficient + (step >> 8 & 0xFF)
        while reached < 63:
            _put(out, at, coefficient + (step >> 48), step >> 32)
            _put(out, at, reached, _value(word, step))
            position, coefficient = position + (step & 0xFF), reached
            # The next look-up comes from the old word, so that it does not wait for the load of the new one.
            step, word = _entry(pairs, table, word << np.uint64(step & 63)), peek(bits, position)
            reached += step >> 8 & 0xFF
        if reached == 63 or _END_OF_BLOCK <= reached < _END_OF_BLOCK + 63:
            _put(out, at, coefficient + (step >> 48), step >> 32)
            _put(out, at, 63, _value(word, step))
            return position + (step & 0xFF)
        step = _one_step(data, header, lookup, table, word)
        if step == 0:
            return LOST
        position, coefficient = position + (step & 0xFF), coefficient + (step >> 8 & 0xFF)
        # As in libjpeg, a run past the block's end stops at its last place. An end of block writes a 0 there.
        _put(out, at, min(coefficient, 63), _value(word, step))
        if coefficient >= 63:
            return position
