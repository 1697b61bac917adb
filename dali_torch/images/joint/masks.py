"""Reading masks, and moving their pixels as torchvision does: by nearest, and with their own fill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_torch.errors import BadRow
from dali_torch.formats import png
from dali_torch.formats.coco import Segmentation
from dali_torch.images.decode import Encoded, as_bytes
from dali_torch.images.joint.memory import flat_view
from dali_torch.images.ops.affine import Warp
from dali_torch.images.ops.geometry import Size
from dali_torch.images.window import Padding
from dali_torch.native.jit import F64, I64, inline, kernel

# What one move does to one axis. Pixel `n` of its output shows pixel `n + OFFSET` of its input, after the FLIP or the
# resize from BEFORE to AFTER pixels if RESIZES. A move that pads has a PADDING and a FILL.
BEFORE, AFTER, OFFSET, FLIP, RESIZES, PADDING, FILL = range(7)
FIELDS = FILL + 1


class Patch(NamedTuple):
    """The part of a mask outside which it is 0."""

    values: NDArray[Any]
    top: int = 0
    left: int = 0


class MaskFile:
    """An encoded mask, or COCO's outline of one. Raises `BadRow` about `row`."""

    def __init__(self, item: Any, name: str, row: int) -> None:
        self._name, self._row, self.dtype = name, row, torch.uint8
        self._outline = item if isinstance(item, Segmentation) else None
        if self._outline is not None:
            self.size: Size | None = self._outline.size
            return
        self._data = as_bytes(item)
        self._header = png.read_header(self._data)
        if self._header[0]:
            self.size, deep = self._header[:2], self._header[2] > 8
        else:
            self._values = self._by_pillow()
            self.size, deep = self._values.shape[:2], self._values.dtype != np.uint8
        self.dtype = torch.int32 if deep else torch.uint8

    def _by_pillow(self) -> NDArray[Any]:
        try:
            image = Encoded([self._data], None).own(0)
        except BadRow as bad:
            raise BadRow(self._row, f"{self._name} cannot be read: {bad.cause}") from None
        values = np.atleast_3d(np.array(image.permute(1, 2, 0) if isinstance(image, Tensor) else image))
        if values.dtype.kind == "f":
            raise BadRow(self._row, f"{self._name} holds fractions, and a mask needs class numbers.")
        if (depth := png.stored_depth(self._data)) in (2, 4) and image.mode == "L":
            return values // (255 // (2**depth - 1))  # Pillow has stretched them to 255.
        return (values != 0).astype(np.uint8) if values.dtype == bool else values

    def patch(self, size: Size) -> Patch:
        if self._outline is not None:
            columns, top, left = self._outline.pixels(*size)
            return Patch(columns.T, top, left)
        values = png.stored_samples(self._data, self._header) if self._header[0] else self._values
        values = self._by_pillow() if values is None else values
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise BadRow(
                self._row,
                f"{self._name} is a colour picture, and holds no class numbers. Save it as a palette or grey PNG.",
            )
        return Patch(values[..., 0] if values.dtype == np.uint8 else values[..., 0].astype(np.int32))


@inline
def _mirrored(at: Any, size: int, padding: int) -> int:
    if padding == Padding.EDGE or size == 1:
        return min(max(at, 0), size - 1)
    repeats = 1 if padding == Padding.SYMMETRIC else 0
    period = 2 * (size - 1 + repeats)
    return at % period if at % period < size else period - repeats - at % period


@kernel
def trace(moves: I64, axis: int, count: int) -> I64:
    """For each pixel along an axis, the one that it shows. For padding it is `-1 - n`, where move `n` added that."""
    sources = np.arange(count)
    for number in range(len(moves) - 1, -1, -1):
        move = moves[number, axis]
        before, after, scale = move[BEFORE], move[AFTER], np.float32(move[BEFORE]) / np.float32(move[AFTER])
        for pixel in range(count):
            at = sources[pixel]
            if at < 0:
                continue
            at = after - 1 - at if move[FLIP] else at
            at = min(np.int64(np.float32(at) * scale), before - 1) if move[RESIZES] else at + move[OFFSET]
            if not 0 <= at < before:
                at = -1 - number if move[PADDING] == Padding.CONSTANT else _mirrored(at, before, move[PADDING])
            sources[pixel] = at
    return sources


@kernel
def _gather(
    source: NDArray[Any], steps: tuple[int, int], box: tuple[int, int, int, int], rows: I64, columns: I64, fills: I64,
    out: NDArray[Any], pitch: int,
) -> None:  # fmt: skip
    """`source` holds the box (top, left, height, width) of a mask that is 0 elsewhere, with `steps` between pixels."""
    top, left, height, width = box
    count = len(columns)
    blank, offsets, first, last = np.zeros(count, out.dtype), np.zeros(count, np.uint64), count, 0
    for pixel in range(count):
        if columns[pixel] < 0:
            blank[pixel] = fills[-1 - columns[pixel]]
        elif left <= columns[pixel] < left + width:
            offsets[pixel], first, last = (columns[pixel] - left) * steps[1], min(first, pixel), pixel + 1
    gaps = np.array([at for at in range(first, last) if not left <= columns[at] < left + width], np.int64)
    for row in range(len(rows)):
        line, at = out[row * pitch : row * pitch + count], rows[row]
        if row and at == rows[row - 1]:
            previous = out[(row - 1) * pitch :]
            for pixel in range(count):
                line[pixel] = previous[pixel]
        elif at < 0:  # In a corner, the later pad decides.
            for pixel in range(count):
                line[pixel] = fills[-1 - min(at, columns[pixel])]
        else:
            shows = top <= at < top + height
            for pixel in range(0 if shows and last - first == count else count):
                line[pixel] = blank[pixel]
            if shows:
                values, inner, places = source[(at - top) * steps[0] :], line[first:last], offsets[first:last]
                for pixel in range(len(inner)):
                    inner[pixel] = values[places[pixel]]
                for pixel in gaps:
                    line[pixel] = blank[pixel]


def gather(patches: Sequence[Patch], moves: I64, out: Tensor) -> None:
    """Write masks into `[N, H, W]` after some moves, which are `[moves, axis, field]`."""
    rows, columns = trace(moves, 0, out.shape[1]), trace(moves, 1, out.shape[2])
    fills, pitch = np.ascontiguousarray(moves[:, 0, FILL]), out.stride(1)
    for (values, top, left), plane in zip(patches, out.numpy(), strict=True):
        steps = values.strides[0] // values.itemsize, values.strides[1] // values.itemsize
        box = top, left, values.shape[0], values.shape[1]
        _gather(flat_view(values), steps, box, rows, columns, fills, flat_view(plane), pitch)


class MaskWarp(NamedTuple):
    """The moves up to an affine map, which has one for each sample in `rows`."""

    moves: I64  # [samples, moves, axis, field]
    sizes: I64
    warp: Warp
    maps: dict[int, F64]


def write_masks(patches: Sequence[Patch], warps: list[MaskWarp], moves: I64, row: int, out: Tensor) -> None:
    for stage in warps if patches else ():
        between = torch.empty((len(patches), *stage.sizes[row].tolist()), dtype=out.dtype)
        gather(patches, stage.moves[row], between)
        if row in stage.maps:
            between = stage.warp.apply(between[:, None], np.tile(stage.maps[row], (len(patches), 1, 1)))[:, 0]
        patches = list(map(Patch, between.numpy()))
    gather(patches, moves[row], out)
