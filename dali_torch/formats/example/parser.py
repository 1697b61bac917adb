"""Batches of Examples and SequenceExamples, parsed into columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_torch.batch.features import (
    Blob,
    Bytes,
    Feature,
    Float32,
    Int64,
    Items,
    Keyed,
    Ragged,
    Raw,
    Record,
    Shape,
    ValueList,
    value_count,
)
from dali_torch.batch.memory import Recycled
from dali_torch.errors import BadRow
from dali_torch.formats.example import kernels
from dali_torch.formats.example.explain import NOT_AN_EXAMPLE, explain
from dali_torch.formats.strings import Copier
from dali_torch.native.jit import I64, U8

_NONE = np.empty(0, np.int64)
_NO_KEYS = kernels.key_table([])
_ALIGNMENT = 64
_CARRIERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}  # NumPy lacks some torch dtypes.


@dataclass(frozen=True)
class _Column:
    """A feature as the kernel sees it."""

    feature: Keyed
    key: int  # Its number in the key table.
    kind: int
    width: int
    shape: Shape
    count: int

    @classmethod
    def of(cls, feature: Keyed, key: int) -> _Column:
        if isinstance(feature, Raw):
            size = value_count(feature.shape) * feature.dtype.itemsize
            return cls(feature, key, kernels.BYTES_LIST, 1, feature.shape, size)
        if not isinstance(feature, ValueList):  # Without its transform, which need not be picklable.
            return cls(Blob(feature.key), key, kernels.BYTES_LIST, kernels.SPAN_WIDTH, (), 1)
        numbers = {Int64: (kernels.INT64_LIST, 8), Float32: (kernels.FLOAT_LIST, 4)}
        kind, width = numbers.get(type(feature), (kernels.BYTES_LIST, kernels.SPAN_WIDTH))
        return cls(feature, key, kind, width, feature.shape, value_count(feature.shape))

    def default(self) -> bytes:
        """What the kernel writes for a missing value. A string's default is an empty span with a negative start."""
        default = getattr(self.feature, "default", None)
        if default is None:
            return b""
        if isinstance(self.feature, Bytes):
            return np.array([(~number, 0) for number in range(self.count)], np.int64).tobytes()
        return np.full(self.count, default, self.dtype).tobytes()

    @property
    def dtype(self) -> Any:
        if isinstance(self.feature, Raw):
            return _CARRIERS[self.feature.dtype.itemsize]
        return np.float32 if self.kind == kernels.FLOAT_LIST else np.int64

    @property
    def item_shape(self) -> tuple[int, ...]:
        return tuple(extent for extent in self.shape if extent is not None)

    def wrap(self, buffer: U8, data: U8, copy: Copier) -> Any:
        """The kernel's output as a tensor or a list, with one item a row, or a variable row's item."""
        values = data.view(self.dtype)
        if self.width != kernels.SPAN_WIDTH:
            tensor = torch.from_numpy(values.reshape(-1, *self.item_shape))
            return tensor.view(self.feature.dtype) if isinstance(self.feature, Raw) else tensor
        starts, stops = values[0::2], values[1::2]
        items: list[Any]
        if isinstance(self.feature, Bytes):
            items = copy(buffer, starts, stops)
        else:
            items = [buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        if (default := getattr(self.feature, "default", None)) is not None:
            for at in np.flatnonzero(starts < 0).tolist():
                items[at] = default if isinstance(default, bytes) else default[at % self.count]
        for extent in reversed(self.item_shape):
            items = [items[at : at + extent] for at in range(0, len(items), extent)]
        return Items(items)


def _split(values: Any, offsets: I64) -> Items | Ragged:
    if isinstance(values, Items):
        return Items([values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())])
    return Ragged(values, torch.from_numpy(offsets))


class _Refused(Exception):
    def __init__(self, row: int, feature: Keyed | None) -> None:
        self.row, self.feature = row, feature


