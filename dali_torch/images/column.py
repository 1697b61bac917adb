"""Collecting one plan's pictures on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, Mismatch, describe, map_columns, require_equal
from dali_torch.batch.deferred import Output, Program, Target, Unfinished
from dali_torch.batch.memory import Allocate
from dali_torch.batch.per_sample import Stack, as_tensor, call, stack
from dali_torch.batch.seeding import Seed
from dali_torch.formats.jpeg.several import Seekable
from dali_torch.images.decode import Decoded, Encoded, Region
from dali_torch.images.gpu.decoder import Packer
from dali_torch.images.gpu.packing import LARGEST_OUTPUT
from dali_torch.images.lazy import LazyImage
from dali_torch.images.on_host import reshapes, run_on_host
from dali_torch.images.ops.rescale import UNCHANGED, Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import Plan
from dali_torch.images.render import render, render_all, unpack
from dali_torch.images.tiles import Tiles
from dali_torch.images.window import Window
from dali_torch.native.jit import I64
from dali_torch.order.draws import Draws

Pixels = Encoded | Decoded

FRAME_TAG = 1 << 16


class Route(Enum):
    """How a plan's pictures get into their column."""

    DEVICE = auto()  # The host only says what to cut out, and the device makes the pictures.
    RENDER = auto()  # The host writes pixels straight into the batch.
    PER_SAMPLE = auto()  # Each picture becomes a PIL image, and goes through the user's own objects.


@dataclass(frozen=True)
class Work:
    """What the columns of a pipeline share."""

    target: Target
    keeps_pil: bool
    temporary: Allocate
    packer: Packer | None  # If the device decodes the pictures that are still lazy after the per-sample steps.


class _Windows(list[LazyImage]):
    """Lazy pictures, as the device's decoder takes them."""

    def seekable(self, row: int) -> Seekable | None:
        return source.seekable if isinstance(source := self[row].source, Tiles) else None

    def region(self, row: int, box: I64) -> Region:
        return self[row].source.region(box)


def _rendered(leaf: Any) -> Any:
    """A lazy picture gives up its source, which may be large."""
    if isinstance(leaf, LazyImage):
        leaf.pixels()
    return leaf


def leading_rescale(plan: Plan, target: Target) -> Rescale:
    """On the CPU, a leading rescale is applied as the pixels are written, and so costs nothing."""
    first = plan.ops[0] if plan.ops and target.on_host and plan.form.sample_type is SampleType.PIL else None
    return first if isinstance(first, Rescale) and first.dtype is torch.float32 else UNCHANGED


