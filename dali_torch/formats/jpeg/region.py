"""The part of a picture that has to be decoded for a box."""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg.header import HEIGHT, MCU_HEIGHT, MCU_WIDTH, WIDTH
from dali_torch.formats.jpeg.seek import tile_mcus
from dali_torch.native.jit import I64, inline, kernel

# A region is one int64 array. It has MCU rows [FIRST_ROW, STOP_ROW), and in each COLUMNS MCUs from tile FIRST_TILE on.
FIRST_ROW, STOP_ROW, FIRST_TILE, COLUMNS = range(4)
TOP, LEFT = 4, 5  # The box, in pixels from the region's corner.
LAST_ROW, LAST_COLUMN = 6, 7  # The picture's last colour sample, counted from the same corner.
WIDE, TALL = 8, 9  # 1 where an axis has half as many colour samples as pixels.
FIELDS = 10


@inline
def _cover(start: int, stop: int, extent: int, mcu: int) -> tuple[int, int]:
    """The MCUs that decide pixels [start, stop) of an axis. Upsampling reads a colour sample to each side."""
    reach = mcu // 16
    return max(start - reach, 0) // mcu, -(-min(stop + reach, extent) // mcu)


@kernel
def region_of(header: I64, box: I64) -> I64:
    """The region of `box` (top, left, bottom, right). Empty if the box is not inside the picture."""
    region = np.empty(FIELDS, np.int64)
    if not (0 <= box[0] < box[2] <= header[HEIGHT] and 0 <= box[1] < box[3] <= header[WIDTH]):
        return region[:0]
    region[FIRST_ROW], region[STOP_ROW] = _cover(box[0], box[2], header[HEIGHT], header[MCU_HEIGHT])
    first, stop = _cover(box[1], box[3], header[WIDTH], header[MCU_WIDTH])
    region[FIRST_TILE], first = first // tile_mcus(header), first - first % tile_mcus(header)
    top, left = region[FIRST_ROW] * header[MCU_HEIGHT], first * header[MCU_WIDTH]
    region[COLUMNS], region[TOP], region[LEFT] = stop - first, box[0] - top, box[1] - left
    region[WIDE], region[TALL] = header[MCU_WIDTH] // 16, header[MCU_HEIGHT] // 16
    region[LAST_ROW] = header[HEIGHT] - 1 - top >> region[TALL]
    region[LAST_COLUMN] = header[WIDTH] - 1 - left >> region[WIDE]
    return region
