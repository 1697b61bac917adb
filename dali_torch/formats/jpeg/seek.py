"""Seek tables: where in the entropy-coded data each tile of a picture begins.

Each MCU row has an entry for every tile and one for the row's end. An entry is the decoder's state as it leaves the MCU
before: 28 bits of position in the unstuffed data, under three DC predictors of 12 bits each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg.entropy import LOST, look_up_tables, pair_tables, read_ac, read_dc, unstuff
from dali_torch.formats.jpeg.header import (
    AC_TABLE_OF,
    BLOCKS,
    COMPONENT_OF,
    DC_TABLE_OF,
    MCU_COLUMNS,
    MCU_ROWS,
    MCU_WIDTH,
    RESTART,
    SCAN,
)
from dali_torch.native.jit import I64, U8, U32, U64, inline, kernel

TILE = 32  # Pixels.
_POSITION_BITS = 28


@inline
def tile_mcus(header: I64) -> int:
    return TILE // header[MCU_WIDTH]


@inline
def row_entries(header: I64) -> int:
    return -(-header[MCU_COLUMNS] // tile_mcus(header)) + 1


@inline
def position_of(entry: Any) -> int:
    return np.int64(entry) & (1 << _POSITION_BITS) - 1  # type: ignore[return-value]


@inline
def restore(entry: Any, predictors: I64) -> int:
    for component in range(3):
        predictors[component] = (np.int64(entry) >> (_POSITION_BITS + 12 * component) & 0xFFF) - 2048
    return position_of(entry)


@kernel
def bits_until(data: U8, header: I64, table: U64, row: int) -> tuple[U8, int]:
    """The unstuffed scan as far as the start of MCU row `row`, and its length."""
    return unstuff(data, header, position_of(table[row * row_entries(header) - 1]) // 8 + 1, np.empty(0, np.int64))


@inline
def restarts_at(header: I64, mcu: int) -> bool:
    return header[RESTART] != 0 and mcu % header[RESTART] == 0


@inline
def restart(position: int, predictors: I64) -> int:
    predictors[0] = predictors[1] = predictors[2] = 0
    return position + 7 & ~7


@inline
def _skip_mcu(data: U8, header: I64, lookup: U32, pairs: I64, bits: U8, position: int, predictors: I64) -> int:
    """The position after an MCU, or LOST."""
    for block in range(header[BLOCKS]):
        position, difference = read_dc(data, header, lookup, header[DC_TABLE_OF + block], bits, position)
        if position == LOST:
            break
        predictors[header[COMPONENT_OF + block]] += difference
        position = read_ac(data, header, lookup, pairs, header[AC_TABLE_OF + block], bits, position, None, 0)
        if position == LOST:
            break
    return position


@kernel
def build_table(data: U8, header: I64) -> U64:
    """The picture's seek table. It is empty unless we can decode this JPEG and its whole scan is valid."""
    nothing = np.empty(0, np.uint64)
    mcus = header[MCU_ROWS] * header[MCU_COLUMNS]
    if header[SCAN] == 0 or len(data) * 8 >> _POSITION_BITS or mcus > 4 * len(data):
        return nothing
    markers = np.full(mcus // header[RESTART] + 2 if header[RESTART] else 1, -1, np.int64)
    bits, size = unstuff(data, header, len(data), markers)
    lookup = look_up_tables(data, header)
    if size < 0 or len(lookup) == 0:
        return nothing
    pairs = pair_tables(lookup, header, len(data))
    table = np.empty(header[MCU_ROWS] * row_entries(header), np.uint64)
    predictors, position, mcu, restarts = np.zeros(3, np.int64), 0, 0, 0
    for row in range(header[MCU_ROWS]):
        for tile in range(row_entries(header)):
            entry = position
            for component in range(3):
                if not -2048 <= predictors[component] < 2048:
                    return nothing
                entry |= predictors[component] + 2048 << (_POSITION_BITS + 12 * component)
            table[row * row_entries(header) + tile] = entry
            for _ in range(min(tile_mcus(header), (row + 1) * header[MCU_COLUMNS] - mcu)):
                if mcu and restarts_at(header, mcu):
                    position = restart(position, predictors)
                    if 8 * markers[restarts] != position:
                        return nothing
                    restarts += 1
                position, mcu = _skip_mcu(data, header, lookup, pairs, bits, position, predictors), mcu + 1
                if position > 8 * size:
                    return nothing
    return table if position + 7 >> 3 == size and markers[restarts] < 0 else nothing
