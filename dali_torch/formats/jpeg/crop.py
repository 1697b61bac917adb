"""A box of a JPEG as pixels, on the CPU.

The inverse DCT writes its samples into `planes`, a 2-D byte array in which all the region's MCUs stand side by side.
Its first 8 or 16 lines hold the luma, and 8 lines follow for each colour. `_write_pixels` turns those into RGB.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg import region as part
from dali_torch.formats.jpeg.dct import PANEL, inverse
from dali_torch.formats.jpeg.entropy import LOST, look_up_tables, pair_tables, read_ac, read_dc
from dali_torch.formats.jpeg.header import (
    AC_TABLE_OF,
    BLOCKS,
    COMPONENT_OF,
    COMPONENTS,
    DC_TABLE_OF,
    MCU_COLUMNS,
    MCU_HEIGHT,
    MCU_WIDTH,
    read_steps,
)
from dali_torch.formats.jpeg.seek import bits_until, restart, restarts_at, restore, row_entries, tile_mcus
from dali_torch.native.jit import I16, I32, I64, U8, U32, U64, borrowed, inline, kernel
from dali_torch.native.vector import (
    LANES,
    aligned,
    load_bytes,
    load_ints,
    load_pairs,
    store_interleaved,
    store_ints,
    to_level,
)

UNFIT = -1  # From `decode`: the picture needs another decoder.
_SPARE = 4096  # Lets this file and the resize read and write whole vectors at the end of the last row.


@inline
def _read_mcu(
    data: U8, header: I64, lookup: U32, pairs: I64, bits: U8, position: int, predictors: I64, panels: I16, lane: int
) -> int:
    """The position after an MCU, or LOST. Luma blocks that are neighbours in the picture are so in the panels too."""
    wide = header[MCU_WIDTH] >> 4
    for block in range(header[BLOCKS]):
        component, at = header[COMPONENT_OF + block], block * PANEL + lane
        if component == 0:
            across = (lane << wide) + (block & wide)
            at = ((block & ~wide) + (across >> 4)) * PANEL + (across & 15)
        position, difference = read_dc(data, header, lookup, header[DC_TABLE_OF + block], bits, position)
        if position == LOST:
            break
        predictors[component] += difference
        panels[np.uint64(at)] = predictors[component]
        position = read_ac(data, header, lookup, pairs, header[AC_TABLE_OF + block], bits, position, panels, at)
        if position == LOST:
            break
    return position


@inline
def _write_panels(header: I64, panels: I16, steps: I32, work: I32, planes: U8, pitch: int, first_mcu: int) -> bool:
    wide, sound = header[MCU_WIDTH] >> 4, True
    for block in range(header[BLOCKS]):
        component = header[COMPONENT_OF + block]
        if component == 0:
            at = 8 * ((block >> wide) * pitch + (first_mcu << wide) + (block & wide) * LANES)
        else:
            at = (header[MCU_HEIGHT] + 8 * (component - 1)) * pitch + 8 * first_mcu
        sound &= inverse(panels[block * PANEL :], steps[64 * component :], work, planes[at:], pitch)
    for at in range(len(panels)):
        panels[at] = 0
    return sound


@kernel
def _read_planes(data: U8, header: I64, table: U64, region: I64, planes: U8, pitch: int) -> bool:
    lookup, (bits, size) = look_up_tables(data, header), bits_until(data, header, table, region[part.STOP_ROW])
    if len(lookup) == 0:
        return False
    steps, work = np.empty(3 * 64, np.int32), aligned(PANEL)
    read_steps(data, header, steps)
    pairs = pair_tables(lookup, header, len(data))
    panels, predictors, count = aligned(header[BLOCKS] * PANEL // 2).view(np.int16), np.empty(3, np.int64), 0
    total = (region[part.STOP_ROW] - region[part.FIRST_ROW]) * region[part.COLUMNS]
    for row in range(region[part.FIRST_ROW], region[part.STOP_ROW]):
        position = restore(table[row * row_entries(header) + region[part.FIRST_TILE]], predictors)
        first = row * header[MCU_COLUMNS] + region[part.FIRST_TILE] * tile_mcus(header)
        for mcu in range(first, first + region[part.COLUMNS]):
            if restarts_at(header, mcu):
                position = restart(position, predictors)
            if position > 8 * size:
                return False
            position = _read_mcu(data, header, lookup, pairs, bits, position, predictors, panels, count & 15)
            count += 1
            due = count & 15 == 0 or count == total
            if due and not _write_panels(header, panels, steps, work, planes, pitch, count - 1 & -LANES):
                return False
        if position > 8 * size:
            return False
    return True


@inline
def _line(y: int, halved: int, pitch: int, columns: int) -> int:
    """Where row `y` begins in a plane whose MCUs have `8 << halved` lines, and `columns` samples in each row."""
    return (y & (8 << halved) - 1) * pitch + (y >> 3 + halved) * columns


@inline
def _blend_rows(planes: U8, near: int, far: int, count: int, sums: I32, at: int) -> None:
    """One colour down the picture, by libjpeg's triangle filter: from the nearest row of samples and the next nearest.

    `count` sums go to `sums[at:]`, with the first and the last repeated beside them.
    """
    for x in range(0, count, LANES):
        store_ints(sums, at + x, load_bytes(planes, near + x) * 3 + load_bytes(planes, far + x))
    sums[at - 1], sums[at + count] = sums[at], sums[at + count - 1]


@inline
def _packed(luma: Any, blue: Any, red: Any) -> Any:
    grey, cb, cr = (luma << 16) + 32768, blue - 128, red - 128
    green = to_level(grey - cb * 22554 - cr * 46802 >> 16)
    return to_level(grey + cr * 91881 >> 16) | green << 8 | to_level(grey + cb * 116130 >> 16) << 16


@inline
def _across(sums: I32, sample: int, odd: int, tall: int) -> Any:
    """One colour of every other pixel, which is an odd or an even one, from the sum at `sample` on."""
    bias = 8 - odd if tall else 4 + 4 * odd
    return load_ints(sums, sample) * 3 + load_ints(sums, sample + 2 * odd - 1) + bias >> 4


@inline
def _convert_wide(lumas: U8, sums: I32, blue: int, red: int, odd: int, tall: int, out: U8, width: int) -> None:
    """A row that has half as many colour samples as pixels. `odd` says whether it begins with a sample's second."""
    for x in range(0, width + 1 >> 1, LANES):
        pairs = load_pairs(lumas, 2 * x)
        first = _packed(pairs & 255, _across(sums, blue + x, odd, tall), _across(sums, red + x, odd, tall))
        cb, cr = _across(sums, blue + x + odd, 1 - odd, tall), _across(sums, red + x + odd, 1 - odd, tall)
        store_interleaved(out, 8 * x, first, _packed(pairs >> 8, cb, cr))


