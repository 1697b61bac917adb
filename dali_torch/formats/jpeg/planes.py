"""A region's samples, as the inverse DCT leaves them, and their conversion to RGB.

`planes` has a plane for each component, one under another. All have the luma's `lines` and `pitch`.
"""

from __future__ import annotations

import numpy as np

from dali_torch.formats.jpeg import region as part
from dali_torch.formats.jpeg.dct import store_steps
from dali_torch.formats.jpeg.header import COMPONENTS, MCU_HEIGHT, MCU_WIDTH, read_steps
from dali_torch.native.jit import I16, I64, U8, inline, kernel
from dali_torch.native.packed import interleave, multiply_fraction, multiply_pairs, narrow
from dali_torch.native.vector import Array, Value, aligned, traced, where

UNFIT = -1  # What a decoder gives for a picture that it leaves to libjpeg.
SPARE = 4096  # Bytes that let whole vectors be read and written at the end of the last row.
_STRIDE = 32  # The pixels that are converted at once.

Colours = tuple[Value, Value]  # Cb and Cr, as 16 int16s each.


@inline
def plane_shape(header: I64, region: I64) -> tuple[int, int]:
    """Its lines and pitch. Lines a power of two apart would share cache sets."""
    lines = (region[part.STOP_ROW] - region[part.FIRST_ROW]) * header[MCU_HEIGHT]
    return lines, region[part.COLUMNS] * header[MCU_WIDTH] + 31 & -32 | 32


@inline
def room(header: I64, region: I64, box: I64) -> tuple[int, int]:
    """Where the planes begin in a buffer that starts with the box's pixels, and the bytes that it needs."""
    (lines, pitch), start = plane_shape(header, region), 4 * (box[2] - box[0]) * (box[3] - box[1]) + SPARE & -64
    return start, start + header[COMPONENTS] * lines * pitch + 2 * _STRIDE


@kernel
def placed_steps(data: U8, header: I64) -> I16:
    """Each component's quantisation steps, for `inverse`."""
    stored, steps = np.empty(3 * 64, np.int32), aligned(3 * 64, np.int16)
    read_steps(data, header, stored)
    for component in range(header[COMPONENTS]):
        store_steps(stored, steps, component)
    return steps


def _rgb(luma: Value, colours: Colours) -> list[Value]:
    """libjpeg's factors have 16 bits after the point. These, of 15, round every value to the same level."""
    blue, red = colours[0] - 128, colours[1] - 128
    green = narrow(*(multiply_pairs(pairs, (-11277, -23401)) + (1 << 14) >> 15 for pairs in interleave(blue, red)))
    return [luma + red + multiply_fraction(red, 13173), luma + green, luma + 2 * blue + multiply_fraction(blue, -7471)]


def _even_and_odd(planes: Array, at: Value) -> tuple[Value, Value]:
    pairs = planes.load(at, 16, np.uint16)
    return (pairs & 255).view(np.int16), (pairs >> 8).view(np.int16)


def _store_pixels(planes: Array, luma: Value, even: Colours, odd: Colours, out: Array, to: Value) -> None:
    red, green, blue = map(narrow, *map(_rgb, _even_and_odd(planes, luma), (even, odd)))
    evens, odds = (
        interleave(*both, np.int16) for both in zip(interleave(red, green), interleave(blue, blue), strict=True)
    )
    quarters = [*interleave(evens[0], odds[0], np.int32), *interleave(evens[1], odds[1], np.int32)]
    for half in range(2):
        for number, pixels in enumerate(quarters):
            out.store(to + (64 * half + 16 * number), pixels[4 * half : 4 * half + 4])


@traced
def _from_grey(planes: Array, luma: Value, out: Array, to: Value) -> None:
    out.store(to, planes.load(luma, _STRIDE).astype(np.int32) * 0x010101)


@traced
def _from_full(planes: Array, luma: Value, plane: Value, out: Array, to: Value) -> None:
    even, odd = zip(_even_and_odd(planes, luma + plane), _even_and_odd(planes, luma + 2 * plane), strict=True)
    _store_pixels(planes, luma, even, odd, out, to)


@traced
def _from_tall(
    planes: Array, luma: Value, sums: Array, blue: Value, red: Value, bias: Value, out: Array, to: Value
) -> None:
    blues, reds = (sums.load(at, _STRIDE) + bias >> 2 for at in (blue, red))
    _store_pixels(planes, luma, (blues[::2], reds[::2]), (blues[1::2], reds[1::2]), out, to)


@traced
def _from_wide(
    planes: Array, luma: Value, sums: Array, blue: Value, red: Value, odd: Value, tall: Value, out: Array, to: Value
) -> None:
    """With half as many colour samples as pixels. `odd` says whether the first pixel is a sample's second."""

    def across(sample: Value, second: Value) -> Value:
        bias = where(tall < 1, 4 * second + 4, -second + 8)
        return sums.load(sample, 16) * 3 + sums.load(sample + 2 * second - 1, 16) + bias >> 4

    following = across(blue + odd, -odd + 1), across(red + odd, -odd + 1)
    _store_pixels(planes, luma, (across(blue, odd), across(red, odd)), following, out, to)


@traced
def _blend(planes: Array, near: Value, far: Value, sums: Array, to: Value) -> None:
    sums.store(to, planes.load(near, _STRIDE).astype(np.int16) * 3 + planes.load(far, _STRIDE))


@inline
def _blend_rows(planes: U8, near: int, far: int, count: int, sums: I16, at: int) -> None:
    """One colour down the picture, by libjpeg's triangle filter: from the nearest row of samples and the next nearest.

    `count` sums go to `sums[at:]`, with the first and the last repeated beside them.
    """
    for x in range(0, count, _STRIDE):
        _blend(planes, near + x, far + x, sums, at + x)
    sums[at - 1], sums[at + count] = sums[at], sums[at + count - 1]


@kernel
def write_pixels(header: I64, region: I64, planes: U8, box: I64, out: U8) -> None:
    """Four bytes a pixel. A row's last vector may run into the next row, which is written later."""
    (lines, pitch), width = plane_shape(header, region), box[3] - box[1]
    left, wide, tall, plane = region[part.LEFT], region[part.WIDE], region[part.TALL], lines * pitch
    count = min(8 * region[part.COLUMNS], region[part.LAST_COLUMN] + 1)
    blues, reds = _STRIDE, (count + 4 * _STRIDE) & -_STRIDE  # Their places in `sums`.
    sums, first = aligned(2 * reds, np.int16), left >> wide
    for row in range(box[2] - box[0]):
        y, to = region[part.TOP] + row, 4 * row * width
        luma = y * pitch + left
        if header[COMPONENTS] == 1:
            for x in range(0, width, _STRIDE):
                _from_grey(planes, luma + x, out, to + 4 * x)
        elif wide or tall:
            near = plane + (y >> tall) * pitch
            far = plane + min(max((y >> tall) + tall * (2 * (y & 1) - 1), 0), region[part.LAST_ROW]) * pitch
            _blend_rows(planes, near, far, count, sums, blues)
            _blend_rows(planes, near + plane, far + plane, count, sums, reds)
            for x in range(0, width, _STRIDE):
                at = first + (x >> wide)
                if wide:
                    _from_wide(planes, luma + x, sums, blues + at, reds + at, left & 1, tall, out, to + 4 * x)
                else:
                    _from_tall(planes, luma + x, sums, blues + at, reds + at, 1 + (y & 1), out, to + 4 * x)
        else:
            for x in range(0, width, _STRIDE):
                _from_full(planes, luma + x, plane, out, to + 4 * x)
