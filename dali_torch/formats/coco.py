"""COCO's outlines of objects: polygons, which pycocotools fills, and run lengths."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dali_torch.extras import require
from dali_torch.native.jit import F64, I64, U8, kernel

FARTHEST = 100_000  # Pixels. pycocotools takes memory for each step along a polygon's edges.


def pycocotools(module: str) -> Any:
    return require(f"pycocotools.{module}", "coco", "CocoDetection")


class Segmentation(NamedTuple):
    """One object. With a `size`, `numbers` are run lengths. Otherwise polygon `n` is between `bounds[n : n + 2]`."""

    numbers: F64
    bounds: I64
    size: tuple[int, int] | None

    def pixels(self, height: int, width: int) -> tuple[U8, int, int]:
        """The box of the mask that holds the object, as `[columns, rows]`, and its top and left."""
        if self.size:
            return _expand(self.numbers.astype(np.int64), height, width)
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        polygons = [self.numbers[start:stop] for start, stop in pairwise(self.bounds.tolist()) if stop - start >= 6]
        if not polygons:
            return np.zeros((0, 0), np.uint8), 0, 0
        masks = pycocotools("mask")
        filled = masks.frPyObjects(polygons, height, width)
        text = (filled[0] if len(filled) == 1 else masks.merge(filled))["counts"]
        return _expand(run_lengths(np.frombuffer(bytearray(text), np.uint8)), height, width)


@kernel
def run_lengths(text: U8) -> I64:
    """From COCO's text form: five bits a character, low bits first, each run less the one two before it."""
    runs, count, value, shift = np.empty(len(text), np.int64), 0, 0, 0
    for character in text:
        bits = character - 48
        value, shift = value | (bits & 31) << shift, min(shift + 5, 55)
        if not bits & 32:
            runs[count] = (value | -1 << shift if bits & 16 else value) + (runs[count - 2] if count > 2 else 0)
            count, value, shift = count + 1, 0, 0
    return runs[:count]


@kernel
def _expand(runs: I64, height: int, width: int) -> tuple[U8, int, int]:
    """Runs go down the columns, and are of 0 and 1 by turns. pycocotools would write every pixel of the picture."""
    ends = np.minimum(np.cumsum(np.maximum(runs, 0)), height * width)
    top, left, bottom, right = height, width, 0, 0
    for run in range(1, len(ends), 2):
        if 0 <= ends[run - 1] < ends[run]:
            (first, start), (last, stop) = divmod(ends[run - 1], height), divmod(ends[run] - 1, height)
            top, bottom = min(top, start if first == last else 0), max(bottom, stop + 1 if first == last else height)
            left, right = min(left, first), max(right, last + 1)
    rows, columns = max(bottom - top, 0), max(right - left, 0)
    pixels = np.zeros(columns * rows, np.uint8)
    for run in range(1, len(ends), 2):
        if 0 <= ends[run - 1] < ends[run]:
            column, row = divmod(ends[run - 1], height)
            at = (column - left) * rows + row - top
            pixels[at : at + ends[run] - ends[run - 1]] = 1
    return pixels.reshape(columns, rows), top, left
