"""Rotations, shifts, zooms and shears that keep the picture's size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from dali_torch.batch.op import upload
from dali_torch.images.ops.pixels import channel_values, floats
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F64
from dali_torch.order.draws import Draws

Pair = tuple[ArrayLike, ArrayLike]
Interval = tuple[float, float]

# PIL truncates what it interpolates. This keeps float32's error from taking a whole number down a level.
_TRUNCATION_MARGIN = 1 / 32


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


@dataclass(frozen=True)
class Warp:
    """Resamples each picture through its own affine map.

    `fill=None` is black. On bilinear tensors torchvision then darkens the picture's edge less than with `fill=0`.
    """

    bilinear: bool
    fill: tuple[float, ...] | None
    sample_type: SampleType

    def apply(self, images: Tensor, maps: F64) -> Tensor:
        if self.sample_type is SampleType.PIL and not self.bilinear:
            maps = np.floor(maps * 65536 + 0.5) / 65536  # PIL picks the nearest pixel in 16.16 fixed point.
        uploaded = upload(maps, images.device, torch.float32)
        x, y = (_coordinate(row, *images.shape[2:]) for row in uploaded.unbind(1))
        fill = channel_values(self.fill or (0.0,), images)
        return self._bilinear(images, x, y, fill) if self.bilinear else self._nearest(images, x, y, fill)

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
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            return torch.where(inside, values.add_(_TRUNCATION_MARGIN).to(images.dtype), fill.to(images.dtype))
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
