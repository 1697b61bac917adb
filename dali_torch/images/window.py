"""Where each output pixel of a picture comes from, after any crops and flips, one resize and one pad."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from dali_torch.native.jit import I32, I64, Mask, inline, kernel


class Filter(IntEnum):
    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2


class Padding(IntEnum):
    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


# The fields of one axis. Source pixels [START, START + SPAN) are resized to FULL pixels. Of those, the KEPT from
# KEPT_START are real, and padding surrounds them. The output is the SIZE pixels from OFFSET, reversed if FLIP.
# Columns are resized before rows, unless the rows have EARLY set.
START, SPAN, FULL, KEPT_START, KEPT, OFFSET, SIZE, FLIP, FILTER, PADDING, EARLY = range(11)

# Weights are in fixed point, with as many bits as Pillow's. That makes the pixels equal, ties included.
WEIGHT_BITS = 22


@cache
def _pillow_chooses_an_order() -> bool:
    """Whether Pillow, as newer releases do, resizes the rows first where they shrink much more than the columns."""
    image = PIL.Image.frombytes("L", (8, 32), bytes(255 * (at * at % 7 < 2) for at in range(256)))
    return image.resize((13, 20)).tobytes() != image.resize((13, 32)).resize((13, 20)).tobytes()


# These take an axis as anything that has the fields first: one picture's list of integers, or an array for many.


def crop_axis(axis: Any, start: Any, size: Any) -> None:
    axis[OFFSET] += start + axis[FLIP] * (axis[SIZE] - size - 2 * start)
    axis[SIZE] = size


def resize_axis(axis: Any, size: Any, method: Filter) -> None:
    axis[START], axis[SPAN] = axis[OFFSET], axis[SIZE]
    axis[OFFSET], axis[FILTER] = 0, int(method)
    axis[FULL] = axis[KEPT] = axis[SIZE] = size


def order_as_pillow(rows: Any, columns: Any) -> None:
    """Pixels are rounded and clipped between the two passes of a resize, so their order shows."""
    if _pillow_chooses_an_order():
        lost = rows[SPAN] - rows[FULL]
        rows[EARLY] = (lost > 0) & (lost > 2 * (columns[SPAN] - columns[FULL])) & (rows[FILTER] != Filter.NEAREST)


@dataclass(frozen=True)
class Window:
    """`fields[picture, axis, field]`, rows first. Methods work in place and take `[pictures, 2]` or `[2]` values."""

    fields: I64

    @staticmethod
    def whole(sizes: I64) -> Window:
        fields = np.zeros((len(sizes), 2, EARLY + 1), np.int64)
        for field in (SPAN, FULL, KEPT, SIZE):
            fields[..., field] = sizes
        return Window(fields)

    @property
    def sizes(self) -> I64:
        return self.fields[..., SIZE]

    def crop(self, start: ArrayLike, size: ArrayLike) -> None:
        crop_axis(self.fields.transpose(2, 0, 1), np.asarray(start), np.asarray(size))

    def pad(self, before: I64, after: I64, padding: Padding) -> None:
        """A window can be padded only once."""
        fields = self.fields
        fields[..., KEPT_START], fields[..., KEPT], fields[..., PADDING] = fields[..., OFFSET], self.sizes, padding
        self.crop(-before, self.sizes + before + after)

    def resize(self, size: ArrayLike, method: Filter, as_pillow: bool = False) -> None:
        """A window can be resized only once, and not after a pad."""
        resize_axis(self.fields.transpose(2, 0, 1), size, method)
        if as_pillow:
            order_as_pillow(*self.fields.transpose(1, 2, 0))

    def flip(self, axis: int, chosen: Mask) -> None:
        self.fields[:, axis, FLIP] ^= chosen

    def boxes(self) -> I64:
        """For each picture, the (top, left, bottom, right) that holds every source pixel in use."""
        return source_boxes(np.ascontiguousarray(self.fields))


@kernel
def source_boxes(fields: I64) -> I64:
    boxes = np.empty((len(fields), 4), np.int64)
    for picture in range(len(fields)):
        for side in range(2):
            axis = fields[picture, side]
            first, last = axis[KEPT_START], axis[KEPT_START] + axis[KEPT]
            if axis[PADDING] == Padding.CONSTANT:
                first = min(max(axis[OFFSET], first), last - 1)
                last = min(max(axis[OFFSET] + axis[SIZE], first + 1), last)
            scale = axis[SPAN] / axis[FULL]
            reach = 0 if axis[SPAN] == axis[FULL] else axis[FILTER] * max(scale, 1) + 1
            boxes[picture, side] = axis[START] + max(np.floor(first * scale - reach), 0)
            boxes[picture, 2 + side] = axis[START] + min(np.ceil(last * scale + reach), axis[SPAN])
    return boxes


@inline
def _resized_indexes(axis: I64, base: int, out: I64) -> None:
    """`base` plus the pixel of the resized axis that each output pixel shows, or -1 for constant padding."""
    kept, padding, step = axis[KEPT], axis[PADDING], -1 if axis[FLIP] else 1
    first = axis[OFFSET] + (axis[SIZE] - 1) * axis[FLIP] - axis[KEPT_START]
    base += axis[KEPT_START]
    for pixel in range(len(out)):
        at = first + step * pixel
        out[pixel] = base + at if (at >= 0) & (at < kept) else -1
    repeat_edge = 1 if padding == Padding.SYMMETRIC else 0
    period = 2 * (kept - 1 + repeat_edge)
    for pixel in range(0 if padding == Padding.CONSTANT else len(out)):
        if out[pixel] < 0:
            at = first + step * pixel
            at = min(max(at, 0), kept - 1) if padding == Padding.EDGE or kept == 1 else at % period
            out[pixel] = base + (at if at < kept else period - repeat_edge - at)


@inline
def blends(axis: I64) -> bool:
    """Whether an output pixel mixes several source pixels along this axis."""
    return axis[FILTER] != Filter.NEAREST and axis[SPAN] != axis[FULL]


@inline
def tap_count(axis: I64) -> int:
    return min(int(np.ceil(2 * axis[FILTER] * max(axis[SPAN] / axis[FULL], 1))), axis[SPAN]) if blends(axis) else 1


@inline
def _weight(cubic: bool, distance: float) -> float:
    near, far = (1.5 * distance - 2.5) * distance * distance + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return (near if distance < 1 else far if distance < 2 else 0.0) if cubic else max(1 - distance, 0.0)


@kernel
def pick(axis: I64, sources: I64) -> None:
    """For an axis that does not blend, the source pixel of each output pixel; -1 for constant padding."""
    _resized_indexes(axis, axis[START], sources)
    if axis[SPAN] != axis[FULL]:
        # Pillow adds the scale up pixel by pixel, and its rounding decides the ties.
        scale, nearest = axis[SPAN] / axis[FULL], np.empty(axis[KEPT_START] + axis[KEPT], np.int64)
        centre = scale / 2
        for at in range(len(nearest)):
            nearest[at], centre = axis[START] + min(int(centre), axis[SPAN] - 1), centre + scale
        for pixel in range(len(sources)):
            if sources[pixel] >= 0:
                sources[pixel] = nearest[sources[pixel] - axis[START]]


@kernel
def taps(axis: I64, firsts: I64, weights: I32) -> None:
    """Pillow's antialiasing filter: output pixel `i` is the sum of `weights[i, k] * source[firsts[i] + k]`.

    `weights` has at least `tap_count` columns. Constant padding has a first of -1 and no weight.
    """
    size, count = weights.shape
    if not blends(axis):
        pick(axis, firsts)
        for pixel in range(size):
            for tap in range(count):
                weights[pixel, tap] = (firsts[pixel] >= 0 and tap == 0) << WEIGHT_BITS
        return
    _resized_indexes(axis, 0, firsts)
    scale, span, cubic = axis[SPAN] / axis[FULL], float(axis[SPAN]), axis[FILTER] == Filter.BICUBIC
    shrink, reach, work = 1 / max(scale, 1), axis[FILTER] * max(scale, 1), np.empty((4 + count, size))
    centres, lows, highs, totals = work[0], work[1], work[2], work[3]
    # The inner loops go over the pixels, so that they become vector code.
    for pixel in range(size):
        centres[pixel] = centre = (np.int32(firsts[pixel]) + 0.5) * scale
        lows[pixel], totals[pixel] = max(np.trunc(centre - reach + 0.5), 0.0), 0.0
        highs[pixel] = min(np.trunc(centre + reach + 0.5), span) if firsts[pixel] >= 0 else 0.0
    for tap in range(count):
        exact = work[4 + tap]
        for pixel in range(size):
            weight = _weight(cubic, abs(lows[pixel] + tap - centres[pixel] + 0.5) * shrink)
            exact[pixel] = weight = weight if lows[pixel] + tap < highs[pixel] else 0.0
            totals[pixel] += weight
    for pixel in range(size):
        totals[pixel] = (1 << WEIGHT_BITS) / totals[pixel] if firsts[pixel] >= 0 else 0.0
        firsts[pixel] = axis[START] + np.int32(lows[pixel]) if firsts[pixel] >= 0 else -1
    for tap in range(count):
        exact = work[4 + tap]
        for pixel in range(size):
            weights[pixel, tap] = np.int32(exact[pixel] * totals[pixel] + np.copysign(0.5, exact[pixel]))


@kernel
def batch_taps(fields: I64, axis: int) -> tuple[I64, I32]:
    """`taps` along one axis, for pictures with one output size."""
    count = 1
    for picture in range(len(fields)):
        count = max(count, tap_count(fields[picture, axis]))
    firsts = np.empty((len(fields), fields[0, axis, SIZE]), np.int64)
    weights = np.empty((len(fields), firsts.shape[1], count), np.int32)
    for picture in range(len(fields)):
        taps(fields[picture, axis], firsts[picture], weights[picture])
    return firsts, weights
