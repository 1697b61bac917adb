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
_WORTH_A_LOOP = 3 * 64 * 64  # On the CPU, pictures of this many values have only their boxes touched.
_QUANTILES = 2**16
_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D)


@cache
def _normal_quantiles() -> F32:
    shares = (torch.arange(_QUANTILES, dtype=torch.float64, device="cpu") + 0.5) / _QUANTILES
    return torch.special.ndtri(shares).float().numpy()


def _noise(keys: Tensor, places: Tensor) -> Tensor:
    """Standard normal values, each an integer hash of its place and the sample's two keys: the same on any device."""
    words = (places.flatten() ^ keys[:, :1]).mul_(_MULTIPLIERS[0])
    for multiplier in _MULTIPLIERS[1:]:
        words.bitwise_xor_(words >> 15).add_(keys[:, 1:]).mul_(multiplier)
    words.bitwise_right_shift_(16).add_(_QUANTILES // 2)
    return upload(_normal_quantiles(), keys.device).index_select(0, words.flatten()).view(-1, *places.shape)


@dataclass(frozen=True)
class Erase:
    """RandomErasing for every sample. `value=None` is noise: for each pixel, or else one colour for the box."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    value: tuple[float, ...] | None
    per_pixel: bool = True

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
        drawn, shape = upload(params, images.device), images.shape[1:]
        places = torch.arange(shape.numel(), dtype=torch.int32, device=images.device).view(shape)
        if images.is_cpu and shape.numel() >= _WORTH_A_LOOP:
            for row, (top, left, bottom, right) in enumerate(params[:, :4].tolist()):
                box = np.s_[..., top:bottom, left:right]
                if top < bottom and left < right:
                    images[row : row + 1][box] = self._values(images, drawn[row : row + 1, 4:], places[box])
            return images
        top, left, bottom, right = drawn[:, :4, None, None].split(1, dim=1)
        rows = torch.arange(images.shape[2], device=images.device)[:, None]
        columns = torch.arange(images.shape[3], device=images.device)
        inside = ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
        return torch.where(inside, self._values(images, drawn[:, 4:], places), images)

    def _values(self, images: Tensor, keys: Tensor, places: Tensor) -> Tensor:
        if self.value is not None:
            values = channel_values(self.value, images)
        else:
            channels = torch.arange(len(places), dtype=torch.int32, device=places.device).view(-1, 1, 1)
            values = _noise(keys, places if self.per_pixel else channels)
        if not images.is_floating_point():
            values = values.short()  # Negative noise wraps, as it does in torchvision on the CPU.
        return values.to(images.dtype)
