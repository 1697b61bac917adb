"""Where geometry is said once. A crop, pad, resize, flip or warp moves points now, and pixels when they are written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_torch.images.frames import blaming
from dali_torch.images.joint import masks
from dali_torch.images.joint.masks import MaskWarp
from dali_torch.images.joint.picture import Painting, Pass
from dali_torch.images.ops.affine import Warp
from dali_torch.images.ops.geometry import Frame, Move
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.window import Filter, Padding, Window
from dali_torch.native.jit import F32, F64, I64, Mask
from dali_torch.order.draws import Draws


class Points:
    """The boxes or the keypoints of a batch as `xy[N, K, 2]`. A box is its top left and its bottom right corner.

    They are moved in float32, step by step, so that a box at the limit of being dropped fares as in torchvision.
    """

    def __init__(self, xy: F32, lengths: Sequence[int], are_boxes: bool) -> None:
        self.xy, self.are_boxes, self.kept = xy, are_boxes, np.ones(len(xy), bool)
        self.bounds, self.owners = np.cumsum([0, *lengths]), np.repeat(np.arange(len(lengths)), lengths)

    def of(self, values: np.ndarray) -> F32:
        """For each point, its sample's value, from `[samples, 2]` with rows first."""
        return values[self.owners, None, ::-1].astype(np.float32)

    def last(self, sizes: I64) -> F32:
        """The greatest coordinates. A box lies between pixels, and to torchvision a keypoint is a pixel's number."""
        return self.of(sizes - (not self.are_boxes))

    def clamp(self, sizes: I64, chosen: Mask) -> None:
        self.xy = np.where(chosen[self.owners, None, None], self.xy.clip(0, self.last(sizes)), self.xy)

    def flip(self, axis: int, sizes: I64, chosen: Mask) -> None:
        mirrored, rows = (self.last(sizes) - self.xy)[..., 1 - axis], chosen[self.owners]
        self.xy[rows, :, 1 - axis] = mirrored[rows, :: -1 if self.are_boxes else 1]

    def warp(self, maps: F64, chosen: Mask) -> None:
        """`maps` lead from an output pixel's number to its centre in the input."""
        rows = chosen[self.owners]
        own, xy = maps[self.owners[rows]], self.xy[rows]
        if self.are_boxes:
            xy = np.stack([xy[:, [0, 1, 0, 1], 0], xy[:, [0, 0, 1, 1], 1]], 2)
        moved = (xy - own[:, None, :, 2]) @ np.linalg.inv(own[..., :2]).transpose(0, 2, 1) + 0.5
        self.xy[rows] = np.stack([moved.min(1), moved.max(1)], 1) if self.are_boxes else moved


