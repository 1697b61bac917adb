"""What a batched transform is: a draw on the host, then an apply on any device."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_torch.order.draws import Draws

_ONE_THREAD = 1 << 15  # torch shares out a copy of this many elements.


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


def pinned(tensor: Tensor) -> Tensor:
    """A dense tensor in pinned memory, which torch's allocator hands out again only once copies from it have ended."""
    plain = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
    if not plain or tensor.is_quantized or tensor.numel() < _ONE_THREAD or tensor.is_pinned():
        return tensor.pin_memory()
    # torch would copy with all its threads, which then spin on the cores that the workers need.
    copy = torch.empty_like(tensor, pin_memory=True)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Put host parameters on a device. A copy from pageable memory would wait for the stream, so CUDA's is pinned."""
    tensor = torch.as_tensor(np.ascontiguousarray(values), dtype=dtype, device="cpu")
    return (pinned(tensor) if device.type == "cuda" else tensor).to(device, non_blocking=True)
