"""Where a column's memory comes from."""

from __future__ import annotations

import math
import threading
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dali_torch.native.jit import U8
from dali_torch.native.scratch import PrivateMemory, Scratch

_WORTH_RECYCLING = 1 << 17  # The allocator takes larger blocks from the system, and each page of those costs a fault.
_MOST_KEPT = 12


class Allocate(Protocol):
    def __call__(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> Tensor:
        """Uninitialised memory for `rows` samples of a column. If `sparse`, little of it will be written."""


def private(rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((rows, *shape), dtype=dtype, memory_format=layout)


class Recycled(threading.local):
    """Private memory that is used again once nothing refers to it. It is an `Allocate` too."""

    def __init__(self) -> None:
        self._scratches: list[Scratch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycled, ()

    def take(self, size: int) -> U8:
        if size < _WORTH_RECYCLING:
            return np.empty(size, np.uint8)
        scratch = next((each for each in self._scratches if not each.in_use), None)
        if scratch is None:
            self._scratches = [*self._scratches[1 - _MOST_KEPT :], scratch := Scratch(PrivateMemory)]
        return scratch.take(size)

    def __call__(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> Tensor:
        size = rows * math.prod(shape) * dtype.itemsize
        if not size:
            return private(rows, shape, dtype, channels_last)
        flat = torch.from_numpy(self.take(size)).view(dtype)
        return flat.view(rows, *shape[1:], shape[0]).movedim(-1, 1) if channels_last else flat.view(rows, *shape)
