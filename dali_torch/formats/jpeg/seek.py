"""Seek tables: where in the entropy-coded data each tile of a picture begins.

Each MCU row has an entry for every tile and one for the row's end. An entry is the decoder's state as it leaves the MCU
before: 28 bits of position in the unstuffed data, under three DC predictors of 12 bits each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg.entropy import (
    DONE,
    IDLE,
    SLOTS,
    STREAMS,
    first_block,
    first_of,
    first_state,
    new_reader,
    skip_blocks,
)
from dali_torch.formats.jpeg.header import (
    BLOCKS,
    COMPONENT_OF,
    DC_TABLE_OF,
    EOI,
    MCU_COLUMNS,
    MCU_ROWS,
    MCU_WIDTH,
    RESTART,
    SCAN,
)
from dali_torch.formats.jpeg.huffman import ENTRIES, read_symbol
from dali_torch.formats.jpeg.stuffing import SLACK, unstuff
from dali_torch.native.jit import I32, I64, U8, U64, inline, kernel
from dali_torch.native.vector import fill_with

TILE = 32  # Pixels.
_POSITION_BITS = 28
_START, _END, _SUMS, _MCU_FIELDS = 0, 1, 2, 5  # Of an MCU that has been read: its positions, and each DC's change.
_NEVER = 1 << 40


@inline
def tile_mcus(header: I64) -> int:
    return TILE // header[MCU_WIDTH]


@inline
def row_entries(header: I64) -> int:
    return -(-header[MCU_COLUMNS] // tile_mcus(header)) + 1


@inline
def fits(header: I64, table: U64) -> bool:
    """Whether a table has the length of this picture's."""
    return header[SCAN] != 0 and len(table) == header[MCU_ROWS] * row_entries(header)


@inline
def position_of(entry: Any) -> int:
    return np.int64(entry) & (1 << _POSITION_BITS) - 1  # type: ignore[return-value]


@inline
def restore(entry: Any, predictors: I64) -> int:
    for component in range(3):
        predictors[component] = (np.int64(entry) >> (_POSITION_BITS + 12 * component) & 0xFFF) - 2048
    return position_of(entry)


