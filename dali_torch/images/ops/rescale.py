"""Conversions to tensors and between dtypes, and normalisation: all of them `value * scale + shift`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.op import upload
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
