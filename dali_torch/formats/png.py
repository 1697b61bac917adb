"""The PNGs that we decode more quickly than Pillow: small ones, and those of any size with one channel or a palette.

This takes only what Pillow is sure to accept, and gives Pillow's pixels. Anything else is left for Pillow to judge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import deflate
import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import NDArray

from dali_torch.native.jit import I64, U8, U32, copy_bytes, inline, kernel, load_be64, load_le32, load_le64, store_le64

# Height, width, bits a sample, colour type, and the offsets of the first IDAT chunk and of the palette's chunk.
# All 0 for a file that is left to Pillow.
Header = tuple[int, int, int, int, int, int]

GREY, PALETTE = 0, 3
MAX_PIXELS = 512 * 512  # Of a picture with several channels.
_SMALL_PIXELS = 128 * 128  # Up to this size, Python's work for each picture shows beside the decoding.
_MOST_TOGETHER = 1 << 24  # Pixels.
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
_BYTES, _WIDE = ir.VectorType(ir.IntType(8), 4), ir.VectorType(ir.IntType(16), 4)
intrinsic: Any = extending.intrinsic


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


@inline
def _append_chunks(data: U8, at: int, stream: U8, size: int) -> int:
    """Copy the IDAT chunks from `at` on to `stream[size:]`, and give its new size."""
    while _be32(data, at + 4) == _IDAT:
        length = _be32(data, at)
        if length:
            copy_bytes(stream, size, data, at + 8, length)
        at, size = at + 12 + length, size + length
    return size


@kernel
def _join_chunks(data: U8, at: int, stream: U8) -> int:
    return _append_chunks(data, at, stream, 0)


@kernel
def _read_all(files: U8, ends: I64, headers: I64, streams: U8) -> bool:
    """For files that lie one after another. `ends` become their streams'. False unless all have 8-bit channels."""
    start = size = 0
    for row in range(len(ends)):
        header = read_header(files[start : ends[row]])
        if header[2] != 8 or header[3] == PALETTE:
            return False
        for place in range(len(header)):
            headers[row, place] = header[place]
        size = _append_chunks(files, start + header[4], streams, size)
        start, ends[row] = ends[row], size
    return True


@intrinsic
def _paeth(_: Any, left: Any, above: Any, corner: Any) -> Any:
    """Of three pixels' bytes, the one that is nearest to `left + above - corner`, for four channels at once."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def lesser(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        left, above, corner = (builder.zext(builder.bitcast(pixel, _BYTES), _WIDE) for pixel in args)
        rise, run = builder.sub(above, corner), builder.sub(left, corner)
        off_left, off_above, off_corner = (
            builder.select(builder.icmp_signed("<", each, _WIDE(None)), builder.sub(_WIDE(None), each), each)
            for each in (rise, run, builder.add(rise, run))
        )
        other = builder.select(builder.icmp_signed(">", off_above, off_corner), corner, above)
        nearest = builder.select(builder.icmp_signed(">", off_left, lesser(off_above, off_corner)), other, left)
        return builder.bitcast(builder.trunc(nearest, _BYTES), ir.IntType(32))

    return types.uint32(types.uint32, types.uint32, types.uint32), emit


@intrinsic
def _add_bytes(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.add(*(builder.bitcast(pixel, _BYTES) for pixel in args)), ir.IntType(32))

    return types.uint32(types.uint32, types.uint32), emit


@inline
def _restored(method: Any, stored: Any, left: Any, above: Any, corner: Any) -> Any:
    """A pixel of up to four bytes, from what the filter stored and from its neighbours."""
    if method == _PAETH:
        return _add_bytes(stored, _paeth(left, above, corner))
    if method == _AVERAGE:
        return _add_bytes(stored, (left & above) + ((left ^ above) >> 1 & 0x7F7F7F7F))
    return _add_bytes(stored, left if method == _SUB else above if method == _UP else 0)


@inline
def _luma(colour: Any) -> Any:
    return 19595 * (colour & 255) + 38470 * (colour >> 8 & 255) + 7471 * (colour >> 16 & 255) + 0x8000 >> 16


@inline
def _unfilter_pixels(method: Any, lines: U8, at: int, step: int, out: U32, first: int, width: int, up: int) -> None:
    """One line, whose pixels have `step` bytes. The line above is `up` pixels earlier in `out`, or absent for 0."""
    left = corner = np.uint32(0)
    for pixel in range(first, first + width):
        above = out[np.uint64(pixel - up)] if up else np.uint32(0)
        if step >= 3:  # The four bytes that end with the pixel's are inside the line.
            stored = np.uint32(load_le32(lines, at + step - 4) >> 8 * (4 - step))
        else:
            stored = np.uint32(lines[np.uint64(at)] * 0x010101)
        left, corner = _restored(method, stored, left, above, corner), above
        out[np.uint64(pixel)], at = left, at + step


@kernel
def _unfilter(lines: U8, headers: I64, grey: bool, out: U32, rows: int, pitch: int) -> bool:
    """The pictures' lines follow one another. Each picture gets `rows` rows of `pitch` pixels in `out`."""
    at = 0
    for picture in range(len(headers)):
        height, width, pixel_bytes = headers[picture, 0], headers[picture, 1], _CHANNELS[headers[picture, 3]]
        origin = picture * rows * pitch
        for row in range(height):
            method = np.int64(lines[at])
            if method > _PAETH:
                return False
            first = origin + row * pitch
            if method == _PAETH and row:  # The usual filter of photographs gets a loop without the choices.
                _unfilter_pixels(np.int64(_PAETH), lines, at + 1, pixel_bytes, out, first, width, pitch)
            else:
                _unfilter_pixels(method, lines, at + 1, pixel_bytes, out, first, width, pitch if row else 0)
            at += 1 + width * pixel_bytes
        for pixel in range(origin, origin + height * pitch if grey and pixel_bytes >= 3 else 0):
            out[pixel] = _luma(np.int64(out[pixel]))
    return True


