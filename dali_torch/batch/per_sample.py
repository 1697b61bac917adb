"""Running users' code on one sample at a time, and stacking what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dali_torch.batch.columns import Items, Mismatch, describe, map_columns
from dali_torch.batch.deferred import Transform
from dali_torch.batch.memory import Allocate, private
from dali_torch.errors import BadRow, RowError

_LARGE_ROW = 512  # Bytes. Smaller ones are labels, which loops keep, and which would then tie up a batch's memory.


class TransformFailed(RowError):
    """A user's transform raised this exception's cause."""


def takes_keywords(transform: Any) -> bool:
    """Whether it is called as albumentations' transforms are."""
    return getattr(type(transform).__call__, "__module__", "").startswith("albumentations.")


def apply(transform: Any, sample: Any) -> Any:
    if takes_keywords(transform):
        return transform(image=sample if isinstance(sample, np.ndarray) else np.array(sample))["image"]
    return transform(sample)


def call(transforms: Sequence[Transform], sample: Any, row: int) -> Any:
    try:
        for transform in transforms:
            sample = apply(transform, sample)
    except BadRow as bad:  # From our own wrapper around a user's function that reads a file.
        raise BadRow(row, bad.cause) from None
    except Exception as error:
        raise TransformFailed(row) from error
    return sample


class _Numbers(Items):
    pass


class Stack:
    """Collates samples as torch would, each as soon as it is made, so that only one need be in memory of its own.

    Pictures become uint8 tensors.
    """

    def __init__(self, rows: int, allocate: Allocate, channels_last: bool) -> None:
        self._rows, self._allocate, self._channels_last = rows, allocate, channels_last
        self._row, self._columns = 0, None

    def add(self, sample: Any) -> None:
        if not self._row:
            self._columns = map_columns(self._begin, sample)
        try:
            _walk(self._write, self._columns, sample)
        except Mismatch as mismatch:
            raise Mismatch(self._row, *mismatch.args[1:]) from None
        self._row += 1

    def result(self) -> Any:
        return map_columns(lambda own: default_collate(list(own)) if type(own) is _Numbers else own, self._columns)

    def _begin(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return map_columns(self._begin, dict(value))
        if not isinstance(value, (Tensor, np.ndarray, PIL.Image.Image)):
            return _Numbers() if isinstance(value, (bool, int, float, np.number, np.bool_)) else Items()
        first = as_tensor(value)
        memory = self._allocate if first.nbytes >= _LARGE_ROW else private
        return memory(self._rows, tuple(first.shape), first.dtype, self._channels_last and first.ndim == 3)

    def _write(self, column: Any, value: Any) -> None:
        if isinstance(column, Items):
            return column.append(value)
        if not isinstance(value, (Tensor, np.ndarray, PIL.Image.Image)):
            raise Mismatch(self._row, describe(column.shape[1:], column.dtype), f"a {type(value).__name__}")
        tensor = as_tensor(value)
        if tensor.shape != column.shape[1:] or tensor.dtype != column.dtype:
            raise Mismatch(self._row, describe(column.shape[1:], column.dtype), describe(tensor.shape, tensor.dtype))
        column[self._row] = tensor.detach()


def _walk(write: Callable[[Any, Any], None], columns: Any, sample: Any) -> None:
    if isinstance(columns, (Tensor, Items)):
        return write(columns, sample)
    keys = columns.keys() if isinstance(columns, dict) else range(len(columns))
    if keys != (
        sample.keys() if isinstance(sample, Mapping) else isinstance(sample, (tuple, list)) and range(len(sample))
    ):
        map_columns(write, columns, sample)  # It raises, and says how they differ.
    for key in keys:
        _walk(write, columns[key], sample[key])


def stack(samples: Sequence[Any], allocate: Allocate, channels_last: bool) -> Any:
    """The column of whatever a user's transform returned."""
    stacked = Stack(len(samples), allocate, channels_last)
    for sample in samples:
        stacked.add(sample)
    return stacked.result()


def as_tensor(value: Tensor | np.ndarray | PIL.Image.Image) -> Tensor:
    if isinstance(value, Tensor):
        return value if type(value) is Tensor else value.as_subclass(Tensor)
    tensor = torch.from_numpy(np.array(value))
    return tensor if isinstance(value, np.ndarray) else tensor.view(value.height, value.width, -1).permute(2, 0, 1)