class Canvas:
    """A `Surface` for the samples of a batch. Its methods change those in `rows`, and take a value for each of them."""

    def __init__(self, sizes: I64, points: Iterable[Points]) -> None:
        self.all_sizes, self.rows = sizes.astype(np.int64), np.arange(len(sizes))
        self._points = list(points)
        self.boxes = next((each for each in self._points if each.are_boxes), None)
        self.stages: list[Pass | Painting] = []
        self.mask_warps: list[MaskWarp] = []
        self._mask_moves: list[I64] = []
        self._mask_fill = 0
        self._window = Window.whole(sizes[:0])  # While a move is made, that of the pictures in `rows`.

    @property
    def sizes(self) -> I64:
        return self.all_sizes[self.rows]

    @property
    def chosen(self) -> Mask:
        return self._spread(True, False)

    @contextmanager
    def only(self, rows: I64) -> Iterator[None]:
        """Narrows `rows` to some of them."""
        before, self.rows = self.rows, self.rows[rows]
        yield
        self.rows = before

    def _spread(self, values: ArrayLike, default: ArrayLike) -> np.ndarray:
        """`values` for the samples in `rows`, and `default` for the others."""
        spread = np.full((len(self.all_sizes), *np.shape(default)[-1:]), default)
        spread[self.rows] = values
        return spread

    def make(self, move: Move, draws: Draws, mask_fill: int = 0) -> None:
        """Which moves share a window does not depend on the draws, and so neither on the rest of the batch."""
        stage = self.stages[-1] if self.stages else None
        if not (isinstance(stage, Pass) and (frame := stage.frame.then(move))):
            self.stages.append(stage := Pass(frame := Frame((move,)), Window.whole(self.all_sizes)))
        stage.frame, stage.fill, self._mask_fill = frame, frame.packed_fill, mask_fill
        if len(self.rows):
            self._window = Window(stage.window.fields[self.rows])
            with blaming(self.rows):
                move.place(self, draws)
            stage.window.fields[self.rows] = self._window.fields

    def _note(self, size: ArrayLike, fields: dict[int, ArrayLike]) -> None:
        """Note a move for the masks, and take on its size."""
        move = np.zeros((len(self.all_sizes), 2, masks.FIELDS), np.int64)
        move[..., masks.BEFORE] = self.all_sizes
        self.all_sizes[self.rows] = size
        move[..., masks.AFTER] = self.all_sizes
        for field, values in fields.items():
            move[self.rows, :, field] = values
        self._mask_moves.append(move)

    def _shift(self, offset: ArrayLike) -> None:
        for points in self._points:
            points.xy -= points.of(self._spread(offset, (0, 0)))
        self.clamp()

    def clamp(self, boxes: bool = True) -> None:
        """Bring the boxes, or else the keypoints, inside the picture."""
        for points in self._points:
            if points.are_boxes == boxes:
                points.clamp(self.all_sizes, self.chosen)

    def crop(self, start: ArrayLike, size: ArrayLike) -> None:
        self._window.crop(start, size)
        self._note(size, {masks.OFFSET: start})
        self._shift(start)

    def pad(self, before: I64, after: I64, padding: Padding) -> None:
        self._window.pad(before, after, padding)
        fields: dict[int, ArrayLike] = {masks.OFFSET: -before, masks.PADDING: padding, masks.FILL: self._mask_fill}
        grown = np.broadcast_to(before + after, self.sizes.shape).any(1)
        self._note(self.sizes + before + after, fields)
        before, rows = np.broadcast_to(before, self.sizes.shape), np.flatnonzero(grown)
        with self.only(rows):  # Where torchvision adds nothing it does not pad, and so does not clamp.
            self._shift(-before[rows])

    def resize(self, size: ArrayLike, method: Filter, as_pillow: bool = False) -> None:
        self._window.resize(size, method, as_pillow)
        for points in self._points:
            points.xy *= points.of(self._spread(np.divide(size, self.sizes), (1.0, 1.0)))
        self._note(size, {masks.RESIZES: 1})

    def flip(self, axis: int, chosen: Mask) -> None:
        self._window.flip(axis, chosen)
        self._note(self.sizes, {masks.FLIP: chosen[:, None] & (np.arange(2) == axis)})
        for points in self._points:
            points.flip(axis, self.all_sizes, self._spread(chosen, False))

    def warp(self, warp: Warp, maps: F64, mask_fill: int) -> None:
        """`maps` are those of `inverse_maps`."""
        self.paint([partial(warp.apply, maps=each[None]) for each in maps])
        nearest = Warp(Filter.NEAREST, (float(mask_fill),), SampleType.UINT8)
        by_row = dict(zip(self.rows.tolist(), maps, strict=True))
        self.mask_warps.append(MaskWarp(self.mask_moves(), self.all_sizes.copy(), nearest, by_row))
        self._mask_moves = []
        for points in self._points:
            points.warp(np.stack([by_row.get(row, np.eye(2, 3)) for row in range(len(self.all_sizes))]), self.chosen)
        self.clamp()

    def paint(self, changes: Sequence[Callable[[Any], Any]], whole: ArrayLike = True, packed: bool = False) -> None:
        """Change each picture's pixels, as a `Painting` does."""
        by_row = dict(zip(self.rows.tolist(), changes, strict=True))
        self.stages.append(Painting(by_row, self.all_sizes.copy(), self._spread(whole, False), packed))

    def mask_moves(self) -> I64:
        """`[samples, moves, axis, field]`, since the last warp."""
        if not self._mask_moves:
            return np.zeros((len(self.all_sizes), 0, 2, masks.FIELDS), np.int64)
        return np.stack(self._mask_moves, 1)