@kernel
def _write_pixels(header: I64, region: I64, planes: U8, pitch: int, height: int, width: int, pixels: I32) -> None:
    """A row's last vector may run into the next row, which is written later."""
    columns, left, wide, tall = 8 * region[part.COLUMNS], region[part.LEFT], region[part.WIDE], region[part.TALL]
    blue, red, count = (8 << tall) * pitch, ((8 << tall) + 8) * pitch, min(columns, region[part.LAST_COLUMN] + 1)
    blues, reds = LANES, columns + 3 * LANES  # Their places in `sums`.
    sums, planes, out = aligned(2 * reds), borrowed(planes), borrowed(pixels.view(np.uint8))
    for row in range(height):
        y, at = region[part.TOP] + row, row * width
        luma, near = _line(y, tall, pitch, columns << wide) + left, _line(y >> tall, 0, pitch, columns)
        if header[COMPONENTS] == 1:
            for x in range(0, width, LANES):
                store_ints(pixels, at + x, load_bytes(planes, luma + x) * 0x010101)
        elif wide or tall:
            far = _line(min(max((y >> tall) + tall * (2 * (y & 1) - 1), 0), region[part.LAST_ROW]), 0, pitch, columns)
            _blend_rows(planes, blue + near, blue + far, count, sums, blues)
            _blend_rows(planes, red + near, red + far, count, sums, reds)
            if wide:
                first = left >> 1
                _convert_wide(planes[luma:], sums, blues + first, reds + first, left & 1, tall, out[4 * at :], width)
            for x in range(0, 0 if wide else width, LANES):
                cb = load_ints(sums, blues + left + x) + (1 + (y & 1)) >> 2
                cr = load_ints(sums, reds + left + x) + (1 + (y & 1)) >> 2
                store_ints(pixels, at + x, _packed(load_bytes(planes, luma + x), cb, cr))
        else:
            for x in range(0, width, LANES):
                cb, cr = load_bytes(planes, blue + near + left + x), load_bytes(planes, red + near + left + x)
                store_ints(pixels, at + x, _packed(load_bytes(planes, luma + x), cb, cr))


@kernel
def decode(data: U8, header: I64, table: U64, box: I64, buffer: U8) -> int:
    """Write the pixels of `box` (top, left, bottom, right), four bytes each, at the start of `buffer`.

    Gives the bytes that `buffer` must have, or UNFIT. If it has fewer, nothing is written.
    A wrong table gives wrong pixels, but no read out of bounds.
    """
    region, height, width = part.region_of(header, table, box), box[2] - box[0], box[3] - box[1]
    if len(region) == 0:
        return UNFIT
    mcus = (region[part.STOP_ROW] - region[part.FIRST_ROW]) * region[part.COLUMNS]
    pitch = (mcus + 15 & -LANES) * header[MCU_WIDTH] + 64  # Lines a power of two apart would share cache sets.
    start = 4 * height * width + _SPARE & -64
    needed = start + (header[MCU_HEIGHT] + 8 * (header[COMPONENTS] - 1)) * pitch
    if needed <= len(buffer):
        if not _read_planes(data, header, table, region, buffer[start:], pitch):
            return UNFIT
        _write_pixels(header, region, buffer[start:], pitch, height, width, buffer[:start].view(np.int32))
    return needed
