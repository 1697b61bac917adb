"""Running users' code on one sample at a time, and stacking what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, describe, map_columns, require_equal
from dali_torch.batch.deferred import Transform
from dali_torch.batch.memory import Allocate
from dali_torch.errors import BadRow, RowError


class TransformFailed(RowError):
    """A user's transform raised this exception's cause."""


def call(transforms: Sequence[Transform], sample: Any, row: int) -> Any:
    try:
        for transform in transforms:
            sample = transform(sample)
    except BadRow as bad:  # From our own wrapper around a user's function that reads a file.
        raise BadRow(row, bad.cause) from None
    except Exception as error:
        raise TransformFailed(row) from error
    return sample


def stack(samples: Sequence[Any], allocate: Allocate, channels_last: bool) -> Any:
    """The column of whatever a user's transform returned, as torch would collate it. Pictures become uint8 tensors."""

    def column(*values: Any) -> Any:
        if isinstance(values[0], (bool, int, float, np.number, np.bool_)):
            return torch.utils.data.default_collate(list(values))
        if isinstance(values[0], Mapping):
            return map_columns(column, *map(dict, values))
        if not isinstance(values[0], (Tensor, np.ndarray, PIL.Image.Image)):
            return Items(values)
        tensors = list(map(as_tensor, values))
        require_equal([describe(tensor.shape, tensor.dtype) for tensor in tensors])
        out = allocate(len(tensors), tuple(tensors[0].shape), tensors[0].dtype, channels_last and tensors[0].ndim == 3)
        for row, tensor in zip(out, tensors, strict=True):
            row.copy_(tensor.detach())
        return out

    return map_columns(column, *samples)


def as_tensor(value: Tensor | np.ndarray | PIL.Image.Image) -> Tensor:
    if isinstance(value, Tensor):
        return value.as_subclass(Tensor)
    tensor = torch.from_numpy(np.array(value))
    return tensor if isinstance(value, np.ndarray) else tensor.view(value.height, value.width, -1).permute(2, 0, 1)