@inline
def _unfilter_line(method: Any, line: U8, above: U8, step: int) -> None:
    """Most of a mask is as predicted, and is then the left neighbour's value or the line above. That goes by words."""
    for channel in range(step):
        at, left, corner = channel, np.uint32(0), np.uint32(0)
        while at < len(line):
            predicted = step == 1 and at + 8 <= len(line) and load_le64(line, at) == 0
            if predicted and method == _SUB:
                store_le64(line, at, np.uint64(left) * _EACH_BYTE)
                at += 8
            elif predicted and method == _PAETH and left == corner:
                store_le64(line, at, load_le64(above, at))
                at, left, corner = at + 8, np.uint32(above[at + 7]), np.uint32(above[at + 7])
            else:
                up = np.uint32(above[np.uint64(at)])
                left, corner = _restored(method, np.uint32(line[np.uint64(at)]), left, up, corner), up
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
    stream = np.empty_like(data)
    try:
        lines = deflate.zlib_decompress(stream.data[: _join_chunks(data, first, stream)], size)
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
    return lines is not None and _unfilter(lines, np.array([header]), grey, out, height, width)


def decode_all(files: Sequence[Any], grey: bool, take: Callable[[int], U8]) -> tuple[U8, I64] | None:
    """Small pictures' pixels as `decode` gives them, `[N, H, W, 4]`, and each one's height and width.

    H and W are the largest, and `take` gives that many bytes. None unless `decode` would take each file, and none has
    a palette.
    """
    if not files or bytes(files[0][1:4]) != b"PNG" or max(lengths := list(map(len, files))) > 5 * _SMALL_PIXELS:
        return None
    joined, ends = np.frombuffer(bytearray().join(files), np.uint8), np.cumsum(lengths)
    headers, streams = np.empty((len(files), 6), np.int64), np.empty_like(joined)
    if not _read_all(joined, ends, headers, streams):
        return None
    heights, widths, _, colours, _, _ = headers.T
    height, width = int(heights.max()), int(widths.max())
    if height * width > min(_SMALL_PIXELS, _MOST_TOGETHER // len(files)):
        return None
    sizes, stops = (heights * (1 + widths * _CHANNELS[colours])).tolist(), ends.tolist()
    parts = map(streams.data.__getitem__, map(slice, [0, *stops], stops))
    try:
        lines = np.frombuffer(bytearray().join(map(deflate.zlib_decompress, parts, sizes)), np.uint8)
    except deflate.DeflateError:
        return None
    out = take(4 * len(files) * height * width)
    if len(lines) != sum(sizes) or not _unfilter(lines, headers, grey, out.view(np.uint32), height, width):
        return None
    return out.reshape(-1, height, width, 4), headers[:, :2]
