"""Rotations, shifts, zooms and shears that keep the picture's size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from dali_torch.batch.op import upload
from dali_torch.images.ops import host
from dali_torch.images.ops.pixels import channel_values, floats
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.window import Filter
from dali_torch.native.jit import F64, I32
from dali_torch.order.draws import Draws

Pair = tuple[ArrayLike, ArrayLike]
Interval = tuple[float, float]

# PIL truncates what it interpolates. This keeps float32's error from taking a whole number down a level.
_TRUNCATION_MARGIN = 1 / 32
_LONGEST_FOR_KERNEL = 1 << 14  # Pixels. It counts bytes in 32 bits.


def inverse_maps(angle: F64, shift: Pair, scale: ArrayLike, shear: Pair, centre: Pair) -> F64:
    """`[B, 2, 3]` maps from an output pixel's (column, row, 1) to its source's (x, y), from the picture's corner.

    The arguments are those of torchvision's `affine`, in radians. About the centre, a picture is sheared along x,
    then along y, turned clockwise and scaled; then it is shifted.
    """
    cos, sin = np.cos(angle), np.sin(angle)
    unturned_x, unturned_y = np.array([cos, sin]) / scale, np.array([-sin, cos]) / scale
    y = unturned_y + np.tan(shear[1]) * unturned_x
    x = unturned_x + np.tan(shear[0]) * y
    first_pixel = [0.5 - np.add(middle, offset) for middle, offset in zip(centre, shift, strict=True)]
    rows = [
        [*slopes, slopes[0] * first_pixel[0] + slopes[1] * first_pixel[1] + middle]
        for slopes, middle in zip((x, y), centre, strict=True)
    ]
    return np.array(rows).transpose(2, 0, 1)


def _coordinate(maps: Tensor, height: int, width: int) -> Tensor:
    """One row of the maps, `[B, 3]`, at every pixel: `[B, 1, H, W]`."""
    per_column, per_row, start = maps[:, :, None, None].split(1, dim=1)
    columns = torch.arange(width, dtype=torch.float32, device=maps.device)
    rows = torch.arange(height, dtype=torch.float32, device=maps.device)[:, None]
    return per_column * columns + (per_row * rows + start)


def _cubic(d: Any) -> tuple[Any, ...]:
    """The weights of Pillow's warps for four pixels, at a point that is `d` past the second."""
    return ((2 - d) * d - 1) * d, (d - 2) * d * d + 1, ((1 - d) * d + 1) * d, (d - 1) * d * d


def _cubic_taps(coordinate: Tensor, extent: int) -> Iterator[tuple[Tensor, Tensor]]:
    second = (coordinate - 0.5).floor_()
    for tap, weight in enumerate(_cubic(coordinate - 0.5 - second)):
        yield (second + (tap - 1)).clamp_(0, extent - 1).long(), weight


@cache
def _kernel_weights(method: Filter) -> tuple[I32, I32]:
    d = np.arange(host.PHASES) / host.PHASES
    exact = _cubic(d) if method is Filter.BICUBIC else (0 * d, 1 - d, d, 0 * d)
    # Rounding the running sums keeps the total exact, so that a flat picture stays as it is.
    weights = np.diff(np.rint(np.cumsum(exact, axis=0) * 2**host.WARP_BITS), axis=0, prepend=0).T.astype(np.int32)
    return weights.flatten(), weights.flatten().repeat(4)


def _truncated(values: Tensor, x: Tensor, y: Tensor, fill: Tensor, dtype: torch.dtype) -> Tensor:
    """As Pillow ends a warp."""
    inside = (x >= 0) & (x < values.shape[3]) & (y >= 0) & (y < values.shape[2])
    return torch.where(inside, values.add_(_TRUNCATION_MARGIN).to(dtype), fill.to(dtype))


