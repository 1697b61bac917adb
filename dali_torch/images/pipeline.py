"""Carrying out the plans for one picture of each sample: it is decoded once, and gives a column for each plan."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
from torch import Tensor

from dali_torch.batch.deferred import ArrayRows, Output, Pictures, PilPictures, Program, Target, Unfinished
from dali_torch.batch.memory import Allocate, Recycled, private
from dali_torch.batch.op import upload
from dali_torch.batch.per_sample import takes_keywords
from dali_torch.batch.seeding import Seed, Seeder
from dali_torch.images import opening
from dali_torch.images.albumentations import Run
from dali_torch.images.column import FRAME_TAG, Column, Pixels, Route, Work, leading_rescale
from dali_torch.images.decode import Decoded, Encoded, as_bytes, decoded_together, decoder_settings, opened
from dali_torch.images.endings import shorten_in_worker
from dali_torch.images.gpu.decoder import Packer
from dali_torch.images.gpu.packing import LARGEST_OUTPUT, pack_crops
from dali_torch.images.on_host import warm_kernels
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.rescale import UNCHANGED
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import Plan, plan
from dali_torch.images.render import render, unpack
from dali_torch.images.tiles import Tiles
from dali_torch.images.window import Window
from dali_torch.native.jit import I64, U8
from dali_torch.order.draws import Draws

_GRAIN_PIXELS = 2048 * 32 * 32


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
        #: Why the device does not decode, if it could decode others.
        self.obstacle = next(filter(None, map(_obstacle, plans)), "")
        self.decodes = target.decodes and not self.size and not self.obstacle
        on_device = self.fixed_size and (resident and not target.on_host if self.size else self.decodes)
        self.routes = {tag: Route.DEVICE if on_device else self._host_route(own) for tag, own in self.plans.items()}
        self.per_sample = Route.PER_SAMPLE in self.routes.values()
        self._seeder = Seeder(*(step for own in plans if own.unknown for step in own.per_sample))
        self._resident: dict[torch.device, Tensor] = {}
        self._packer = Packer(target)
        self._memory = Recycled()
        self._work = Work(target, self.keeps_pil, self._memory, self._packer if self.decodes else None)

    def _host_route(self, own: Plan) -> Route:
        if self.target.output is Output.BATCH:
            return Route.PER_SAMPLE if own.per_sample else Route.RENDER
        stackable = own.form.size and not own.per_sample and not (self.keeps_pil and own.ends_as_pil)
        return Route.RENDER if stackable else Route.PER_SAMPLE

    @property
    def key(self) -> object:
        """Equal for pipelines that give the same pixels, in a process that was forked under the same settings."""
        return self.mode, self.size, self.plans, self.routes, self.keeps_pil, decoder_settings()

    @property
    def grain(self) -> int:
        """The samples that make a call worth its fixed cost."""
        if not self.size:  # Small pictures mostly come from small files, and the reader's own grain sees to the others.
            pixels = max(math.prod(own.form.size or ()) for own in self.plans.values())
            return max(_GRAIN_PIXELS // 4 // max(pixels, 32 * 32), 64) if self.fixed_size else 64
        height, width = next(iter(self.plans.values())).form.size or self.size
        pixels = 2 * _GRAIN_PIXELS if self.target.on_host else _GRAIN_PIXELS  # Threads wait for the GIL in each call.
        return 128 if self.per_sample else max(pixels // (height * width), 32)

    def warm(self) -> None:
        """Compile the kernels, so that forked workers need not each do so."""
        whole, box = Window.whole(np.ones((1, 2), np.int64)), np.array([0, 0, 1, 1])
        encoded = Encoded([as_bytes(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8)))], "RGB")
        if self.decodes:
            pack_crops(encoded, whole, 0, private, checks=1)
        if list(self.routes.values()) == [Route.RENDER] and not self.size:
            (own,), row = self.plans.values(), np.empty((1, 3), np.float32)
            out = row if leading_rescale(own, self.target).dtype is torch.float32 else row.view(np.uint8)
            encoded.render_plain(whole.boxes(), whole.fields, 0, UNCHANGED.table(3), False, out)
        else:
            pixels = render(*encoded.region(0, box), whole.fields[0], 0)
            for dtype in (np.uint8, np.float32):
                unpack(pixels, UNCHANGED.table(3), False, np.empty(3, dtype))
        if self.per_sample and not self.size:
            opening.warm()
        for own in self.plans.values() if self.target.on_host else ():
            warm_kernels(own)

    def run(self, files: Any, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        """The columns, by their tags. Raises `BadRow`, `Mismatch` or `TransformFailed`."""
        renders = all(route is Route.RENDER for route in self.routes.values())
        together = decoded_together(files, self.mode, self._memory) if renders else None
        pictures: Pixels = together or opened(files, self.mode)
        if Route.DEVICE in self.routes.values():
            return {tag: self._for_device(own, pictures, draws.child(tag), allocate) for tag, own in self.plans.items()}
        columns = {
            tag: Column(own, self.routes[tag], self._work, pictures, draws.child(tag), allocate)
            for tag, own in self.plans.items()
        }
        with self._seeder.borrowed() if self.per_sample else nullcontext(lambda key: None) as seed:
            if renders and (isinstance(pictures, Decoded) or len(columns) == 1):  # Columns would share a decoding.
                for column in columns.values():
                    column.add_all(pictures)
            else:
                _add_one_by_one(files, pictures, list(columns.values()), seed)
            return {tag: column.result(seed) for tag, column in columns.items()}

    def _for_device(self, own: Plan, pictures: Pixels, draws: Draws, allocate: Allocate) -> Unfinished:
        window = own.frame.place(pictures.sizes, draws.child(FRAME_TAG))
        if isinstance(pictures, Decoded):
            resident = _Resident(pictures.data, own.frame, self._resident)
            return Unfinished((pictures.ids, window.fields), draws.keys, Program(own.ops, resident))
        crops, decoder = self._packer(pictures, window, own.frame.packed_fill, len(self.mode), allocate)
        return Unfinished(crops, draws.keys, Program(own.ops, decoder))


def _obstacle(own: Plan) -> str:
    if own.per_sample and not own.unknown:
        return "the per-sample steps need the pixels"
    if any(isinstance(step, Run) or takes_keywords(step) for step in own.per_sample):
        return "albumentations needs the pixels"
    if own.form.sample_type is not SampleType.PIL:
        return "a per-sample step comes after the conversion to a tensor. Move it before that, if it only crops"
    if not own.per_sample and not own.form.size:
        return "the pictures' sizes may differ. Crop or resize them to one size"
    return "the pictures are too large" if math.prod(own.form.size or ()) > LARGEST_OUTPUT else ""


def _add_one_by_one(files: Any, pictures: Pixels, columns: list[Column], seed: Seed) -> None:
    lazy = isinstance(pictures, Encoded) and any(column.route is Route.PER_SAMPLE for column in columns)
    if lazy:
        shorten_in_worker()
    boxes = np.stack([column.window.boxes() for column in columns])
    for row, box in enumerate(np.concatenate([boxes[..., :2].min(0), boxes[..., 2:].max(0)], axis=1)):
        # The user's code may keep a picture, and its file's bytes may be those of a buffer that is used again.
        tiles = Tiles.of(np.frombuffer(files[row], np.uint8).copy(), len(pictures.mode)) if lazy else None
        renders = [column.route is Route.RENDER or (not tiles and bool(column.plan.frame.moves)) for column in columns]
        region = (tiles.region(box) if tiles else pictures.region(row, box)) if any(renders) else None
        # All are rendered before the user's code runs, which may decode too.
        inputs = [
            column.begin(row, region if own else None, tiles) for column, own in zip(columns, renders, strict=True)
        ]
        del region  # A huge picture must be gone before the next is decoded.
        for column, picture in zip(columns, inputs, strict=True):
            if picture is not None:
                column.transform(row, picture, seed)
