"""Kernels for bytes on the CPU, where the torch forms in `pixels`, `filters` and `affine` are slower than Pillow.

Each changes contiguous `[B, C, H * W]` or `[B, C, H, W]` pictures in place. `pillow` chooses Pillow's rounding over
that of torchvision's tensors, and `bias` is a `SampleType.blend_bias`. The colour kernels do their torch twins' float32
operations in the same order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from dali_torch.native.jit import F32, I32, U8, U32, inline, kernel
from dali_torch.native.vector import LANES, Array, Value, shuffle, traced

PILLOW_LUMA = (19595 / 65536, 38470 / 65536, 7471 / 65536)
TENSOR_LUMA = (0.2989, 0.587, 0.114)
PHASES, WARP_BITS = 512, 11  # A warp rounds positions to this many steps a pixel, and weights to this many bits.
_BORDER = 2  # Pixels that a warp's taps reach beyond the picture.
f32 = np.float32


def takes(images: Tensor) -> bool:
    return images.is_cpu and images.dtype.itemsize == 1


def planes(images: Tensor) -> U8:
    """Of contiguous pictures."""
    return images.flatten(2).numpy()


@inline
def _blended(value: Any, base: Any, factor: Any, bias: float) -> Any:
    return np.int32(min(max((f32(value) - base) * factor + base + f32(bias), f32(0)), f32(255)))


@inline
def _luma(red: Any, green: Any, blue: Any, pillow: bool) -> Any:
    weights = PILLOW_LUMA if pillow else TENSOR_LUMA
    grey = f32(red) * f32(weights[0]) + f32(green) * f32(weights[1]) + f32(blue) * f32(weights[2])
    return np.floor(grey + f32(0.5 * pillow))


@kernel
def blend_with_level(images: U8, levels: F32, factors: F32, bias: float) -> None:
    for row in range(len(images)):
        values, level, factor = images[row].reshape(-1), levels[row], factors[row]
        for at in range(len(values)):
            values[at] = _blended(values[at], level, factor, bias)


@inline
def sum_of_greys(image: U8, pillow: bool) -> Any:
    red, green, blue, total = image[0], image[len(image) // 2], image[-1], np.int64(0)
    for at in range(len(red)):
        total += np.int32(_luma(red[at], green[at], blue[at], pillow) if len(image) == 3 else f32(red[at]))
    return total


@inline
def mean_of(total: Any, count: int, pillow: bool) -> Any:
    return f32((total + count // 2) // count) if pillow else f32(total) / f32(count)


@kernel
def mean_grey(images: U8, pillow: bool) -> F32:
    means = np.empty(len(images), np.float32)
    for row in range(len(images)):
        means[row] = mean_of(sum_of_greys(images[row], pillow), images.shape[2], pillow)
    return means


@kernel
def saturate(images: U8, factors: F32, pillow: bool, bias: float) -> None:
    for row in range(len(images)):
        red, green, blue, factor = images[row, 0], images[row, 1], images[row, 2], factors[row]
        for at in range(len(red)):
            r, g, b = red[at], green[at], blue[at]
            grey = _luma(r, g, b, pillow)
            red[at], green[at] = _blended(r, grey, factor, bias), _blended(g, grey, factor, bias)
            blue[at] = _blended(b, grey, factor, bias)


@inline
def _hue_channel(shortfall: Any, chroma: Any, top: Any, pillow: bool) -> Any:
    value = min(max(shortfall, f32(0)), f32(1)) * -chroma + top
    return np.int32(value + f32(0.5) if pillow else value * f32(255.999 / 255))


@inline
def _turn_hue(red: U8, green: U8, blue: U8, shift: Any, pillow: bool) -> None:
    for at in range(len(red)):
        r, g, b = f32(red[at]), f32(green[at]), f32(blue[at])
        top = max(r, g, b)
        chroma = top - min(r, g, b)
        walked = np.copysign(g - r + (b - top) + chroma * f32(2), g - b)
        angle = walked * f32(255 / 6 if pillow else 1 / 6) / max(chroma, f32(1e-30))
        if pillow:
            steps = np.floor(angle)
            steps = steps - min(max(steps, f32(-1)), f32(0)) * f32(255) + np.trunc(shift * f32(255))
            sextant = (steps - np.floor(steps * f32(1 / 256)) * f32(256)) * f32(6 / 255)
            chroma = np.floor(chroma * f32(255) / max(top, f32(1))) * top * f32(1 / 255)
        else:
            sextant = (angle + shift - np.floor(angle + shift)) * f32(6)
        red[at] = _hue_channel(f32(2) - abs(sextant - f32(3)), chroma, top, pillow)
        green[at] = _hue_channel(abs(sextant - f32(2)) - f32(1), chroma, top, pillow)
        blue[at] = _hue_channel(abs(sextant - f32(4)) - f32(1), chroma, top, pillow)


@kernel
def turn_hue(images: U8, shifts: F32, pillow: bool) -> None:
    for row in range(len(images)):
        if pillow:  # As a constant, so that the loop has no branch.
            _turn_hue(images[row, 0], images[row, 1], images[row, 2], shifts[row], True)
        else:
            _turn_hue(images[row, 0], images[row, 1], images[row, 2], shifts[row], False)


@kernel
def look_up(images: U8, tables: U8) -> None:
    for row in range(len(images)):
        for channel in range(images.shape[1]):
            values, table = images[row, channel], tables[row, channel]
            for at in range(len(values)):
                values[at] = table[values[at]]


@kernel
def equalizing_tables(images: U8) -> U8:
    tables = np.empty((len(images), images.shape[1], 256), np.uint8)
    counts = np.empty(4 * 256, np.int64)  # Four histograms, so that a run of one level does not wait on itself.
    for row in range(len(images)):
        for channel in range(images.shape[1]):
            values, brightest = images[row, channel], 0
            counts[:] = 0
            for at in range(len(values)):
                counts[np.uint64(4 * values[at] + (at & 3))] += 1
            for level in range(256):
                counts[level] = (
                    counts[4 * level] + counts[4 * level + 1] + counts[4 * level + 2] + counts[4 * level + 3]
                )
                brightest = counts[level] if counts[level] else brightest
            step = (len(values) - brightest) // 255
            darker = step // 2
            for level in range(256):
                tables[row, channel, level] = min(darker // step, 255) if step else level
                darker += counts[level]
    return tables


@kernel
def sharpen(images: U8, factors: F32, bias: float) -> None:
    height, width = images.shape[2:]
    source, sums = np.empty((height, width), np.uint8), np.empty(width, np.int32)
    for row in range(len(images)):
        for channel in range(images.shape[1]):
            plane, factor = images[row, channel], factors[row]
            for y in range(height):
                for x in range(width):
                    source[y, x] = plane[y, x]
            for y in range(1, height - 1):
                above, line, below, out = source[y - 1], source[y], source[y + 1], plane[y]
                for x in range(width):
                    sums[x] = above[x] + line[x] + below[x]
                for x in range(width - 2):
                    centre, left, right = np.uint64(x + 1), np.uint64(x), np.uint64(x + 2)
                    total = np.int32(4 * line[centre] + sums[left] + sums[centre] + sums[right])
                    out[centre] = _blended(line[centre], np.rint(f32(total) * f32(1 / 13)), factor, bias)


@kernel
def rescale(images: U8, table: F32, out: F32) -> None:
    """`out[b, c] = images[b, c] * table[0, c] + table[1, c]`."""
    for row in range(len(images)):
        for channel in range(images.shape[1]):
            values, line, scale, shift = images[row, channel], out[row, channel], table[0, channel], table[1, channel]
            for at in range(len(values)):
                line[at] = f32(values[at]) * scale + shift


@inline
def _frame(image: U8, repeat: int, framed: U32) -> None:
    """Pack a picture inside a border that repeats its edge, or is black."""
    channels, height, width = image.shape
    pitch = width + 2 * _BORDER + 1
    for y in range(height + 2 * _BORDER + 1):
        at, line = min(max(y - _BORDER, 0), height - 1), framed[y * pitch + _BORDER :]
        red, green, blue = image[0, at], image[channels // 2, at], image[channels - 1, at]
        keep = np.uint32(0xFFFFFF * (repeat or at == y - _BORDER))
        for x in range(width):
            line[x] = (red[x] | green[x] << 8 | blue[x] << 16) & keep
        for x in range(_BORDER + 1):
            framed[y * pitch + min(x, _BORDER - 1)], line[width + x] = line[0] * repeat, line[width - 1] * repeat


def _add_pairs(left: Value, right: Value) -> Value:
    """Of the eight packed pixels of two vectors, the four sums of neighbours."""
    even, odd = np.arange(2 * LANES).reshape(4, 2, 4).swapaxes(0, 1)
    return shuffle(left, right, even) + shuffle(left, right, odd)


def _interpolator(reach: int) -> Any:
    @traced
    def interpolate(
        source: Array, places: Array, row: Value, first: Value, pitch: Value, weights: Array, spread: Array,
        bias: Value, out: Array,
    ) -> None:  # fmt: skip
        """Four pixels, each from the 4 x 4 around its place. `places` has three rows, which are `row` apart."""
        columns = []
        for pixel in range(4):
            at, across, down = (places.load(first + pixel + row * field).astype(np.int64) for field in range(3))
            taps = range(2 - reach, 2 + reach)
            rows = (
                source.load(at + pitch * tap, LANES).astype(np.int32) * weights.load(4 * down + tap) for tap in taps
            )
            columns.append(sum(rows, next(rows)) * spread.load(LANES * across, LANES))
        total = _add_pairs(_add_pairs(*columns[:2]), _add_pairs(*columns[2:]))
        out.store(4 * first, (total + bias >> 2 * WARP_BITS).clip(0, 255).astype(np.uint8))

    return interpolate


_bilinear, _bicubic = _interpolator(1), _interpolator(2)


@kernel
def warp(images: U8, maps: F32, reach: int, weights: I32, spread: I32, fill: U8, pillow: bool) -> None:
    """`reach` is 0 for nearest, 1 for bilinear and 2 for bicubic. Bilinear without `pillow` fades to black.

    `weights` has four for each phase, and `spread` has each of those four times.
    """
    channels, height, width = images.shape[1:]
    pitch, padded = width + 2 * _BORDER + 1, -(-width // 4) * 4
    framed = np.empty((height + 2 * _BORDER + 1) * pitch, np.uint32)
    places, inside, line = np.zeros((3, padded), np.int32), np.empty(width, np.bool_), np.empty(padded, np.uint32)
    source, out, bias = framed.view(np.uint8), line.view(np.uint8), 0 if pillow else 1 << 2 * WARP_BITS - 1
    for row in range(len(images)):
        _frame(images[row], 1 if pillow else 0, framed)
        across, down = maps[row, 0], maps[row, 1]
        for y in range(height):
            left, top = across[1] * f32(y) + across[2], down[1] * f32(y) + down[2]
            for x in range(width):
                u, v = across[0] * f32(np.int32(x)) + left, down[0] * f32(np.int32(x)) + top
                if not reach:
                    u, v = (np.floor(u), np.floor(v)) if pillow else (np.rint(u - f32(0.5)), np.rint(v - f32(0.5)))
                inside[x] = (u >= 0) & (u < f32(width)) & (v >= 0) & (v < f32(height)) | (reach > 0) & (not pillow)
                # In steps of a phase from the first tap of the pixel before the picture. This order clamps a NaN too.
                column = np.int32((min(f32(width + 0.5), max(f32(-0.5), u)) + f32(0.5)) * f32(PHASES) + f32(0.5))
                rank = np.int32((min(f32(height + 0.5), max(f32(-0.5), v)) + f32(0.5)) * f32(PHASES) + f32(0.5))
                places[0, x] = 4 * (rank // PHASES * pitch + column // PHASES)
                places[1, x], places[2, x] = column & PHASES - 1, rank & PHASES - 1
            if reach == 2:
                for x in range(0, padded, 4):
                    _bicubic(source, places, padded, x, 4 * pitch, weights, spread, bias, out)
            elif reach == 1:
                for x in range(0, padded, 4):
                    _bilinear(source, places, padded, x, 4 * pitch, weights, spread, bias, out)
            else:
                for x in range(width):
                    line[x] = framed[np.uint64((places[0, x] >> 2) + _BORDER * (pitch + 1))]
            for channel in range(channels):
                plane, outside = images[row, channel, y], fill[channel]
                for x in range(width):
                    plane[x] = np.uint8(line[x] >> np.uint32(8 * channel)) if inside[x] else outside
