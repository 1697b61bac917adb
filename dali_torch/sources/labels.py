"""Copies of users' lists of paths and labels, made again only when those have changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import xxhash

from dali_torch.batch.deferred import Transform, Values
from dali_torch.native.jit import I64

T = TypeVar("T")
_GLANCE = 2048
IMMUTABLE = {int, float, bool, str, bytes, type(None), np.int64, np.int32, np.uint8, np.float32, np.float64, np.str_}


def as_rows(values: Any) -> Any:
    """Indexed by position, which a pandas column is not."""
    return values.to_numpy() if hasattr(values, "to_numpy") else values


def _as_list(values: Sequence[Any]) -> list[Any]:
    return values if isinstance(values, list) else list(values)


class Memo(Generic[T]):
    """What was last made of a list, for as long as that holds the same values."""

    def __init__(self) -> None:
        self._held: tuple[list[Any], T] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, values: Sequence[Any], make: Callable[[list[Any]], T], glance: bool = False) -> T:
        """With `glance`, a long list of unchanged length is only compared at some thousand places."""
        if (held := self._held) and len(held[0]) == len(values):
            step = slice(None, None, max(len(values) // _GLANCE, 1))
            with suppress(RuntimeError, ValueError):  # Tensors and arrays do not say whether they are equal.
                # Equality alone would miss labels that have become floats or booleans.
                if all(map(operator.is_, held[0][step], values[step])) and (glance or held[0] == _as_list(values)):
                    return held[1]
        copy = list(values)
        made = make(copy)
        self._held = None if list in set(map(type, copy)) else (copy, made)  # Rows that are lists can change in place.
        return made


class Labels:
    """A row for each sample. Users replace integers with soft labels, names and more."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    @staticmethod
    def copied(rows: Any) -> Labels:
        if isinstance(rows, torch.Tensor):
            return Labels(rows.detach().cpu().clone())
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
            return Labels(np.array(rows, order="C"))
        rows = rows.tolist() if isinstance(rows, np.ndarray) else list(rows)
        return Labels(np.array(rows, np.int64) if set(map(type, rows)) <= {int, np.int64} else rows)

    @cached_property
    def mutable(self) -> bool:
        """Whether its rows are objects that the user could change in place."""
        return isinstance(self.rows, list) and not set(map(type, self.rows)) <= IMMUTABLE

    @cached_property
    def key(self) -> object:
        if isinstance(self.rows, list):
            return id(self)
        data = self.rows.contiguous().view(torch.uint8).numpy() if torch.is_tensor(self.rows) else self.rows
        return self.rows.dtype, self.rows.shape, xxhash.xxh3_128_digest(data.reshape(-1).data)

    def column(self, ids: I64, transform: Transform | None) -> Any:
        rows = self.rows
        if isinstance(rows, torch.Tensor) and transform is None:
            return rows[torch.from_numpy(ids)]
        numeric = isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"
        return Values(rows[ids] if numeric else [rows[sample] for sample in ids.tolist()], transform)


def labels_of(targets: Any, memo: Memo[Labels], frozen: bool) -> Labels:
    rows = as_rows(targets)
    if not frozen:
        return Labels(rows)
    return Labels.copied(rows) if isinstance(rows, (np.ndarray, torch.Tensor)) else memo.get(rows, Labels.copied)
