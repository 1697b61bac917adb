"""Splicing the MCUs of a rectangle into a JPEG of their own."""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.formats.jpeg.entropy import LOST, SLACK, has_ff, look_up_tables, peek, read_dc, skip_ac, unstuff
from dali_torch.formats.jpeg.header import (
    AC_TABLE_OF,
    ADOBE,
    BLOCKS,
    COMPONENT_OF,
    DC_TABLE_OF,
    DHT,
    DQT,
    EOI,
    FRAME,
    HEIGHT,
    JFIF,
    MCU_COLUMNS,
    MCU_HEIGHT,
    MCU_ROWS,
    MCU_WIDTH,
    RESTART,
    SCAN,
    SOS,
    TABLES,
    WIDTH,
    be16,
    symbol_count,
)
from dali_torch.formats.jpeg.seek import position_of, restart, restarts_at, restore, row_entries, skip_mcu, tile_mcus
from dali_torch.jit import I64, U8, U32, U64, copy_bytes, inline, kernel, load_le64, store_be64, store_le64

_DC_SIZES = 12
# libjpeg-turbo leaves its fast Huffman decoder when fewer bytes than this for each block of an MCU remain.
_TAIL_PER_BLOCK = 512


@inline
def _put(body: U8, length: int, word: Any, count: int) -> int:
    """Append the top `count` bits of a word, 56 at most, to the `length` bits of `body`."""
    used = np.uint64(length & 7)
    kept = np.uint64(body[length >> 3]) & np.uint64(0xFF00) >> used
    store_be64(body, length >> 3, kept << np.uint64(56) | word >> used)
    return length + count


@inline
def _copy(body: U8, length: int, bits: U8, start: int, stop: int) -> int:
    """Append a range of bits. Once the output is at a whole byte, seven bytes go at a time."""
    head = min(-length & 7, stop - start)
    _put(body, length, peek(bits, start), head)
    at = length + head >> 3
    for position in range(start + head, stop, 56):
        store_be64(body, at, peek(bits, position))
        at += 7
    return length + stop - start


@inline
def _append(out: U8, size: int, data: U8, start: int, stop: int) -> int:
    copy_bytes(out, size, data, start, stop - start)
    return size + stop - start


@inline
def _put16(out: U8, at: int, value: int) -> None:
    out[at], out[at + 1] = value >> 8, value & 0xFF


@inline
def _write_table(out: U8, size: int, data: U8, counts: int, table: int, dc_codes: I64) -> int:
    """Append a DHT segment. A DC table gains 16-bit codes for the sizes that it lacks, as far as there is room.

    That leaves the other codes as they were. `dc_codes` receives `code << 8 | length` for each size.
    """
    start = size
    out[size], out[size + 1], out[size + 4] = 0xFF, DHT, table >> 2 << 4 | table & 3
    size = _append(out, size + 5, data, counts, counts + 16 + symbol_count(data, counts))
    if table < 4:
        code, symbols = 0, counts + 16
        for length in range(1, 17):
            code <<= 1
            for _ in range(data[counts + length - 1]):
                dc_codes[table * _DC_SIZES + data[symbols]] = code << 8 | length
                code, symbols = code + 1, symbols + 1
        for missing in range(_DC_SIZES):
            if dc_codes[table * _DC_SIZES + missing] == 0 and code < 0xFFFF and symbols - counts < 200:
                dc_codes[table * _DC_SIZES + missing], out[size] = code << 8 | 16, missing
                out[start + 20] += 1
                code, size = code + 1, size + 1
    _put16(out, start + 2, size - start - 2)
    return size


@kernel
def _write_header(out: U8, data: U8, header: I64, height: int, width: int, dc_codes: I64) -> int:
    """Keep the segments that affect pixels, except the restart interval: markers slow libjpeg-turbo down."""
    size, at = _append(out, 0, data, 0, 2), 2
    while at < header[SCAN]:
        marker, end = data[at + 1], at + 2 + be16(data, at + 2)
        for table in range(8 if marker == SOS else 0):
            if header[TABLES + table]:
                size = _write_table(out, size, data, header[TABLES + table], table, dc_codes)
        if at == header[FRAME] or marker in (JFIF, ADOBE, DQT, SOS):
            start, size = size, _append(out, size, data, at, end)
            if at == header[FRAME]:
                _put16(out, start + 5, height)
                _put16(out, start + 7, width)
        at = end
    return size


@inline
def _recode_mcu(
    data: U8, header: I64, lookup: U32, bits: U8, position: int, predictors: I64,
    dc_codes: I64, body: U8, length: int, written: I64,
) -> tuple[int, int]:  # fmt: skip
    """Append an MCU, with its DC differences taken from the predictors `written` so far. Gives (position, length)."""
    for block in range(header[BLOCKS]):
        component, table = header[COMPONENT_OF + block], header[DC_TABLE_OF + block]
        start, difference = read_dc(data, header, lookup, table, bits, position)
        if start == LOST:
            return LOST, length
        predictors[component] += difference
        difference, written[component] = predictors[component] - written[component], predictors[component]
        size = 0
        while abs(difference) >> size:
            size += 1
        position = skip_ac(data, header, lookup, header[AC_TABLE_OF + block], bits, start)
        if position == LOST or size >= _DC_SIZES or dc_codes[table * _DC_SIZES + size] == 0:
            return LOST, length
        code = dc_codes[table * _DC_SIZES + size]
        count, value = (code & 0xFF) + size, difference if difference >= 0 else difference + (1 << size) - 1
        length = _put(body, length, np.uint64(code >> 8 << size | value) << np.uint64(64 - count), count)
        length = _copy(body, length, bits, start, position)
    return position, length


