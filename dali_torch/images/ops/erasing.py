"""Overwriting a random rectangle of each picture."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_torch.batch.op import upload
from dali_torch.images.ops.pixels import channel_values
from dali_torch.native.jit import F32
from dali_torch.order.draws import Draws

_ATTEMPTS = 10
_QUANTILES = 2**16
_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D)


@cache
def _normal_quantiles() -> F32:
    shares = (torch.arange(_QUANTILES, dtype=torch.float64, device="cpu") + 0.5) / _QUANTILES
    return torch.special.ndtri(shares).float().numpy()


def _noise(keys: Tensor, images: Tensor) -> Tensor:
    """Standard normal values, each an integer hash of its place and the sample's two keys: the same on any device."""
    places = torch.arange(images.shape[1:].numel(), dtype=torch.int32, device=images.device)
    words = (places ^ keys[:, :1]).mul_(_MULTIPLIERS[0])
    for multiplier in _MULTIPLIERS[1:]:
        words.bitwise_xor_(words >> 15).add_(keys[:, 1:]).mul_(multiplier)
    words.bitwise_right_shift_(16).add_(_QUANTILES // 2)
    return upload(_normal_quantiles(), images.device).index_select(0, words.flatten()).view(images.shape)


@dataclass(frozen=True)
class Erase:
    """RandomErasing for every sample. `value=None` is noise."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    value: tuple[float, ...] | None

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> NDArray[np.int32]:
        """Rows of top, left, bottom, right and two keys. The box is empty where no attempt fitted."""
        limits = np.array(shape[1:])
        area = limits.prod() * (self.scale[0] + (self.scale[1] - self.scale[0]) * draws.table(0, _ATTEMPTS))
        ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws.table(1, _ATTEMPTS)
        attempts = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=-1)))
        fits = (attempts < limits).all(axis=-1)
        sizes = attempts[np.arange(len(draws)), fits.argmax(axis=1)] * fits.any(axis=1, keepdims=True)
        corners = np.floor(draws.table(2, 2) * (limits - sizes + 1))
        return np.hstack([corners, corners + sizes, draws.table(3, 2) * 2**31]).astype(np.int32)

    def apply(self, images: Tensor, params: NDArray[np.int32]) -> Tensor:
        drawn = upload(params, images.device)
        top, left, bottom, right = drawn[:, :4, None, None].split(1, dim=1)
        rows = torch.arange(images.shape[2], device=images.device)[:, None]
        columns = torch.arange(images.shape[3], device=images.device)
        inside = ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
        values = _noise(drawn[:, 4:], images) if self.value is None else channel_values(self.value, images)
        if not images.is_floating_point():
            values = values.short()  # Negative noise wraps, as it does in torchvision on the CPU.
        return torch.where(inside, values.to(images.dtype), images)
