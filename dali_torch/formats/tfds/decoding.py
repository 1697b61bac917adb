"""From the flat values that TFDS stores to the shapes and types that it delivers."""

from __future__ import annotations

import io
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from dali_torch.batch.columns import Items, Ragged
from dali_torch.batch.deferred import Transform, Values
from dali_torch.batch.features import Bytes, Derived, Feature, Float32, Image, Int64, Shape, ValueList, value_count
from dali_torch.batch.parsed import from_bytes
from dali_torch.errors import BadRow
from dali_torch.formats.tfds.schema import Leaf, Role
from dali_torch.formats.tfrecord.framing import MAX_PAYLOAD
from dali_torch.native.jit import I64

ONE = 0  # In place of a sequence's length: it has one item, and gets no axis.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Storage(NamedTuple):
    """One list of an Example. For each item of `depth` sequences it has values of `shape`."""

    key: str
    kind: type[ValueList]
    shape: Shape
    depth: int
    counted_by: str | None  # The list that says how many of those items each item of the sequence outside has.


def is_picture(leaf: Leaf) -> bool:
    return leaf.role in (Role.PICTURE, Role.LABEL_MAP)


def storage(leaf: Leaf) -> list[Storage]:
    """A leaf's lists: those of the inner sequences' lengths, its values, and maybe their shapes."""
    parts: list[tuple[str, type[ValueList], Shape]] = [(leaf.key, Bytes, ())]
    if leaf.encoding != "none" and leaf.shape.count(None) > 1:
        parts = [(f"{leaf.key}/value", Bytes, ()), (f"{leaf.key}/shape", Int64, (len(leaf.shape),))]
    elif leaf.encoding == "none" and not is_picture(leaf):
        kind = Bytes if leaf.dtype is None else Float32 if leaf.dtype.is_floating_point else Int64
        parts = [(leaf.key, kind, leaf.shape)]
    depth, names = len(leaf.levels), [f"{parts[0][0]}/ragged_row_lengths_{n}" for n in range(len(leaf.levels) - 1)]
    counters = [None, *names]
    lengths = [Storage(name, Int64, (), level + 1, counters[level]) for level, name in enumerate(names)]
    ending = "/ragged_flat_values" * (depth > 1)
    return lengths + [Storage(key + ending, kind, shape, depth, counters[-1]) for key, kind, shape in parts]


def is_readable(leaf: Leaf) -> bool:
    """TFDS too cannot tell the rows apart where more than one extent is unknown and nothing else is stored."""
    shape = storage(leaf)[-1].shape
    return None not in shape or (len(leaf.levels) < 2 and (leaf.levels + shape).count(None) == 1)


def takes_transform(leaf: Leaf) -> bool:
    """Whether Pillow holds it as it is, and it is one picture or one list of them."""
    plain = leaf.dtype == torch.uint8 or (leaf.dtype == torch.uint16 and leaf.shape[-1] == 1)
    return is_picture(leaf) and plain and sum(level != ONE for level in leaf.levels) < 2


def feature_of(leaf: Leaf, transform: Transform | None = None) -> Feature:
    """The quickest feature that reads a leaf."""
    values = storage(leaf)[-1]
    levels = tuple(level for level in leaf.levels if level != ONE)
    if takes_transform(leaf):
        return Image(
            values.key, transform, _MODES.get(leaf.shape[-1] or 0) if leaf.dtype == torch.uint8 else None, levels
        )
    shape = levels + leaf.shape
    as_stored = leaf.dtype in (None, torch.int64, torch.float32) and leaf.role in (Role.TENSOR, Role.LABEL, Role.BOX)
    if as_stored and leaf.encoding == "none" and None not in shape[1:] and 0 not in shape and not leaf.optional:
        return values.kind(values.key, shape)
    return Decoded(leaf.key, leaf)


