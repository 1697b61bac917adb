"""Batches as nests of columns: joining them, and taking rows from them.

A column has one row a sample: a tensor, an array, a `Ragged` or `Items`. Any other leaf holds for the whole batch.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from dali_torch.errors import RowError
from dali_torch.native.jit import I64


class Items(list[Any]):
    """A column of Python objects, one a sample. Pytrees take it for a leaf, where they would walk a plain list."""


class Ragged(NamedTuple):
    """Rows of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        values: All rows, joined. For a sequence whose steps differ in length too, a `Ragged` with one row a step.
        offsets: Where each row begins, and where the last one ends.

    Example:
        >>> dt.Ragged(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 2, 3])).to_padded().tolist()
        [[1, 2], [0, 0], [3, 0]]
    """

    values: torch.Tensor | Ragged
    offsets: torch.Tensor

    @property
    def lengths(self) -> torch.Tensor:
        """The length of each row."""
        return self.offsets.diff()

    def to_padded(self, fill: float = 0, length: int | None = None) -> torch.Tensor:
        """The rows as `[B, length, ...]`, truncated or padded.

        By default `length` is the longest row's, and finding that synchronises with the GPU.
        """
        values = self.values.to_padded(fill) if isinstance(self.values, Ragged) else self.values
        if length is None:
            length = int(self.lengths.max()) if len(self.offsets) > 1 else 0
        index = self.offsets[:-1, None] + torch.arange(length, device=self.offsets.device)
        filled = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])
        return filled[torch.where(index < self.offsets[1:, None], index, len(values))]


class Mismatch(RowError):
    """Samples that cannot be in one batch. `row` is the first of the things compared to differ from the others."""

    def __init__(self, row: int, first: object, other: object) -> None:
        super().__init__(row, str(first), str(other))

    def __str__(self) -> str:
        return (
            f"it gives {self.args[2]}, but another sample of its batch gives {self.args[1]}. Samples of unequal size"
            " cannot be stacked: resize or crop pictures to one size in the transform, or pass a collate_fn,"
            " such as dt.as_lists or dt.padded(). A feature whose length varies must be ragged, and the datasets of a"
            " Mix need features of the same shapes."
        )


def require_equal(forms: Sequence[object]) -> None:
    for part, form in enumerate(forms):
        if form != forms[0]:
            raise Mismatch(part, forms[0], form)


def _is_nest(value: object) -> bool:
    return isinstance(value, (dict, tuple, list)) and not isinstance(value, (Items, Ragged))


def _outline(value: Any) -> str:
    if not _is_nest(value):
        return "one value"
    if isinstance(value, dict):
        return f"a dict of {sorted(map(str, value))}"
    return f"a {type(value).__name__ if hasattr(value, '_make') else 'sequence'} of {len(value)}"


def map_columns(function: Callable[..., Any], *nests: Any, stop: type | tuple[type, ...] = ()) -> Any:
    """A nest like the first, holding `function` of the leaves that all have at each place. `stop` types are leaves."""
    first = nests[0]
    if len(nests) > 1:
        require_equal([_outline(nest) for nest in nests])
    if not _is_nest(first) or isinstance(first, stop):
        return function(*nests)
    if isinstance(first, dict):
        return _like(first, [map_columns(function, *(nest[key] for nest in nests), stop=stop) for key in first])
    return _like(first, [map_columns(function, *parts, stop=stop) for parts in zip(*nests, strict=True)])


def _like(nest: Any, values: Sequence[Any]) -> Any:
    """A nest with other values. Users' subclasses keep their type and attributes."""
    if isinstance(nest, tuple):
        if hasattr(nest, "_make"):
            return nest._make(values)
        return nest if all(map(operator.is_, nest, values)) else tuple(values)
    clone = copy.copy(nest)
    for key, value in zip(nest if isinstance(nest, dict) else range(len(nest)), values, strict=True):
        clone[key] = value
    return clone


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')} of size {tuple(shape)}"


def concatenate(*parts: Any) -> Any:
    """One column from several."""
    first = parts[0]
    if len(parts) == 1:
        return first
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]  # Numbers of two types are promoted.
    require_equal(
        ["a number" if part.ndim == 1 else describe(part.shape[1:], part.dtype) for part in parts]
        if len(tensors) == len(parts)
        else [type(part).__name__ for part in parts]
    )
    if tensors:
        return torch.cat(tensors)
    if isinstance(first, Ragged):
        ends = torch.cat([first.offsets[:1], *(part.lengths for part in parts)]).cumsum(0)
        # A part without values may not know their shape.
        numbers = [number for number, part in enumerate(parts) if part.offsets[-1]] or [0]
        try:
            return Ragged(concatenate(*(parts[number].values for number in numbers)), ends)
        except Mismatch as mismatch:
            mismatch.row = numbers[mismatch.row]
            raise
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    return Items(chain(*parts)) if isinstance(first, Items) else first


def take(column: Any, rows: I64) -> Any:
    """Some rows of a column on the host."""
    if isinstance(column, Ragged):
        offsets = column.offsets.numpy()
        lengths = offsets[rows + 1] - offsets[rows]
        ends = np.concatenate([[0], lengths.cumsum()])
        values = take(column.values, np.repeat(offsets[rows] - ends[:-1], lengths) + np.arange(ends[-1]))
        return Ragged(values, torch.from_numpy(ends))
    if isinstance(column, Items):
        return Items(column[row] for row in rows)
    if isinstance(column, torch.Tensor):
        return column.index_select(0, torch.from_numpy(rows))
    return column[rows] if isinstance(column, np.ndarray) else column


def _split(column: Any, bounds: list[int]) -> Sequence[Any]:
    if isinstance(column, torch.Tensor):
        # Unlike `split`, this lets autograd treat each part as a tensor of its own, which may be changed in place.
        return column.unsafe_split_with_sizes([stop - start for start, stop in pairwise(bounds)])
    if isinstance(column, Ragged):
        ends = column.offsets[bounds].tolist()
        parts = zip(_split(column.values, ends), pairwise(bounds), ends, strict=False)
        return [Ragged(values, column.offsets[start : stop + 1] - base) for values, (start, stop), base in parts]
    if isinstance(column, (Items, np.ndarray)):
        kind = Items if isinstance(column, Items) else np.asarray
        return [kind(column[start:stop]) for start, stop in pairwise(bounds)]
    return [column] * (len(bounds) - 1)


def _transpose(nest: Any, parts_of: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    if not _is_nest(nest):
        return parts_of(nest)
    rows = zip(
        *(_transpose(part, parts_of) for part in (nest.values() if isinstance(nest, dict) else nest)), strict=True
    )
    if type(nest) is dict:  # The usual nests skip `_like`, which would show in the cost of a small batch.
        return [dict(zip(nest, row, strict=True)) for row in rows]
    return list(rows) if type(nest) is tuple else [_like(nest, row) for row in rows]


def split(batch: Any, bounds: list[int]) -> Sequence[Any]:
    """A batch cut at `bounds`, which run from 0 to its length."""
    return [batch] if len(bounds) == 2 else _transpose(batch, lambda column: _split(column, bounds))


def _rows(column: Any) -> Sequence[Any]:
    if isinstance(column, Ragged):
        return _split(column.values, column.offsets.tolist())
    return column.unbind() if isinstance(column, torch.Tensor) else column


def samples(batch: Any) -> list[Any]:
    """The samples of a batch on the host, each with the batch's structure."""
    return list(_transpose(batch, _rows))
