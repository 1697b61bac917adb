"""The segments of a JPEG that come before its entropy-coded data."""

from __future__ import annotations

import re
import struct
from contextlib import suppress

import numpy as np
import simplejpeg

from dali_torch.native.background import meanwhile
from dali_torch.native.jit import I32, I64, U8, inline, kernel

SOF0, SOF1, SOF2, SOF3, DHT, RST0, SOI, EOI, SOS = 0xC0, 0xC1, 0xC2, 0xC3, 0xC4, 0xD0, 0xD8, 0xD9, 0xDA
DQT, DRI, JFIF, ADOBE = 0xDB, 0xDD, 0xE0, 0xEE
_JFIF_NAME, _ADOBE_NAME = int.from_bytes(b"JFIF\0", "big"), int.from_bytes(b"Adobe", "big")

# A header is one int64 array. These are its fields.
HEIGHT, WIDTH, COMPONENTS = 0, 1, 2  # All 0 unless this is an 8-bit Huffman JPEG.
FRAME = 3  # Offset of the SOF marker.
SCAN = 4  # Offset of the entropy-coded data; 0 unless the picture is of the plain kind that we decode.
RESTART = 5  # MCUs between restart markers; 0 for none.
MCU_HEIGHT, MCU_WIDTH, MCU_ROWS, MCU_COLUMNS, BLOCKS = 6, 7, 8, 9, 10
TABLES = 11  # Offsets of the code counts of Huffman tables DC 0-3 and AC 0-3; 0 for one that the scan does not use.
STEPS = TABLES + 8  # Offsets of quantisation tables 0-3.
MAX_BLOCKS = 6
COMPONENT_OF = STEPS + 4  # For each block of an MCU: its component, its DC table and its AC table.
DC_TABLE_OF = COMPONENT_OF + MAX_BLOCKS
AC_TABLE_OF = DC_TABLE_OF + MAX_BLOCKS
SCANS = AC_TABLE_OF + MAX_BLOCKS  # Offset of the first scan's marker; 0 unless it is progressive and otherwise plain.
FIELDS = SCANS + 1


@inline
def be16(data: U8, at: int) -> int:
    return np.int64(data[at]) << 8 | np.int64(data[at + 1])  # type: ignore[return-value]


@inline
def _symbol_count(data: U8, table: int) -> int:
    count = 0
    for length in range(16):
        count += data[table + length]
    return count


@inline
def note_tables(data: U8, at: int, end: int, tables: I64) -> bool:
    """Note where the code counts of a DHT segment's tables are. False if it is malformed."""
    while at + 17 <= end:
        if data[at] & 0xEC:
            return False
        tables[(data[at] >> 4) * 4 + (data[at] & 3)] = at + 1
        count = _symbol_count(data, at + 1)
        if count > 256:
            return False
        at += 17 + count
    return at == end


@inline
def _note_steps(data: U8, at: int, end: int, header: I64) -> bool:
    while at < end and not data[at] & 0xEC:
        header[STEPS + (data[at] & 3)] = at
        at += 65 + 4 * (data[at] & 0x10)
    return at == end


@inline
def read_steps(data: U8, header: I64, steps: I32) -> None:
    """Each component's 64 quantisation steps, in the file's order."""
    for component in range(header[COMPONENTS]):
        at = header[STEPS + data[header[FRAME] + 12 + 3 * component]]
        for number in range(64):
            step = be16(data, at + 1 + 2 * number) if data[at] >> 4 else np.int64(data[at + 1 + number])
            steps[64 * component + number] = step


@inline
def _is_named(data: U8, at: int, end: int, length: int, name: int) -> bool:
    """Whether a segment has at least `length` bytes, of which the first five are `name`."""
    return end - at >= 4 + length and be16(data, at + 4) << 24 | be16(data, at + 6) << 8 | data[at + 8] == name


