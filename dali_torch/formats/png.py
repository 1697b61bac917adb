"""The PNGs that we decode more quickly than Pillow: small ones, and those of any size with one channel or a palette.

This takes only what Pillow is sure to accept, and gives Pillow's pixels. Anything else is left for Pillow to judge.
"""

from __future__ import annotations

from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_torch.native.jit import U8, U32, copy_bytes, inline, kernel, load_be64, load_le64, store_le64

# Height, width, bits a sample, colour type, and the offsets of the first IDAT chunk and of the palette's chunk.
# All 0 for a file that is left to Pillow.
Header = tuple[int, int, int, int, int, int]

GREY, PALETTE = 0, 3
MAX_PIXELS = 512 * 512  # Of a picture with several channels.
_MAX_SAMPLES = 1 << 26  # Under the size at which Pillow warns.
_MAX_TEXT = 4 << 20  # Bytes. Well under Pillow's limit.
_SIGNATURE = np.uint64(int.from_bytes(b"\x89PNG\r\n\x1a\n", "big"))
_IHDR, _IDAT, _IEND, _TEXT, _DATE, _PLTE, _TRNS = np.frombuffer(b"IHDRIDATIENDtEXtdatePLTEtRNS", ">u4").tolist()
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
_CHANNELS = np.array([1, 0, 3, 1, 2, 0, 4])  # By colour type.
_DEPTHS = np.array([31, 0, 24, 15, 24, 0, 24])  # By colour type, the sum of the bit depths that it may have.
_BEST_DEFLATE = 1032  # Deflate spends at least two bits on 258 bytes.
_EACH_BYTE = np.uint64(0x0101010101010101)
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
        named = length >= 4 and (0x41 <= data[at + 8] <= 0x5A or _be32(data, at + 8) == _DATE)
        return named and len(data) <= _MAX_TEXT
    found = False
    for row in range(len(_HARMLESS)):
        found |= name == _HARMLESS[row, 0] and _HARMLESS[row, 1] <= length <= _HARMLESS[row, 2]
    return found


@kernel
def read_header(data: U8) -> Header:
    """The header of any bytes. Like Pillow, this checks the CRCs of the chunks before the pixels, and no others."""
    odd = 0, 0, 0, 0, 0, 0
    if len(data) < 33 or load_be64(data, 0) != _SIGNATURE:
        return odd
    width, height = _be32(data, 16), _be32(data, 20)
    if _be32(data, 8) != 13 or _be32(data, 12) != _IHDR or _crc(data, 12, 29) != _be32(data, 29):
        return odd
    depth, colour = _be32(data, 24) >> 24, _be32(data, 24) >> 16 & 255
    if colour > 6 or depth & depth - 1 or not depth & _DEPTHS[colour] or data[26] or data[27] or data[28]:
        return odd
    if width == 0 or not 0 < height <= _MAX_SAMPLES // width:
        return odd
    at, first, after, palette = 33, 0, 0, 0
    while at + 12 <= len(data):
        length, name = _be32(data, at), _be32(data, at + 4)
        end = at + 12 + length
        if end > len(data):
            break
        if name == _IEND and first and (palette or colour != PALETTE):
            return height, width, depth, colour, first, palette
        if name == _IDAT and (first == 0 or at == after):
            first, after = first or at, end
        elif not first and _crc(data, at + 4, end - 4) != _be32(data, end - 4):
            break
        elif colour == PALETTE and not first and name == _PLTE and not palette and length % 3 == 0 < length <= 768:
            palette = at
        elif not ((palette and name == _TRNS and length <= 256) or _is_harmless(data, at, name, length)):
            break
        at = end
    return odd


def stored_depth(data: U8) -> int:
    """The bits of each sample. 0 if `data` is no PNG."""
    start = data[:26].tobytes()
    return start[24] if len(start) == 26 and int.from_bytes(start[:8], "big") == int(_SIGNATURE) else 0


def is_grey(data: U8) -> bool:
    """For a PNG."""
    return data[25] == GREY


def fewest_bytes(data: U8, height: int, width: int) -> int:
    """The bytes that a PNG of this size needs, however flat its picture. 0 if `data` is no PNG."""
    start = data[:26].tobytes()
    if int.from_bytes(start[:8], "big") != int(_SIGNATURE):
        return 0
    bits = start[24] * max(int(_CHANNELS[start[25] % 7]), 1) if start[12:16] == b"IHDR" else 1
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


@inline
def _luma(colour: Any) -> Any:
    return 19595 * (colour & 255) + 38470 * (colour >> 8 & 255) + 7471 * (colour >> 16) + 0x8000 >> 16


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
        out[pixel] = _luma(np.int64(out[pixel]))
    return True


