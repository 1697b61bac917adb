"""Conversions to tensors and between dtypes, and normalisation: all of them `value * scale + shift`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from dali_torch.batch.op import upload
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F32
from dali_torch.order.draws import Draws


@dataclass(frozen=True)
class Rescale:
    """Computed in float32 and rounded once to `dtype`. `scale` and `shift` have one value, or one a channel."""

    dtype: torch.dtype
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)

    def then(self, other: Rescale) -> Rescale:
        scale, shift = np.multiply(self.scale, other.scale), np.multiply(self.shift, other.scale) + other.shift
        return Rescale(other.dtype, tuple(scale.tolist()), tuple(shift.tolist()))

    def table(self, channels: int) -> F32:
        """`[2, channels]`: the scales and the shifts."""
        if not {len(self.scale), len(self.shift)} <= {1, channels}:
            given = max(len(self.scale), len(self.shift))
            raise ValueError(f"Normalize has values for {given} channels, but the pictures have {channels}.")
        table = np.empty((2, channels), np.float32)
        table[0], table[1] = self.scale, self.shift
        return table

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> F32:
        return self.table(shape[0])

    def apply(self, images: Tensor, params: F32) -> Tensor:
        scale, shift = upload(params, images.device)[..., None, None]
        # One kernel, which keeps the memory format, and which autocast leaves alone because it has an `out`.
        return torch.addcmul(shift, images, scale, out=torch.empty_like(images, dtype=self.dtype))


UNCHANGED = Rescale(torch.uint8)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def rescale_of(transform: Any, kind: SampleType, dtype: torch.dtype) -> Rescale | None:
    """What a transform does to input of this kind and dtype; None if it is anything else."""
    name = type(transform)
    if name in (v1.ToTensor, v2.ToTensor):
        return Rescale(torch.float32, (1 / 255,)) if kind is SampleType.PIL else None
    if name in (v1.PILToTensor, v2.PILToTensor):
        return UNCHANGED if kind is SampleType.PIL else None
    if name is v2.ToImage:
        return Rescale(dtype)
    if kind is SampleType.PIL:
        return None
    if name is v2.ToPureTensor:
        return Rescale(dtype)
    if name in (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype):
        if not isinstance(transform.dtype, torch.dtype) or transform.dtype not in (dtype, *_FLOATS):
            return None
        scales = kind is SampleType.UINT8 and transform.dtype in _FLOATS and getattr(transform, "scale", True)
        return Rescale(transform.dtype, (1 / 255 if scales else 1.0,))
    if name in (v1.Normalize, v2.Normalize) and kind is SampleType.FLOAT:
        mean, std = (
            torch.as_tensor(values, dtype=torch.float64).flatten() for values in (transform.mean, transform.std)
        )
        if not std.all() or not {len(mean), len(std)} <= {1, 3}:
            return None
        return Rescale(dtype, tuple((1 / std).tolist()), tuple((-mean / std).tolist()))
    return None
