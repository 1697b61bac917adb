"""A feature's column from the values of some rows, for formats that store plain numbers and strings."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dali_torch.batch.columns import Items, Ragged
from dali_torch.batch.features import Bytes, Int64, Raw, ValueList, value_count
from dali_torch.errors import BadRow
from dali_torch.native.jit import I64, U8

ABSENT = -1  # In place of a row's count of values.


def strings(feature: ValueList, buffer: U8, starts: I64, sizes: I64) -> list[Any]:
    """Copies for `Bytes`, and views for `Blob`."""
    spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    if not isinstance(feature, Bytes):
        return [buffer[start:stop] for start, stop in spans]
    view = buffer.data
    return [view[start:stop].tobytes() for start, stop in spans]


def column(feature: ValueList | Raw, values: Any, counts: I64, absence: Callable[[int], str]) -> Any:
    """Row `i` has the next `counts[i]` of `values`: a list of strings, an array of numbers, or for `Raw` of bytes.

    `absence` says what a row lacks. Raises `BadRow` for one that does not fit the feature's shape.
    """
    absent, variable = counts == ABSENT, None in feature.shape
    default, counts = getattr(feature, "default", None), np.maximum(counts, 0)
    item = tuple(extent for extent in feature.shape if extent is not None)
    width = value_count(item) * (feature.dtype.itemsize if isinstance(feature, Raw) else 1)
    wrong = counts % width != 0 if variable else (counts != width) & ~(absent & (default is not None))
    if wrong.any():
        row = int(wrong.argmax())
        raise BadRow(row, absence(row) if absent[row] else _misfit(feature, int(counts[row]), width))
    if isinstance(feature, Int64) and feature.offset:
        values = values + feature.offset
    if not variable and absent.any():
        values = _with_defaults(values, absent, default if isinstance(default, tuple) else (default,) * width)
    if isinstance(values, list):
        for extent in reversed(item):
            values = [values[at : at + extent] for at in range(0, len(values), extent)]
        items: Any = Items(values)
    elif isinstance(feature, Raw):
        data = torch.from_numpy(values).view(feature.dtype) if len(values) else torch.empty(0, dtype=feature.dtype)
        items = data.view(-1, *item)
    else:
        items = torch.from_numpy(values.reshape(-1, *item))
    return in_rows(items, counts // width) if variable else items


def in_rows(items: Any, counts: I64) -> Items | Ragged:
    offsets = np.concatenate([[0], counts.cumsum()])
    if isinstance(items, Items):
        return Items([items[start:stop] for start, stop in pairwise(offsets.tolist())])
    return Ragged(items, torch.from_numpy(offsets))


def _with_defaults(values: Any, absent: np.ndarray, default: tuple[Any, ...]) -> Any:
    if isinstance(values, list):
        present = iter(values)
        return [each if lacks else next(present) for lacks in absent.tolist() for each in default]
    filled = np.empty((len(absent), len(default)), values.dtype)
    filled[absent], filled[~absent] = default, values.reshape(-1, len(default))
    return filled


def _misfit(feature: ValueList | Raw, count: int, width: int) -> str:
    unit, variable = "bytes" if isinstance(feature, Raw) else "values", None in feature.shape
    advice = "Correct the shape." if variable else "Correct the shape, or use shape=(None,) if the length varies."
    needs = f"{'a multiple of ' * variable}{width}"
    return f"{feature.key!r} holds {count} {unit}, but shape={feature.shape} needs {needs}. {advice}"
