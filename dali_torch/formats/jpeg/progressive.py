"""A box of a progressive JPEG as pixels, on the CPU.

Such a file has several scans, each with some bits of some coefficients of every block. Each scan is read down to the
box's last row. Blocks outside the box keep only a mask of the coefficients that are not 0, which is all that is needed
to read past them in a later scan. Whatever is unusual, such as restart markers or a missing scan, is left to libjpeg.
"""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg import header as jpeg
from dali_torch.formats.jpeg import huffman
from dali_torch.formats.jpeg import region as part
from dali_torch.formats.jpeg.dct import inverse
from dali_torch.formats.jpeg.huffman import END_OF_BLOCK, ENTRIES, peek, read_symbol, write_tables
from dali_torch.formats.jpeg.planes import UNFIT, placed_steps, plane_shape, room, write_pixels
from dali_torch.formats.jpeg.seek import tile_mcus
from dali_torch.formats.jpeg.stuffing import SLACK, unstuff
from dali_torch.native.jit import I16, I64, U8, inline, kernel
from dali_torch.native.numba_internals import trailing_zeros
from dali_torch.native.vector import Array, Value, fill_with, instruction, traced

# A component's blocks. An MCU has 1 << WIDE by 1 << TALL of them, and a scan of this component alone ROWS by COLUMNS.
# HEIGHT by WIDTH of them from TOP and LEFT are kept, from coefficient KEPT on. Their masks are from MASKS on.
_WIDE, _TALL, _ROWS, _COLUMNS, _TOP, _LEFT, _HEIGHT, _WIDTH, _KEPT, _MASKS, _FIELDS = range(11)
_MOST_SHIFT = 5  # A coefficient of 10 bits then still fits an int16.
_LOST = 1 << 40  # A position past any data.


