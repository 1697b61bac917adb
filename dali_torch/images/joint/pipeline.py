"""Carrying out a joint plan: one draw for each sample, then its pixels, then the user's own code."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from dali_torch.batch.collation import Unwritten, written
from dali_torch.batch.columns import Items, map_columns
from dali_torch.batch.deferred import ArrayRows, Output, Pictures, Program, Target, Unfinished
from dali_torch.batch.joint import Joint, Kind, Layout, Part, Row
from dali_torch.batch.memory import Allocate
from dali_torch.batch.per_sample import as_tensor, call
from dali_torch.batch.seeding import Seed, Seeder
from dali_torch.images.decode import decoder_settings
from dali_torch.images.gpu.decoder import Packer
from dali_torch.images.gpu.packing import LARGEST_OUTPUT
from dali_torch.images.joint.as_it_is import calls
from dali_torch.images.joint.collate import Collator
from dali_torch.images.joint.masks import FIELDS, MaskFile, gather
from dali_torch.images.joint.picture import Pass, PictureWay, write_picture
from dali_torch.images.joint.plan import JointPlan, Numbered, as_it_is, plan
from dali_torch.images.joint.samples import Samples
from dali_torch.images.lazy import LazyImage
from dali_torch.images.ops.rescale import UNCHANGED, Rescale
from dali_torch.images.pipeline import Pipeline
from dali_torch.order.draws import Draws

_STEPS_TAG = 1  # A `Program` gives its only op the draws of this tag.
_GRAIN_PIXELS, _LARGEST_GRAIN, _GRAIN_OF_ANY_SIZE = 1 << 22, 64, 4


class JointPipeline:
    """Like `Pipeline`, for a `Joint` column."""

    size = None

    def __init__(self, tag: int, column: Joint, target: Target) -> None:
        self._tag, self.target, self.mode, self.transforms = tag, target, column.mode, [column.transform]
        own = plan(column.layout, column.transform)
        stacks = target.output is Output.BATCH and own.picture is not None and not own.unknown
        self._plan = own = own.for_device() if stacks and not target.on_host else own
        self.plans, self._bare = {tag: own}, False
        self.per_sample = bool(own.unknown)
        self.fixed_size = own.size is not None and all(part.sure_to_stack for part in own.layout.parts)
        pixels = math.prod(own.size) if own.size else 0
        self.grain = int(np.clip(_GRAIN_PIXELS // pixels, 1, _LARGEST_GRAIN)) if pixels else _GRAIN_OF_ANY_SIZE
        self.obstacle = _obstacle(own)
        self.decodes, self._packer = bool(own.ops and target.decodes and not self.obstacle), Packer(target)
        self._seeder = Seeder(*own.rest, *(part.transform for part in own.layout.parts if own.picture is None))

    @staticmethod
    def for_pictures(tag: int, column: Pictures, target: Target) -> JointPipeline | None:
        """For plain pictures on their way to a `Collation`, if we know all of their transform."""
        if isinstance(column.files, ArrayRows):
            return None
        layout = Layout((Part(Kind.PICTURE, "the picture", mode=column.mode, transform=column.transform),), 0)
        pipeline = JointPipeline(tag, Joint((), None, column.mode, layout=layout), target)
        pipeline.transforms, pipeline._bare = [column.transform], True
        return None if pipeline.per_sample else pipeline

    @property
    def key(self) -> object:
        return self._plan, self.decodes, self._bare, decoder_settings()

    def warm(self) -> None:
        Pipeline({0: Pictures(())}, self.target, False).warm()
        if self._plan.layout.places(Kind.MASK):
            PIL.Image.new("P", (2, 2)).save(file := io.BytesIO(), "PNG")
            out = torch.empty((1, 2, 2), dtype=self._plan.state.mask_dtype or torch.uint8)
            gather([MaskFile(file.getvalue(), "", 0).patch((2, 2))], np.zeros((0, 2, FIELDS), np.int64), out)

    def run(self, files: Any, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        """The nest of columns, or the samples. Raises `BadRow`, `Mismatch` or `TransformFailed`."""
        own, draws = self._plan, draws.child(self._tag)
        rows = [Row((file,), (Items,)) for file in files] if self._bare else files
        samples = Samples(own, rows, draws.child(_STEPS_TAG))
        collator = Collator(own, rows[0].columns, allocate, self.target.channels_last)
        if self.target.output is Output.BATCH and own.picture is not None and not own.unknown:
            places = range(len(own.layout.parts))
            return {self._tag: own.layout.nest([self._column(samples, at, collator, draws, allocate) for at in places])}
        with self._seeder.borrowed() if self.per_sample else nullcontext(lambda key: None) as seed:
            made = _each_sample(own, samples, draws, seed, self.target)
        if self.target.output is Output.BATCH:
            return {self._tag: collator.nest(own.layout.template, made)}
        if self.target.unwritten:
            return {self._tag: made}
        return {self._tag: Items(map_columns(partial(_for_collate_fn, own.layout.keeps_pil), each) for each in made)}

    def _column(self, samples: Samples, place: int, collator: Collator, draws: Draws, allocate: Allocate) -> Any:
        own = self._plan
        if own.layout.parts[place].kind in (Kind.BOXES, Kind.KEYPOINTS):
            return samples.points(place)
        if place != own.picture:
            return collator.column(place, samples.leaves(place))
        if self.decodes:
            (stage,) = samples.canvas.stages
            assert isinstance(stage, Pass)
            crops, decoder = self._packer(
                samples.pictures[place], stage.window, stage.fill, own.state.channels, allocate
            )
            return Unfinished(crops, draws.keys, Program(own.ops, decoder))
        images = collator.column(place, _Pictures(own, samples, draws).unwritten())
        return Unfinished(images, draws.keys, Program(own.ops)) if own.ops else images


def _obstacle(own: JointPlan) -> str:
    """Why the device does not decode, if it could decode others."""
    if own.picture is None or own.unknown:
        return "the per-sample steps need the pixels"
    if not own.size:
        return "the pictures' sizes may differ. Crop or resize them to one size"
    if not own.frame:
        return "the geometry is more than crops, flips, one resize and then one pad, or colours change before it"
    return "the pictures are too large" if math.prod(own.size) > LARGEST_OUTPUT else ""


def _for_collate_fn(keeps_pil: bool, leaf: Any) -> Any:
    if not isinstance(leaf, PIL.Image.Image):
        return leaf
    return (leaf.plain() if isinstance(leaf, LazyImage) else leaf) if keeps_pil else as_tensor(leaf)


class _Pictures:
    """The pictures that a plan renders."""

    def __init__(self, own: JointPlan, samples: Samples, draws: Draws) -> None:
        assert own.picture is not None
        self._state, self._samples, self._draws = own.state, samples, draws.child(_STEPS_TAG)
        self._place, self._encoded = own.picture, samples.pictures[own.picture]
        self._channels = len(self._encoded.mode)
        self._way = PictureWay(samples.canvas.stages, samples.canvas.all_sizes, self._channels)
        # A leading rescale is applied as the pixels are written, and so costs nothing.
        first = own.state.closing[0] if own.state.closing else None
        self._rescale = first if isinstance(first, Rescale) and first.dtype is torch.float32 else UNCHANGED
        self._table, self._rest = self._rescale.table(self._channels), own.closing[self._rescale is not UNCHANGED :]

    def _write(self, row: int, out: Tensor) -> None:
        first = torch.empty((self._channels, *out.shape[1:]), dtype=self._rescale.dtype) if self._rest else out
        write_picture(self._way.pixels(self._encoded, row), self._table, first)
        if self._rest:
            out.copy_(Numbered(self._rest).apply(first[None], self._draws[row : row + 1])[0])

    def unwritten(self) -> list[Unwritten]:
        state, kind = self._state, Tensor if self._state.picture is PIL.Image.Image else self._state.picture
        return [
            Unwritten((state.channels, *size), state.dtype, kind, partial(self._write, row))
            for row, size in enumerate(self._samples.sizes)
        ]

    def as_pil(self, row: int) -> PIL.Image.Image:
        if self._state.closing:  # It has become grey.
            return PIL.Image.fromarray(written(self.unwritten()[row]).permute(1, 2, 0).squeeze(2).numpy())
        if not self._samples.canvas.stages:
            return self._samples.whole_picture(self._place, row, lazy=True)
        pixels = self._way.pixels(self._encoded, row).view(np.uint8).copy()
        return LazyImage.of_pixels(pixels, *self._samples.sizes[row], self._encoded.mode)


def _each_sample(own: JointPlan, samples: Samples, draws: Draws, seed: Seed, target: Target) -> Items:
    layout, steps, made = own.layout, calls(own), Items()
    pictures = None if own.picture is None else _Pictures(own, samples, draws)
    as_pil = own.state.picture is PIL.Image.Image and (own.rest or (layout.keeps_pil and not target.unwritten))
    columns: dict[int, Sequence[Any]] = {
        place: samples.leaves(place) for place, part in enumerate(layout.parts) if part.kind is not Kind.PICTURE
    }
    if pictures and own.picture is not None and not as_pil:
        columns[own.picture] = pictures.unwritten()

    def leaf(place: int, row: int) -> Any:
        if place in columns:
            return columns[place][row] if target.unwritten and not steps else written(columns[place][row])
        return (
            pictures.as_pil(row) if pictures else samples.whole_picture(place, row, target.output is not Output.ITEMS)
        )

    for row, key in enumerate(draws.keys.tolist()):
        seed(key)
        leaves = [leaf(place, row) for place in range(len(layout.parts))]
        if own.state.alone and own.picture is not None:
            leaves[own.picture] = call(own.rest, leaves[own.picture], row)
        made.append(call(() if own.state.alone else steps, layout.nest(leaves), row))
    return made


def joint_items(column: Joint) -> Items:
    """As `dataset[i]` gives them: all steps run as they are, on the global generators."""
    own, draws = as_it_is(column.layout, column.transform), Draws(np.zeros(len(column.files), np.uint64))
    target = Target(output=Output.ITEMS)
    return _each_sample(own, Samples(own, column.files, draws), draws, lambda key: None, target)