class Column:
    def __init__(
        self, plan: Plan, route: Route, work: Work, pictures: Pixels, draws: Draws, allocate: Allocate
    ) -> None:
        self.plan, self.route, self._work, self._target = plan, route, work, work.target
        self._pictures, self._draws, self._allocate = pictures, draws, allocate
        self.window: Window = plan.frame.place(pictures.sizes, draws.child(FRAME_TAG))
        self._fill, on_host = plan.frame.packed_fill, work.target.on_host
        self._samples: list[Any] = []
        self._stack: Stack | None = None  # In their place, if the batched steps cannot take the first.

        self._rescale = leading_rescale(plan, work.target)
        self._program = Program(plan.ops[self._rescale is not UNCHANGED :])
        final = not (on_host and any(map(reshapes, self._program.ops)))
        self._memory, self._last = (allocate, work.target.channels_last) if final else (work.temporary, False)
        if route is Route.RENDER:
            sizes = self.window.sizes
            for row in np.flatnonzero((sizes != sizes[0]).any(1)).tolist():
                forms = [describe((len(pictures.mode), *sizes[at].tolist()), torch.uint8) for at in (0, row)]
                raise Mismatch(row, *forms)
            self._prepare(sizes[0].tolist())
        else:
            self._rest_keys = draws.child(FRAME_TAG + 1).keys.tolist()

    def _prepare(self, size: Sequence[int]) -> None:
        channels = self.plan.form.channels
        self._out = self._memory(len(self._draws), (channels, *size), self._rescale.dtype, self._last)
        self._rows = (self._out.permute(0, 2, 3, 1) if self._last else self._out).flatten(1).numpy()
        self._table = self._rescale.table(channels)

    def add_all(self, pictures: Pixels) -> None:
        """For `Route.RENDER`."""
        how = self.window.fields, self._fill, self._table, self._last, self._rows
        if isinstance(pictures, Decoded):
            return render_all(pictures.data.reshape(-1), pictures.layout, pictures.ids, *how)
        boxes = self.window.boxes()
        for row in pictures.render_plain(boxes, *how):
            self.begin(row, pictures.region(row, boxes[row]), None)

    def begin(self, row: int, region: Region | None, tiles: Tiles | None) -> PIL.Image.Image | None:
        """Write a picture into the batch, or else give what the per-sample steps start from."""
        fields, mode = self.window.fields[row], self._pictures.mode
        if region is None:
            return LazyImage.of_tiles(tiles, mode, fields, self._fill) or self._pictures.image(row)
        pixels = render(*region, fields, self._fill)
        if self.route is Route.RENDER:
            return unpack(pixels, self._table, self._last, self._rows[row])
        height, width = self.window.sizes[row].tolist()
        return LazyImage.of_pixels(pixels.view(np.uint8), height, width, mode)

    def transform(self, row: int, picture: PIL.Image.Image, seed: Seed) -> None:
        seed(int(self._draws.keys[row]))
        sample = call(self.plan.per_sample, picture, row)
        if not row and self._target.output is Output.BATCH and not self._has_form(sample):
            self._stack = Stack(len(self._draws), self._allocate, self._target.channels_last)
        if self._stack:
            return self._stack.add(self._rest(sample, row, seed))
        waits = self._work.packer and isinstance(sample, LazyImage) and sample.fill == self._fill
        self._samples.append(
            sample if waits and getattr(sample.source, "untouched", False) else map_columns(_rendered, sample)
        )

    def _has_form(self, sample: Any) -> bool:
        form = self.plan.form
        if form.sample_type is SampleType.PIL:
            return isinstance(sample, PIL.Image.Image) and sample.mode == ("RGB" if form.channels == 3 else "L")
        plain = isinstance(sample, Tensor) and type(sample).__name__ in ("Tensor", "Image")
        return plain and sample.dtype == form.dtype and sample.ndim == 3 and len(sample) == form.channels

    def _rest(self, sample: Any, row: int, seed: Seed) -> Any:
        if self.plan.batched:
            seed(self._rest_keys[row])
        return call(self.plan.batched, sample, row)

    def _rest_per_sample(self, seed: Seed) -> Any:
        samples = [self._rest(sample, row, seed) for row, sample in enumerate(self._samples)]
        if self._target.output is Output.BATCH:
            return stack(samples, self._allocate, self._target.channels_last)
        converts = not self._work.keeps_pil and isinstance(samples[0], PIL.Image.Image)
        return Items(map(as_tensor, samples) if converts else samples)

    def result(self, seed: Seed) -> Any:
        if self._stack:
            return self._stack.result()
        if self.route is Route.PER_SAMPLE:
            if self._target.output is not Output.BATCH or not all(map(self._has_form, self._samples)):
                return self._rest_per_sample(seed)
            if self.plan.form.sample_type is not SampleType.PIL:
                self._out = stack(self._samples, self._memory, self._last)
            elif packed := self._collect_pictures():
                return packed
        if not self._target.on_host:
            return Unfinished(self._out, self._draws.keys, self._program)
        temporary, channels_last = self._work.temporary, self._target.channels_last
        return run_on_host(self._program, self._out, self._draws, self._allocate, temporary, channels_last)

    def _collect_pictures(self) -> Unfinished | None:
        """Pack them for the device, or else write them into the batch."""
        channels, size = self.plan.form.channels, self._samples[0].size[::-1]
        require_equal([describe((channels, image.height, image.width), torch.uint8) for image in self._samples])
        if self._work.packer and 0 < math.prod(size) <= LARGEST_OUTPUT:
            pictures = _Windows(map(LazyImage.of_image, self._samples))
            window = Window(np.array([picture.axes for picture in pictures]))
            crops, decoder = self._work.packer(pictures, window, self._fill, channels, self._allocate)
            return Unfinished(crops, self._draws.keys, Program(self._program.ops, decoder))
        self._prepare(size)
        for image, row in zip(self._samples if all(size) else (), self._rows, strict=False):
            unpack(LazyImage.of_image(image).pixels(), self._table, self._last, row)
        return None