@inline
def _unfilter_line(method: Any, line: U8, above: U8, step: int) -> None:
    """Most of a mask is as predicted, and is then the left neighbour's value or the line above. That goes by words."""
    for channel in range(step):
        at, left, corner = channel, np.int64(0), np.int64(0)
        while at < len(line):
            predicted = step == 1 and at + 8 <= len(line) and load_le64(line, at) == 0
            if predicted and method == _SUB:
                store_le64(line, at, np.uint64(left) * _EACH_BYTE)
                at += 8
            elif predicted and method == _PAETH and left == corner:
                store_le64(line, at, load_le64(above, at))
                at, left, corner = at + 8, np.int64(above[at + 7]), np.int64(above[at + 7])
            else:
                up = np.int64(above[np.uint64(at)])
                left, corner = _predict(method, left, up, corner) + line[np.uint64(at)] & 255, up
                line[np.uint64(at)], at = left, at + step


@kernel
def _unfilter_in_place(lines: U8, height: int, pitch: int, step: int) -> bool:
    """Each line of `pitch` bytes starts with its filter's number. `step` is the bytes between neighbours."""
    above = np.zeros(pitch - 1, np.uint8)
    for row in range(height):
        method, line = np.int64(lines[row * pitch]), lines[row * pitch + 1 : (row + 1) * pitch]
        if method > _PAETH:
            return False
        if method == _UP:
            for at in range(len(line)):
                line[at] += above[at]
        elif method:
            _unfilter_line(method, line, above, step)
        above = line
    return True


def _inflated(data: U8, header: Header) -> U8 | None:
    """The lines, each after its filter's number."""
    height, width, depth, colour, first, _ = header
    size = height * (1 + -(-width * depth * int(_CHANNELS[colour]) // 8))
    if not 0 < size <= len(data) * _BEST_DEFLATE:
        return None
    try:
        lines = deflate.zlib_decompress(_join_chunks(data, first).data, size)
    except deflate.DeflateError:
        return None
    return np.frombuffer(lines, np.uint8) if len(lines) == size else None


def stored_samples(data: U8, header: Header) -> NDArray[Any] | None:
    """`[H, W, channels]`: the values as they are stored, and a palette's numbers. None if it needs Pillow."""
    height, width, depth, colour, _, _ = header
    channels = int(_CHANNELS[colour])
    if (lines := _inflated(data, header)) is None:
        return None
    if not _unfilter_in_place(lines, height, len(lines) // height, max(channels * depth // 8, 1)):
        return None
    values = lines.reshape(height, -1)[:, 1:]
    if depth == 16:
        values = values.view(">u2").astype(np.uint16)
    elif depth < 8:
        shifts = range(8 - depth, -1, -depth)
        spread = np.empty((height, values.shape[1], len(shifts)), np.uint8)
        for place, shift in enumerate(shifts):
            spread[..., place] = values >> shift & (1 << depth) - 1
        values = spread.reshape(height, -1)[:, :width]
    return values.reshape(height, width, channels)


@kernel
def _look_up(numbers: U8, data: U8, palette: int, grey: bool, out: U32) -> bool:
    """False if a number is past the palette's end, which releases of Pillow treat differently."""
    colours, count, highest = np.zeros(256, np.uint32), _be32(data, palette) // 3, 0
    for number in range(count):
        red, green, blue = data[palette + 8 + 3 * number : palette + 11 + 3 * number]
        colour = np.int64(red) | np.int64(green) << 8 | np.int64(blue) << 16
        colours[number] = _luma(colour) if grey else colour
    for row in range(len(numbers)):
        line = out[row * numbers.shape[1] :]
        for at in range(numbers.shape[1]):
            line[at], highest = colours[numbers[row, at]], max(highest, numbers[row, at])
    return highest < count


def has_pixels(header: Header) -> bool:
    """Whether `decode` takes such a file."""
    height, width, depth, colour, _, _ = header
    return colour == PALETTE or (depth == 8 and height * width <= MAX_PIXELS)


def decode(data: U8, header: Header, grey: bool, out: U32) -> bool:
    """Write RGBX pixels, or with `grey` the luma in channel 0, to the start of `out`. False if it needs Pillow."""
    height, width, _, colour, _, palette = header
    if not has_pixels(header) or height * width > len(out):
        return False
    if colour == PALETTE:
        numbers = stored_samples(data, header)
        return numbers is not None and _look_up(numbers[..., 0], data, palette, grey, out)
    lines = _inflated(data, header)
    return lines is not None and _unfilter(lines, height, width, int(_CHANNELS[colour]), grey, out)
