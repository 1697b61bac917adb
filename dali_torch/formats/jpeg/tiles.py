"""The tiles of a rectangle, packed so that a GPU can decode each with a thread of its own.

A pack is int32 words: the fields below, the code tables, a record for each tile, and the tiles' unstuffed bits.
"""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg import header as jpeg
from dali_torch.formats.jpeg.cut import covering_mcus
from dali_torch.formats.jpeg.entropy import unstuff
from dali_torch.formats.jpeg.header import be16, symbol_count
from dali_torch.formats.jpeg.seek import position_of, restart, restarts_at, restore, row_entries, tile_mcus
from dali_torch.jit import I32, I64, U8, U64, copy_bytes, inline, kernel

WORDS = 0  # The length of the pack.
BLOCKS, LUMA_BLOCKS = 1, 2  # Of an MCU.
WIDE, TALL = 3, 4  # 1 where an axis has half as many colour samples as pixels.
COLUMNS, TILE_MCUS, ROW_TILES = 5, 6, 7  # MCUs in a row of the region, MCUs in a tile, and tiles in a row.
RESTART = 8
TOP, LEFT, WIDTH = 9, 10, 11  # The box, in pixels from the region's corner.
LAST_ROW, LAST_COLUMN = 12, 13  # The picture's last colour sample, counted from the same corner.

# For each component, in zigzag order: `quantisation step << 6 | place in the block`.
STEPS = 16
# For each component, a DC and an AC table. Each has `first code << 8 | its symbol's number` for the 16 code lengths,
# with codes extended to 16 bits, and then a byte for each symbol.
CODES, CODE_WORDS = STEPS + 3 * 64, 16 + 64
# For each tile: its position in bits from the start of the pack, its three DC predictors, and the MCUs until a restart.
TILES, TILE_WORDS = CODES + 6 * CODE_WORDS, 5

