"""Arrow's columns as rows of bytes that can be moved one by one, and those rows as features' columns.

A row is a series of strings, each after its size as an int32, or a negative code in its place. A column takes one
string for its values. Lists of strings take one more for their sizes, and lists of lists one for the inner lengths.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dali_torch.batch.features import Blob, Bytes, Float32, Int64, Raw, ValueList, value_count
from dali_torch.errors import BadRow
from dali_torch.formats import values
from dali_torch.formats.parquet.schema import STRINGS, Leaf
from dali_torch.formats.values import ABSENT
from dali_torch.native.jit import I64, U8, kernel, load_le32
from dali_torch.storage.readahead import copy_ranges

_HOLE, _TOO_LARGE, _TOO_LONG = -2, -3, -4
PREFIX = 4
_FAULTS = {
    _HOLE: "has a null inside its list. Float32 reads that as NaN, and with a fixed shape a single default= fills it",
    _TOO_LARGE: "holds an integer that does not fit the feature's type. Read it with Raw and the column's own type",
    _TOO_LONG: "holds over 2 GiB. Store less in one row",
}


@dataclass(frozen=True)
class Strings:
    """Row `i` has `sizes[i]` bytes from `starts[i]` of `data`."""

    data: U8
    starts: I64
    sizes: I64


@dataclass(frozen=True)
class Column:
    feature: ValueList | Raw
    leaf: Leaf

    @property
    def numeric(self) -> bool:
        if isinstance(self.feature, Raw):
            return self.leaf.kind not in (*STRINGS, "nulls")
        return isinstance(self.feature, Int64 | Float32)

    @property
    def width(self) -> int:
        """The bytes of one value in a row, apart from a string's own."""
        number = self.feature.dtype.itemsize if isinstance(self.feature, Raw) else 4 if self._floats else 8
        return (number if self.numeric else 8 * bool(self.leaf.lengths)) + 8 * (len(self.leaf.lengths) > 1)

    @property
    def overhead(self) -> int:
        """The bytes of a row that has no value."""
        return PREFIX * (1 + (len(self.leaf.lengths) > 1) + (bool(self.leaf.lengths) and not self.numeric))

    @property
    def _floats(self) -> bool:
        return self.feature.dtype.is_floating_point if isinstance(self.feature, Raw) else type(self.feature) is Float32

    @property
    def _keeps_nulls(self) -> bool:
        """Whether a null inside a list comes as None."""
        return bool(self.leaf.lengths) and isinstance(self.feature, Bytes) and self.feature.default is None

    def strings(self, batch: pa.RecordBatch) -> Iterator[Strings]:
        try:
            array, levels = _flattened(batch.column(self.leaf.names[0]), self.leaf.names[1:])
        except KeyError:  # This file lacks the column.
            nulls = _strings(b"", np.zeros(len(batch) + 1, np.int64), np.full(len(batch), ABSENT))
            yield from [nulls] * (self.overhead // PREFIX)
            return
        bounds = np.arange(len(array) + 1)
        for level in reversed(levels):
            inner, bounds = bounds, bounds[_bounds(level)]
        codes = np.minimum(levels[0], 0) if levels else np.zeros(len(array), np.int64)
        data, offsets, faults = self._values(array)
        for code, flags in faults:
            codes[np.diff(_bounds(flags)[bounds]) > 0] = code
        if len(levels) > 1:
            yield _strings(np.diff(inner), _bounds(levels[0]) * 8, codes)
        if levels and not self.numeric:
            sizes = np.diff(offsets)
            if array.null_count and self._keeps_nulls:
                sizes[array.is_null().to_numpy(zero_copy_only=False)] = ABSENT
            yield _strings(sizes, bounds * 8, codes)
        yield _strings(data, offsets[bounds], codes)

    def _values(self, array: Any) -> tuple[Any, I64, list[tuple[int, Any]]]:
        """All values, where each begins among their bytes, and for each code the values that earn a row it."""
        faults, in_list = [], bool(self.leaf.lengths)
        default: Any = getattr(self.feature, "default", None)
        filled = in_list and default is not None and not isinstance(default, tuple)
        nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
        if nulls is not None and not (filled or self._keeps_nulls or (in_list and self.numeric and self._floats)):
            faults.append((_HOLE if in_list else ABSENT, nulls))
        if not self.numeric:
            array = array.cast(pa.large_binary())
            if in_list and nulls is not None:
                array = array.fill_null(default if filled else b"")
            _, offsets, data = array.buffers()
            return data or b"", np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset), faults
        if pa.types.is_temporal(array.type):
            array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
        elif pa.types.is_boolean(array.type) or pa.types.is_null(array.type):
            array = array.cast(pa.int8())
        elif pa.types.is_decimal(array.type) or pa.types.is_float16(array.type):
            array = array.cast(pa.float64())
        stored = (array if nulls is None else array.fill_null(0)).to_numpy()
        with np.errstate(over="ignore"):
            if isinstance(self.feature, Raw):
                typed = torch.tensor(stored).to(self.feature.dtype)
                data = typed.view(torch.uint8).numpy() if len(typed) else np.empty(0, np.uint8)
                if not self._floats:
                    faults.append((_TOO_LARGE, typed.numpy() != stored))
                elif nulls is not None:
                    typed[torch.from_numpy(nulls)] = torch.nan
            else:
                data = stored.astype(np.float32 if self._floats else np.int64, copy=nulls is not None)
                if stored.dtype == np.uint64 and not self._floats:
                    faults.append((_TOO_LARGE, data < 0))
                if nulls is not None and in_list:
                    missing = np.nan if self._floats else 0
                    data[nulls] = default - getattr(self.feature, "offset", 0) if filled else missing
        return data, np.arange(len(array) + 1) * (data.nbytes // max(len(array), 1)), faults

    def unpack(self, buffer: U8, cursors: I64) -> Any:
        feature, nested = self.feature, len(self.leaf.lengths) > 1
        steps = _next(buffer, cursors) if nested else None
        lengths = _next(buffer, cursors) if self.leaf.lengths and not self.numeric else None
        found = _next(buffer, cursors)
        if len(found.sizes) and found.sizes.min() < ABSENT:
            row = int((found.sizes < ABSENT).argmax())
            raise BadRow(row, f"{feature.key!r} {_FAULTS[int(found.sizes[row])]}.")
        flat, counts = self._flat(found, lengths)
        outer, inner = (_counts(steps, 8), _joined(steps).view(np.int64)) if steps else (counts, None)
        if getattr(feature, "sequence", False):
            outer = np.maximum(outer, 0)
            try:
                each = np.ones(outer.sum(), np.int64) if inner is None else inner
                return values.in_rows(values.column(feature, flat, each, self._absence), outer)
            except BadRow as bad:
                raise BadRow(int(np.searchsorted(outer.cumsum(), bad.row, "right")), bad.cause) from None
        if inner is not None and len(feature.shape) > 1 and (wrong := inner != value_count(feature.shape[1:])).any():
            row = int(np.searchsorted(np.maximum(outer, 0).cumsum(), wrong.argmax(), "right"))
            cause = (
                f"{feature.key!r} has an inner list of {inner[wrong][0]} values, which shape={feature.shape} does not"
            )
            raise BadRow(row, f"{cause} fit. If their lengths vary, use shape=(None,) with sequence=True.")
        return values.column(feature, flat, counts, self._absence)

    def _flat(self, found: Strings, lengths: Strings | None) -> tuple[Any, I64]:
        """What `values.column` takes."""
        if isinstance(self.feature, Raw):
            return _joined(found), found.sizes
        if self.numeric:
            flat = _joined(found).view(np.float32 if self._floats else np.int64)
            return flat, _counts(found, flat.itemsize)
        if lengths is None:
            present = found.sizes >= 0
            strings = values.strings(self.feature, found.data, found.starts[present], found.sizes[present])
            return strings, np.where(present, 1, ABSENT)
        sizes, counts = _joined(lengths).view(np.int64), _counts(lengths, 8)
        nulls, sizes = np.flatnonzero(sizes < 0), np.maximum(sizes, 0)
        before = np.maximum(found.sizes, 0).cumsum() - np.maximum(found.sizes, 0)
        starts = np.repeat(found.starts - before, np.maximum(counts, 0)) + sizes.cumsum() - sizes
        strings = values.strings(self.feature, found.data, starts, sizes)
        for place in nulls.tolist():
            strings[place] = None
        return strings, counts

    def _absence(self, row: int) -> str:
        advice = "Give it a default= or shape=(None,)."
        if isinstance(self.feature, Blob | Raw):
            advice = "Remove the row, or give the dataset on_error='replace'."
        if self.leaf.names[-1] == "bytes":
            advice += " If the file has only paths, embed the files in it, or pass those paths to ImageList."
        return f"{self.feature.key!r} is null. {advice}"


def _flattened(array: Any, names: Sequence[str]) -> tuple[Any, list[I64]]:
    """The plain values, and the lengths at each level of lists, with `ABSENT` for a null."""
    levels, fields = [], iter(names)
    while True:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif pa.types.is_dictionary(kind):
            array = array.dictionary_decode()
        elif pa.types.is_map(kind):
            array = array.cast(pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)])))
        elif pa.types.is_struct(kind):
            array = pc.struct_field(array, [kind.get_field_index(kind.field(next(fields)).name)])
        elif pa.types.is_nested(kind):
            levels.append(array.value_lengths().fill_null(ABSENT).to_numpy().astype(np.int64))
            array = array.flatten()
        else:
            return array, levels


