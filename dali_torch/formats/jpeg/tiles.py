"""The tiles of a box, packed so that a GPU can decode each with a thread of its own.

A pack is int32 words: the box's region, the fields below, a record for each tile, and the tiles' unstuffed bits.
"""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg import header as jpeg
from dali_torch.formats.jpeg import region as part
from dali_torch.formats.jpeg.dct import ZIGZAG
from dali_torch.formats.jpeg.seek import (
    bits_until,
    fits,
    position_of,
    restart,
    restarts_at,
    restore,
    row_entries,
    tile_mcus,
)
from dali_torch.native.jit import I32, I64, U8, U64, copy_bytes, inline, kernel

# The length of the pack, the blocks of an MCU, the MCUs of a tile and between restarts, and the width of the box.
WORDS, BLOCKS, TILE_MCUS, RESTART, WIDTH = range(part.FIELDS, part.FIELDS + 5)
# For each component, in the file's order: `quantisation step << 6 | place in the block`.
STEPS = WIDTH + 1
# For each component, a DC and an AC table. Each has `first code << 8 | its symbol's number` for the 16 code lengths,
# with codes extended to 16 bits, and then a byte for each symbol.
CODES, CODE_WORDS = STEPS + 3 * 64, 16 + 64
# For each tile: its position in bits from the start of the pack, its three DC predictors, and the MCUs until a restart.
TILES, TILE_WORDS = CODES + 6 * CODE_WORDS, 5


@inline
def _write_codes(data: U8, counts: int, out: I32, out_bytes: U8, at: int) -> None:
    code = number = 0
    for length in range(16):
        out[at + length] = code << 8 | number & 0xFF
        code, number = code + (data[counts + length] << 15 - length), number + data[counts + length]
    if number:
        copy_bytes(out_bytes, 4 * (at + 16), data, counts + 16, number)


@inline
def _write_tables(data: U8, header: I64, out: I32, out_bytes: U8) -> None:
    jpeg.read_steps(data, header, out[STEPS:])
    for at in range(64 * header[jpeg.COMPONENTS]):
        out[STEPS + at] = out[STEPS + at] << 6 | ZIGZAG[at & 63]
    for block in range(header[jpeg.BLOCKS] - header[jpeg.COMPONENTS], header[jpeg.BLOCKS]):
        at = CODES + 2 * header[jpeg.COMPONENT_OF + block] * CODE_WORDS
        _write_codes(data, header[jpeg.TABLES + header[jpeg.DC_TABLE_OF + block]], out, out_bytes, at)
        _write_codes(data, header[jpeg.TABLES + header[jpeg.AC_TABLE_OF + block]], out, out_bytes, at + CODE_WORDS)


@kernel
def pack(data: U8, header: I64, table: U64, box: I64, out: I32) -> tuple[int, int, int]:
    """Write the pack of `box` (top, left, bottom, right). Gives its words, tiles and blocks.

    All are 0 if `table` is not this picture's seek table, or `out` is too short. The scan and its Huffman tables are
    not checked here: `build_table` did that.
    """
    nothing = 0, 0, 0
    if not fits(header, table) or len(out) < TILES:
        return nothing
    region = part.region_of(header, box)
    if len(region) == 0:
        return nothing
    for field in range(part.FIELDS):
        out[field] = region[field]
    entries, tile, interval = row_entries(header), tile_mcus(header), header[jpeg.RESTART]
    out_bytes = out.view(np.uint8)
    out[BLOCKS], out[TILE_MCUS], out[RESTART], out[WIDTH] = header[jpeg.BLOCKS], tile, interval, box[3] - box[1]
    _write_tables(data, header, out, out_bytes)

    top, bottom, first = region[part.FIRST_ROW], region[part.STOP_ROW], region[part.FIRST_TILE]
    stop, (bits, size) = first - -region[part.COLUMNS] // tile, bits_until(data, header, table, bottom)
    tiles, predictors = (bottom - top) * (stop - first), np.empty(3, np.int64)
    record, used = TILES, 4 * (TILES + TILE_WORDS * tiles)
    for row in range(top, bottom):
        start = position_of(table[row * entries + first]) >> 3
        end = position_of(table[row * entries + stop]) + 7 >> 3
        if not start < end <= size or used + end - start > min(len(out_bytes), 1 << 28):
            return nothing
        copy_bytes(out_bytes, used, bits, start, end - start)
        for number in range(first, stop):
            position = restore(table[row * entries + number], predictors)
            mcu = row * header[jpeg.MCU_COLUMNS] + number * tile
            if restarts_at(header, mcu):
                position = restart(position, predictors)
            out[record], out[record + 4] = position + 8 * (used - start), interval - mcu % interval if interval else 0
            out[record + 1], out[record + 2], out[record + 3] = predictors[0], predictors[1], predictors[2]
            record += TILE_WORDS
        used += end - start
    out[WORDS] = used + 3 >> 2
    return used + 3 >> 2, tiles, (bottom - top) * region[part.COLUMNS] * header[jpeg.BLOCKS]
