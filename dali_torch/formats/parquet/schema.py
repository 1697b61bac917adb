"""A file's columns of plain values, the features that read them, and Hugging Face's class names."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyarrow import types

from dali_torch.batch.features import Blob, Bytes, Feature, Float32, Image, Int64, Raw, ValueList
from dali_torch.batch.parsed import Text
from dali_torch.formats.example.explain import list_keys

_KINDS = {
    "integers": (types.is_integer, types.is_boolean, types.is_temporal),
    "floats": (types.is_floating, types.is_decimal),
    "text": (types.is_string, types.is_large_string, types.is_string_view),
    "bytes": (types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view),
    "nulls": (types.is_null,),
}
_READERS: dict[str, Any] = {"integers": Int64, "floats": Float32, "text": Text, "bytes": Bytes, "nulls": Bytes}
STRINGS = ("text", "bytes")


@dataclass(frozen=True)
class Leaf:
    """`names` lead from a column through the fields of its structs. `lengths` has each level of lists' fixed length.

    `unit` is what a time counts, and `shape` that of a tensor which is stored as one flat list.
    """

    names: tuple[str, ...]
    lengths: tuple[int | None, ...]
    kind: str
    unit: str = ""
    shape: tuple[int, ...] | None = None

    @property
    def key(self) -> str:
        return ".".join(self.names)


def leaves_of(schema: pa.Schema) -> list[Leaf]:
    """In the order in which the file stores them."""
    return [leaf for field in schema for leaf in _leaves(field.type, (field.name,), ())]


def _leaves(kind: Any, names: tuple[str, ...], lengths: tuple[int | None, ...]) -> Iterator[Leaf]:
    if isinstance(kind, pa.FixedShapeTensorType) and not lengths and _is_row_major(kind):
        yield from (replace(leaf, shape=tuple(kind.shape)) for leaf in _leaves(kind.storage_type, names, lengths))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, names, lengths)
    elif types.is_dictionary(kind):
        yield from _leaves(kind.value_type, names, lengths)
    elif types.is_map(kind):
        yield from _leaves(pa.struct([("key", kind.key_type), ("value", kind.item_type)]), names, (*lengths, None))
    elif types.is_struct(kind):
        for field in kind:
            yield from _leaves(field.type, (*names, field.name), lengths)
    elif types.is_nested(kind):
        yield from _leaves(kind.value_type, names, (*lengths, getattr(kind, "list_size", None)))
    else:
        named = (name for name, tests in _KINDS.items() if any(test(kind) for test in tests))
        unit = "days" if types.is_date32(kind) else "ms" if types.is_date64(kind) else getattr(kind, "unit", "")
        yield Leaf(names, lengths, next(named, str(kind)), unit)


def _is_row_major(tensor: Any) -> bool:
    return not tensor.permutation or list(tensor.permutation) == sorted(tensor.permutation)


class Lacking(ValueError):
    """A file has no column of the name that a feature gives."""


def leaf_for(feature: Feature, leaves: Sequence[Leaf]) -> Leaf:
    """Raises `ValueError` with the cause if the file has none that the feature can read."""
    if not isinstance(feature, ValueList | Raw):
        raise ValueError(f"{feature} reads whole records, and a table has columns. Name those.")
    keys = [feature.key] + [f"{feature.key}.bytes"] * isinstance(feature, Bytes | Blob | Raw)
    found = next(filter(None, ([leaf for leaf in leaves if leaf.key == key] for key in keys)), [])
    if len(found) != 1:
        cause = f"it has {len(found)} columns named" if found else "it has no column of values named"
        present = list_keys(feature.key, {leaf.key for leaf in leaves})
        raise (ValueError if found else Lacking)(f"{cause} {feature.key!r}. {present}")
    leaf, stored = found[0], "lists of " * len(found[0].lengths) + found[0].kind
    if isinstance(feature, Raw):
        fits = ("integers", *("floats",) * feature.dtype.is_floating_point, *STRINGS * (not leaf.lengths))
    else:
        fits = {Int64: ("integers",), Float32: ("integers", "floats"), Blob: ("bytes",)}.get(type(feature), STRINGS)
    if leaf.kind not in (*fits, "nulls"):
        reader = {"Blob": "a picture", "Bytes": "text or bytes"}.get(name := type(feature).__name__, name)
        advice = f"Write {feature_for(leaf, False)}." if leaf.kind in _READERS else "Store it as numbers or bytes."
        advice += " If those are paths, pass them to ImageList." * (isinstance(feature, Blob) and leaf.kind == "text")
        raise ValueError(f"{feature.key!r} holds {stored}, which cannot be read as {reader}. {advice}")
    if getattr(feature, "sequence", False) and not leaf.lengths:
        raise ValueError(f"{feature.key!r} holds {stored}, and not lists. Remove sequence=True.")
    return leaf


def feature_for(leaf: Leaf, has_nulls: bool) -> Feature:
    """One that reads every row, with nothing invented but NaN."""
    kind, lengths = _READERS[leaf.kind], leaf.shape or leaf.lengths
    if not lengths:
        if has_nulls and kind is Float32:
            return Float32(leaf.key, default=math.nan)
        return kind(leaf.key, (None,) * (has_nulls or leaf.kind == "nulls"))
    if all(lengths[1:]):
        return kind(leaf.key, ((None if has_nulls else lengths[0] or None), *lengths[1:]))
    return kind(leaf.key, (None,), sequence=True)


def infer(leaves: Sequence[tuple[Leaf, int]], described: dict[str, Any]) -> dict[str, Feature]:
    """A feature for each leaf, given its count of nulls. Hugging Face's pictures are `Image`s, unless one is null."""
    features: dict[str, Feature] = {}
    for leaf, nulls in leaves:
        column = described.get(leaf.names[0])
        if is_hub_image(column) and not leaf.lengths:
            if leaf.names[1:] == ("bytes",):
                features[leaf.names[0]] = Bytes(leaf.names[0], (None,)) if nulls else Image(leaf.names[0])
        elif leaf.kind in _READERS:
            leaf = replace(leaf, lengths=_declared_shape(column, leaf) or leaf.lengths)
            if len(leaf.lengths) < 3 or all(leaf.lengths[1:]):
                features[leaf.key] = feature_for(leaf, nulls > 0)
            else:
                cause = f"The column {leaf.key!r} is left out, since a batch cannot hold three levels of lists"
                warnings.warn(f"{cause} of any length. If it has a shape, give that in features=.", stacklevel=4)
    return features


