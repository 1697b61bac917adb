"""Carrying out the plans for one picture of each sample: it is decoded once, and gives a column for each plan."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageFile
import simplejpeg
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, Mismatch, describe, require_equal
from dali_torch.batch.deferred import ArrayRows, Output, Pictures, PilPictures, Program, Target, Unfinished
from dali_torch.batch.memory import Allocate, Recycled, private
from dali_torch.batch.op import upload
from dali_torch.batch.per_sample import as_tensor, call, stack
from dali_torch.batch.seeding import Seed, Seeder
from dali_torch.images.decode import Decoded, Encoded, Region, opened, packed
from dali_torch.images.gpu.decoder import DeviceDecoder
from dali_torch.images.gpu.packing import LARGEST_OUTPUT, pack_crops
from dali_torch.images.ops.colour import Grayscale
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.rescale import UNCHANGED, Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import Plan, plan
from dali_torch.images.render import render, render_all, unpack
from dali_torch.images.window import Window
from dali_torch.native.jit import I64, U8, U32
from dali_torch.order.draws import Draws

Pixels = Encoded | Decoded

_FRAME_TAG = 1 << 16
_SLICE_VALUES = 1 << 20  # Batched operations on the CPU take this many at a time, which keeps them in the cache.
_GRAIN_PIXELS = 2048 * 32 * 32


class Route(Enum):
    """How a plan's pictures get into their column."""

    DEVICE = auto()  # The host only says what to cut out, and the device makes the pictures.
    RENDER = auto()  # The host writes pixels straight into the batch.
    PER_SAMPLE = auto()  # Each picture becomes a PIL image, and goes through the user's own objects.


