"""RandomPhotometricDistort."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.op import upload
from dali_torch.images.ops import pixels
from dali_torch.images.ops.containers import Routes
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F64, Mask
from dali_torch.order.draws import Draws

# The columns of the parameters: an amount for each of these, or NaN to leave it out, and then the channels' order.
ADJUSTMENTS = pixels.brightness, pixels.contrast, pixels.saturation, pixels.hue, pixels.contrast
CONTRASTS, ORDER = [1, 4], len(ADJUSTMENTS)


@dataclass(frozen=True)
class Distort:
    """`ranges` are those of brightness, contrast, saturation and hue. Contrast comes second or last."""

    ranges: tuple[tuple[float, float], ...]
    probability: float
    sample_type: SampleType

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> F64:
        (low, high), channels = np.array(self.ranges).T, shape[0]
        numbers = draws.table(0, 10 + channels)
        amounts = np.where(numbers[:, :4] < self.probability, low + (high - low) * numbers[:, 4:8], np.nan)
        params = np.hstack([amounts, amounts[:, 1:2], numbers[:, 10:].argsort(1)])
        params[np.arange(len(params)), np.where(numbers[:, 8] < 0.5, *CONTRASTS)] = np.nan
        params[numbers[:, 9] >= self.probability, ORDER:] = np.arange(channels)
        return params

    def apply(self, images: Tensor, params: F64) -> Tensor:
        for adjustment, amounts in zip(ADJUSTMENTS, params.T, strict=False):
            images = self._adjust(images, adjustment, amounts)
        order = params[:, ORDER:].astype(np.int64)
        if (order == np.arange(order.shape[1])).all():
            return images
        planes = (order + order.shape[1] * np.arange(len(order))[:, None]).ravel()
        return images.flatten(0, 1).index_select(0, upload(planes, images.device)).view(images.shape)

    def _adjust(self, images: Tensor, adjustment: pixels.Adjustment, amounts: F64) -> Tensor:
        if (skipped := np.isnan(amounts)).all():
            return images
        factors = upload(amounts[~skipped].reshape(-1, 1, 1, 1), images.device, torch.float32)
        return Routes.of(skipped.astype(np.int64), 1).apply(
            images, lambda _, group: adjustment(group, factors, self.sample_type)
        )

    @staticmethod
    def needs_all_pixels(params: F64) -> Mask:
        """Contrast takes the mean of the whole picture. The rest changes each pixel alone."""
        return ~np.isnan(np.fmax(*params[:, CONTRASTS].T))
