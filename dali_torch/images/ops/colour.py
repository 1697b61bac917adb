"""Ops that change colours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.op import upload
from dali_torch.images.ops import host, pixels
from dali_torch.images.ops.containers import Routes
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F64
from dali_torch.order.draws import Draws


@dataclass(frozen=True)
class Adjust:
    """One adjustment, by the same amount for every sample."""

    adjustment: pixels.Adjustment
    sample_type: SampleType
    amount: float = 0.0

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> None:
        return None

    def apply(self, images: Tensor, params: None) -> Tensor:
        amounts = images.new_full((len(images), 1, 1, 1), self.amount, dtype=torch.float32)
        return self.adjustment(images, amounts, self.sample_type)


@dataclass(frozen=True)
class Grayscale:
    """With `channels=None`, the pictures keep their number of channels."""

    channels: int | None
    sample_type: SampleType

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> None:
        return None

    def apply(self, images: Tensor, params: None) -> Tensor:
        if host.takes(images) and (self.channels or images.shape[1]) == images.shape[1] == 3:
            return pixels.saturation(
                images, torch.zeros(len(images), 1, 1, 1, dtype=torch.float32, device="cpu"), self.sample_type
            )
        grey = pixels.luma(pixels.floats(images), self.sample_type).to(images.dtype)
        return grey.expand(-1, self.channels or images.shape[1], -1, -1).contiguous()


@dataclass(frozen=True)
class Jitter:
    """Each adjustment once, by an amount from its range, in an order of the sample's own."""

    adjustments: tuple[pixels.Adjustment, ...]
    ranges: tuple[tuple[float, float], ...]
    sample_type: SampleType

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> list[tuple[Routes, F64]]:
        """For each step, who takes which adjustment, and the amounts in the order of the routes' rows."""
        count = len(self.adjustments)
        low, high = np.reshape(self.ranges, (count, 2)).T
        amounts = low + (high - low) * draws.table(0, count)
        steps = []
        for choices in draws.table(1, count).argsort(axis=1).T:
            routes = Routes.of(choices, count)
            steps.append((routes, amounts[routes.rows, choices[routes.rows]]))
        return steps

    def apply(self, images: Tensor, params: list[tuple[Routes, F64]]) -> Tensor:
        for routes, amounts in params:
            images = self._step(images, routes, upload(amounts.reshape(-1, 1, 1, 1), images.device, torch.float32))
        return images

    def _step(self, images: Tensor, routes: Routes, amounts: Tensor) -> Tensor:
        return routes.apply(
            images,
            lambda choice, group: self.adjustments[choice](group, amounts[routes.spans[choice]], self.sample_type),
        )