class _Decoder:
    """Columns that are decoded together: in one call, and one more if any has variable length."""

    def __init__(self, columns: Sequence[_Column], wrapper: int) -> None:
        def layout(number: int) -> tuple[bool, str]:
            column = columns[number]
            alone = number if column.kind == kernels.BYTES_LIST else -1
            return None in column.shape, str((column.kind, column.shape, alone))

        # Columns of one layout lie side by side, so that one reshape serves them all. Variable ones come last.
        order = sorted(range(len(columns)), key=layout)
        self._columns = [columns[number] for number in order]
        self._places = np.argsort(order).tolist()
        self._fixed = sum(None not in column.shape for column in columns)
        runs = (len(list(run)) for _, run in itertools.groupby(order[: self._fixed], layout))
        self._runs = list(itertools.pairwise([0, *itertools.accumulate(runs)]))
        self._wrapper, self._memory, self.copy = wrapper, Recycled(), Copier()

        plan, defaults = [], bytearray()
        for column in self._columns:
            action = kernels.MEASURE if None in column.shape else kernels.FIXED
            default, offset = column.default(), getattr(column.feature, "offset", 0)
            plan.append(
                (column.key, column.kind, column.width, action, column.count, len(defaults) if default else -1, offset)
            )
            defaults += default
        self._defaults = np.array(defaults, np.uint8)
        self._plan = np.array(plan, np.int64).reshape(-1, 7)
        self._fill_plan = self._plan[self._fixed :].copy()
        self._fill_plan[:, kernels.ACTION] = kernels.FILL
        self._item_sizes = self._plan[:, kernels.COUNT] * self._plan[:, kernels.WIDTH]
        self._row_sizes = np.where(self._plan[:, kernels.ACTION] == kernels.FIXED, self._item_sizes, 8)

    @property
    def variable(self) -> bool:
        return self._fixed < len(self._columns)

    def read(self, buffer: U8, spans: I64, rows: int, search: tuple[Any, ...] | None = None) -> list[Any]:
        """One result a column. `search` holds the kernel's arguments for finding the spans, unless they are known."""
        out, bounds = self._run(buffer, spans, search, self._plan, self._row_sizes * rows)
        results: list[Any] = []
        for first, last in self._runs:
            column, size = self._columns[first], rows * int(self._row_sizes[first])
            if column.kind == kernels.BYTES_LIST:
                results.append(column.wrap(buffer, out[bounds[first] :][:size], self.copy))
            else:
                run = _side_by_side(out, bounds, first, last, size).view(column.dtype)
                results += map(torch.from_numpy, run.reshape(last - first, rows, *column.item_shape))
        if self.variable:
            lengths = _side_by_side(out, bounds, self._fixed, len(self._columns), 8 * rows).view(np.int64)
            offsets = np.zeros((len(lengths), rows + 1), np.int64)
            np.cumsum(lengths, axis=1, out=offsets[:, 1:])
            sizes = offsets[:, -1] * self._item_sizes[self._fixed :]
            out, bounds = self._run(buffer, spans, None, self._fill_plan, sizes)
            for number, column in enumerate(self._columns[self._fixed :]):
                values = column.wrap(buffer, out[bounds[number] :][: sizes[number]], self.copy)
                results.append(_split(values, offsets[number]))
        return [results[place] for place in self._places]

    def _run(self, buffer: U8, spans: I64, search: tuple[Any, ...] | None, plan: I64, sizes: I64) -> tuple[U8, I64]:
        bounds = np.zeros(len(sizes) + 1, np.int64)
        np.add.accumulate((sizes + _ALIGNMENT - 1) & -_ALIGNMENT, out=bounds[1:])
        out = self._memory.take(int(bounds[-1]))
        starts, lengths, lists, keys = search or (_NONE, _NONE, False, _NO_KEYS)
        row, column = kernels.decode(
            buffer,
            starts,
            lengths,
            lists,
            keys.slots,
            keys.words,
            spans,
            self._wrapper,
            plan,
            self._defaults,
            out,
            bounds,
        )
        if row >= 0:  # Either plan ends with the last column.
            raise _Refused(row, self._columns[column - len(plan)].feature if column >= 0 else None)
        return out, bounds