@inline
def _intervals(header: I64) -> int:
    """How many runs of MCUs the restart markers separate."""
    return -(-header[MCU_ROWS] * header[MCU_COLUMNS] // header[RESTART]) if header[RESTART] else 1


@kernel
def bits_until(data: U8, header: I64, table: U64, row: int) -> tuple[U8, int]:
    """The unstuffed scan as far as the start of MCU row `row`, and its length."""
    bits = np.empty(min(position_of(table[row * row_entries(header) - 1]) // 8 + 1, len(data)) + SLACK, np.uint8)
    return bits, unstuff(data, header[SCAN], bits, np.empty(_intervals(header), np.int64))[0]


@inline
def restarts_at(header: I64, mcu: int) -> bool:
    return header[RESTART] != 0 and mcu % header[RESTART] == 0


@inline
def restart(position: int, predictors: I64) -> int:
    predictors[0] = predictors[1] = predictors[2] = 0
    return position + 7 & ~7


@inline
def _note_mcu(reader: I64, header: I64, bits: U8, at: int, start: int, mcu: I32) -> None:
    """Add up the DC differences of the MCU whose first block is at `at` and whose bits begin at `start`."""
    mcu[_START], mcu[_SUMS], mcu[_SUMS + 1], mcu[_SUMS + 2] = start, 0, 0, 0
    for block in range(header[BLOCKS]):
        position = start + (first_of(reader, at + SLOTS * block) - start & 0xFFFF)
        difference = read_symbol(reader, ENTRIES * header[np.uint64(DC_TABLE_OF + block)], bits, position)[2]
        mcu[np.uint64(_SUMS + header[np.uint64(COMPONENT_OF + block)])] += difference


@kernel
def _read_between(
    reader: I64, header: I64, bits: U8, markers: I64, bounds: I64, run: int, found: I32, work: I64
) -> None:
    """Each stream reads MCUs, `run` at a time, from one of `bounds` to the next or until its row of `found` is full.

    A bound need not be the start of an MCU: Huffman codes that are read from a wrong place soon fall into step with
    the true ones. `work` has five rows, of which the first gets the numbers of MCUs found.
    """
    counts, positions, states, starts, next_marker = work[0], work[1], work[2], work[3], work[4]
    blocks, busy = header[BLOCKS], STREAMS
    for stream in range(STREAMS):
        counts[stream], positions[stream], states[stream], starts[stream], next_marker[stream] = (
            0,
            bounds[stream],
            DONE,
            -1,
            0,
        )
        while 8 * markers[next_marker[stream]] <= bounds[stream]:
            next_marker[stream] += 1
    while busy:
        stream = skip_blocks(reader, bits, positions, states)
        position, marker, count = starts[stream], markers[next_marker[stream]], counts[stream]
        if position < 0 or states[stream] != DONE:
            position = positions[stream] + (position >= 0)
        else:
            for left in range(run - 1, -1, -1):
                at = first_block(stream, left * blocks)  # Where the following MCU is.
                _note_mcu(reader, header, bits, at - SLOTS * blocks, position, found[stream, count])
                position = position + (first_of(reader, at) - position & 0xFFFF) if left else positions[stream]
                found[stream, count, _END], count = position, count + 1
                if position + 7 >> 3 >= marker:
                    break
        if starts[stream] >= 0 and position + 7 >> 3 >= marker:
            position, next_marker[stream] = 8 * marker, next_marker[stream] + 1
        counts[stream] = count
        if position < bounds[stream + 1] and count + run <= found.shape[1]:
            starts[stream], positions[stream], states[stream] = position, position, first_state(run * blocks)
        else:
            positions[stream], states[stream], busy = 0, IDLE, busy - 1


@kernel
def build_table(data: U8, header: I64) -> U64:
    """The picture's seek table. It is empty unless we can decode this JPEG and its whole scan is valid.

    The scan's parts are read at once. An MCU that was found there is used only if the one before it ends at its start.
    """
    mcus, nothing = header[MCU_ROWS] * header[MCU_COLUMNS], np.empty(0, np.uint64)
    if header[SCAN] == 0 or len(data) * 8 >> _POSITION_BITS or mcus > 4 * len(data):
        return nothing
    bits, markers = np.empty(len(data) + SLACK, np.uint8), np.empty(_intervals(header), np.int64)
    fill_with(markers, _NEVER)
    size, end = unstuff(data, header[SCAN], bits, markers[:-1])
    run = 1 if 0 < header[RESTART] < 16 else tile_mcus(header)  # What a run reads past a marker is wasted.
    reader = new_reader(data, header, run * header[BLOCKS])
    if end < 0 or data[end + 1] != EOI or len(reader) == 0:
        return nothing
    bounds, counts = np.empty(STREAMS + 1, np.int64), np.empty((2, 5, STREAMS), np.int64)
    found, lone = np.empty((STREAMS, mcus + run, _MCU_FIELDS), np.int32), np.empty((STREAMS, 1, _MCU_FIELDS), np.int32)
    for stream in range(STREAMS + 1):
        bounds[stream] = 8 * size * stream // STREAMS
    _read_between(reader, header, bits, markers, bounds, run, found, counts[0])
    table, predictors = np.empty(header[MCU_ROWS] * row_entries(header), np.uint64), np.empty(3, np.int64)
    sound = _join(reader, header, bits, size, markers, bounds, found, lone, counts, predictors, table)
    return table if sound else nothing


@inline
def _join(
    reader: I64, header: I64, bits: U8, size: int, markers: I64, bounds: I64, found: I32, lone: I32, counts: I64,
    predictors: I64, table: U64,
) -> bool:  # fmt: skip
    """Follow the true MCUs through those that were `found`, read the rest into `lone`, and write the table."""
    position, mcu, restarts, stream, number = restart(0, predictors), 0, 0, 0, 0
    entries, tile = row_entries(header), tile_mcus(header)
    for at in range(len(table)):
        entry = position
        for component in range(3):
            if not -2048 <= predictors[component] < 2048:
                return False
            entry |= predictors[component] + 2048 << (_POSITION_BITS + 12 * component)
        table[at] = entry
        for _ in range(min(tile, (at // entries + 1) * header[MCU_COLUMNS] - mcu)):
            if mcu and restarts_at(header, mcu):
                position = restart(position, predictors)
                if 8 * markers[restarts] != position:
                    return False
                restarts += 1
            while stream < STREAMS and (number == counts[0, 0, stream] or found[stream, number, _START] < position):
                stream, number = (stream + 1, 0) if number == counts[0, 0, stream] else (stream, number + 1)
            if stream < STREAMS and found[stream, number, _START] == position:
                own = found[stream, number]
            else:
                for other in range(STREAMS + 1):
                    bounds[other] = position + (other > 0)
                _read_between(reader, header, bits, markers[-1:], bounds, 1, lone, counts[1])
                if counts[1, 0, 0] == 0:
                    return False
                own = lone[0, 0]
            for component in range(3):
                predictors[component] += own[_SUMS + component]
            position, mcu = int(own[_END]), mcu + 1
            if position > 8 * size:
                return False
    return position + 7 >> 3 == size
