"""Crops, pads, resizes and flips. Each moves a `Window`; a `Frame` joins several, so that pixels are touched once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dali_torch.batch.op import upload
from dali_torch.errors import BadRow
from dali_torch.images.window import EARLY, WEIGHT_BITS, Filter, Padding, Window, batch_taps
from dali_torch.native.jit import F64, I32, I64, Mask
from dali_torch.order.draws import Draws

Size = tuple[int, int]


class Surface(Protocol):
    """What moves are made on: a `Window`, or a canvas that holds masks, boxes and keypoints too.

    Sizes and places are `[pictures, 2]` or `[2]`, rows first.
    """

    @property
    def sizes(self) -> I64: ...

    def crop(self, start: ArrayLike, size: ArrayLike) -> None: ...

    def pad(self, before: I64, after: I64, padding: Padding) -> None: ...

    def resize(self, size: ArrayLike, method: Filter, as_pillow: bool = False) -> None: ...

    def flip(self, axis: int, chosen: Mask) -> None: ...


@dataclass(frozen=True)
class Border:
    """Padding: the (rows, columns) before and after the picture, and what fills them."""

    before: Size = (0, 0)
    after: Size = (0, 0)
    padding: Padding = Padding.CONSTANT
    fill: tuple[float, ...] = (0.0,)


@dataclass(frozen=True, kw_only=True)
class Move:
    """One crop, pad, resize or flip. `place` draws it for each picture, and changes the pictures' window to match."""

    size: Size | None = None  # Of the output, if it is the same for every input.
    method: Filter | None = None  # If it resizes.
    border: Border | None = None  # If it may pad.
    as_pillow: bool = True  # Whether torchvision would have resized a PIL image, and not a tensor.

    def place(self, window: Surface, draws: Draws) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Flip(Move):
    axis: int
    probability: float

    def place(self, window: Surface, draws: Draws) -> None:
        window.flip(self.axis, draws.chance(0, self.probability))


