"""Small, plain PNGs, on which Pillow spends more time in Python than in decoding.

This takes only what Pillow is sure to accept, and gives Pillow's pixels. Anything else is left for Pillow to judge.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from dali_torch.native.jit import U8, U32, copy_bytes, inline, kernel, load_be64

# Height, width, bytes a pixel, and the offset of the first IDAT chunk. All 0 for a file that is left to Pillow.
Header = tuple[int, int, int, int]

MAX_PIXELS = 512 * 512
_MAX_BYTES = 4 << 20  # Well under Pillow's limit on text.
_SIGNATURE = np.uint64(int.from_bytes(b"\x89PNG\r\n\x1a\n", "big"))
_IHDR, _IDAT, _IEND, _TEXT, _DATE = np.frombuffer(b"IHDRIDATIENDtEXtdate", ">u4").tolist()
# Chunks that change no pixel, with the lengths that they may have.
_HARMLESS = np.array(
    [
        (int.from_bytes(name, "big"), shortest, longest)
        for name, shortest, longest in [
            (b"gAMA", 4, 4),
            (b"cHRM", 32, 32),
            (b"sRGB", 1, 1),
            (b"pHYs", 9, 9),
            (b"tIME", 7, 7),
            (b"bKGD", 2, 6),
            (b"sBIT", 1, 4),
        ]
    ]
)
_PIXEL_BYTES = np.array([1, 0, 3, 0, 2, 0, 4])  # By colour type.
_CHANNELS = {2: 3, 4: 2, 6: 4}  # By colour type. The other types have one.
_BEST_DEFLATE = 1032  # Deflate spends at least two bits on 258 bytes.
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4


@inline
def _be32(data: U8, at: int) -> Any:
    """There must be four bytes before `at`."""
    return np.int64(load_be64(data, at - 4) & np.uint64(0xFFFFFFFF))


@inline
def _crc(data: U8, start: int, stop: int) -> Any:
    crc = np.int64(0xFFFFFFFF)
    for at in range(start, stop):
        crc ^= np.int64(data[at])
        for _ in range(8):
            crc = crc >> 1 ^ 0xEDB88320 & -(crc & 1)
    return crc ^ 0xFFFFFFFF


@inline
def _is_harmless(data: U8, at: int, name: int, length: int) -> bool:
    if name == _TEXT:
        # Pillow files text among its own settings, such as "interlace", whose names are in lower case.
        return length >= 4 and (0x41 <= data[at + 8] <= 0x5A or _be32(data, at + 8) == _DATE)
    found = False
    for row in range(len(_HARMLESS)):
        found |= name == _HARMLESS[row, 0] and _HARMLESS[row, 1] <= length <= _HARMLESS[row, 2]
    return found


@kernel
def read_header(data: U8) -> Header:
    """The header of any bytes. Like Pillow, this checks the CRCs of the chunks before the pixels, and no others."""
    odd = 0, 0, 0, 0
    if not 33 <= len(data) <= _MAX_BYTES or load_be64(data, 0) != _SIGNATURE:
        return odd
    width, height = _be32(data, 16), _be32(data, 20)
    if _be32(data, 8) != 13 or _be32(data, 12) != _IHDR or _crc(data, 12, 29) != _be32(data, 29):
        return odd
    if data[24] != 8 or data[25] > 6 or _PIXEL_BYTES[data[25]] == 0 or data[26] or data[27] or data[28]:
        return odd
    if width == 0 or not 0 < height <= MAX_PIXELS // width:
        return odd
    at, first, after = 33, 0, 0
    while at + 12 <= len(data):
        length, name = _be32(data, at), _be32(data, at + 4)
        end = at + 12 + length
        if end > len(data):
            break
        if name == _IEND and first:
            return height, width, _PIXEL_BYTES[data[25]], first
        if name == _IDAT and (first == 0 or at == after):
            first, after = first or at, end
        elif not _is_harmless(data, at, name, length) or (
            not first and _crc(data, at + 4, end - 4) != _be32(data, end - 4)
        ):
            break
        at = end
    return odd


def fewest_bytes(data: U8, height: int, width: int) -> int:
    """The bytes that a PNG of this size needs, however flat its picture. 0 if `data` is no PNG."""
    start = data[:26].tobytes()
    if int.from_bytes(start[:8], "big") != int(_SIGNATURE):
        return 0
    bits = start[24] * _CHANNELS.get(start[25], 1) if start[12:16] == b"IHDR" else 1
    return height * width * bits // 8 // _BEST_DEFLATE


@kernel
def _join_chunks(data: U8, at: int) -> U8:
    stream, size = np.empty(len(data), np.uint8), 0
    while _be32(data, at + 4) == _IDAT:
        length = _be32(data, at)
        if length:
            copy_bytes(stream, size, data, at + 8, length)
        at, size = at + 12 + length, size + length
    return stream[:size]


@inline
def _predict(method: Any, left: Any, above: Any, corner: Any) -> Any:
    if method == _PAETH:
        off_left, off_above, off_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
        other = above if off_above <= off_corner else corner
        return left if off_left <= min(off_above, off_corner) else other
    if method == _AVERAGE:
        return left + above >> 1
    return left if method == _SUB else above if method == _UP else 0


@kernel
def _unfilter(lines: U8, height: int, width: int, pixel_bytes: int, grey: bool, out: U32) -> bool:
    """Channels are filtered apart, so alpha is passed over, and a grey channel is read three times."""
    step = 1 if pixel_bytes >= 3 else 0
    for row in range(height):
        at = row * (1 + width * pixel_bytes) + 1
        method = np.int64(lines[at - 1])
        if method > _PAETH:
            return False
        red = green = blue = corner = np.int64(0)
        for pixel in range(row * width, (row + 1) * width):
            above = np.int64(out[np.uint64(pixel - width)] if row else 0)
            red = _predict(method, red, above & 255, corner & 255) + lines[np.uint64(at)] & 255
            green = _predict(method, green, above >> 8 & 255, corner >> 8 & 255) + lines[np.uint64(at + step)] & 255
            blue = _predict(method, blue, above >> 16, corner >> 16) + lines[np.uint64(at + 2 * step)] & 255
            out[np.uint64(pixel)], corner, at = red | green << 8 | blue << 16, above, at + pixel_bytes
    for pixel in range(height * width if grey and step else 0):
        colour = np.int64(out[pixel])
        out[pixel] = 19595 * (colour & 255) + 38470 * (colour >> 8 & 255) + 7471 * (colour >> 16) + 0x8000 >> 16
    return True


def decode(data: U8, header: Header, grey: bool, out: U32) -> bool:
    """Write RGBX pixels, or with `grey` the luma in channel 0, to the start of `out`. False if it needs Pillow."""
    height, width, pixel_bytes, first = header
    if not 0 < height * width <= len(out):
        return False
    size, inflater = height * (1 + width * pixel_bytes), zlib.decompressobj()
    try:
        lines = inflater.decompress(_join_chunks(data, first).data, size + 1)
    except zlib.error:
        return False
    whole = len(lines) == size and inflater.eof
    return whole and _unfilter(np.frombuffer(lines, np.uint8), height, width, pixel_bytes, grey, out)
