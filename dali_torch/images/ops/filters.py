"""Sharpening and blurring. As in `pixels`, the arithmetic is such that a sample's bits never depend on its batch."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from dali_torch.batch.op import upload
from dali_torch.images.ops import host
from dali_torch.images.ops.pixels import blend, floats
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F64
from dali_torch.order.draws import Draws

# Bytes are blurred in fixed point. 8 + 3 + 13 bits fit a float32, so every sum is exact, in whatever order the
# convolution takes it.
_WEIGHT_STEPS = 2**13
_LEVEL_STEPS = 2**3


def sharpness(images: Tensor, factors: Tensor, sample_type: SampleType) -> Tensor:
    """Scale each picture's difference from a smoothed copy of it, in which the outermost pixels stay as they are."""
    if min(images.shape[2:]) <= 2:
        return images
    if host.takes(images):
        host.sharpen(
            (images := images.contiguous()).numpy(), factors.flatten().contiguous().numpy(), sample_type.blend_bias
        )
        return images
    values = floats(images)
    columns = (values[:, :, :-2] + values[:, :, 1:-1]).add_(values[:, :, 2:])
    smooth = values.clone()
    inner = smooth[:, :, 1:-1, 1:-1].mul_(4)
    inner.add_(columns[..., :-2]).add_(columns[..., 1:-1]).add_(columns[..., 2:]).mul_(1 / 13)
    smooth = smooth if sample_type is SampleType.FLOAT else smooth.round_()
    return blend(values, smooth, factors, sample_type).to(images.dtype)


def box_blur(images: Tensor, sigmas: Tensor, sample_type: SampleType) -> Tensor:
    """Pillow's `GaussianBlur`, for bytes and sigmas of up to 2.4: three boxes of fractional width along each axis."""
    variance = sigmas * sigmas / 3
    whole = ((12 * variance + 1).sqrt() - 1).div(2).floor()
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
    centre = 1 / (2 * (whole + part) + 1)
    near, far = centre * torch.where(whole > 0, 1, part), centre * part * whole
    values = floats(images)
    for dim in (3, 3, 3, 2, 2, 2):
        padded = pad(values, (2, 2, 0, 0) if dim == 3 else (0, 0, 2, 2), mode="replicate")
        taps = [padded.narrow(dim, tap, values.shape[dim]) for tap in range(5)]
        values = (taps[2] * centre).add_((taps[1] + taps[3]).mul_(near)).add_((taps[0] + taps[4]).mul_(far)).round_()
    return values.to(images.dtype)


def _gaussians(sigmas: F64, size: int) -> F64:
    weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigmas[:, None]) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


def _reflect(values: Tensor, radius: int, dim: int) -> Tensor:
    return pad(values, (radius, radius, 0, 0) if dim == 3 else (0, 0, radius, radius), mode="reflect")


def _blur_levels(values: Tensor, weights: F64, dim: int) -> Tensor:
    """Blur whole numbers along one axis with a depthwise convolution, without a rounding error."""
    steps = np.rint(weights * _WEIGHT_STEPS)
    steps[:, steps.shape[1] // 2] += _WEIGHT_STEPS - steps.sum(axis=1)
    unused = int(steps.any(axis=0).argmax())
    taps = steps[:, unused : steps.shape[1] - unused].repeat(values.shape[1], axis=0) / _WEIGHT_STEPS
    kernels = upload(taps[:, None, None, :] if dim == 3 else taps[:, None, :, None], values.device, torch.float32)
    planes = _reflect(values, taps.shape[1] // 2, dim).flatten(0, 1)[None]
    device = values.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        return conv2d(planes, kernels, groups=len(kernels)).reshape(values.shape)


def _blur_floats(values: Tensor, weights: F64, dim: int) -> Tensor:
    """Blur along one axis a tap at a time: a convolution's order of summation varies with the batch."""
    radius, length = weights.shape[1] // 2, values.shape[dim]
    taps = upload(weights.T[:, :, None, None, None], values.device, torch.float32)
    padded = _reflect(values, radius, dim)
    pair = torch.empty_like(values)
    values.mul_(taps[radius])
    for tap in range(radius):
        torch.add(padded.narrow(dim, tap, length), padded.narrow(dim, 2 * radius - tap, length), out=pair)
        values.add_(pair.mul_(taps[tap]))
    return values


@dataclass(frozen=True)
class Blur:
    """A Gaussian of `width` by `height` taps, with a sigma for each sample. torchvision blurs PIL images as tensors."""

    width: int
    height: int
    sigma: tuple[float, float]

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> F64:
        if self.height // 2 >= shape[1] or self.width // 2 >= shape[2]:
            raise ValueError(
                f"GaussianBlur's kernel of {self.width} x {self.height} is too large to be reflected in pictures of "
                f"{shape[2]} x {shape[1]}. Use a kernel of less than twice their size."
            )
        return draws.uniform(0, *self.sigma)

    def apply(self, images: Tensor, params: F64) -> Tensor:
        across, down = _gaussians(params, self.width), _gaussians(params, self.height)
        if images.is_floating_point():
            return _blur_floats(_blur_floats(floats(images), across, 3), down, 2).to(images.dtype)
        levels = _blur_levels(floats(images), across, 3).mul_(_LEVEL_STEPS).round_()
        return _blur_levels(levels, down, 2).mul_(1 / _LEVEL_STEPS).round_().to(images.dtype)