@dataclass(frozen=True)
class Resize(Move):
    """To `size`, else with the shorter side at `shorter` and the longer at `longest` or less."""

    shorter: int = 0
    longest: int | None = None

    def place(self, window: Surface, draws: Draws) -> None:
        assert self.method is not None
        if self.size:
            return window.resize(self.size, self.method, self.as_pillow)
        short, long = window.sizes.min(1, keepdims=True), window.sizes.max(1, keepdims=True)
        new_short = self._shorter(draws)[:, None]
        new_long = (new_short * long / short).astype(np.int64)
        if self.longest:
            new_short = np.where(new_long > self.longest, self.longest * self.shorter // new_long, new_short)
            new_long = np.minimum(new_long, self.longest)
        if new_short.min() < 1:
            raise BadRow(int(new_short.argmin()), "the picture is too thin for Resize's max_size. Raise max_size.")
        window.resize(np.where(window.sizes == short, new_short, new_long), self.method, self.as_pillow)

    def _shorter(self, draws: Draws) -> I64:
        return np.full(len(draws), self.shorter)


@dataclass(frozen=True)
class RandomResize(Resize):
    """The shorter side becomes any length from `shorter` to below `stop`."""

    stop: int = 0

    def _shorter(self, draws: Draws) -> I64:
        return self.shorter + draws.below(0, self.stop - self.shorter)


@dataclass(frozen=True)
class _Zoom(Move):
    """A resize of both sides by one drawn factor."""

    def place(self, window: Surface, draws: Draws) -> None:
        assert self.method is not None
        sizes = (window.sizes * self._factors(window.sizes, draws)[:, None]).astype(np.int64)
        for row in np.flatnonzero(sizes.min(1) < 1).tolist():
            size, name = tuple(window.sizes[row].tolist()), type(self).__name__
            raise BadRow(row, f"the picture, of size {size}, is so thin that {name} leaves no pixel. Remove it.")
        window.resize(sizes, self.method, self.as_pillow)

    def _factors(self, sizes: I64, draws: Draws) -> F64:
        raise NotImplementedError


@dataclass(frozen=True)
class ScaleJitter(_Zoom):
    target: Size
    scale: tuple[float, float]

    def _factors(self, sizes: I64, draws: Draws) -> F64:
        return (self.target / sizes).min(1) * draws.uniform(0, *self.scale)


@dataclass(frozen=True)
class RandomShortestSize(_Zoom):
    choices: tuple[int, ...]
    longest: float

    def _factors(self, sizes: I64, draws: Draws) -> F64:
        shorter = np.array(self.choices)[draws.below(0, len(self.choices))]
        return np.minimum(shorter / sizes.min(1), self.longest / sizes.max(1))


@dataclass(frozen=True)
class ZoomOut(Move):
    """Puts the picture anywhere on a canvas whose sides are `sides` times its own."""

    sides: tuple[float, float]
    probability: float

    def place(self, window: Surface, draws: Draws) -> None:
        factors = np.where(draws.chance(0, self.probability), draws.uniform(1, *self.sides), 1)
        room = (window.sizes * factors[:, None]).astype(np.int64) - window.sizes
        before = (room * draws.table(2, 2)).astype(np.int64)
        window.pad(before, room - before, Padding.CONSTANT)


@dataclass(frozen=True)
class RandomResizedCrop(Move):
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def place(self, window: Surface, draws: Draws) -> None:
        assert self.size and self.method is not None
        whole = window.sizes
        # Ten tries, of which the first that fits wins. Failing that, the largest central box of a permitted ratio.
        area = whole.prod(1, keepdims=True) * (self.scale[0] + (self.scale[1] - self.scale[0]) * draws.table(0, 10))
        ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws.table(1, 10)
        tries = np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=2))).astype(np.int64)
        fits = ((tries > 0) & (tries <= whole[:, None])).all(2)
        found = fits.any(1, keepdims=True)
        central = np.clip(np.rint(whole[:, ::-1] * (1 / min(self.ratio), max(self.ratio))), 1, whole).astype(np.int64)
        size = np.where(found, tries[np.arange(len(whole)), fits.argmax(1)], central)
        window.crop(np.where(found, _anywhere(draws, whole - size), (whole - size) // 2), size)
        window.resize(self.size, self.method, self.as_pillow)


def _anywhere(draws: Draws, room: I64) -> I64:
    return (draws.table(2, 2) * (room + 1)).astype(np.int64)


@dataclass(frozen=True)
class CenterCrop(Move):
    def place(self, window: Surface, draws: Draws) -> None:
        assert self.size
        lack = np.maximum(np.array(self.size) - window.sizes, 0)
        window.pad(lack // 2, (lack + 1) // 2, Padding.CONSTANT)
        window.crop(np.rint((window.sizes - self.size) / 2).astype(np.int64), self.size)


@dataclass(frozen=True)
class PadAndCrop(Move):
    """Pad, RandomCrop, or both."""

    pad_if_needed: bool = False

    def place(self, window: Surface, draws: Draws) -> None:
        if self.border:
            before, after = np.array(self.border.before), np.array(self.border.after)
            lack = np.maximum(np.array(self.size) - window.sizes - before - after, 0) if self.pad_if_needed else 0
            window.pad(before + lack, after + lack, self.border.padding)
        if self.size:
            room = window.sizes - self.size
            if room.min() < 0:
                row = int(room.min(1).argmin())
                raise BadRow(
                    row,
                    f"the picture, of size {tuple(window.sizes[row].tolist())}, is smaller than RandomCrop's"
                    f" {self.size}. Resize it first, or pass pad_if_needed=True.",
                )
            window.crop(_anywhere(draws, room), self.size)


@dataclass(frozen=True)
class Frame:
    """Moves that one window can express. It is an `Op`, and the decoder can render it too."""

    moves: tuple[Move, ...] = ()

    def then(self, move: Move) -> Frame | None:
        """This frame followed by `move`, or None if that needs a second window."""
        padded = self.pads
        if move.method is not None and (padded or any(earlier.method is not None for earlier in self.moves)):
            return None
        if move.method is Filter.NEAREST and any(isinstance(earlier, Flip) for earlier in self.moves):
            return None  # Unlike the other filters, it does not commute with a flip.
        return None if padded and move.border else Frame((*self.moves, move))

    @property
    def pads(self) -> bool:
        return any(move.border for move in self.moves)

    @property
    def keeps_size(self) -> bool:
        return all(isinstance(move, Flip) for move in self.moves)

    @property
    def fill(self) -> tuple[float, ...]:
        return next((move.border for move in self.moves if move.border), Border()).fill

    @property
    def packed_fill(self) -> int:
        """`fill` as one integer with a byte for each channel, which is how `render` takes it."""
        return int.from_bytes(np.resize(np.clip(self.fill, 0, 255), 3).astype(np.uint8).tobytes(), "little")

    def size_after(self, size: Size | None) -> Size | None:
        """The size of the output, where it is the same for all pictures."""
        for move in self.moves:
            if move.size:
                size = move.size
            elif size:
                size = tuple(Frame((move,)).draw(Draws(np.zeros(1, np.uint64)), (1, *size)).sizes[0].tolist())
        return size

    def place(self, sizes: I64, draws: Draws) -> Window:
        window = Window.whole(sizes)
        for tag, move in enumerate(self.moves):
            move.place(window, draws.child(tag))
        return window

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> Window:
        return self.place(np.tile(shape[1:], (len(draws), 1)), draws)

    def apply(self, images: Tensor, params: Window) -> Tensor:
        """One axis and then the other, each rounded, as in Pillow."""
        down, across = batch_taps(params.fields, 0), batch_taps(params.fields, 1)
        source, early = images, params.fields[:, 0, EARLY] != 0
        images = _resample(_resample(source, 3, *across), 2, *down)
        if early.any():
            rows_first = _resample(_resample(source, 2, *down), 3, *across)
            images = torch.where(upload(early, images.device).view(-1, 1, 1, 1), rows_first, images)
        real = across[0] >= 0, down[0] >= 0
        if real[0].all() and real[1].all():
            return images
        columns, rows = (upload(mask, images.device) for mask in real)
        fill = upload(np.array(self.fill), images.device, images.dtype)
        return torch.where(rows[:, None, :, None] & columns[:, None, None, :], images, fill.view(-1, 1, 1))


def _resample(images: Tensor, dim: int, firsts: I64, weights: I32) -> Tensor:
    extent, count = images.shape[dim], weights.shape[2]
    if count == 1 and firsts.shape[1] == extent and (firsts == np.arange(extent)).all():
        return images
    along = (len(firsts), 1, -1, 1) if dim == 2 else (len(firsts), 1, 1, -1)
    shape = [firsts.shape[1] if axis == dim else size for axis, size in enumerate(images.shape)]
    sources = upload(np.clip(firsts + np.arange(count)[:, None, None], 0, extent - 1), images.device)
    picked = (images.gather(dim, source.view(along).expand(shape)) for source in sources)
    if count == 1:
        return next(picked)
    floating = images.is_floating_point()
    total = torch.zeros(shape, dtype=torch.float32 if floating else torch.int32, device=images.device)
    for pixels, weight in zip(picked, upload(np.moveaxis(weights, 2, 0), images.device), strict=True):
        total += pixels.to(total.dtype) * weight.view(along)
    if floating:
        return total.mul_(2.0**-WEIGHT_BITS).to(images.dtype)
    return total.add_(1 << WEIGHT_BITS - 1).bitwise_right_shift_(WEIGHT_BITS).clamp_(0, 255).to(torch.uint8)