@inline
def _lay_out(header: I64, region: I64, grids: I64) -> tuple[int, int]:
    """Gives the numbers of coefficients and of masks. The first block takes what is not kept."""
    kept, masks, first = 64, 0, region[part.FIRST_TILE] * tile_mcus(header)
    for component in range(header[jpeg.COMPONENTS]):
        grid, is_luma = grids[component], component == 0
        grid[_WIDE], grid[_TALL] = wide, tall = region[part.WIDE] * is_luma, region[part.TALL] * is_luma
        grid[_COLUMNS] = -(-header[jpeg.WIDTH] // (header[jpeg.MCU_WIDTH] >> wide))
        grid[_ROWS] = min(-(-header[jpeg.HEIGHT] // (header[jpeg.MCU_HEIGHT] >> tall)), region[part.STOP_ROW] << tall)
        grid[_TOP], grid[_HEIGHT] = (
            region[part.FIRST_ROW] << tall,
            region[part.STOP_ROW] - region[part.FIRST_ROW] << tall,
        )
        grid[_LEFT], grid[_WIDTH], grid[_KEPT], grid[_MASKS] = first << wide, region[part.COLUMNS] << wide, kept, masks
        kept, masks = kept + 64 * grid[_HEIGHT] * grid[_WIDTH], masks + grid[_ROWS] * grid[_COLUMNS]
    return kept, masks


@inline
def _block(grid: I64, row: int, column: int) -> int:
    row, column = row - grid[_TOP], column - grid[_LEFT]
    return grid[_KEPT] + 64 * (row * grid[_WIDTH] + column) if row >= 0 and 0 <= column < grid[_WIDTH] else 0


@traced
def _word(bits: Array, position: Value, shift: Value) -> Value:
    """The 64 bits from a position, shifted right."""
    return (peek(bits, position) | peek(bits, position + 32) >> 32) >> shift


@traced
def _ones(mask: Value) -> Value:
    return instruction("llvm.ctpop.i64", np.int64, 0, mask)


@inline
def _read_dc(
    header: I64, region: I64, grids: I64, members: I64, tables: I64, bits: U8, end: int, shift: int, refines: bool,
    blocks: I16,
) -> bool:  # fmt: skip
    """`members` has a row for each of the scan's components: its number, and its predictor."""
    several, position = len(members) > 1, 0
    for row in range(region[part.STOP_ROW] if several else grids[members[0, 0], _ROWS]):
        for column in range(header[jpeg.MCU_COLUMNS] if several else grids[members[0, 0], _COLUMNS]):
            for member in range(len(members)):
                grid = grids[members[member, 0]]
                wide, tall = grid[_WIDE] * several, grid[_TALL] * several
                for block in range(1 << wide + tall):
                    at = np.uint64(_block(grid, (row << tall) + (block >> wide), (column << wide) + (block & wide)))
                    if refines:
                        blocks[at] |= (_word(bits, position, 0) < 0) << shift
                        position += 1
                    else:
                        position, zeros, difference = read_symbol(tables, member * ENTRIES, bits, position)
                        members[member, 1] += difference
                        blocks[at] = members[member, 1] << shift
                        if zeros > 1:
                            return False
            if position > end:
                return False
    return True


@inline
def _begin_band(
    tables: I64, bits: U8, position: int, first: int, last: int, shift: int, blocks: I16, at: int
) -> tuple[int, int, int]:
    """Coefficients `first` to `last` of a block. Gives the position, their mask, and the empty blocks that follow."""
    mask = 0
    while first <= last:
        position, zeros, value = read_symbol(tables, 0, bits, position)
        if zeros == END_OF_BLOCK:
            return position, mask, value - 1
        first += zeros + 1
        if first > last + 1:
            return _LOST, 0, 0
        blocks[np.uint64(at + first - 1)], mask = value << shift, mask | (value != 0) << first - 1
    return position, mask, 0


@inline
def _refine_band(
    tables: I64, bits: U8, position: int, band: int, known: int, empty: int, shift: int, blocks: I16, at: int
) -> tuple[int, int, int]:
    """One more bit of the coefficients in the mask `band`, of which `known` are not 0. Gives what `_begin_band` does.

    A symbol places a new coefficient after some that are still 0. It is followed by a bit for each known one that it
    passes. `empty` blocks, from this one on, have only those bits.
    """
    free, waiting, mask, corrections, count = band & ~known, known, 0, 0, 0
    while free | waiting:
        passed = waiting
        if not empty:
            position, zeros, value = read_symbol(tables, 0, bits, position)
            empty = value if zeros == END_OF_BLOCK else 0
        if empty:
            free = 0
        else:
            for _ in range(zeros):
                free &= free - 1
            if free == 0 or not -1 <= value <= 1:
                return _LOST, 0, 0
            place = trailing_zeros(free)
            blocks[np.uint64(at + place)], mask = value << shift, mask | (value & 1) << place
            passed, free = waiting & (free ^ free - 1), free & free - 1
        corrections = corrections & -2 << 63 - count | _word(bits, position, count)
        position, count, waiting = position + _ones(passed), count + _ones(passed), waiting ^ passed
    while known and at:
        place = np.uint64(at + trailing_zeros(known))
        blocks[place] += (blocks[place] >> 15 | 1) << shift & corrections >> 63
        known, corrections = known & known - 1, corrections << 1
    return position, mask, max(empty - 1, 0)


@inline
def _read_ac(
    grid: I64, tables: I64, bits: U8, end: int, first: int, last: int, shift: int, refines: bool, blocks: I16,
    masks: I64,
) -> bool:  # fmt: skip
    position, empty, band = 0, 0, (2 << last) - (1 << first)
    for row in range(grid[_ROWS]):
        for column in range(grid[_COLUMNS]):
            own, at = np.uint64(grid[_MASKS] + row * grid[_COLUMNS] + column), _block(grid, row, column)
            if refines:
                known = masks[own] & band
                position, mask, empty = _refine_band(tables, bits, position, band, known, empty, shift, blocks, at)
            elif empty:
                mask, empty = 0, empty - 1
            else:
                position, mask, empty = _begin_band(tables, bits, position, first, last, shift, blocks, at)
            masks[own] |= mask
            if position > end:
                return False
    return True


@inline
def _prepare_scan(data: U8, at: int, end: int, header: I64, codes: I64, shifts: I64, members: I64, tables: I64) -> bool:
    """Check that the scan whose header is `data[at:end]` follows from those before it, and write its look-up tables.

    `shifts` has the bits that each coefficient of each component still lacks, or -1 if it has none yet.
    """
    first, last, before, shift, component = data[end - 3], data[end - 2], data[end - 1] >> 4, data[end - 1] & 15, -1
    if shift > _MOST_SHIFT or (before and before != shift + 1):
        return False
    if last != 0 if first == 0 else not (first <= last < 64 and len(members) == 1):
        return False
    for member in range(len(members)):
        name, choice, component = data[at + 1 + 2 * member], data[at + 2 + 2 * member], component + 1
        while component < header[jpeg.COMPONENTS] and data[header[jpeg.FRAME] + 10 + 3 * component] != name:
            component += 1
        if component == header[jpeg.COMPONENTS] or choice & 0xCC:
            return False
        members[member, 0], members[member, 1] = component, 0
        for place in range(64 * component + first, 64 * component + last + 1):
            if shifts[place] != (before if before else -1):
                return False
            shifts[place] = shift
        counts, kind = (codes[4 + (choice & 3)], huffman.PROGRESSIVE_AC) if first else (codes[choice >> 4], huffman.DC)
        if (first or not before) and not (counts and write_tables(data, counts, kind, tables, member * ENTRIES)):
            return False
    return True


@kernel
def _read_scans(data: U8, header: I64, region: I64, grids: I64, blocks: I16, masks: I64) -> bool:
    bits, tables = np.empty(len(data) + SLACK, np.uint8), np.empty(3 * ENTRIES, np.int64)
    codes, shifts, all_members = np.empty(8, np.int64), np.empty(64 * len(grids), np.int64), np.empty((3, 2), np.int64)
    fill_with(codes, 0)
    fill_with(shifts, -1)
    at = 2
    while at >= 0 and at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != jpeg.EOI:
        marker, start, end = data[at + 1], at + 4, at + 2 + jpeg.be16(data, at + 2)
        if end < start or end > len(data):
            return False
        if marker == jpeg.SOS:
            if end == start or not 0 < data[start] <= len(grids) or end - start != 4 + 2 * data[start]:
                return False
            members, shift, refines = all_members[: data[start]], data[end - 1] & 15, data[end - 1] > 15
            if not _prepare_scan(data, start, end, header, codes, shifts, members, tables):
                return False
            first, last, (size, end) = data[end - 3], data[end - 2], unstuff(data, end, bits, codes[:0])
            if first:
                sound = _read_ac(
                    grids[members[0, 0]], tables, bits, 8 * size, first, last, shift, refines, blocks, masks
                )
            else:
                sound = _read_dc(header, region, grids, members, tables, bits, 8 * size, shift, refines, blocks)
        else:
            sound = jpeg.note_tables(data, start, end, codes) if marker == jpeg.DHT else at < header[jpeg.SCANS]
        if not sound:
            return False
        at = end
    for shift in shifts:  # libjpeg would smooth a picture that lacks bits.
        if shift:
            return False
    return 0 <= at < len(data) - 1 and jpeg.be16(data, at) == 0xFF00 | jpeg.EOI


@kernel
def decode(data: U8, header: I64, box: I64, buffer: U8) -> int:
    """As `crop.decode`, without a seek table."""
    region, grids = part.region_of(header, box), np.empty((header[jpeg.COMPONENTS], _FIELDS), np.int64)
    if header[jpeg.SCANS] == 0 or len(region) == 0:
        return UNFIT
    (start, stop), (coefficients, masks) = room(header, region, box), _lay_out(header, region, grids)
    stop = stop + 63 & -64
    needed = stop + 2 * coefficients + 8 * masks
    if needed > len(buffer):
        return needed
    work = buffer[stop:needed].view(np.int64)
    fill_with(work, 0)
    blocks, planes, steps = work[: coefficients // 4].view(np.int16), buffer[start:], placed_steps(data, header)
    if not _read_scans(data, header, region, grids, blocks, work[coefficients // 4 :]):
        return UNFIT
    (lines, pitch), at, unsound = plane_shape(header, region), 64, 0
    for component in range(len(grids)):
        for row in range(grids[component, _HEIGHT]):
            for column in range(grids[component, _WIDTH]):
                to = (component * lines + 8 * row) * pitch + 8 * column
                unsound, at = unsound | inverse(blocks, at, 0, steps, component, planes, to, pitch), at + 64
    if unsound:
        return UNFIT
    write_pixels(header, region, planes, box, buffer[:start])
    return needed