@dataclass(frozen=True)
class Warp:
    """Resamples each picture through its own affine map.

    `fill=None` is black. On bilinear tensors torchvision then darkens the picture's edge less than with `fill=0`.
    """

    method: Filter  # Bicubic is Pillow's, and only for PIL images.
    fill: tuple[float, ...] | None
    sample_type: SampleType

    def apply(self, images: Tensor, maps: F64) -> Tensor:
        pillow = self.sample_type is SampleType.PIL
        if pillow and self.method is Filter.NEAREST:
            maps = np.floor(maps * 65536 + 0.5) / 65536  # PIL picks the nearest pixel in 16.16 fixed point.
        if host.takes(images) and self.has_kernel and max(images.shape[2:]) <= _LONGEST_FOR_KERNEL:
            colour = np.resize(self.fill or 0.0, 3)
            levels, images = (colour if pillow else colour.round()).astype(np.uint8), images.contiguous()
            maps32 = np.ascontiguousarray(maps, np.float32)
            host.warp(images.numpy(), maps32, int(self.method), *_kernel_weights(self.method), levels, pillow)
            return images
        uploaded = upload(maps, images.device, torch.float32)
        x, y = (_coordinate(row, *images.shape[2:]) for row in uploaded.unbind(1))
        fill = channel_values(self.fill or (0.0,), images)
        return (self._nearest, self._bilinear, self._bicubic)[self.method](images, x, y, fill)

    @property
    def has_kernel(self) -> bool:
        """For bytes on the CPU."""
        return self.sample_type is SampleType.PIL or self.method is Filter.NEAREST or self.fill is None

    def _bicubic(self, images: Tensor, x: Tensor, y: Tensor, fill: Tensor) -> Tensor:
        height, width = images.shape[2:]
        source, values = images.flatten(2), torch.zeros(images.shape, dtype=torch.float32, device=images.device)
        columns = list(_cubic_taps(x, width))
        for rows, down in _cubic_taps(y, height):
            line = torch.zeros_like(values)
            for column, across in columns:
                index = (rows * width + column).flatten(2).expand(-1, images.shape[1], -1)
                line.add_(source.gather(2, index).view(images.shape) * across)
            values.add_(line.mul_(down))
        return _truncated(values.clamp_(0, 255), x, y, fill, images.dtype)

    def _nearest(self, images: Tensor, x: Tensor, y: Tensor, fill: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        # Whatever falls outside the picture is clamped onto a frame of the fill colour.
        framed = images.new_empty(count, channels, height + 2, width + 2)
        framed.copy_((fill.round() if self.sample_type is SampleType.UINT8 else fill).to(images.dtype))
        framed[:, :, 1:-1, 1:-1] = images
        for coordinate, size in ((x, width), (y, height)):
            pixel = coordinate.floor_() if self.sample_type is SampleType.PIL else coordinate.sub_(0.5).round_()
            pixel.clamp_(-1, size).add_(1)
        index = y.int().mul_(width + 2).add_(x.int()).long().flatten(2)
        return framed.flatten(2).gather(2, index.expand(-1, channels, -1)).view(images.shape)

    def _bilinear(self, images: Tensor, x: Tensor, y: Tensor, fill: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padding = "border" if self.sample_type is SampleType.PIL else "zeros"
        grid = torch.stack((x[:, 0] * (2 / width), y[:, 0] * (2 / height)), dim=-1).sub_(1)
        values = grid_sample(floats(images), grid, padding_mode=padding, align_corners=False)
        if self.sample_type is SampleType.PIL:
            return _truncated(values, x, y, fill, images.dtype)
        if self.fill is not None:
            values.sub_(fill)
            for coordinate, size in ((x, width), (y, height)):
                values.mul_(coordinate.sub_(size / 2).abs_().neg_().add_((size + 1) / 2).clamp_(0, 1))
            values.add_(fill)
        return (values if self.sample_type is SampleType.FLOAT else values.round_()).to(images.dtype)


@dataclass(frozen=True)
class Affine:
    """RandomAffine's ranges: angles in degrees, clockwise, and `translate` as shares of the width and height."""

    warp: Warp
    degrees: Interval
    centre: tuple[float, float] | None = None
    translate: tuple[float, float] = (0.0, 0.0)
    scale: Interval = (1.0, 1.0)
    shear_x: Interval = (0.0, 0.0)
    shear_y: Interval = (0.0, 0.0)

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> F64:
        _, height, width = shape
        return inverse_maps(
            angle=np.radians(draws.uniform(0, *self.degrees)),
            shift=(
                np.rint(draws.uniform(1, -1, 1) * self.translate[0] * width),
                np.rint(draws.uniform(2, -1, 1) * self.translate[1] * height),
            ),
            scale=draws.uniform(3, *self.scale),
            shear=(np.radians(draws.uniform(4, *self.shear_x)), np.radians(draws.uniform(5, *self.shear_y))),
            centre=self.centre or (width / 2, height / 2),
        )

    def apply(self, images: Tensor, params: F64) -> Tensor:
        return self.warp.apply(images, params)