def _bounds(counts: Any) -> I64:
    return np.concatenate([[0], np.maximum(counts, 0).cumsum()])


def _strings(data: Any, bounds: I64, codes: I64) -> Strings:
    sizes = np.diff(bounds)
    sizes = np.where(codes < 0, codes, np.where(sizes < 2**31, sizes, _TOO_LONG))
    return Strings(np.frombuffer(memoryview(data).toreadonly(), np.uint8), bounds[:-1].copy(), sizes)


def _counts(strings: Strings, width: int) -> I64:
    return np.where(strings.sizes < 0, ABSENT, strings.sizes // width)


def _joined(strings: Strings) -> U8:
    sizes = np.maximum(strings.sizes, 0)
    joined = np.empty(sizes.sum(), np.uint8)
    copy_ranges(strings.data, np.where(sizes > 0, strings.starts, -1), sizes, joined, sizes.cumsum() - sizes)
    return joined


@kernel
def _read(buffer: U8, cursors: I64, starts: I64, sizes: I64) -> None:
    for row in range(len(cursors)):
        starts[row], sizes[row] = cursors[row] + PREFIX, np.int32(load_le32(buffer, cursors[row]))
        cursors[row] = starts[row] + max(sizes[row], 0)


def _next(buffer: U8, cursors: I64) -> Strings:
    starts, sizes = np.empty_like(cursors), np.empty_like(cursors)
    _read(buffer, cursors, starts, sizes)
    return Strings(buffer, starts, sizes)


def packed_sizes(strings: Sequence[Strings], rows: I64) -> I64:
    return sum((np.maximum(each.sizes[rows], 0) + PREFIX for each in strings), np.zeros_like(rows))


def unpack(columns: Sequence[Column], buffer: U8, starts: I64) -> list[Any]:
    """The columns of packed rows that begin at `starts`. Raises `BadRow` for one that does not fit."""
    cursors = starts.copy()
    return [column.unpack(buffer, cursors) for column in columns]
