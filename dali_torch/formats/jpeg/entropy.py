"""Reading a baseline scan at several places at once.

One symbol must be looked up before the next can be, and where a block ends cannot be predicted. So `STREAMS` runs of
MCUs take turns, and each is a state machine with no branch. A block has `SLOTS` states. A state's record gives the next
symbol's table, and the state to which that symbol's zeros are added. The result is also where its coefficient goes.

Slots 0 to 63 are the block's coefficients. After them come those that a run of zeros past its end reaches, and those
from `END_OF_BLOCK`, `LONG_CODE` and `NO_CODE` on. Every run ends with the last block, so a shorter one starts later.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

import numpy as np

from dali_torch.formats.jpeg import huffman
from dali_torch.formats.jpeg.header import AC_TABLE_OF, BLOCKS, DC_TABLE_OF, TABLES
from dali_torch.formats.jpeg.huffman import END_OF_BLOCK, ENTRIES, LONG_CODE, LONG_CODES, LOOK, PAIRS, fill, peek
from dali_torch.native.jit import I64, U8, inline, kernel
from dali_torch.native.vector import Array, Value, aligned, repeat, traced

STREAMS, SLOTS = 4, 288
_MOST_BLOCKS = 16  # In a run.
_LAST_PAIRED = 59  # From a later coefficient, the first symbol of a pair might end the block.
_WORTH_PAIRING = 4000  # Bytes. In a smaller file, making the table of pairs costs more time than it saves.
# States that are never left, since their table is all zeros. DONE is a power of two, above all that are still running.
DONE, _FAILED = 8192, 8193
IDLE = DONE - SLOTS * (_MOST_BLOCKS + 1)
# A reader is one int64 array, so that the loop needs one register for it. It has the look-up tables, the states'
# records, and for each stream an int16 for each state. These say where state 0 would be.
_STATES = DONE + 32 - IDLE
_ZEROS = 8 * ENTRIES
_RECORDS = _ZEROS + huffman.TABLE + 8 - IDLE
_RUNS = 4 * (_RECORDS + IDLE + _STATES) - IDLE  # In int16s.


@kernel
def new_reader(data: U8, header: I64, blocks: int) -> I64:
    """A reader for runs of up to `blocks` blocks. Empty if a Huffman table is not one that we read."""
    reader, pairs = aligned((_RUNS + IDLE + STREAMS * _STATES) // 4, np.int64), PAIRS * (len(data) > _WORTH_PAIRING)
    for table in range(8):
        counts, kind = header[TABLES + table], huffman.AC if table >= 4 else huffman.DC
        if counts and not huffman.write_tables(data, counts, kind, reader, table * ENTRIES):
            return reader[:0]
        if counts and pairs and kind == huffman.AC:
            huffman.write_pairs(reader, table * ENTRIES)
    fill(reader, _ZEROS, _ZEROS + huffman.TABLE, 0)
    following = _ZEROS
    for count in range(1, blocks + 2):
        own, first = -count % header[BLOCKS], DONE - SLOTS * count
        dc, ac, at = ENTRIES * header[DC_TABLE_OF + own], ENTRIES * header[AC_TABLE_OF + own], _RECORDS + first
        fill(reader, at + 64, at + SLOTS - 4, _FAILED | _ZEROS << 32)
        fill(reader, at + END_OF_BLOCK, at + LONG_CODE, first + SLOTS | following << 32)
        for slot in range(64):
            reader[np.uint64(at + slot)] = first + slot + 1 | ac + (pairs if slot < _LAST_PAIRED else 0) << 32
            reader[np.uint64(at + LONG_CODE + slot)] = first + slot | ac + LONG_CODES << 32
        reader[at + 63], reader[at + LONG_CODE] = first + SLOTS | following << 32, first - 1 | dc + LONG_CODES << 32
        following = dc
        for stream in range(STREAMS):
            fill(reader, first_block(stream, count) // 4, first_block(stream, count) // 4 + 16, 0)
    for state in (IDLE, DONE, _FAILED):
        reader[_RECORDS + state] = state | _ZEROS << 32
    return reader


@inline
def first_state(blocks: int) -> int:
    """The state from which a stream reads that many blocks, which are whole MCUs."""
    return DONE - SLOTS * (blocks + 1) + 63


@inline
def first_block(stream: int, blocks: int) -> int:
    """At which of the reader's int16s a run's blocks begin. They are `SLOTS` apart."""
    return _RUNS + stream * _STATES + DONE - SLOTS * blocks


@traced
def first_of(reader: Array, block: Value) -> Value:
    """The first int16 of a block."""
    return reader.view(np.int16).load(block)


def _run_streams(reader: Array, bits: Array, positions: Array, states: Array, coefficients: bool) -> Value:
    data, halves = reader.view(np.uint8), reader.view(np.int16)

    def step(stream: int, word: Value, position: Value, state: Value) -> tuple[Value, ...]:
        """Read the entry for the top of `word`. Gives the word, position and state after it, and its last value."""
        base, table = (data.load(8 * state + (8 * _RECORDS + at), dtype=np.uint32) for at in (0, 4))
        entry, run = 8 * (table + (word >> 64 - LOOK)).astype(np.int64), _RUNS + stream * _STATES
        taken, reached = data.load(entry).astype(np.int64), (base + data.load(entry + 1)).astype(np.int64)
        value = (word >> (-taken & 63)).astype(np.int16) + data.load(entry + 2, dtype=np.int16)
        if coefficients:
            halves.store(state + (run + 1), data.load(entry + 4, 4, np.int8).astype(np.int16))
        else:
            halves.store(base.astype(np.int64) + run, position.astype(np.int16))
        return word << (taken & 63), position + taken, reached, value

    def turn(*values: Value) -> tuple[Value, list[Value]]:
        places, own = values[:STREAMS], values[STREAMS:]
        words = tuple(peek(bits, place) for place in places)
        for _ in range(2):
            words, places, own, found = zip(*map(step, range(STREAMS), words, places, own), strict=True)
            # Only after every stream's loads, since a load may wait for the addresses of earlier stores.
            for stream in range(STREAMS * coefficients):
                halves.store(own[stream] + (_RUNS + stream * _STATES), found[stream])
        return reduce(or_, own) < DONE, [*places, *own]

    values = repeat(turn, *map(positions.load, range(STREAMS)), *map(states.load, range(STREAMS)))
    for stream in range(STREAMS):
        positions.store(stream, values[stream])
        states.store(stream, values[STREAMS + stream])
    stopped = reduce(or_, ((state & DONE) << stream for stream, state in enumerate(values[STREAMS:])))
    return (stopped >> DONE.bit_length() - 1).trailing_zeros()


@traced
def read_blocks(reader: Array, bits: Array, positions: Array, states: Array) -> Value:
    """Read until a stream's run ends, in the state DONE if it was valid. Gives that stream. Not all may be IDLE.

    A block gets its DC difference and the AC coefficients that are not 0. It must be cleared for the next run.
    """
    return _run_streams(reader, bits, positions, states, True)


@traced
def skip_blocks(reader: Array, bits: Array, positions: Array, states: Array) -> Value:
    """As `read_blocks`, but the first int16 of each block gets the low bits of the position at which it begins."""
    return _run_streams(reader, bits, positions, states, False)
