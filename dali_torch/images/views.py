"""Carrying out plans on the host: pictures in, one column of a batch for each view out."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import simplejpeg
import torch
from torch import Tensor

from dali_torch.batch.columns import Mismatch, describe, require_equal
from dali_torch.batch.deferred import FRAME_TAG, Program, Target, Unfinished
from dali_torch.batch.op import upload
from dali_torch.batch.per_sample import Allocate, call, private, stack
from dali_torch.batch.seeding import borrowed_generators
from dali_torch.images.decode import Decoded, Encoded, Region, packed
from dali_torch.images.gpu.decoder import DeviceDecoder
from dali_torch.images.gpu.packing import LARGEST_OUTPUT, pack_crops
from dali_torch.images.ops.colour import Grayscale
from dali_torch.images.ops.geometry import Frame, Size
from dali_torch.images.ops.rescale import UNCHANGED, Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import Plan, as_it_is, plan
from dali_torch.images.render import render, render_all, unpack
from dali_torch.images.window import Window
from dali_torch.native.jit import I64, U8, U32
from dali_torch.order.draws import Draws

Pictures = Encoded | Decoded
Seed = Callable[[int], None]

# Batched operations on the CPU take this many values at a time, which keeps their temporaries in the cache.
_SLICE_VALUES = 1 << 20


class _View:
    """Collects one plan's pictures, and then makes their column."""

    def __init__(self, plan: Plan, pictures: Pictures, draws: Draws, target: Target, allocate: Allocate) -> None:
        self.plan, self.pictures, self.target, self.allocate = plan, pictures, target, allocate
        self.window: Window = plan.frame.place(pictures.sizes, draws.child(FRAME_TAG))
        self.draws, self.fill = draws, plan.frame.packed_fill
        self.samples: list[Any] = []
        self.out: Tensor | None = None

        # On the CPU, a leading tone is applied as the pixels are written, and so costs nothing.
        first = plan.ops[0] if plan.ops and target.on_host and plan.form.kind is SampleType.PIL else None
        self.tone = first if isinstance(first, Rescale) and first.dtype is torch.float32 else UNCHANGED
        self.program = Program(plan.ops[self.tone is not UNCHANGED :])
        reshapes = any(isinstance(op, (Frame, Rescale, Grayscale)) for op in self.program.ops)
        self.first_allocate = private if reshapes and target.on_host else allocate
        # Without a transform of the user's or unequal sizes in the way, pixels go straight into the batch.
        self.direct = not plan.each and (target.stacked or plan.form.size is not None)
        if self.direct:
            sizes = self.window.sizes
            for row in np.flatnonzero((sizes != sizes[0]).any(1)).tolist():
                forms = [describe((len(pictures.mode), *sizes[at].tolist()), torch.uint8) for at in (0, row)]
                raise Mismatch(row, *forms)
            self._prepare(sizes[0].tolist())

    def _prepare(self, size: Sequence[int]) -> None:
        channels = self.plan.form.channels
        self.out = self.first_allocate(
            len(self.window.fields), (channels, *size), self.tone.dtype, self.target.channels_last
        )
        self.rows = (self.out.permute(0, 2, 3, 1) if self.target.channels_last else self.out).flatten(1).numpy()
        self.table = self.tone.table(channels)

    def add_all(self, pictures: Decoded) -> None:
        source, last = pictures.data.reshape(-1), self.target.channels_last
        render_all(source, pictures.layout, pictures.ids, self.window.fields, self.fill, self.table, last, self.rows)

    def add(self, row: int, region: Region | None, seed: Seed | None) -> None:
        if region is None:
            image = self.pictures.image(row)
        else:
            pixels: U32 = render(*region, self.window.fields[row], self.fill)
            if self.direct:
                return unpack(pixels, self.table, self.target.channels_last, self.rows[row])
            image = self._image(pixels, row)
        assert seed
        seed(int(self.draws.keys[row]))
        self.samples.append(call(self.plan.each, image, row))

    def _image(self, pixels: U32, row: int) -> PIL.Image.Image:
        size = tuple(self.window.sizes[row, ::-1].tolist())
        if self.pictures.mode == "RGB":
            return PIL.Image.frombytes("RGB", size, pixels.data, "raw", "RGBX")
        return PIL.Image.frombytes("L", size, pixels.astype(np.uint8).data)

    def _has_form(self, sample: Any) -> bool:
        form = self.plan.form
        if form.kind is SampleType.PIL:
            return isinstance(sample, PIL.Image.Image) and sample.mode == ("RGB" if form.channels == 3 else "L")
        plain = isinstance(sample, Tensor) and type(sample).__name__ in ("Tensor", "Image")
        return plain and sample.dtype == form.dtype and sample.ndim == 3 and len(sample) == form.channels

    def _collect(self) -> None:
        if self.plan.form.kind is not SampleType.PIL:
            self.out = stack(self.samples, self.target, self.first_allocate)
            return
        require_equal([describe((len(image.mode), image.height, image.width), torch.uint8) for image in self.samples])
        self._prepare(self.samples[0].size[::-1])
        for row, image in enumerate(self.samples):
            source = packed(image)[0]
            pixels = source.view(np.uint32) if image.mode == "RGB" else source.astype(np.uint32)
            unpack(pixels, self.table, self.target.channels_last, self.rows[row])

    def column(self, seed: Seed | None) -> Any:
        if not self.direct:
            assert seed
            if not self.target.stacked or not all(map(self._has_form, self.samples)):
                for row, key in enumerate(self.draws.child(FRAME_TAG + 1).keys.tolist()):
                    seed(key)
                    self.samples[row] = call(self.plan.rest, self.samples[row], row)
                return stack(self.samples, self.target, self.allocate)
            self._collect()
        assert self.out is not None
        if not self.target.on_host:
            return Unfinished(self.out, self.draws.keys, self.program)
        return self._run_on_host(self.out) if self.program.ops else self.out

    def _run_on_host(self, images: Tensor) -> Tensor:
        out = images if self.first_allocate is self.allocate else None
        step = max(_SLICE_VALUES // images[0].numel(), 1)
        for start in range(0, len(images), step):
            rows = slice(start, start + step)
            done = self.program(images[rows], self.draws[rows])
            if out is None:
                out = self.allocate(len(images), tuple(done.shape[1:]), done.dtype, self.target.channels_last)
            if done.data_ptr() != out[rows].data_ptr():
                out[rows] = done
        assert out is not None
        return out


@dataclass(frozen=True, eq=False)
class _Resident:
    """Pictures that are copied to the device once. The column holds their ids and windows."""

    data: U8
    frame: Frame
    copies: dict[torch.device, Tensor]

    def __call__(self, column: tuple[I64, I64], device: torch.device) -> Tensor:
        if device not in self.copies:
            self.copies[device] = torch.from_numpy(self.data).to(device).permute(0, 3, 1, 2)
        ids, windows = column
        return self.frame.apply(self.copies[device][upload(ids, device)], Window(windows))


class Views:
    """The transforms of one picture, by their columns' numbers. A picture is decoded once, however many it has."""

    def __init__(self, transforms: dict[int, Any], mode: str, size: Size | None, target: Target) -> None:
        self.mode, self._target = mode, target
        self.plans = {
            column: as_it_is(transform, len(mode))
            if target.plain
            else plan(transform, len(mode), size, on_host=target.on_host)
            for column, transform in transforms.items()
        }
        plans = self.plans.values()
        self.uniform = all(not own.each and own.form.size for own in plans)
        self._for_device = self.uniform and target.alone and not target.on_host
        self._decodes_later = target.decodes and all(
            own.form.size and math.prod(own.form.size) <= LARGEST_OUTPUT for own in plans
        )
        self.users_code = any(own.each for own in plans) or not (target.stacked or self.uniform)
        self.programs = [Program(own.ops) for own in plans if not target.on_host]
        self._resident: dict[torch.device, Tensor] = {}

    def encoded(self, pictures: list[U8]) -> Encoded:
        return Encoded(pictures, self.mode)

    def warm(self) -> None:
        encoded = np.frombuffer(bytearray(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8))), np.uint8)
        Encoded([encoded], "RGB").region(0, np.array([0, 0, 8, 8]))
        pixels = render(*packed(PIL.Image.new("RGB", (1, 1))), Window.whole(np.ones((1, 2), np.int64)).fields[0], 0)
        PIL.Image.new("RGB", (1, 1)).save(png := io.BytesIO(), "PNG")
        Encoded([np.frombuffer(bytearray(png.getvalue()), np.uint8)], "RGB").region(0, np.array([0, 0, 1, 1]))
        if self._decodes_later:
            pack_crops(Encoded([encoded], "RGB"), Window.whole(np.ones((1, 2), np.int64)), 0, private)
        for dtype in (np.uint8, np.float32):
            unpack(pixels, UNCHANGED.table(3), False, np.empty(3, dtype))

    def load(self, pictures: Pictures, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        """The columns. Raises `BadRow`, `Mismatch` or `TransformFailed`."""
        target = self._target
        if self._for_device and (isinstance(pictures, Decoded) or self._decodes_later):
            plans = self.plans.items()
            return {column: self._unmade(own, pictures, draws.child(column), allocate) for column, own in plans}
        views = {
            column: _View(own, pictures, draws.child(column), target, allocate) for column, own in self.plans.items()
        }
        with ExitStack() as context:
            direct = all(view.direct for view in views.values())
            seed = None if direct else context.enter_context(borrowed_generators())
            if direct and isinstance(pictures, Decoded):
                for view in views.values():
                    view.add_all(pictures)
            else:
                _add_each(pictures, list(views.values()), seed)
            return {column: view.column(seed) for column, view in views.items()}

    def _unmade(self, own: Plan, pictures: Pictures, draws: Draws, allocate: Allocate) -> Unfinished:
        """A column from which the device will make the pictures."""
        window = own.frame.place(pictures.sizes, draws.child(FRAME_TAG))
        if isinstance(pictures, Decoded):
            resident = _Resident(pictures.data, own.frame, self._resident)
            return Unfinished((pictures.ids, window.fields), draws.keys, Program(own.ops, resident))
        assert own.form.size
        fill = own.frame.packed_fill
        decoder = DeviceDecoder((len(self.mode), *own.form.size), fill, self._target.channels_last)
        return Unfinished(pack_crops(pictures, window, fill, allocate), draws.keys, Program(own.ops, decoder))


def _add_each(pictures: Pictures, views: list[_View], seed: Seed | None) -> None:
    # A transform of the user's that comes first gets Pillow's own image, with its EXIF data and colour profile.
    renders = [view.direct or bool(view.plan.frame.moves) for view in views]
    boxes = np.stack([view.window.boxes() for view in views])
    for row, box in enumerate(np.concatenate([boxes[..., :2].min(0), boxes[..., 2:].max(0)], axis=1)):
        region = pictures.region(row, box) if any(renders) else None
        for view, rendered in zip(views, renders, strict=True):
            view.add(row, region if rendered else None, seed)
        del region  # A huge picture must be gone before the next is decoded.
