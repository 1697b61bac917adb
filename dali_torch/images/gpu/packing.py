"""The workers' half of decode="device": each picture becomes its crop's JPEG tiles and its resize's filter taps.

Only a worker can name a bad record or replace it, so the device gets nothing that has not been proved sound there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, concatenate, take
from dali_torch.batch.per_sample import Allocate
from dali_torch.formats.jpeg.several import Jpegs, Seekable, jpeg_at
from dali_torch.formats.jpeg.tiles import pack
from dali_torch.images.decode import Region
from dali_torch.images.render import render
from dali_torch.images.window import EARLY, SIZE, Window, tap_count, taps
from dali_torch.native.jit import I32, I64, U32, U64, kernel

WORKSPACE_WORDS = 1 << 26  # The device memory in which pictures are decoded, as many at a time as fit.
LARGEST_OUTPUT = 1 << 22  # Pixels.
BLOCK_WORDS = 32  # A block's 64 coefficients, as int16.
_ROW_WORDS = 1 << 20  # The room for each picture's tiles. What one leaves unused goes to those after it.

# The columns of `PackedCrops.sizes`. A picture takes WORDS words from START, which counts from the start of its row.
# They hold TILES JPEG tiles, of BLOCKS blocks, that decode to PIXELS pixels, or else pixels that the host has rendered.
# The resize filter follows, from word FILTER on.
START, WORDS, FILTER, TILES, BLOCKS, PIXELS = range(6)
# A filter has ROWS_FIRST, and then these fields for the axis that is resized first and, AXIS_WORDS on, for the other.
# At TAPS are each output pixel's first source pixel (-1 for padding), and then COUNT weights for each.
ROWS_FIRST, TAPS, COUNT, EXTENT, STRIDE = range(5)
AXIS_WORDS = 4
_HEAD = 1 + 2 * AXIS_WORDS


class PackedCrops(NamedTuple):
    """A column of pictures that have yet to be decoded and resized. It cannot be split."""

    words: Tensor  # Mostly unwritten: each task packs its pictures closely, from the start of its rows.
    sizes: I64
    expected: Items  # For each picture None, or the host's packed pixels, against which the device's are checked.


class Packable(Protocol):
    """Pictures by their rows, as `Encoded` has them."""

    def seekable(self, row: int) -> Seekable | None: ...

    def region(self, row: int, box: I64) -> Region: ...


@kernel
def _write_filter(window: I64, box: I64, out: I32) -> int:
    """Gives the words written, or 0 if `out` is too short."""
    used, rows_first = _HEAD, window[0, EARLY]
    for turn in range(2):
        axis = turn if rows_first else 1 - turn
        size, count, at = window[axis, SIZE], tap_count(window[axis]), turn * AXIS_WORDS
        if used + size * (1 + count) > len(out):
            return 0
        out[ROWS_FIRST], out[at + TAPS], out[at + COUNT] = rows_first, used, count
        out[at + EXTENT], out[at + STRIDE] = box[2 + axis] - box[axis], 1 if axis else box[3] - box[1]
        firsts = np.empty(size, np.int64)
        taps(window[axis], firsts, out[used + size : used + size * (1 + count)].reshape(size, count))
        for pixel in range(size):
            out[used + pixel] = -1 if firsts[pixel] < 0 else max(firsts[pixel] - box[axis], 0)
        used += size * (1 + count)
    return used


@kernel
def _write_crops(
    spans: I64, headers: I64, tables: U64, boxes: I64, windows: I64, first: int, words: I32, sizes: I64, limit: int
) -> int:  # fmt: skip
    """Write the tiles and filters of the pictures from row `first` on, each straight after the one before.

    Gives the first row that has no seek table, does not fit its room, or needs over `limit` words on the device.
    """
    pitch = len(words) // len(boxes)
    for row in range(first, len(boxes)):
        (data, header, table), box, own = jpeg_at(spans, headers, tables, row), boxes[row], sizes[row]
        own[START] = sizes[row - 1, START] + sizes[row - 1, WORDS] - pitch if row else 0
        out = words[row * pitch + own[START] : (row + 1) * pitch]
        own[FILTER], own[TILES], own[BLOCKS] = pack(data, header, table, box, out)
        written = _write_filter(windows[row], box, out[own[FILTER] :]) if own[FILTER] else 0
        own[WORDS], own[PIXELS] = own[FILTER] + written, (box[2] - box[0]) * (box[3] - box[1])
        if written == 0 or own[WORDS] + own[BLOCKS] * BLOCK_WORDS + own[PIXELS] > limit:
            return row
    return len(boxes)


def _write_pixels(pixels: np.ndarray, size: I64, out: I32, sizes: I64) -> None:
    out[: len(pixels)] = pixels.view(np.int32)
    written = _write_filter(Window.whole(size[None]).fields[0], np.array([0, 0, *size]), out[len(pixels) :])
    sizes[WORDS:] = len(pixels) + written, len(pixels), 0, 0, 0


def pack_crops(pictures: Packable, window: Window, fill: int, allocate: Allocate, checks: int = 0) -> PackedCrops:
    """Pack pictures whose outputs have one size. The host renders those that the device cannot decode.

    Up to `checks` of the others are rendered as well. Raises `BadRow` for a bad picture.
    """
    height, width = window.sizes[0].tolist()
    pitch = _ROW_WORDS + height * width + _HEAD + 2 * (height + width)
    words = allocate(len(window.fields), (pitch,), torch.int32, False, sparse=True)
    sizes, flat, boxes = np.empty((len(words), PIXELS + 1), np.int64), words.numpy().reshape(-1), window.boxes()
    seekables, expected = list(map(pictures.seekable, range(len(boxes)))), Items([None] * len(boxes))

    def rendered(row: int) -> U32:
        return render(*pictures.region(row, boxes[row]), window.fields[row], fill)

    jpegs, row = Jpegs.of(seekables), -1
    while (row := _write_crops(*jpegs, boxes, window.fields, row + 1, flat, sizes, WORKSPACE_WORDS)) < len(boxes):
        _write_pixels(rendered(row), window.sizes[row], flat[row * pitch + sizes[row, START] :], sizes[row])
    for row in np.flatnonzero(sizes[:, TILES])[:checks].tolist():
        expected[row] = rendered(row)
    return PackedCrops(words, sizes, expected)


def join_crops(parts: Sequence[PackedCrops], order: I64, allocate: Allocate) -> PackedCrops:
    """Rows `order` of several columns, each of which one call has packed."""
    pitch, used = parts[0].words.shape[1], 0
    words, sizes = (
        allocate(len(order), (pitch,), torch.int32, False, sparse=True),
        [part.sizes.copy() for part in parts],
    )
    for part, own in zip(parts, sizes, strict=True):
        length = int(own[:, WORDS].sum())
        words.numpy().reshape(-1)[used : used + length] = part.words.numpy().reshape(-1)[:length]
        own[:, START] += used + pitch * np.arange(len(own))
        used += length
    joined = np.concatenate(sizes)[order]
    joined[:, START] -= pitch * np.arange(len(order))
    return PackedCrops(words, joined, take(concatenate(*(part.expected for part in parts)), order))
