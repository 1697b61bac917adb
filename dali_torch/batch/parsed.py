"""Features that are parsed from stored strings: text, JSON and serialized tensors."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from dali_torch.batch import wire
from dali_torch.batch.columns import Items, Ragged, describe, require_equal
from dali_torch.batch.deferred import Values
from dali_torch.batch.features import Bytes, Derived, Feature, Shape
from dali_torch.errors import BadRow

# TensorFlow's DataType numbers.
_DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"}
_DTYPES |= {10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"}
_NPY = b"\x93NUMPY"


@dataclass(frozen=True, repr=False)
class Text(Derived):
    """UTF-8 text as a `list[str]`, without any byte order mark. Each dimension of `shape` adds a level of lists.

    Args:
        key: The feature's name in the record.
        shape: The shape of one record's strings, or with `sequence=True` of one step's. `None` as its first dimension
            allows any number.
        default: The text for a record without the feature. If `None`, that is an error.
        sequence: Read a SequenceExample's feature list, which has a value for each step.

    Example:
        >>> data = dt.TFRecordDataset("train.tfrecord", features={"name": dt.Text("name")})
        >>> next(iter(dt.DataLoader(data, batch_size=3)))["name"]
        ['n0', 'n1', 'n2']
    """

    shape: Shape = ()
    default: Any = None
    sequence: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(shape=self.stored()[0].shape)

    def stored(self) -> Sequence[Bytes]:
        return (Bytes(self.key, self.shape, self.default, sequence=self.sequence),)

    def column(self, *stored: Any) -> Items:
        return parse_rows(_text, stored[0], self.key, "UTF-8 text")


@dataclass(frozen=True, repr=False)
class Json(Derived):
    """JSON, as a list with each sample's parsed value.

    Args:
        key: The feature's name in the record.

    Example:
        >>> data = dt.TFRecordDataset("notes.tfrecord", features={"note": dt.Json("note")})
        >>> next(iter(dt.DataLoader(data, batch_size=2)))["note"]
        [{'number': 0}, {'number': 1}]
    """

    def stored(self) -> Sequence[Feature]:
        return (Bytes(self.key),)

    def column(self, *stored: Any) -> Items:
        return parse_rows(json.loads, stored[0], self.key, "JSON")


@dataclass(frozen=True, repr=False)
class Tensor(Derived):
    """A tensor that `tf.io.serialize_tensor` or `numpy.save` wrote, with its own shape and type. Nothing is unpickled.

    Args:
        key: The feature's name in the record.
        ragged: The first dimension varies, and a batch is a `Ragged`. Otherwise the tensors are stacked.

    Example:
        >>> data = dt.TFRecordDataset("notes.tfrecord", features={"array": dt.Tensor("array")})
        >>> next(iter(dt.DataLoader(data, batch_size=2)))["array"].tolist()
        [[0, 1], [1, 2]]
    """

    ragged: bool = False

    def stored(self) -> Sequence[Feature]:
        return (Bytes(self.key),)

    def column(self, *stored: Any) -> Values | Ragged:
        tensors = parse_rows(_tensor, stored[0], self.key, "a tensor from tf.io.serialize_tensor or numpy.save")
        if not self.ragged:
            return Values(tensors)
        for row, tensor in enumerate(tensors):
            if not tensor.ndim:
                raise BadRow(row, f"{self.key!r} holds a single number, which has no length. Remove ragged=True.")
        require_equal([f"rows of {describe(tensor.shape[1:], tensor.dtype)}" for tensor in tensors])
        return Ragged(torch.cat(tensors), torch.tensor([0, *map(len, tensors)]).cumsum(0))

    def outline(self, *stored: Any) -> Any:
        return object() if self.ragged else Values(Items())


def parse_rows(parse: Callable[[Any], Any], rows: Sequence[Any], key: str, what: str) -> Items:
    """`parse` of each row. Its `ValueError` becomes a `BadRow` that says that the value is not `what`."""
    parsed = Items()
    try:
        parsed.extend(map(parse, rows))
    except (ValueError, RecursionError) as error:
        raise BadRow(len(parsed), f"{key!r} is not {what} ({error}). dt.Bytes({key!r}) reads it as it is.") from None
    return parsed


def from_bytes(data: Any, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A copy of little-endian values."""
    if min(shape, default=0) < 0 or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not make {describe(shape, dtype)}")
    return (torch.frombuffer(bytearray(data), dtype=dtype) if len(data) else torch.empty(0, dtype=dtype)).view(shape)


def _text(value: Any) -> Any:
    if value is None:  # A null in a Parquet list.
        return None
    return value.decode().removeprefix("\ufeff") if isinstance(value, bytes) else list(map(_text, value))


def _tensor(data: bytes) -> torch.Tensor:
    try:
        return _from_npy(data) if data.startswith(_NPY) else _from_tensor_proto(memoryview(data))
    except (wire.Malformed, TypeError, RuntimeError, OverflowError) as error:
        raise ValueError(str(error) or f"it starts with {data[:16]!r}") from None


def _from_npy(data: bytes) -> torch.Tensor:
    length_size = 2 if data[6:7] == b"\1" else 4
    start = 8 + length_size + int.from_bytes(data[8 : 8 + length_size], "little")
    shape, fortran, dtype = _npy_header(data[:start])
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    array = np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), order="C"))


@lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream, npy = io.BytesIO(header), np.lib.format
    try:
        return (npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0)(stream)
    except Exception as error:  # NumPy lets through whatever Python's tokenizer raises.
        raise ValueError(f"its header is damaged: {error}") from None


def _from_tensor_proto(message: memoryview) -> torch.Tensor:
    numbers = wire.parts([message], 1, wire.VARINT)
    if not numbers:
        raise wire.Malformed
    if (number := wire.varint(numbers[-1])[0]) not in _DTYPES:
        raise ValueError(f"torch has no type for TensorFlow's {'strings' if number == 7 else f'type {number}'}")
    sizes = [wire.parts([dim], 1, wire.VARINT) for dim in wire.parts(wire.parts([message], 2), 2)]
    shape = [wire.varint(size[-1])[0] if size else 0 for size in sizes]
    content = wire.parts([message], 4)
    return from_bytes(content[-1] if content else b"", getattr(torch, _DTYPES[number]), shape)