class _Column:
    """Collects one plan's pictures on the host."""

    def __init__(self, owner: Pipeline, tag: int, pictures: Pixels, draws: Draws, allocate: Allocate) -> None:
        plan, target = owner.plans[tag], owner.target
        self.plan, self.target, self.route, self.keeps_pil = plan, target, owner.routes[tag], owner.keeps_pil
        self.pictures, self.draws, self.allocate = pictures, draws, allocate
        self.window: Window = plan.frame.place(pictures.sizes, draws.child(_FRAME_TAG))
        self.fill = plan.frame.packed_fill
        self.samples: list[Any] = []
        self.out: Tensor | None = None

        # On the CPU, a leading rescale is applied as the pixels are written, and so costs nothing.
        first = plan.ops[0] if plan.ops and target.on_host and plan.form.sample_type is SampleType.PIL else None
        self.rescale = first if isinstance(first, Rescale) and first.dtype is torch.float32 else UNCHANGED
        self.program = Program(plan.ops[self.rescale is not UNCHANGED :])
        reshapes = any(isinstance(op, (Frame, Rescale, Grayscale)) for op in self.program.ops)
        self.first_allocate = owner.temporary if reshapes and target.on_host else allocate
        if self.route is Route.RENDER:
            sizes = self.window.sizes
            for row in np.flatnonzero((sizes != sizes[0]).any(1)).tolist():
                forms = [describe((len(pictures.mode), *sizes[at].tolist()), torch.uint8) for at in (0, row)]
                raise Mismatch(row, *forms)
            self._prepare(sizes[0].tolist())

    def _prepare(self, size: Sequence[int]) -> None:
        channels = self.plan.form.channels
        self.out = self.first_allocate(
            len(self.window.fields), (channels, *size), self.rescale.dtype, self.target.channels_last
        )
        self.rows = (self.out.permute(0, 2, 3, 1) if self.target.channels_last else self.out).flatten(1).numpy()
        self.table = self.rescale.table(channels)

    def add_all(self, pictures: Decoded) -> None:
        source, last = pictures.data.reshape(-1), self.target.channels_last
        render_all(source, pictures.layout, pictures.ids, self.window.fields, self.fill, self.table, last, self.rows)

    def add(self, row: int, region: Region | None, seed: Seed) -> None:
        if region is None:
            image = self.pictures.image(row)
        else:
            pixels: U32 = render(*region, self.window.fields[row], self.fill)
            if self.route is Route.RENDER:
                return unpack(pixels, self.table, self.target.channels_last, self.rows[row])
            image = self._image(pixels, row)
        seed(int(self.draws.keys[row]))
        self.samples.append(call(self.plan.per_sample, image, row))

    def _image(self, pixels: U32, row: int) -> PIL.Image.Image:
        size = tuple(self.window.sizes[row, ::-1].tolist())
        if self.pictures.mode == "RGB":
            return PIL.Image.frombytes("RGB", size, pixels.data, "raw", "RGBX")
        return PIL.Image.frombytes("L", size, pixels.astype(np.uint8).data)

    def _has_form(self, sample: Any) -> bool:
        form = self.plan.form
        if form.sample_type is SampleType.PIL:
            return isinstance(sample, PIL.Image.Image) and sample.mode == ("RGB" if form.channels == 3 else "L")
        plain = isinstance(sample, Tensor) and type(sample).__name__ in ("Tensor", "Image")
        return plain and sample.dtype == form.dtype and sample.ndim == 3 and len(sample) == form.channels

    def _collect(self) -> None:
        if self.plan.form.sample_type is not SampleType.PIL:
            self.out = stack(self.samples, self.first_allocate, self.target.channels_last)
            return
        require_equal([describe((len(image.mode), image.height, image.width), torch.uint8) for image in self.samples])
        self._prepare(self.samples[0].size[::-1])
        for row, image in enumerate(self.samples):
            source = packed(image)[0]
            pixels = source.view(np.uint32) if image.mode == "RGB" else source.astype(np.uint32)
            unpack(pixels, self.table, self.target.channels_last, self.rows[row])

    def _rest_per_sample(self, seed: Seed) -> Any:
        if self.plan.batched:
            for row, key in enumerate(self.draws.child(_FRAME_TAG + 1).keys.tolist()):
                seed(key)
                self.samples[row] = call(self.plan.batched, self.samples[row], row)
        if self.target.output is Output.BATCH:
            return stack(self.samples, self.allocate, self.target.channels_last)
        converts = not self.keeps_pil and isinstance(self.samples[0], PIL.Image.Image)
        return Items(map(as_tensor, self.samples) if converts else self.samples)

    def result(self, seed: Seed) -> Any:
        if self.route is Route.PER_SAMPLE:
            if self.target.output is not Output.BATCH or not all(map(self._has_form, self.samples)):
                return self._rest_per_sample(seed)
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


