"""What to take from a record, and the forms that a batch of it has."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_torch.batch.columns import Items as Items
from dali_torch.batch.columns import Ragged as Ragged
from dali_torch.batch.columns import map_columns
from dali_torch.batch.deferred import Pictures
from dali_torch.batch.frames import Frames

Shape = tuple[int | None, ...]
IMAGE_MODES = ("RGB", "L", "RGBA", None)


@dataclass(frozen=True, repr=False)
class Feature:
    """The base of all features. Its `repr` can be pasted after `import dali_torch as dt`."""

    def __repr__(self) -> str:
        arguments = [
            repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"dt.{type(self).__name__}({', '.join(arguments)})"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class Record(Feature):
    """The payloads unparsed, as `list[bytes]`, for records that are not Examples. It takes no arguments.

    Example:
        >>> data = dt.TFRecordDataset("train.tfrecord", features=(dt.Record(),))
        >>> (payloads,) = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> len(payloads), type(payloads[0])
        (3, <class 'bytes'>)
    """


@dataclass(frozen=True, repr=False)
class Keyed(Feature):
    """A feature that an Example stores under a key."""

    key: str

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise TypeError(f"{type(self).__name__} takes the stored feature's name first, not {self.key!r}.")


@dataclass(frozen=True, repr=False)
class ValueList(Keyed):
    """A feature that is stored as a list of values.

    `shape` is that of one record, or with `sequence=True` of one step. `None` as its first dimension allows any length,
    and a record without the feature then gives an empty row. Otherwise such a record gives `default`, or an error.
    """

    shape: Shape = ()
    default: Any = None
    sequence: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(shape=_checked_shape(self.key, self.shape))
        if self.default is None:
            return
        if None in self.shape:
            raise ValueError(f"{self.key!r} has variable length, so a missing value is an empty row. Remove default=.")
        given = np.array(self.default.tolist() if hasattr(self.default, "tolist") else self.default, dtype=object)
        if given.size not in (1, count := value_count(self.shape)):
            raise ValueError(f"The default of {self.key!r} has {given.size} values. Give one, or all {count}.")
        try:
            values = tuple(map(self._convert, given.flat))
        except (TypeError, ValueError, OverflowError):
            raise TypeError(f"{type(self).__name__}({self.key!r}) cannot hold the default {self.default!r}.") from None
        self._set(default=values[0] if len(values) == 1 else values)

    @staticmethod
    def _convert(value: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Int64(ValueList):
    """An int64 tensor `[B, *shape]`, or a `Ragged` where the length varies.

    Args:
        key: The feature's name in the Example.
        shape: The shape of one record's values, or with `sequence=True` of one step's. `None` as its first dimension
            allows any length, and a record without the feature then gives an empty row.
        default: One value, or all of `shape`'s, for a record without the feature. If `None`, that is an error.
        sequence: Read a SequenceExample's feature list, which has a value for each step.
        offset: Added to stored values, and not to `default`. With -1, labels that count from 1 count from 0.

    Example:
        >>> features = dt.Int64("label", offset=1), dt.Int64("tokens", shape=(None,))
        >>> data = dt.TFRecordDataset("train.tfrecord", features=features)
        >>> labels, tokens = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> labels.tolist(), tokens.to_padded(-1).tolist()
        ([1, 2, 3], [[0, -1, -1], [1, 1, -1], [2, 2, 2]])
    """

    offset: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._set(offset=self._convert(self.offset))
        except (TypeError, OverflowError):
            raise TypeError(f"The offset of {self.key!r} must be a 64-bit integer, not {self.offset!r}.") from None

    @staticmethod
    def _convert(value: Any) -> int:
        return int(np.int64(operator.index(value)))


@dataclass(frozen=True, repr=False)
class Float32(ValueList):
    """A float32 tensor `[B, *shape]`, or a `Ragged` where the length varies.

    Args:
        key: The feature's name in the Example.
        shape: The shape of one record's values, or with `sequence=True` of one step's. `None` as its first dimension
            allows any length, and a record without the feature then gives an empty row.
        default: One value, or all of `shape`'s, for a record without the feature. If `None`, that is an error.
        sequence: Read a SequenceExample's feature list, which has a value for each step.

    Example:
        >>> features = dt.Float32("weight"), dt.Float32("absent", default=9)
        >>> data = dt.TFRecordDataset("train.tfrecord", features=features)
        >>> weights, absent = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> weights.tolist(), absent.tolist()
        ([0.0, 0.5, 1.0], [9.0, 9.0, 9.0])
    """

    @staticmethod
    def _convert(value: Any) -> float:
        return float(value)


@dataclass(frozen=True, repr=False)
class Bytes(ValueList):
    """A `list[bytes]`, with one more level of lists for each dimension of `shape` and for `sequence=True`.

    Args:
        key: The feature's name in the Example.
        shape: The shape of one record's values, or with `sequence=True` of one step's. `None` as its first dimension
            allows any length, and a record without the feature then gives an empty row.
        default: One value, or all of `shape`'s, for a record without the feature. If `None`, that is an error.
        sequence: Read a SequenceExample's feature list, which has a value for each step.

    Example:
        >>> data = dt.TFRecordDataset("train.tfrecord", features={"name": dt.Bytes("name")})
        >>> batch = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> batch["name"]
        [b'n0', b'n1', b'n2']
    """

    @staticmethod
    def _convert(value: Any) -> bytes:
        return value.encode() if isinstance(value, str) else bytes(memoryview(value))


@dataclass(frozen=True, repr=False)
class Raw(Keyed):
    """A tensor that was stored as little-endian bytes, as `array.tobytes()` gives. Several strings are joined.

    Args:
        key: The feature's name in the Example.
        dtype: The type of the stored values: torch's, NumPy's or a name.
        shape: The shape of one record's values. `None` as its first dimension allows any length, and gives a `Ragged`.

    Example:
        >>> data = dt.TFRecordDataset("train.tfrecord", features=(dt.Raw("raw", "int16", (2,)),))
        >>> (pairs,) = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> pairs.tolist()
        [[0, 1], [1, 2], [2, 3]]
    """

    dtype: Any
    shape: Shape

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dtype=_checked_dtype(self.key, self.dtype), shape=_checked_shape(self.key, self.shape))


@dataclass(frozen=True, repr=False)
class Blob(ValueList):
    """Like `Bytes`, for a `Derived` feature: uint8 arrays that may be views, valid until the thread reads again."""


@dataclass(frozen=True, repr=False)
class Derived(Keyed):
    """A feature that is made from stored ones, in the same way for every source."""

    def stored(self) -> Sequence[Feature]:
        """What a source must read for it."""
        return (Blob(self.key),)

    def column(self, *stored: Any) -> Any:
        """Its column, from those of `stored`. Raises `BadRow` about a sample."""
        raise NotImplementedError

    def outline(self, *stored: Any) -> Any:
        """Its column as far as the stage needs it to plan, from placeholders."""
        return object()


@dataclass(frozen=True, repr=False)
class Image(Derived):
    """An encoded picture, delivered as `[B, C, H, W]`: uint8 unless `transform` converts it.

    Args:
        key: The feature's name in the Example.
        transform: Takes a PIL image, as with torchvision's datasets. Two `Image`s of one key share one decoding.
        mode: `"RGB"`, `"L"` for one grey channel, `"RGBA"`, or `None` for the file's own channels and depth.
        shape: `(n,)` reads a list of n frames as `[B, n, C, H, W]`, and `(None,)` a list of any length as a `Ragged`.
            `transform` takes each frame, and all frames of a sample get the same random parameters.

    Example:
        >>> image = dt.Image("image", T.Compose([T.RandomResizedCrop(32), T.ToTensor()]))
        >>> data = dt.TFRecordDataset("train.tfrecord", features=(image,))
        >>> (images,) = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> images.shape, images.dtype
        (torch.Size([3, 3, 32, 32]), torch.float32)
    """

    transform: Callable[[Any], Any] | None = None
    mode: str | None = "RGB"
    shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"The transform of {self.key!r} is not callable. Put several in a torchvision Compose.")
        if self.mode not in IMAGE_MODES:
            raise ValueError(f"The mode of {self.key!r} must be one of {IMAGE_MODES}, not {self.mode!r}.")
        self._set(shape=list_shape(self.key, self.shape))

    def stored(self) -> Sequence[Feature]:
        return (Blob(self.key, self.shape),)

    def column(self, *stored: Any) -> Pictures:
        if self.shape:
            return Frames(stored[0], self.transform, self.mode, self.shape[0])
        return Pictures(stored[0], self.transform, self.mode)

    outline = column


def is_optional(feature: Any) -> bool:
    """Whether a sample may lack it: it has a default, or takes any number of values."""
    return None in getattr(feature, "shape", ()) or getattr(feature, "default", None) is not None


def value_count(shape: Shape) -> int:
    """The values in a fixed shape, or in one item along a variable first dimension."""
    return math.prod(extent for extent in shape if extent is not None)


def _checked_shape(key: str, shape: Any) -> Shape:
    problem = f"The shape of {key!r} must hold positive integers, after an optional None for any length, not {shape!r}."
    try:
        extents = tuple(shape) if np.iterable(shape) else (operator.index(shape),)
        variable = (None,) if extents and extents[0] is None else ()
        fixed = tuple(map(operator.index, extents[len(variable) :]))
    except TypeError:
        raise ValueError(problem) from None
    if min(fixed, default=1) < 1:
        raise ValueError(problem)
    if value_count(fixed) > 2**31:
        raise ValueError(f"The shape of {key!r}, {shape!r}, has more values than a record can hold.")
    return variable + fixed


def list_shape(key: str, shape: Any) -> Shape:
    """The shape of one file, or of a list of them."""
    if len(checked := _checked_shape(key, shape)) > 1:
        raise ValueError(
            f"The shape of {key!r} counts files, not pixels, so it is (), (n,) or (None,), and not {shape!r}."
        )
    return checked


def _checked_dtype(key: str, dtype: Any) -> torch.dtype:
    named = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if isinstance(named, torch.dtype):
        return named
    try:
        return torch.from_numpy(np.empty(0, np.dtype("none" if dtype is None else dtype))).dtype
    except (TypeError, ValueError):
        raise TypeError(f"The dtype of {key!r} must be a little-endian one that torch has, not {dtype!r}.") from None


@dataclass(frozen=True)
class Structure:
    """The user's nest of features, with a column's number in place of each."""

    template: Any

    def rebuild(self, columns: Sequence[Any]) -> Any:
        return map_columns(columns.__getitem__, self.template)


def flatten(features: Any) -> tuple[list[Feature], Structure]:
    """A nest's features in order, and how to nest their columns. Descriptions such as "int" must be resolved first.

    >>> flat, structure = flatten({"x": Float32("x"), "y": (Int64("a"), Int64("b"))})
    >>> structure.rebuild([feature.key for feature in flat])
    {'x': 'x', 'y': ('a', 'b')}
    """
    flat: list[Feature] = []

    def number(leaf: Any) -> int:
        if not isinstance(leaf, Int64 | Float32 | Bytes | Raw | Derived | Record):
            raise TypeError(
                f"features holds {leaf!r}. Use Int64, Float32, Bytes, Text, Json, Tensor, Raw, Image or Record, as"
                " dt.Int64(key)."
            )
        flat.append(leaf)
        return len(flat) - 1

    structure = Structure(map_columns(number, features))
    if not flat:
        raise ValueError("features is empty. Name at least one, or pass None to infer them.")
    return flat, structure
