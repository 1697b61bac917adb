"""A box of a baseline JPEG as pixels, on the CPU."""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg import region as part
from dali_torch.formats.jpeg.dct import inverse
from dali_torch.formats.jpeg.entropy import (
    DONE,
    IDLE,
    SLOTS,
    STREAMS,
    first_block,
    first_of,
    first_state,
    new_reader,
    read_blocks,
)
from dali_torch.formats.jpeg.header import BLOCKS, COMPONENT_OF, MCU_COLUMNS, RESTART
from dali_torch.formats.jpeg.planes import UNFIT, placed_steps, plane_shape, room, write_pixels
from dali_torch.formats.jpeg.seek import bits_until, fits, restart, restarts_at, restore, row_entries, tile_mcus
from dali_torch.native.jit import I16, I64, U8, U64, inline, kernel

# A stream's run is `_COUNT` MCUs from a row and column of the region. Its tile ends at column `_STOP`.
_ROW, _COLUMN, _COUNT, _STOP, _PREDICTORS, _FIELDS = 0, 1, 2, 3, 4, 7


@inline
def _write_run(reader: I64, stream: int, run: I64, header: I64, region: I64, steps: I16, planes: U8) -> int:
    """Gives 0 unless a block's coefficients are out of range."""
    (lines, pitch), at, unsound = plane_shape(header, region), first_block(stream, run[_COUNT] * header[BLOCKS]), 0
    wide, tall = region[part.WIDE], region[part.TALL]
    for column in range(run[_COLUMN], run[_COLUMN] + run[_COUNT]):
        colour = 8 * (run[_ROW] * pitch + column)
        luma = 8 * ((run[_ROW] << tall) * pitch + (column << wide))
        for block in range(header[BLOCKS]):
            component = header[np.uint64(COMPONENT_OF + block)]
            to = (
                colour + component * lines * pitch
                if component
                else luma + 8 * ((block >> wide) * pitch + (block & wide))
            )
            predictor = run[np.uint64(_PREDICTORS + component)]
            run[np.uint64(_PREDICTORS + component)] = predictor + first_of(reader, at)
            unsound |= inverse(reader, at, predictor, steps, component, planes, to, pitch)
            at += SLOTS
    return unsound


@inline
def _read_tiles(
    header: I64, table: U64, region: I64, reader: I64, bits: U8, size: int, steps: I16, work: I64, planes: U8
) -> bool:
    """Each stream takes the next tile when it has finished one. A restart marker splits a tile into two runs."""
    positions, states, busy = work[:STREAMS], work[STREAMS : 2 * STREAMS], STREAMS
    tile, entries, columns = tile_mcus(header), row_entries(header), region[part.COLUMNS]
    row, number, rows = 0, 0, region[part.STOP_ROW] - region[part.FIRST_ROW]  # The next tile.
    for at in range(len(work)):
        work[at] = DONE if STREAMS <= at < 2 * STREAMS else 0
    while busy:
        stream = read_blocks(reader, bits, positions, states)
        run, position = work[2 * STREAMS + stream * _FIELDS :], positions[stream]
        if (
            states[stream] != DONE
            or position > 8 * size
            or _write_run(reader, stream, run, header, region, steps, planes)
        ):
            return False
        run[_COLUMN] += run[_COUNT]
        if run[_COLUMN] == run[_STOP]:
            if row == rows:
                positions[stream], states[stream], busy = 0, IDLE, busy - 1
                continue
            entry = table[(region[part.FIRST_ROW] + row) * entries + region[part.FIRST_TILE] + number]
            position = restore(entry, run[_PREDICTORS:])
            run[_ROW], run[_COLUMN], run[_STOP] = row, number * tile, min((number + 1) * tile, columns)
            row, number = (row + 1, 0) if run[_STOP] == columns else (row, number + 1)
        run[_COUNT] = run[_STOP] - run[_COLUMN]
        if header[RESTART]:
            mcu = (
                (region[part.FIRST_ROW] + run[_ROW]) * header[MCU_COLUMNS]
                + region[part.FIRST_TILE] * tile
                + run[_COLUMN]
            )
            position = restart(position, run[_PREDICTORS:]) if restarts_at(header, mcu) else position
            run[_COUNT] = min(run[_COUNT], header[RESTART] - mcu % header[RESTART])
        if position > 8 * size:
            return False
        positions[stream], states[stream] = position, first_state(run[_COUNT] * header[BLOCKS])
    return True


@kernel
def decode(data: U8, header: I64, table: U64, box: I64, buffer: U8) -> int:
    """Write the pixels of `box` (top, left, bottom, right), four bytes each, at the start of `buffer`.

    Gives the bytes that `buffer` must have, or UNFIT. If it has fewer, nothing is written.
    A wrong table gives wrong pixels, but no read out of bounds.
    """
    if not fits(header, table):
        return UNFIT
    region = part.region_of(header, box)
    if len(region) == 0:
        return UNFIT
    start, needed = room(header, region, box)
    if needed <= len(buffer):
        bits, size = bits_until(data, header, table, region[part.STOP_ROW])
        reader, steps = new_reader(data, header, tile_mcus(header) * header[BLOCKS]), placed_steps(data, header)
        work = np.empty(STREAMS * (2 + _FIELDS), np.int64)
        if len(reader) == 0 or not _read_tiles(header, table, region, reader, bits, size, steps, work, buffer[start:]):
            return UNFIT
        write_pixels(header, region, buffer[start:], box, buffer[:start])
    return needed