class Pipeline:
    """For `Pictures` columns of the same files, by their tags. An array may be kept on the device if `resident`."""

    def __init__(self, columns: dict[int, Pictures], target: Target, resident: bool) -> None:
        first = next(iter(columns.values()))
        self.target, self.mode = target, first.mode
        self.keeps_pil = isinstance(first, PilPictures) and target.output is Output.SAMPLES
        self.size = first.files.data.shape[1:3] if isinstance(first.files, ArrayRows) else None
        self.transforms = [column.transform for column in columns.values()]
        self.plans = {
            tag: plan(transform, len(self.mode), self.size, on_host=target.on_host)
            for tag, transform in zip(columns, self.transforms, strict=True)
        }
        plans = self.plans.values()
        self.fixed_size = all(not own.per_sample and own.form.size for own in plans)
        small = all(own.form.size and math.prod(own.form.size) <= LARGEST_OUTPUT for own in plans)
        on_device = self.fixed_size and not target.on_host and (resident if self.size else target.decodes and small)
        self.routes = {tag: Route.DEVICE if on_device else self._host_route(own) for tag, own in self.plans.items()}
        self.per_sample = Route.PER_SAMPLE in self.routes.values()
        self._seeder = Seeder(*(step for own in plans if own.unknown for step in own.per_sample))
        self._resident: dict[torch.device, Tensor] = {}
        self.temporary = Recycled()

    def _host_route(self, own: Plan) -> Route:
        if self.target.output is Output.BATCH:
            return Route.PER_SAMPLE if own.per_sample else Route.RENDER
        stackable = own.form.size and not own.per_sample and not (self.keeps_pil and own.ends_as_pil)
        return Route.RENDER if stackable else Route.PER_SAMPLE

    @property
    def key(self) -> object:
        """Equal for pipelines that give the same pixels, in a process that was forked under the same settings."""
        settings = PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS, os.environ.get("DALI_TORCH_CACHE")
        return self.mode, self.size, self.plans, self.routes, self.keeps_pil, settings

    @property
    def grain(self) -> int:
        """The samples that make a call worth its fixed cost."""
        if not self.size:
            return 64
        height, width = next(iter(self.plans.values())).form.size or self.size
        return 128 if self.per_sample else max(_GRAIN_PIXELS // (height * width), 32)

    def warm(self) -> None:
        """Compile the kernels, so that forked workers need not each do so."""
        whole = Window.whole(np.ones((1, 2), np.int64))
        encoded = np.frombuffer(bytearray(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8))), np.uint8)
        Encoded([encoded], "RGB").region(0, np.array([0, 0, 8, 8]))
        pixels = render(*packed(PIL.Image.new("RGB", (1, 1))), whole.fields[0], 0)
        PIL.Image.new("RGB", (1, 1)).save(png := io.BytesIO(), "PNG")
        Encoded([np.frombuffer(bytearray(png.getvalue()), np.uint8)], "RGB").region(0, np.array([0, 0, 1, 1]))
        if self.target.decodes:
            pack_crops(Encoded([encoded], "RGB"), whole, 0, private)
        for dtype in (np.uint8, np.float32):
            unpack(pixels, UNCHANGED.table(3), False, np.empty(3, dtype))

    def run(self, files: Any, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        """The columns, by their tags. Raises `BadRow`, `Mismatch` or `TransformFailed`."""
        pictures: Pixels = opened(files, self.mode)
        if Route.DEVICE in self.routes.values():
            return {tag: self._for_device(own, pictures, draws.child(tag), allocate) for tag, own in self.plans.items()}
        columns = {tag: _Column(self, tag, pictures, draws.child(tag), allocate) for tag in self.plans}
        with self._seeder.borrowed() if self.per_sample else nullcontext(lambda key: None) as seed:
            if isinstance(pictures, Decoded) and not self.per_sample:
                for column in columns.values():
                    column.add_all(pictures)
            else:
                _add_one_by_one(pictures, list(columns.values()), seed)
            return {tag: column.result(seed) for tag, column in columns.items()}

    def _for_device(self, own: Plan, pictures: Pixels, draws: Draws, allocate: Allocate) -> Unfinished:
        window = own.frame.place(pictures.sizes, draws.child(_FRAME_TAG))
        if isinstance(pictures, Decoded):
            resident = _Resident(pictures.data, own.frame, self._resident)
            return Unfinished((pictures.ids, window.fields), draws.keys, Program(own.ops, resident))
        assert own.form.size
        fill = own.frame.packed_fill
        decoder = DeviceDecoder((len(self.mode), *own.form.size), fill, self.target.channels_last)
        return Unfinished(pack_crops(pictures, window, fill, allocate), draws.keys, Program(own.ops, decoder))


def _add_one_by_one(pictures: Pixels, columns: list[_Column], seed: Seed) -> None:
    # A transform of the user's that comes first gets Pillow's own image, with its EXIF data and colour profile.
    renders = [column.route is Route.RENDER or bool(column.plan.frame.moves) for column in columns]
    boxes = np.stack([column.window.boxes() for column in columns])
    for row, box in enumerate(np.concatenate([boxes[..., :2].min(0), boxes[..., 2:].max(0)], axis=1)):
        region = pictures.region(row, box) if any(renders) else None
        for column, rendered in zip(columns, renders, strict=True):
            column.add(row, region if rendered else None, seed)
        del region  # A huge picture must be gone before the next is decoded.