def is_hub_image(column: Any) -> bool:
    """Of a value in `hub_features`."""
    return isinstance(column, dict) and column.get("_type") == "Image"


def _declared_shape(column: Any, leaf: Leaf) -> tuple[int | None, ...] | None:
    """That of Hugging Face's `Array2D` and its like, which are stored as lists of any length."""
    shape = column.get("shape") if isinstance(column, dict) else None
    if not isinstance(shape, list) or not len(shape) == len(leaf.lengths) > 0:
        return None
    return tuple(extent if isinstance(extent, int) and extent > 0 else None for extent in shape)


def hub_features(schema: pa.Schema) -> dict[str, Any]:
    """How `datasets` described the columns when it wrote them."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    return {}


def class_names(described: Any, key: str = "") -> dict[str, list[str]]:
    """The names of each `ClassLabel` in `hub_features`, by its key."""
    if isinstance(described, list):
        return class_names(described[0], key) if described else {}
    if not isinstance(described, dict):
        return {}
    if described.get("_type") == "ClassLabel":
        return {key: names} if isinstance(names := described.get("names"), list) else {}
    if isinstance(described.get("_type"), str):
        return class_names(described.get("feature"), key)
    fields = (class_names(field, f"{key}.{name}" if key else name) for name, field in described.items())
    return {key: names for found in fields for key, names in found.items()}