@dataclass(frozen=True, repr=False)
class Decoded(Derived):
    """Any leaf. Sequences give a `Ragged`, or lists for strings and for tensors whose later extents vary."""

    leaf: Leaf

    def __repr__(self) -> str:
        return f"the TFDS feature {self.key!r}"

    @property
    def _is_odd(self) -> bool:
        """Whether a record's values are reshaped as a whole, because they have an unknown extent or none at all."""
        shape = storage(self.leaf)[-1].shape
        return None in shape or 0 in shape

    def stored(self) -> Sequence[Feature]:
        lists = storage(self.leaf)
        if self._is_odd:
            return [lists[-1].kind(lists[-1].key, (None,))]
        if self.leaf.levels:
            return [each.kind(each.key, (None, *each.shape)) for each in lists]
        return [each.kind(each.key, each.shape, _default(self.leaf)) for each in lists]

    def outline(self, *stored: Any) -> Any:
        leaf, shape = self.leaf, self._whole_shape if self._is_odd else self.leaf.shape
        if self._is_odd:
            return Values(Items()) if leaf.dtype and _is_irregular(shape) else object()
        stacks = leaf.dtype and _is_decodable(leaf) and None not in leaf.levels
        return Values(Items()) if stacks and (None in shape if is_picture(leaf) else _is_irregular(shape)) else object()

    @property
    def _whole_shape(self) -> Shape:
        return tuple(level for level in self.leaf.levels if level != ONE) + self.leaf.shape

    def column(self, *stored: Any) -> Any:
        made = self._reshaped(stored[0]) if self._is_odd else self._nested(stored)
        if isinstance(self.outline(), Values):
            return Values(_each(_stacked, made, np.arange(len(made)), self.key))
        return Items(made) if isinstance(made, list) else made

    def _reshaped(self, column: Any) -> Any:
        shape, (flat, offsets) = self._whole_shape, _flat(column)
        if self.leaf.dtype is None:
            rows = [np.array(row, object) for row in column]
            return _each(lambda row: row.reshape(_wild(shape)).tolist(), rows, np.arange(len(rows)), self.key)
        if not value_count(shape):
            return torch.empty(len(offsets) - 1, *(extent or 0 for extent in shape), dtype=self.leaf.dtype)
        rows = _cast(flat, self.leaf.dtype).split(np.diff(offsets).tolist())
        return _joined(_each(lambda row: row.view(_wild(shape)), rows, np.arange(len(rows)), self.key), shape)

    def _nested(self, stored: Sequence[Any]) -> Any:
        levels = self.leaf.levels
        if not levels:
            return self._items(stored, np.arange(len(stored[0])))
        flats, starts = zip(*map(_flat, stored), strict=True)
        inner = len(levels) - 1
        bounds = [starts[0], *(np.concatenate([[0], np.cumsum(flat.numpy())]) for flat in flats[:inner])]
        owners = rows = np.arange(len(starts[0]) - 1)
        for depth, (length, offsets) in enumerate(zip(levels, bounds, strict=True)):
            counts = np.diff(offsets)
            wrong = owners[counts < 0 if length is None else counts != max(length, 1)]
            if not len(wrong):
                totals = np.bincount(owners, counts, len(rows))
                wrong = rows[np.any([np.diff(each) != totals for each in starts[depth:][: 1 + (depth == inner)]], 0)]
            for row in wrong[:1].tolist():
                raise BadRow(row, f"the lengths of {self.key!r} do not add up as features.json says. {_ADVICE}")
            owners = np.repeat(owners, counts)
        made = self._items(flats[inner:], owners)
        for length, offsets in zip(levels[::-1], bounds[::-1], strict=True):
            made = made if length == ONE else _wrapped(made, offsets, length)
        return made

    def _items(self, stored: Sequence[Any], owners: I64) -> Any:
        """One for each stored value. `owners` has the row of each."""
        leaf, values = self.leaf, stored[0]
        if leaf.role is Role.TEXT:
            return [value.decode(errors="surrogateescape") for value in values]
        if leaf.dtype is None or not _is_decodable(leaf):
            return list(values)
        if is_picture(leaf):
            tensors = _each(_float_picture, values, owners, self.key)
            if None in leaf.shape:
                return tensors
            shape = (1, *leaf.shape[:2])
            tensors = _each(lambda tensor: tensor.view(shape), tensors, owners, self.key)  # type: ignore[arg-type]
            return torch.stack(tensors) if tensors else torch.empty(0, *shape)  # type: ignore[arg-type]
        if leaf.encoding == "none":
            return _cast(values, leaf.dtype)
        if None not in leaf.shape:
            size = value_count(leaf.shape) * leaf.dtype.itemsize
            data = b"".join(_each(lambda value: self._plain(value, size), values, owners, self.key))
            return from_bytes(data, leaf.dtype, (len(values), *leaf.shape))  # type: ignore[arg-type]
        shapes = stored[1].tolist() if len(stored) > 1 else [leaf.shape] * len(values)
        tensors = _each(lambda pair: self._tensor(*pair), list(zip(values, shapes, strict=True)), owners, self.key)
        return _joined(tensors, leaf.shape, leaf.dtype)

    def _plain(self, value: bytes, size: int | None) -> bytes:
        if self.leaf.encoding == "zlib":
            stream = zlib.decompressobj()
            value = stream.decompress(value, (MAX_PAYLOAD if size is None else size) + 1)
            if not stream.eof:
                raise ValueError("its zlib stream is cut short, or holds too much")
        if size not in (None, len(value)):
            raise ValueError(f"it has {len(value)} bytes, and not {size}")
        return value

    def _tensor(self, value: bytes, shape: Shape) -> torch.Tensor:
        assert self.leaf.dtype
        size = value_count(shape) * self.leaf.dtype.itemsize
        data = self._plain(value, None if None in shape or not 0 <= size <= MAX_PAYLOAD else size)
        return from_bytes(data, self.leaf.dtype, [len(data) // max(size, 1) if n is None else n for n in shape])


_ADVICE = "Check that features.json belongs to these files."


def _each(decode: Callable[[Any], Any], values: Sequence[Any], owners: I64, key: str) -> Items:
    made = Items()
    try:
        made.extend(map(decode, values))
    except (ValueError, RuntimeError, OSError, SyntaxError, zlib.error) as error:
        raise BadRow(int(owners[len(made)]), f"{key!r} cannot be decoded ({error}). {_ADVICE}") from None
    return made


def _is_decodable(leaf: Leaf) -> bool:
    """Pictures that get here are in nested sequences or have 16-bit colour, unless they are floats."""
    return not is_picture(leaf) or leaf.dtype == torch.float32


def _is_irregular(shape: Shape) -> bool:
    return None in shape[1:]


def _wild(shape: Shape) -> list[int]:
    return [-1 if extent is None else extent for extent in shape]


def _default(leaf: Leaf) -> Any:
    """What TFDS gives for an optional value that is absent."""
    if not leaf.optional or leaf.encoding != "none":
        return None
    if leaf.dtype is None or leaf.dtype == torch.bool:
        return b"" if leaf.dtype is None else 0
    lowest = (torch.finfo if leaf.dtype.is_floating_point else torch.iinfo)(leaf.dtype).min
    return lowest if lowest >= torch.finfo(torch.float32).min else -math.inf


def _cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.view(dtype) if dtype == torch.uint64 else values.to(dtype)


def _float_picture(data: bytes) -> torch.Tensor:
    """TFDS stores the four bytes of each float as the channels of a PNG."""
    pixels = np.array(PIL.Image.open(io.BytesIO(data)).convert("RGBA"))
    return torch.from_numpy(pixels.view(np.float32)[None, ..., 0])


def _flat(column: Any) -> tuple[Any, I64]:
    """The values of a column of variable length, and where each row's begin."""
    if isinstance(column, Ragged):
        return column.values, column.offsets.numpy()
    return list(chain(*column)), np.cumsum([0, *map(len, column)])


def _joined(tensors: list[torch.Tensor], shape: Shape, dtype: torch.dtype | None = None) -> Any:
    """A `Ragged`, if only the first extent varies."""
    if _is_irregular(shape):
        return tensors
    values = torch.cat(tensors) if tensors else torch.empty(0, *_wild(shape[1:]), dtype=dtype)
    return Ragged(values, torch.tensor([0, *map(len, tensors)]).cumsum(0))


def _wrapped(items: Any, offsets: I64, length: int | None) -> Any:
    if isinstance(items, list):
        return [items[start:stop] for start, stop in pairwise(offsets.tolist())]
    if length and isinstance(items, torch.Tensor):
        return items.unflatten(0, (len(offsets) - 1, length))
    return Ragged(items, torch.from_numpy(offsets))


def _stacked(row: Any) -> torch.Tensor:
    return torch.stack(list(map(_stacked, row))) if isinstance(row, list) else row
