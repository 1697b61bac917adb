"""Colour adjustments with an amount for each sample, as `Adjustment`s. Each may overwrite its images.

A sample's bits must not depend on its batch. So float arithmetic here is one correctly rounded operation at a time
(torch's fused ones may round differently in a loop's tail), and sums over a picture are taken in integers.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchvision.transforms.v2 import functional

from dali_torch.batch.op import upload
from dali_torch.images.ops import host
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F32, F64, U8

# (images, float32 amounts of shape [B, 1, 1, 1], sample_type) -> images
Adjustment = Callable[[Tensor, Tensor, SampleType], Tensor]


def floats(images: Tensor) -> Tensor:
    """The same values in contiguous float32, which may be `images` itself."""
    return images.contiguous().float()


def channel_values(values: tuple[float, ...], images: Tensor) -> Tensor:
    """One value, or one for each channel, as float32 that broadcasts over `images`."""
    if len(set(values)) == 1:
        return images.new_full((1, 1, 1), values[0], dtype=torch.float32)
    return upload(np.reshape(values, (-1, 1, 1)), images.device, torch.float32)


def white(sample_type: SampleType) -> float:
    return 1.0 if sample_type is SampleType.FLOAT else 255.0


def blend(values: Tensor, base: Tensor, factors: Tensor, sample_type: SampleType) -> Tensor:
    """Scale each value's distance from `base`, in place."""
    values.sub_(base).mul_(factors).add_(base)
    return (values.add_(bias) if (bias := sample_type.blend_bias) else values).clamp_(0, white(sample_type))


def luma(values: Tensor, sample_type: SampleType) -> Tensor:
    """The grey level of float32 pictures. PIL rounds it, and torchvision's uint8 code truncates it."""
    if values.shape[1] == 1:
        return values
    red, green, blue = values.split(1, dim=1)
    weights = host.PILLOW_LUMA if sample_type is SampleType.PIL else host.TENSOR_LUMA
    grey = (red * weights[0]).add_(green * weights[1]).add_(blue * weights[2])
    if sample_type is SampleType.PIL:
        grey.add_(0.5)
    return grey if sample_type is SampleType.FLOAT else grey.floor_()


def _by_kernel(images: Tensor, amounts: Tensor, change: Callable[[U8, F32], object]) -> Tensor:
    images = images.contiguous()
    change(host.planes(images), amounts.flatten().contiguous().numpy())
    return images


def _by_table(images: Tensor, tables: Tensor) -> Tensor:
    """`tables` is what an adjustment makes of `_ramp`."""
    images = images.contiguous()
    host.look_up(host.planes(images), host.planes(tables.contiguous()))
    return images


