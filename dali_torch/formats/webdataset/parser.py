"""Batches of tar samples, parsed into columns, and the features that a few samples suggest."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_torch.batch.columns import Items
from dali_torch.batch.features import Blob, Bytes, Feature, Float32, Image, Int64, Keyed, Raw, ValueList, value_count
from dali_torch.batch.parsed import Json, Tensor, Text
from dali_torch.errors import BadRow
from dali_torch.formats import values
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.webdataset.members import find, members_of
from dali_torch.native.jit import I64, U8

KEY = "__key__"
PICTURES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif")
# By the last part of an ending, as webdataset decodes them.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(PICTURES, Image),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), Int64),
    **dict.fromkeys(("txt", "text", "transcript", KEY), Text),
    **dict.fromkeys(("json", "jsn"), Json),
    "npy": Tensor,
}
_SEPARATORS = bytes.maketrans(b"[],", b"   ")
_INNERMOST = re.compile(rb"\[([^][]*)\]")
AS_TAR_WRITES = "A sample's members must be neighbours, and not links: use `tar --sort=name --hard-dereference`."
_TRIED = 8  # Samples of which one must parse, for a member to be what its ending says.


def endings_of(key: str) -> list[str]:
    """The endings that a feature's key names, in order of preference."""
    return list(dict.fromkeys(each.strip().removeprefix(".").lower() for each in key.split(";")))


def is_picture(ending: str) -> bool:
    return ending.rpartition(".")[2] in PICTURES


def infer(samples: Sequence[dict[str, bytes]]) -> dict[str, Feature]:
    """A feature for each ending. One that some samples lack gives rows that may be empty."""
    counts = Counter(ending for sample in samples for ending in sample)
    features: dict[str, Feature] = {KEY: Text(KEY)}
    rare = [ending for ending, count in counts.most_common() if count < len(samples) and ending in PICTURES]
    if rare and all(sum(ending in sample for ending in rare) == 1 for sample in samples):
        features[rare[0]] = Image(";".join(rare))
        counts = Counter({ending: count for ending, count in counts.items() if ending not in rare})
    for ending, count in sorted(counts.items()):
        kind = _KINDS.get(ending.rpartition(".")[2], Bytes)
        if kind is Int64 and not all(sample.get(ending, b"0").strip().lstrip(b"-").isdigit() for sample in samples):
            kind = Text
        if kind in (Text, Json, Tensor) and not any(_parses(kind, each.get(ending)) for each in samples[:_TRIED]):
            kind = Bytes if any(ending in each for each in samples[:_TRIED]) else kind
        optional = kind if kind in (Int64, Text) else Bytes
        features[ending] = kind(ending) if count == len(samples) else optional(ending, (None,))
    return features


def _parses(kind: Any, member: bytes | None) -> bool:
    try:
        return member is not None and kind("").column([member]) is not None
    except BadRow:
        return False


class Parser:
    """Turns samples into one column a feature. Numbers are stored as text. Several threads may use it at once."""

    def __init__(self, features: Sequence[Feature]) -> None:
        for feature in features:
            if getattr(feature, "sequence", False):
                raise ValueError(f"A tar sample has no feature lists. Remove sequence=True from {feature}.")
        self._features = list(features)
        wanted = [endings_of(each.key) if isinstance(each, Keyed) and each.key != KEY else [] for each in features]
        endings = list(dict.fromkeys(ending for each in wanted for ending in each))
        self._endings = [ending.encode(errors="surrogateescape") for ending in endings]
        self._choices = [[endings.index(ending) for ending in each] for each in wanted]
        self._keyed = any(getattr(each, "key", None) == KEY for each in features)

    def parse(self, buffer: U8, starts: I64, sizes: I64) -> list[Any]:
        """The columns of the samples at `buffer[starts[i]:starts[i] + sizes[i]]`. Raises `BadRow` for a bad one."""
        spans, keys = find(buffer, starts, sizes, self._endings, self._keyed)
        columns = []
        for feature, choices in zip(self._features, self._choices, strict=True):
            if not isinstance(feature, ValueList | Raw):
                columns.append(Items(values.strings(Bytes(KEY), buffer, starts, sizes)))
                continue
            chosen = spans[choices[0] if choices else -1]
            for choice in choices[1:]:
                chosen = np.where(chosen[:, 1:] < 0, spans[choice], chosen)

            def absence(row: int, feature: ValueList | Raw = feature) -> str:
                return _absence(feature, buffer[starts[row] :][: sizes[row]].tobytes())

            columns.append(values.column(feature, *_values(feature, buffer if choices else keys, chosen), absence))
        return columns


def _values(feature: ValueList | Raw, data: U8, spans: I64) -> tuple[Any, I64]:
    rows = np.flatnonzero(spans[:, 1] >= 0)
    counts, (starts, sizes) = np.full(len(spans), values.ABSENT), spans[rows].T
    if isinstance(feature, Raw):
        counts[rows] = sizes
        return np.concatenate([data[:0], *values.strings(Blob(KEY), data, starts, sizes)]), counts
    if not isinstance(feature, Int64 | Float32):
        counts[rows] = 1
        return values.strings(feature, data, starts, sizes), counts
    parse, dtype = (int, np.int64) if isinstance(feature, Int64) else (float, np.float32)
    numbers: list[Any] = []
    for row, text in zip(rows.tolist(), values.strings(Bytes(KEY), data, starts, sizes), strict=True):
        words = text.removeprefix(codecs.BOM_UTF8).translate(_SEPARATORS).split()
        try:
            numbers += map(dtype, map(parse, words))
        except (ValueError, OverflowError):
            what = "64-bit integers" if parse is int else "numbers"
            advice = f"Read it with {'Float32, ' * (parse is int)}Text, Json or Bytes."
            advice = "Read it with Tensor." if text.startswith(b"\x93NUMPY") else advice
            raise BadRow(row, f"{feature.key!r} begins {text[:24]!r}, and is not {what} as text. {advice}") from None
        if len(feature.shape) > 1:
            _check_rows(feature, text, row)
        counts[row] = len(words)
    return np.array(numbers, dtype), counts


def _check_rows(feature: ValueList, text: bytes, row: int) -> None:
    """Numbers that are laid out in rows, as nested lists or as lines, must not be cut into other rows."""
    nested = text.count(b"[") > 1
    rows = _INNERMOST.findall(text) if nested else text.strip().splitlines()
    lengths = {len(each.translate(_SEPARATORS).split()) for each in rows} - {0}
    fitting = {value_count(feature.shape[axis:]) for axis in range(1, len(feature.shape))}
    if (nested or (len(rows) > 1 and lengths != {1})) and (wrong := lengths - fitting):
        cause = f"{feature.key!r} has a row of {min(wrong)} numbers, which shape={feature.shape} does not fit."
        raise BadRow(row, f"{cause} Correct the shape, or read it with Json or Text.")


def _absence(feature: ValueList | Raw, sample: bytes) -> str:
    members = members_of(sample)
    cause = f"it has no member that ends in {feature.key!r}. {list_keys(feature.key, members)}"
    if _KINDS.get(outer := feature.key.partition(".")[0]) is Json and outer in members:
        return f"{cause} For a field of the JSON, read dt.Json({outer!r}) and take it from each dict."
    if isinstance(feature, Blob | Raw):
        advice = 'If its ending varies, name each, as "jpg;png".'
    else:
        reading = "read it with Text or Bytes and " * isinstance(feature, Bytes)
        advice = f"If some samples lack it, {reading}give it a default= or shape=(None,)."
    return f"{cause} {advice} {AS_TAR_WRITES}"
