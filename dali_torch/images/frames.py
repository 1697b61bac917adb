"""Lists of frames. They go through a pipeline as pictures of their own, each with the draws of its sample."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, Ragged, map_columns
from dali_torch.batch.deferred import Output, Pictures, Program, Target, Unfinished, Unpack, is_plain
from dali_torch.batch.frames import Frames
from dali_torch.batch.memory import Allocate, private
from dali_torch.batch.per_sample import call, stack
from dali_torch.batch.seeding import Seeder
from dali_torch.errors import BadRow, RowError
from dali_torch.images.decode import opened
from dali_torch.images.gpu.packing import PackedCrops
from dali_torch.images.modes import WholePipeline, steps_of
from dali_torch.images.pipeline import Pipeline
from dali_torch.native.jit import I64
from dali_torch.order.draws import Draws, draw_seed

_DEVICE_TAG = 1  # A `Program` gives its only op the draws of this tag.


@contextmanager
def blaming(rows: I64) -> Iterator[None]:
    """Turns an error about item `n` of a flat list into one about sample `rows[n]`."""
    try:
        yield
    except RowError as error:
        error.row = int(rows[error.row])
        raise


def _frame_draws(draws: Draws, lengths: Any) -> Draws:
    return Draws(np.repeat(draws.keys, lengths))


def _no_frames(mode: str | None) -> Tensor:
    return torch.empty((0, len(mode or "L"), 0, 0), dtype=torch.uint8)


@dataclass(frozen=True)
class _EachFrame:
    """An op for the device, where a sample's frames lie along the channels. It gives them their own axis."""

    program: Program
    count: int

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> Draws:
        return _frame_draws(draws, self.count).child(0)

    def apply(self, images: Tensor, params: Draws) -> Tensor:
        frames = images.reshape(len(params), -1, *images.shape[2:])
        return self.program(frames, params).unflatten(0, (-1, self.count))


@dataclass(frozen=True)
class _DecodeFrames:
    decoder: Unpack
    count: int

    def __call__(self, column: PackedCrops, device: torch.device) -> Tensor:
        frames = self.decoder(column._replace(words=column.words.view(len(column.sizes), -1)), device)
        return frames.view(len(column.words), -1, *frames.shape[2:])


class _Regrouper:
    """Gives a pipeline memory with a row for each frame, and regroups its columns to a row for each sample."""

    def __init__(self, lengths: I64, count: int | None, target: Target, allocate: Allocate) -> None:
        self._offsets, self._count = np.concatenate([[0], lengths.cumsum()]), count
        self._target, self._allocate = target, allocate
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}  # A slab knows its columns by their identity.

    def allocate(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> Tensor:
        if not self._count or self._target.output is not Output.BATCH:
            return private(rows, shape, dtype, False)
        joined = (self._count, *shape) if self._target.on_host else (self._count * shape[0], *shape[1:])
        whole = self._allocate(rows // self._count, joined, dtype, False, sparse)
        frames = whole.view(rows, *shape)
        self._wholes[id(frames)] = frames, whole
        return frames

    def __call__(self, column: Any) -> Any:
        if isinstance(column, Items):
            rows = [column[start:stop] for start, stop in pairwise(self._offsets.tolist())]
            if self._target.output is Output.BATCH:
                return Items(rows)
            return Items(_stacked(frames, row, None) for row, frames in enumerate(rows))
        if not self._count:
            return Ragged(column, torch.from_numpy(self._offsets))
        return self._wholes[id(column)][1] if id(column) in self._wholes else column.unflatten(0, (-1, self._count))

    def for_device(self, made: Unfinished, draws: Draws) -> Unfinished:
        assert self._count
        source, program = made.program.source, _EachFrame(Program(made.program.ops), self._count)
        column = made.column._replace(words=self(made.column.words)) if source else self(made.column)
        return Unfinished(column, draws.keys, Program((program,), source and _DecodeFrames(source, self._count)))


def _stacked(frames: list[Any], row: int, mode: str | None) -> Any:
    with blaming(np.full(len(frames), row)):
        return stack(frames, private, False) if frames else _no_frames(mode)


def frame_lengths(files: Any, count: int | None) -> I64:
    lengths = np.array(list(map(len, files)), np.int64)
    for row in np.flatnonzero(lengths != count).tolist() if count else ():
        raise BadRow(row, f"it has a list of {lengths[row]} files, not {count}. shape=(None,) allows any number.")
    return lengths


class FramesPipeline:
    """Like `Pipeline`, for `Frames` columns of the same files."""

    size = None

    def __init__(self, columns: dict[int, Any], target: Target) -> None:
        first: Frames = next(iter(columns.values()))
        self.mode, self._count = first.mode, first.count
        self.transforms = [column.transform for column in columns.values()]
        self._target = replace(target, channels_last=False)
        self._inner = {tag: self._for_frames(each) for tag, each in zip(columns, self.transforms, strict=True)}
        inner = self._inner.values()
        self.plans = {tag: pipeline.plans[0] for tag, pipeline in self._inner.items()}
        self.per_sample, self.fixed_size = (
            any(each.per_sample for each in inner),
            all(each.fixed_size for each in inner),
        )
        self.target, self.decodes = next(iter(inner)).target, any(each.decodes for each in inner)
        self.obstacle = next(filter(None, (each.obstacle for each in inner)), "the frames are finished on the host")
        self.grain = max(min(each.grain for each in inner) // (self._count or 8), 1)

    def _for_frames(self, transform: Any) -> Pipeline | WholePipeline:
        column = Pictures((), transform, self.mode)
        # What the device finishes must have one shape for all samples, and be known to be one tensor.
        host = replace(self._target, device=torch.device("cpu"))
        if not is_plain(column):
            return WholePipeline({0: column}, host)
        pipeline = Pipeline({0: column}, self._target, False)
        return pipeline if self._count and not pipeline.plans[0].unknown else Pipeline({0: column}, host, False)

    @property
    def key(self) -> object:
        return self._count, {tag: pipeline.key for tag, pipeline in self._inner.items()}

    def warm(self) -> None:
        next(iter(self._inner.values())).warm()

    def run(self, files: Any, draws: Draws, allocate: Allocate) -> dict[int, Any]:
        lengths, frames, made = frame_lengths(files, self._count), list(chain(*files)), {}
        for tag, pipeline in self._inner.items():
            regroup, own = _Regrouper(lengths, self._count, pipeline.target, allocate), draws.child(tag)
            if not frames:
                made[tag] = regroup(_no_frames(self.mode))
                continue
            with blaming(np.repeat(np.arange(len(lengths)), lengths)):
                column = pipeline.run(frames, _frame_draws(own.child(_DEVICE_TAG), lengths), regroup.allocate)[0]
            made[tag] = regroup.for_device(column, own) if type(column) is Unfinished else map_columns(regroup, column)
        return made


def frame_items(column: Frames) -> Items:
    """As `dataset[i]` gives them. Each sample's draw comes from torch's generator."""
    steps, items = steps_of(column.transform), Items()
    frame_lengths(column.files, column.count)
    for row, files in enumerate(column.files):
        key, frames = draw_seed() if steps else 0, []
        seeding = Seeder(*steps).borrowed() if steps else nullcontext(lambda key: None)
        with seeding as seed, blaming(np.full(len(files), row)):
            pictures = opened(files, column.mode) if len(files) else None
            for number in range(len(files)):
                seed(key)
                frames.append(call(steps, pictures and pictures.own(number), number))
        items.append(_stacked(frames, row, column.mode))
    return items
