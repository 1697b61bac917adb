"""What a batched transform is: a draw on the host, then an apply on any device."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_torch.draws import Draws


class Op(Protocol):
    """A torchvision transform for `[B, C, H, W]` batches, uint8 or floating, with its own draw for each sample.

    A sample's result never depends on the rest of its batch.
    """

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> Any:
        """Host-side parameters for `len(draws)` pictures of shape (channels, height, width)."""

    def apply(self, images: Tensor, params: Any) -> Tensor:
        """The transformed batch. It may overwrite `images`, and never waits for the device."""


def run(op: Op, images: Tensor, draws: Draws) -> Tensor:
    _, channels, height, width = images.shape
    return op.apply(images, op.draw(draws, (channels, height, width)))


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Put host parameters on a device. A copy from pageable memory would wait for the stream, so CUDA's is pinned."""
    tensor = torch.as_tensor(np.ascontiguousarray(values), dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
