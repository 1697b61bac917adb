"""Running users' code on one sample at a time, and stacking what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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


class _Rows:
    """A column of tensors that is being filled. Its rows are cut all at once, which is quicker than indexing each."""

    def __init__(self, column: Tensor) -> None:
        self.column, self._rows, self._shape, self._dtype = column, column.unbind(), column.shape[1:], column.dtype

    def write(self, row: int, value: Any) -> None:
        if not isinstance(value, (Tensor, np.ndarray, PIL.Image.Image)):
            raise Mismatch(row, describe(self._shape, self._dtype), f"a {type(value).__name__}")
        tensor = as_tensor(value)
        if tensor.shape != self._shape or tensor.dtype != self._dtype:
            raise Mismatch(row, describe(self._shape, self._dtype), describe(tensor.shape, tensor.dtype))
        self._rows[row].copy_(tensor.detach() if tensor.requires_grad else tensor)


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
            _write(self._columns, self._row, sample)
        except Mismatch as mismatch:
            raise Mismatch(self._row, *mismatch.args[1:]) from None
        self._row += 1

    def result(self) -> Any:
        return map_columns(_finished, self._columns)

    def _begin(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return map_columns(self._begin, dict(value))
        if not isinstance(value, (Tensor, np.ndarray, PIL.Image.Image)):
            return _Numbers() if isinstance(value, (bool, int, float, np.number, np.bool_)) else Items()
        first = as_tensor(value)
        memory = self._allocate if first.nbytes >= _LARGE_ROW else private
        return _Rows(memory(self._rows, tuple(first.shape), first.dtype, self._channels_last and first.ndim == 3))


def _finished(column: _Rows | Items) -> Any:
    if isinstance(column, _Rows):
        return column.column
    return default_collate(list(column)) if type(column) is _Numbers else column


def _write(columns: Any, row: int, sample: Any) -> None:
    if isinstance(columns, _Rows):
        return columns.write(row, sample)
    if isinstance(columns, Items):
        return columns.append(sample)
    keys = columns.keys() if isinstance(columns, dict) else range(len(columns))
    if keys != (
        range(len(sample)) if isinstance(sample, (tuple, list)) else isinstance(sample, Mapping) and sample.keys()
    ):
        map_columns(lambda *_: None, columns, sample)  # It raises, and says how they differ.
    for key in keys:
        _write(columns[key], row, sample[key])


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
