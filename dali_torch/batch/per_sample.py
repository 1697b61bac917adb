"""Running users' code on one sample at a time, and stacking what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from dali_torch.batch.columns import describe, map_columns, require_equal
from dali_torch.batch.deferred import Target
from dali_torch.batch.features import Items
from dali_torch.errors import RowError

Transform = Callable[[Any], Any]


class Allocate(Protocol):
    def __call__(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> Tensor:
        """Uninitialised memory for `rows` samples of a column. If `sparse`, little of it will be written."""


def private(rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((rows, *shape), dtype=dtype, memory_format=layout)


class TransformFailed(RowError):
    """A user's transform raised this exception's cause."""


def call(transforms: Sequence[Transform], sample: Any, row: int) -> Any:
    try:
        for transform in transforms:
            sample = transform(sample)
    except Exception as error:
        raise TransformFailed(row) from error
    return sample


def stack(samples: Sequence[Any], target: Target, allocate: Allocate) -> Any:
    """The column of whatever a user's transform returned, as torch would collate it. Pictures become uint8 tensors."""
    if not target.stacked:
        pictures = not target.plain and isinstance(samples[0], PIL.Image.Image)
        return Items(map(_tensor, samples) if pictures else samples)

    def column(*values: Any) -> Any:
        if isinstance(values[0], (bool, int, float, np.number)):
            return torch.utils.data.default_collate(list(values))
        if not isinstance(values[0], (Tensor, np.ndarray, PIL.Image.Image)):
            return Items(values)
        tensors = list(map(_tensor, values))
        require_equal([describe(tensor.shape, tensor.dtype) for tensor in tensors])
        return _stacked(tensors, allocate, target.channels_last and tensors[0].ndim == 3)

    return map_columns(column, *samples)


def _stacked(tensors: list[Tensor], allocate: Allocate, channels_last: bool) -> Tensor:
    out = allocate(len(tensors), tuple(tensors[0].shape), tensors[0].dtype, channels_last)
    for row, tensor in zip(out, tensors, strict=True):
        row.copy_(tensor.detach())
    return out


def _tensor(value: Tensor | np.ndarray | PIL.Image.Image) -> Tensor:
    if isinstance(value, Tensor):
        return value.as_subclass(Tensor)
    tensor = torch.from_numpy(np.array(value))
    return tensor if isinstance(value, np.ndarray) else tensor.view(value.height, value.width, -1).permute(2, 0, 1)