@inline
def _note_blocks(data: U8, header: I64) -> bool:
    """Lay out the MCU. False unless it is grey, or a colour sample stands for one or two pixels along each axis."""
    frame, components = header[FRAME], header[COMPONENTS]
    if frame == 0 or (components != 1 and components != 3):
        return False
    for component in range(components):
        factors, steps = data[frame + 11 + 3 * component], data[frame + 12 + 3 * component]
        if not (0 < factors >> 4 <= 4 and 0 < factors & 15 <= 4):  # libjpeg refuses those of a grey picture too.
            return False
        across, down = (factors >> 4, factors & 15) if components > 1 else (1, 1)
        most = 1 if component else 2
        if not (0 < across <= most and 0 < down <= most) or steps > 3 or header[STEPS + steps] == 0:
            return False
        header[MCU_WIDTH], header[MCU_HEIGHT] = max(header[MCU_WIDTH], 8 * across), max(header[MCU_HEIGHT], 8 * down)
        for _ in range(across * down):
            header[COMPONENT_OF + header[BLOCKS]] = component
            header[BLOCKS] += 1
    header[MCU_ROWS] = -(-header[HEIGHT] // header[MCU_HEIGHT])
    header[MCU_COLUMNS] = -(-header[WIDTH] // header[MCU_WIDTH])
    # libjpeg upsamples pictures under 5 pixels wide in another way.
    return header[HEIGHT] > 0 and header[WIDTH] > header[MCU_WIDTH] // 16 * 4


@inline
def _note_scan(data: U8, at: int, end: int, tables: I64, header: I64) -> bool:
    """Note each block's Huffman tables. False unless this scan holds all of every component, in the frame's order."""
    components = header[COMPONENTS]
    if end - at != 4 + 2 * components or data[at] != components or be16(data, end - 3) != 63 or data[end - 1] != 0:
        return False
    for block in range(header[BLOCKS]):
        component = header[COMPONENT_OF + block]
        name, choice = data[at + 1 + 2 * component], data[at + 2 + 2 * component]
        dc, ac = choice >> 4, 4 + (choice & 3)
        if name != data[header[FRAME] + 10 + 3 * component] or choice & 0xCC or tables[dc] == 0 or tables[ac] == 0:
            return False
        header[TABLES + dc], header[TABLES + ac] = tables[dc], tables[ac]
        header[DC_TABLE_OF + block], header[AC_TABLE_OF + block] = dc, ac
    return True


def _frame_alone(data: U8) -> I64:
    """A header without a `SCAN`, which leaves the picture to libjpeg-turbo."""
    header = np.zeros(FIELDS, np.int64)
    with suppress(ValueError, KeyError):  # simplejpeg has no name for some subsamplings.
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data) if len(data) else (0, 0, "", "")
        header[:FRAME] = height, width, {"Gray": 1, "YCbCr": 3, "RGB": 3}[colours]
    return header


@meanwhile(_frame_alone)
@kernel
def read_header(data: U8) -> I64:
    """The header of any bytes. Once `SCAN` is set, the segments before it are known to lie inside `data`."""
    header, tables = np.zeros(FIELDS, np.int64), np.zeros(8, np.int64)
    if len(data) < 4 or data[0] != 0xFF or data[1] != SOI:
        return header
    at, jfif, transform = 2, False, -1
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + be16(data, at + 2)
        if end < at + 4 or end > len(data):
            break
        if SOF0 <= marker <= SOF2:
            if header[FRAME] or end - at < 10 or data[at + 4] != 8 or end - at != 10 + 3 * data[at + 9]:
                break
            header[FRAME], header[COMPONENTS] = at, data[at + 9]
            header[HEIGHT], header[WIDTH] = be16(data, at + 5), be16(data, at + 7)
        elif marker == DHT:
            if not note_tables(data, at + 4, end, tables):
                break
        elif marker == DQT:
            if not _note_steps(data, at + 4, end, header):
                break
        elif marker == JFIF and _is_named(data, at, end, 14, _JFIF_NAME):
            jfif = True
        elif marker == ADOBE and _is_named(data, at, end, 12, _ADOBE_NAME):
            transform = np.int64(data[at + 15])  # type: ignore[assignment]
        elif marker == DRI and end - at == 6:
            header[RESTART] = be16(data, at + 4)
        elif marker == SOS:
            # How libjpeg tells YCbCr from RGB.
            ycbcr = jfif or transform == 1 or (transform < 0 and data[min(header[FRAME] + 10, end - 1)] != ord("R"))
            if _note_blocks(data, header) and (ycbcr or header[COMPONENTS] == 1):
                if data[header[FRAME] + 1] == SOF2:
                    header[SCANS] = 0 if header[RESTART] else at
                elif _note_scan(data, at + 4, end, tables, header):
                    header[SCAN] = end
            break
        elif not (0xE0 <= marker <= 0xEF or marker == 0xFE):
            break
        at = end
    return header


def fewest_bytes(data: U8, height: int, width: int) -> int:
    """The bytes that a JPEG of this size needs, however flat its picture. 0 if `data` is no JPEG.

    Huffman coding spends at least a bit on each block of a progressive picture, and two on each of a sequential one.
    Only the component with the most blocks is counted, since a file may end before the others' scans. Arithmetic coding
    has no such bound, and gives 0.
    """
    if data[:2].tolist() != [0xFF, SOI] or max(height, width) > 0xFFFF:
        return 0
    # A search, and not `read_header`, which gives up on stray bytes between segments that libjpeg passes over.
    size = re.escape(struct.pack(">HH", height, width))
    frame = re.search(rb"\xff([\xc0-\xc3\xc9-\xcb])\x00.\x08" + size + rb"([\x01-\x04])(.{12})", data.data, re.DOTALL)
    if not frame or frame[1][0] > SOF3:
        return 0
    factors = [(max(both >> 4, 1), max(both & 15, 1)) for both in frame[3][1::3][: frame[2][0]]]
    widest, tallest = map(max, zip(*factors, strict=True))
    blocks = height * width * max(across * down for across, down in factors) // (64 * widest * tallest)
    return blocks * (1 if frame[1][0] == SOF2 else 2) // 8