_ZIGZAG = np.array(sorted(range(64), key=lambda at: (at // 8 + at % 8, at if (at // 8 + at % 8) % 2 else -at)))


@inline
def _is_named(data: U8, at: int, end: int, length: int, name: int) -> bool:
    return end - at >= 4 + length and be16(data, at + 4) << 16 | be16(data, at + 6) == name


@inline
def _write_steps(data: U8, header: I64, out: I32) -> bool:
    """False unless each component has a quantisation table, and libjpeg would take the picture for grey or YCbCr."""
    frame, components = header[jpeg.FRAME], header[jpeg.COMPONENTS]
    at, found, jfif, transform = 2, 0, False, -1
    while at < header[jpeg.SCAN]:
        marker, end = data[at + 1], at + 2 + be16(data, at + 2)
        jfif |= marker == jpeg.JFIF and _is_named(data, at, end, 14, 0x4A464946) and data[at + 8] == 0
        if marker == jpeg.ADOBE and _is_named(data, at, end, 12, 0x41646F62) and data[at + 8] == 0x65:
            transform = np.int64(data[at + 15])  # type: ignore[assignment]
        at += 4
        while marker == jpeg.DQT and at < end:
            width = 1 + (data[at] >> 4)
            if data[at] & 0xEC or at + 1 + 64 * width > end:
                return False
            for component in range(components):
                if data[frame + 12 + 3 * component] == data[at] & 3:
                    found |= 1 << component
                    for place in range(64):
                        step = be16(data, at + 1 + 2 * place) if width == 2 else np.int64(data[at + 1 + place])
                        out[STEPS + 64 * component + place] = step << 6 | _ZIGZAG[place]
            at += 1 + 64 * width
        at = end
    return found == (1 << components) - 1 and (
        components == 1 or jfif or transform == 1 or (transform < 0 and data[frame + 10] != ord("R"))
    )


@inline
def _write_codes(data: U8, counts: int, out: I32, out_bytes: U8, at: int) -> None:
    code = number = 0
    for length in range(16):
        out[at + length] = code << 8 | number & 0xFF
        code, number = code + (data[counts + length] << 15 - length), number + data[counts + length]
    if number:
        copy_bytes(out_bytes, 4 * (at + 16), data, counts + 16, symbol_count(data, counts))


@inline
def _write_layout(data: U8, header: I64, out: I32) -> bool:
    """False unless there are one or two pixels to a colour sample along each axis, upsampled in the usual way."""
    wide, tall = header[jpeg.MCU_WIDTH] // 8 - 1, header[jpeg.MCU_HEIGHT] // 8 - 1
    out[BLOCKS], out[LUMA_BLOCKS], out[WIDE], out[TALL] = header[jpeg.BLOCKS], (1 + wide) * (1 + tall), wide, tall
    out[TILE_MCUS], out[RESTART] = tile_mcus(header), header[jpeg.RESTART]
    colours = header[jpeg.FRAME] + 14
    return header[jpeg.COMPONENTS] == 1 or (
        data[colours] == data[colours + 3] == 0x11 and wide | tall <= 1 and header[jpeg.WIDTH] > 4 * wide
    )


@kernel
def pack(data: U8, header: I64, table: U64, box: I64, out: I32) -> tuple[int, int, int]:
    """Write the pack of `box` (top, left, bottom, right). Gives its words, tiles and blocks.

    All are 0 if the method does not fit, or `out` is too short. `table` vouches for the scan and its Huffman tables.
    """
    mcus, nothing = covering_mcus(header, table, box), (0, 0, 0)
    if len(mcus) == 0 or len(out) < TILES or not (_write_layout(data, header, out) and _write_steps(data, header, out)):
        return nothing
    entries, tile = row_entries(header), tile_mcus(header)
    top, bottom, first, stop = mcus[0], mcus[2], mcus[1] // tile, -(-mcus[3] // tile)
    row, column = top * header[jpeg.MCU_HEIGHT], first * tile * header[jpeg.MCU_WIDTH]
    out[COLUMNS], out[ROW_TILES] = mcus[3] - first * tile, stop - first
    out[TOP], out[LEFT], out[WIDTH] = box[0] - row, box[1] - column, box[3] - box[1]
    out[LAST_ROW] = header[jpeg.HEIGHT] - 1 - row >> out[TALL]
    out[LAST_COLUMN] = header[jpeg.WIDTH] - 1 - column >> out[WIDE]
    out_bytes = out.view(np.uint8)
    for block in range(out[LUMA_BLOCKS] - 1, out[BLOCKS]):
        at = CODES + 2 * header[jpeg.COMPONENT_OF + block] * CODE_WORDS
        _write_codes(data, header[jpeg.TABLES + header[jpeg.DC_TABLE_OF + block]], out, out_bytes, at)
        _write_codes(data, header[jpeg.TABLES + header[jpeg.AC_TABLE_OF + block]], out, out_bytes, at + CODE_WORDS)

    tiles, predictors = (bottom - top) * (stop - first), np.empty(3, np.int64)
    bits, size = unstuff(data, header, position_of(table[bottom * entries - 1]) // 8 + 1, np.empty(0, np.int64))
    record, used = TILES, 4 * (TILES + TILE_WORDS * tiles)
    for row in range(top, bottom):
        start = position_of(table[row * entries + first]) >> 3
        end = position_of(table[row * entries + stop]) + 7 >> 3
        if not start < end <= size or used + end - start > min(len(out_bytes), 1 << 28):
            return nothing
        copy_bytes(out_bytes, used, bits, start, end - start)
        for number in range(first, stop):
            position = restore(table[row * entries + number], predictors)
            mcu, interval = row * header[jpeg.MCU_COLUMNS] + number * tile, header[jpeg.RESTART]
            if restarts_at(header, mcu):
                position = restart(position, predictors)
            out[record], out[record + 4] = position + 8 * (used - start), interval - mcu % interval if interval else 0
            out[record + 1], out[record + 2], out[record + 3] = predictors[0], predictors[1], predictors[2]
            record += TILE_WORDS
        used += end - start
    out[WORDS] = used + 3 >> 2
    return used + 3 >> 2, tiles, (bottom - top) * out[COLUMNS] * out[BLOCKS]