def _ramp(images: Tensor) -> Tensor:
    """Pictures that have each level once."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").repeat(*images.shape[:2], 1, 1)


def _is_large(images: Tensor) -> bool:
    """Whether a table is the quickest way to change each level."""
    return host.takes(images) and images.shape[2:].numel() > 256


def brightness(images: Tensor, factors: Tensor, sample_type: SampleType) -> Tensor:
    bias = sample_type.blend_bias
    if host.takes(images):
        return _by_kernel(
            images, factors, lambda planes, by: host.blend_with_level(planes, np.zeros_like(by), by, bias)
        )
    values = floats(images).mul_(factors)
    return (values.add_(bias) if bias else values).clamp_(0, white(sample_type)).to(images.dtype)


def contrast(images: Tensor, factors: Tensor, sample_type: SampleType) -> Tensor:
    rounds, bias = sample_type is SampleType.PIL, sample_type.blend_bias
    if host.takes(images):
        return _by_kernel(
            images, factors, lambda planes, by: host.blend_with_level(planes, host.mean_grey(planes, rounds), by, bias)
        )
    values = floats(images)
    grey = luma(values, sample_type)
    count = images.shape[2] * images.shape[3]
    if sample_type is SampleType.FLOAT:
        grey, count = grey * 2**24, count * 2**24
    total = grey.long().sum((2, 3), keepdim=True)
    mean = (total + count // 2) // count if rounds else total.float() / torch.full_like(factors, count)
    return blend(values, mean.float(), factors, sample_type).to(images.dtype)


def saturation(images: Tensor, factors: Tensor, sample_type: SampleType) -> Tensor:
    if images.shape[1] == 1:
        return images
    if host.takes(images):
        pillow, bias = sample_type is SampleType.PIL, sample_type.blend_bias
        return _by_kernel(images, factors, lambda planes, by: host.saturate(planes, by, pillow, bias))
    values = floats(images)
    return blend(values, luma(values, sample_type), factors, sample_type).to(images.dtype)


def _hue_of(values: Tensor, top: Tensor, chroma: Tensor, turn: float) -> Tensor:
    """The angle from red, within half a `turn` either way."""
    red, green, blue = values.split(1, dim=1)
    # On each of the three edges of the hexagon from red to cyan, this is chroma times the edges walked.
    walked = (green - red).add_(blue - top).add_(chroma * 2)
    return walked.copysign_(green - blue).mul_(turn / 6).div_(chroma.clamp(min=1e-30))


def hue(images: Tensor, shifts: Tensor, sample_type: SampleType) -> Tensor:
    """Turn the hue by a fraction of the circle. PIL goes through 8-bit HSV, which shows even for no shift."""
    if images.shape[1] == 1:
        return images
    if host.takes(images):
        return _by_kernel(images, shifts, lambda planes, by: host.turn_hue(planes, by, sample_type is SampleType.PIL))
    values = floats(images)
    top = values.amax(1, keepdim=True)
    chroma = top - values.amin(1, keepdim=True)
    if sample_type is SampleType.PIL:
        steps = _hue_of(values, top, chroma, 255).floor_()
        steps.sub_(steps.clamp(-1, 0).mul_(255)).add_((shifts * 255).trunc_())
        sextant = steps.sub_((steps / 256).floor_().mul_(256)).mul_(6 / 255)
        chroma = chroma.mul_(255).div_(top.clamp(min=1)).floor_().mul_(top).mul_(1 / 255)
    else:
        turns = _hue_of(values, top, chroma, 1).add_(shifts)
        sextant = turns.sub_(turns.floor()).mul_(6)
    # How far each channel falls short of the brightest, as a share of the chroma.
    values[:, :1] = (sextant - 3).abs_().neg_().add_(2)
    values[:, 1:2] = (sextant - 2).abs_().sub_(1)
    values[:, 2:] = (sextant - 4).abs_().sub_(1)
    values.clamp_(0, 1).mul_(chroma.neg_()).add_(top)
    if sample_type is SampleType.PIL:
        values.add_(0.5)
    elif sample_type is SampleType.UINT8:
        values.mul_(255.999 / 255)  # torchvision's way back from [0, 1] to bytes.
    else:
        # torchvision clamps what it computes, but passes the brightest channel through.
        values = torch.where(values == top, values, values.clamp(0, 1))
    return values.to(images.dtype)


def threshold(levels: ArrayLike, sample_type: SampleType) -> F64:
    """Thresholds for `solarize`. PIL compares in float64, so its thresholds must survive the trip through float32."""
    return np.ceil(levels) if sample_type is SampleType.PIL else np.asarray(levels, np.float64)


def solarize(images: Tensor, thresholds: Tensor, sample_type: SampleType) -> Tensor:
    if _is_large(images):
        return _by_table(images, solarize(_ramp(images), thresholds, sample_type))
    bright = images >= thresholds
    if sample_type is SampleType.FLOAT:
        return torch.where(bright, 1 - images, images)
    return bright.to(torch.uint8).mul_(255).bitwise_xor_(images)


def solarize_add(images: Tensor, levels: Tensor, sample_type: SampleType) -> Tensor:
    """timm's: brighten the darker half of the levels, by at most 128. For bytes."""
    if _is_large(images):
        return _by_table(images, solarize_add(_ramp(images), levels, sample_type))
    return (images < 128).to(torch.uint8).mul_(levels.to(torch.uint8)).add_(images)


def posterize(images: Tensor, bits: Tensor, sample_type: SampleType) -> Tensor:
    if sample_type is SampleType.FLOAT:
        levels = (1 << bits.int()).float()
        return floats(images).mul_(levels).floor_().clamp_(min=0).clamp_(max=levels - 1).div_(levels).to(images.dtype)
    return images & (256 - (256 >> bits.int())).to(torch.uint8)


def invert(images: Tensor, _: Tensor, sample_type: SampleType) -> Tensor:
    return functional.invert(images)


def autocontrast(images: Tensor, _: Tensor, sample_type: SampleType) -> Tensor:
    if _is_large(images):
        planes = host.planes(images.contiguous())[:, :, None]
        darkest, brightest = (torch.from_numpy(end(-1, keepdims=True)) for end in (planes.min, planes.max))
        return _by_table(images, autocontrast(_ramp(images).clamp_(darkest, brightest), _, sample_type))
    values, top = floats(images), white(sample_type)
    low = values.amin((2, 3), keepdim=True)
    spread = values.amax((2, 3), keepdim=True) - low
    flat = spread == 0
    values.sub_(low.masked_fill_(flat, 0)).mul_(top).div_(spread.masked_fill_(flat, top))
    return values.clamp_(0, top).to(images.dtype)


def equalize(images: Tensor, _: Tensor, sample_type: SampleType) -> Tensor:
    if host.takes(images):
        return _by_kernel(images, _, lambda planes, _: host.look_up(planes, host.equalizing_tables(planes)))
    values = floats(images) if sample_type is SampleType.FLOAT else images.contiguous()
    return functional.equalize(values).to(images.dtype)
