"""The leaves of a batch's samples: opened, checked against each other, and given torchvision's types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from dali_torch.batch.collation import Unwritten
from dali_torch.batch.columns import Ragged, samples
from dali_torch.batch.frames import Frames
from dali_torch.batch.joint import Kind, Row, require_same_lengths
from dali_torch.batch.per_sample import call
from dali_torch.errors import BadRow
from dali_torch.images.decode import Encoded, as_bytes
from dali_torch.images.frames import blaming, frame_items, frame_lengths
from dali_torch.images.joint.canvas import Canvas, Points
from dali_torch.images.joint.masks import MaskFile, write_masks
from dali_torch.images.joint.plan import JointPlan
from dali_torch.images.joint.steps import make_all
from dali_torch.images.lazy import LazyImage
from dali_torch.images.modes import steps_of
from dali_torch.native.jit import I64, Mask
from dali_torch.order.draws import Draws

_REPAIR = "Repair the record, or give the dataset on_error='replace'."


def _in_format(boxes: Tensor, old: str, new: str) -> Tensor:
    return convert_bounding_box_format(boxes, tv_tensors.BoundingBoxFormat[old], tv_tensors.BoundingBoxFormat[new])


def keep(values: Any, kept: Mask) -> Any:
    """The rows of a tensor or list whose boxes are kept."""
    if kept.all():
        return values
    if not isinstance(values, Tensor):
        return list(compress(values, kept))
    rows = values[torch.from_numpy(kept)]
    return tv_tensors.wrap(rows, like=values) if isinstance(values, tv_tensors.TVTensor) else rows


class Samples:
    """Some samples, for which a plan's steps have been drawn. Raises `BadRow`."""

    def __init__(self, plan: JointPlan, rows: Sequence[Row], draws: Draws) -> None:
        self._plan, self._state, self._parts = plan, plan.state, plan.layout.parts
        self._stored = list(zip(*(row.values for row in rows), strict=True))
        layout, self._count = plan.layout, len(rows)
        self.pictures = {
            place: Encoded(list(map(as_bytes, self._stored[place])), self._parts[place].mode)
            for place in layout.places(Kind.PICTURE)
            if not self._parts[place].shape
        }
        self._masks = {place: self._open_masks(place) for place in layout.places(Kind.MASK)}
        self._sizes = self._checked_sizes()
        places = layout.places(Kind.BOXES) + layout.places(Kind.KEYPOINTS)
        self._points = {place: self._open_points(place) for place in places}
        for place in self._state.dropped or ():
            names = self._parts[places[0]].name, self._parts[place].name
            require_same_lengths(names[0], self._stored[places[0]], names[1], self._stored[place])
        self.canvas = Canvas(self._sizes, self._points.values())
        make_all(plan.steps, self.canvas, draws)
        self.sizes: list[tuple[int, int]] = list(map(tuple, self.canvas.all_sizes.tolist()))

    def _open_masks(self, place: int) -> list[list[MaskFile]]:
        part, stored = self._parts[place], self._stored[place]
        if part.shape:
            frame_lengths(stored, part.shape[0])
        lists = stored if part.shape else ([item] for item in stored)
        return [[MaskFile(item, part.name, row) for item in items] for row, items in enumerate(lists)]

    def _size_of(self, place: int, row: int) -> Any:
        """That of the first file of a list, or of a mask."""
        part = self._parts[place]
        if not len(files := self._masks[place][row] if place in self._masks else self._stored[place][row]):
            raise BadRow(row, f"the list {part.name} is empty, so the sample has no size. {_REPAIR}")
        with blaming(np.array([row])):
            return files[0].size if place in self._masks else Encoded([as_bytes(files[0])], part.mode).sizes[0]

    def _checked_sizes(self) -> I64:
        first = [*self._plan.layout.places(Kind.PICTURE), *self._masks][0]
        if first in self.pictures:
            sizes = self.pictures[first].sizes
        else:
            sizes = np.array([self._size_of(first, row) for row in range(self._count)])
        expected = list(map(tuple, sizes.tolist()))
        others = [(place, [[file.size for file in files] for files in rows]) for place, rows in self._masks.items()]
        for place, rows in others:
            for row, found in enumerate(rows):
                for size in set(found) - {expected[row], None}:
                    names = self._parts[place].name, self._parts[first].name
                    raise BadRow(row, f"{names[0]} has size {size}, but {names[1]} has {expected[row]}. {_REPAIR}")
        return sizes

    def _open_points(self, place: int) -> Points:
        part, stored = self._parts[place], self._stored[place]
        values, boxes = torch.cat(stored), part.kind is Kind.BOXES
        if boxes and self._plan.steps:
            values = _in_format(values, part.format, "XYXY")
        xy = values.numpy().reshape(len(values), values.shape[1:].numel() // 2, 2)
        points = Points(xy, list(map(len, stored)), boxes)
        if part.normalized:
            points.xy *= points.of(self._sizes)
        return points

    def _kept(self, place: int) -> Points | None:
        """The boxes that decide which rows of a leaf are kept."""
        follows = self._parts[place].follows is not None or place in (self._state.dropped or ())
        return self.canvas.boxes if self._state.dropped is not None and follows else None

    def _dropping(self, place: int, rows: Sequence[Any]) -> Sequence[Any]:
        if (boxes := self._kept(place)) is None or boxes.kept.all():
            return rows
        spans = pairwise(boxes.bounds.tolist())
        return [keep(values, boxes.kept[start:stop]) for values, (start, stop) in zip(rows, spans, strict=True)]

    def points(self, place: int) -> Ragged:
        """The boxes or keypoints that are left."""
        part, points = self._parts[place], self._points[place]
        kept = (self._kept(place) or points).kept
        values = torch.from_numpy(points.xy[kept]).view(int(kept.sum()), *self._stored[place][0].shape[1:])
        if part.kind is Kind.BOXES:
            values = _in_format(values, "XYXY" if self._plan.steps else part.format, self._state.format or part.format)
        return Ragged(values, torch.from_numpy(np.concatenate([[0], kept.cumsum()])[points.bounds]))

    def _typed_points(self, place: int) -> list[Tensor]:
        part, rows = self._parts[place], samples(self.points(place))
        if self._state.pure and not self._state.alone:
            return rows
        boxes = partial(tv_tensors.BoundingBoxes, format=self._state.format or part.format)
        typed: Any = boxes if part.kind is Kind.BOXES else tv_tensors.KeyPoints
        return [typed(row, canvas_size=size) for row, size in zip(rows, self.sizes, strict=True)]

    def _unwritten_masks(self, place: int) -> list[Unwritten]:
        part, moves = self._parts[place], self.canvas.mask_moves()
        kind = Tensor if self._state.pure and not self._state.alone else tv_tensors.Mask

        def write(files: list[MaskFile], row: int, out: Tensor) -> None:
            size = tuple(self._sizes[row].tolist())
            patches = [file.patch(size) for file in files]
            write_masks(patches, self.canvas.mask_warps, moves, row, out if part.shape else out[None])

        made = []
        for row, files in enumerate(self._dropping(place, self._masks[place])):
            deep = any(file.dtype is torch.int32 for file in self._masks[place][row])
            dtype = self._state.mask_dtype or (torch.int32 if deep else torch.uint8)
            shape = (len(files), *self.sizes[row]) if part.shape else self.sizes[row]
            made.append(Unwritten(shape, dtype, kind, partial(write, files, row)))
        return made

    def leaves(self, place: int) -> Sequence[Any]:
        """Of each sample. Not for pictures."""
        if place in self._masks:
            return self._unwritten_masks(place)
        return self._typed_points(place) if place in self._points else self._dropping(place, self._stored[place])

    def whole_picture(self, place: int, row: int, lazy: bool) -> Any:
        """As a transform first gets it."""
        part, file = self._parts[place], self._stored[place][row]
        if part.shape:
            with blaming(np.array([row])):
                frames = frame_items(Frames([file], part.transform, part.mode, part.shape[0]))[0]
            return tv_tensors.Video(frames) if part.transform is None else frames
        picture = LazyImage.of_file(as_bytes(file).copy(), part.mode or "") if lazy else None
        picture = picture or self.pictures[place].own(row)
        picture = picture if isinstance(picture, PIL.Image.Image) else tv_tensors.Image(picture)
        return picture if self._plan.picture is not None else call(steps_of(part.transform), picture, row)