@kernel
def _splice(data: U8, header: I64, table: U64, mcus: I64, dc_codes: I64, lookup: U32) -> U8:
    """The unstuffed scan of MCU rows [top, bottom) and columns [left, right); empty if it cannot be made."""
    top, left, bottom, right = mcus[0], mcus[1], mcus[2], mcus[3]
    entries, tile = row_entries(header), tile_mcus(header)
    bits, size = unstuff(data, header, position_of(table[bottom * entries - 1]) // 8 + 1, np.empty(0, np.int64))
    body = np.empty(max(size, 0) + 4 * (bottom - top) * (right - left) * header[BLOCKS] + 2 * SLACK, np.uint8)
    predictors, written, length = np.zeros(3, np.int64), np.zeros(3, np.int64), 0
    body[0] = 0
    for row in range(top, bottom):
        first = row * header[MCU_COLUMNS]
        column = left // tile * tile
        position = start = restore(table[row * entries + left // tile], predictors)
        # A restart inside the row resets the predictors, so there every MCU is recoded. Elsewhere only the first is.
        interval = header[RESTART]
        broken = interval != 0 and (first + left) // interval != (first + right - 1) // interval
        while column < right:
            if restarts_at(header, first + column):
                position = restart(position, predictors)
            if position > 8 * size or (length >> 3) + SLACK > len(body):
                return body[:0]
            if column == left or (broken and column > left):
                position, length = _recode_mcu(
                    data, header, lookup, bits, position, predictors, dc_codes, body, length, written
                )
                start, column = position, column + 1
                last = entries - 1 if right == header[MCU_COLUMNS] else right // tile
                if not broken and position != LOST and last * tile > column and right > column:
                    position, column = restore(table[row * entries + last], predictors), last * tile
            else:
                position, column = skip_mcu(data, header, lookup, bits, position, predictors), column + 1
        if not start <= position <= 8 * size or (length + position - start >> 3) + SLACK > len(body):
            return body[:0]
        length = _copy(body, length, bits, start, position)
        for component in range(3):
            written[component] = predictors[component]
    return body[: _put(body, length, ~np.uint64(0), 7) >> 3]


@inline
def _stuff(out: U8, size: int, body: U8) -> int:
    at = 0
    while at < len(body):
        if at + 8 <= len(body):
            word = load_le64(body, at)
            store_le64(out, size, word)
            if not has_ff(word):
                at, size = at + 8, size + 8
                continue
            while body[at] != 0xFF:
                at, size = at + 1, size + 1
        out[size], out[size + 1] = body[at], 0
        at, size = at + 1, size + 1 + (body[at] == 0xFF)
    return size


@inline
def _cover(start: int, stop: int, extent: int, mcu: int) -> tuple[int, int]:
    """The MCUs that decide pixels [start, stop) of an axis."""
    if mcu > 8:
        # Upsampling reads one chroma sample to each side, and libjpeg switches method in pictures under 5 pixels wide.
        start, stop = min(start - 2, extent - 8), stop + 2
    return max(start, 0) // mcu, -(-min(stop, extent) // mcu)


@kernel
def covering_mcus(header: I64, table: U64, box: I64) -> I64:
    """The (top, left, bottom, right) of the MCUs that decide a box's pixels. Empty if `table` cannot lead to them."""
    mcus = np.empty(4, np.int64)
    if header[SCAN] == 0 or len(table) != header[MCU_ROWS] * row_entries(header):
        return mcus[:0]
    if not (0 <= box[0] < box[2] <= header[HEIGHT] and 0 <= box[1] < box[3] <= header[WIDTH]):
        return mcus[:0]
    mcus[0], mcus[2] = _cover(box[0], box[2], header[HEIGHT], header[MCU_HEIGHT])
    mcus[1], mcus[3] = _cover(box[1], box[3], header[WIDTH], header[MCU_WIDTH])
    return mcus


@kernel
def cut(data: U8, header: I64, table: U64, box: I64) -> tuple[U8, int, int]:
    """A JPEG that holds `box` (top, left, bottom, right), and the row and column of the picture at which it starts.

    The JPEG is empty if the method does not fit. A wrong table gives wrong pixels, but no read out of bounds.
    """
    mcus, nothing = covering_mcus(header, table, box), (np.empty(0, np.uint8), 0, 0)
    if len(mcus) == 0:
        return nothing
    lookup = look_up_tables(data, header, False)
    if len(lookup) == 0:
        return nothing
    top, left = mcus[0] * header[MCU_HEIGHT], mcus[1] * header[MCU_WIDTH]
    height = min(mcus[2] * header[MCU_HEIGHT], header[HEIGHT]) - top
    width = min(mcus[3] * header[MCU_WIDTH], header[WIDTH]) - left

    head, dc_codes = np.empty(header[SCAN] + SLACK, np.uint8), np.zeros(4 * _DC_SIZES, np.int64)
    size = _write_header(head, data, header, height, width, dc_codes)
    body = _splice(data, header, table, mcus, dc_codes, lookup)
    if len(body) == 0:
        return nothing
    tail = _TAIL_PER_BLOCK * header[BLOCKS]
    out = np.empty(size + 2 * len(body) + 2 + tail, np.uint8)
    size = _stuff(out, _append(out, 0, head, 0, size), body)
    out[size], out[size + 1] = 0xFF, EOI
    out[size + 2 : size + 2 + tail] = 0
    return out[: size + 2 + tail], top, left