def _side_by_side(out: U8, bounds: I64, first: int, last: int, size: int) -> U8:
    """Columns of one size as the rows of an array."""
    return out[bounds[first] : bounds[last]].reshape(last - first, -1)[:, :size]


class _Sequence:
    """A feature list, whose steps are decoded as if they were the rows of a batch."""

    def __init__(self, feature: ValueList, key: int) -> None:
        self._feature, self._key = feature, key
        self._required = feature.default is None and None not in feature.shape
        self._decoder = _Decoder([_Column.of(feature, 0)], kernels.STEP)

    def read(self, buffer: U8, spans: I64) -> Items | Ragged:
        offsets = np.empty(len(spans) + 1, np.int64)
        row = kernels.list_steps(buffer, spans, self._key, self._required, offsets, np.empty((0, 1, 2), np.int64))
        if row >= 0:
            raise _Refused(row, self._feature)
        steps = np.empty((offsets[-1], 1, 2), np.int64)
        kernels.list_steps(buffer, spans, self._key, self._required, offsets, steps)
        try:
            return _split(self._decoder.read(buffer, steps, len(steps))[0], offsets)
        except _Refused as refused:
            raise _Refused(int(np.searchsorted(offsets, refused.row, "right")) - 1, self._feature) from None


class Parser:
    """Turns payloads into one column a feature. It can be pickled, and called from several threads at once.

    Fixed shapes give a tensor `[B, *shape]`; variable lengths and sequences a `Ragged`; `Bytes` and `Record` give
    `Items` of bytes; and `Blob` gives `Items` of views into the buffer, still encoded.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        keys: dict[tuple[int, bytes], int] = {}
        columns: dict[int, _Column] = {}
        self._sequences: dict[int, _Sequence] = {}
        self._records = [place for place, feature in enumerate(features) if isinstance(feature, Record)]
        for place, feature in enumerate(features):
            if not isinstance(feature, Keyed):
                continue
            name = feature.key.encode(errors="surrogateescape")
            if isinstance(feature, ValueList) and feature.sequence:
                self._sequences[place] = _Sequence(feature, keys.setdefault((kernels.LISTS, name), len(keys)))
            else:
                columns[place] = _Column.of(feature, keys.setdefault((kernels.CONTEXT, name), len(keys)))
        self._key_count, self._keys = len(keys), kernels.key_table(list(keys))
        self._decoder = _Decoder(list(columns.values()), kernels.VALUE)
        self._places = np.argsort([*columns, *self._sequences, *self._records]).tolist()

    def parse(self, buffer: U8, starts: I64, sizes: I64) -> list[Any]:
        """The columns of the payloads at `buffer[starts[i]:starts[i] + sizes[i]]`. Raises `BadRow` for a bad one."""
        if len(starts) != len(sizes):
            raise ValueError(f"There are {len(starts)} starts but {len(sizes)} sizes.")
        starts, sizes = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(sizes, np.int64)
        try:
            results = self._keyed(buffer, starts, sizes) if self._key_count else []
        except _Refused as refused:
            row, feature = refused.row, refused.feature
            payload = buffer[starts[row] :][: sizes[row]].tobytes()
            raise BadRow(row, explain(payload, feature) if feature else NOT_AN_EXAMPLE) from None
        results += [Items(self._decoder.copy(buffer, starts, starts + sizes)) for _ in self._records]
        return [results[place] for place in self._places]

    def _keyed(self, buffer: U8, starts: I64, sizes: I64) -> list[Any]:
        if len(buffer) < 8:  # The kernels load whole words.
            buffer = np.pad(buffer, (0, 8))
        rows = len(starts)
        kept = rows if self._sequences or self._decoder.variable else min(rows, kernels.TILE)
        spans = np.empty((kept, self._key_count, 2), np.int64)
        results = self._decoder.read(buffer, spans, rows, (starts, sizes, bool(self._sequences), self._keys))
        return results + [sequence.read(buffer, spans) for sequence in self._sequences.values()]
