"""The steps of a joint transform. Each is drawn for a batch, and made on its `Canvas`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dali_torch.batch.op import Op, run
from dali_torch.images.joint.canvas import Canvas
from dali_torch.images.joint.colours import distort
from dali_torch.images.joint.iou_crop import IoUCrop
from dali_torch.images.ops.affine import Affine
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.distort import Distort
from dali_torch.images.ops.geometry import Frame, Move, RandomResize, RandomShortestSize, ScaleJitter, Size, ZoomOut
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.order.draws import Draws

_ANY_SIZE = IoUCrop, RandomResize, RandomShortestSize, ScaleJitter, ZoomOut


@dataclass(frozen=True)
class Step:
    def make(self, canvas: Canvas, draws: Draws) -> None:
        raise NotImplementedError

    def size_after(self, size: Size | None) -> Size | None:
        """The size of the output, where it is the same for all samples."""
        return size

    def as_op(self) -> Op | None:
        """An op that draws and does the same, if the step only changes colours."""
        return None


def make_all(steps: Sequence[Step], canvas: Canvas, draws: Draws) -> None:
    for number, step in enumerate(steps):
        step.make(canvas, draws.child(number))


def size_after(steps: Sequence[Step], size: Size | None) -> Size | None:
    for step in steps:
        size = step.size_after(size)
    return size


@dataclass(frozen=True)
class Place(Step):
    move: Move
    mask_fill: int = 0

    def make(self, canvas: Canvas, draws: Draws) -> None:
        canvas.make(self.move, draws, self.mask_fill)

    def size_after(self, size: Size | None) -> Size | None:
        return None if isinstance(self.move, _ANY_SIZE) else Frame((self.move,)).size_after(size)


@dataclass(frozen=True)
class Turn(Step):
    affine: Affine
    mask_fill: int = 0

    def make(self, canvas: Canvas, draws: Draws) -> None:
        sizes: Any = (0, *canvas.sizes.T)
        canvas.warp(self.affine.warp, self.affine.draw(draws, sizes), self.mask_fill)


@dataclass(frozen=True)
class Paint(Step):
    """An op that changes the picture alone."""

    op: Op
    channels: int

    def make(self, canvas: Canvas, draws: Draws) -> None:
        if not isinstance(self.op, Distort) or self.channels != 3:
            return canvas.paint([partial(run, self.op, draws=draws[row : row + 1]) for row in range(len(draws))])
        params, pillow = self.op.draw(draws, (self.channels, 0, 0)), self.op.sample_type is SampleType.PIL
        changes = [partial(distort, params=row, pillow=pillow, bias=self.op.sample_type.blend_bias) for row in params]
        canvas.paint(changes, Distort.needs_all_pixels(params), packed=True)

    def as_op(self) -> Op | None:
        return self.op


@dataclass(frozen=True)
class Branches(Step):
    """At most one of some lists of steps. `bounds` are their cumulative probabilities."""

    options: tuple[tuple[Step, ...], ...]
    bounds: tuple[float, ...]

    def make(self, canvas: Canvas, draws: Draws) -> None:
        choices = np.searchsorted(self.bounds, draws.uniform(0), side="right")
        for number, steps in enumerate(self.options):
            with canvas.only(rows := np.flatnonzero(choices == number)):
                make_all(steps, canvas, draws.child(1)[rows])

    def size_after(self, size: Size | None) -> Size | None:
        sizes = {size_after(steps, size) for steps in self.options} | ({size} if self.bounds[-1] < 1 else set())
        return sizes.pop() if len(sizes) == 1 else None

    def as_op(self) -> Op | None:
        options: list[Any] = [tuple(step.as_op() for step in steps) for steps in self.options]
        return Choice(tuple(map(Chain, options)), self.bounds) if all(map(all, options)) else None


@dataclass(frozen=True)
class Pointwise(Step):
    """A step that leaves pixels alone."""

    def make(self, canvas: Canvas, draws: Draws) -> None:
        """This one does nothing at all."""


@dataclass(frozen=True)
class Clamp(Pointwise):
    boxes: bool  # Or else keypoints.

    def make(self, canvas: Canvas, draws: Draws) -> None:
        canvas.clamp(self.boxes)


@dataclass(frozen=True)
class Sanitize(Pointwise):
    """Drops the boxes that are too small, or reach out of the picture."""

    min_size: float
    min_area: float

    def make(self, canvas: Canvas, draws: Draws) -> None:
        assert canvas.boxes
        boxes = canvas.boxes
        sides = boxes.xy[:, 1] - boxes.xy[:, 0]
        inside = ((boxes.xy >= 0) & (boxes.xy <= boxes.last(canvas.all_sizes))).all((1, 2))
        valid = inside & (sides >= self.min_size).all(1) & (sides.prod(1) >= self.min_area)
        boxes.kept &= valid | ~canvas.chosen[boxes.owners]
