"""Features from a sample of records, for users who name none, or only keys and kinds."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dali_torch.batch.features import Bytes, Feature, Float32, Int64, Record, Shape, ValueList
from dali_torch.errors import DataError
from dali_torch.formats.contents import Malformed, Stored, read_contents
from dali_torch.formats.example.explain import list_keys

_DESCRIPTIONS: dict[str, type[ValueList]] = {"byte": Bytes, "float": Float32, "int": Int64}
_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)


@dataclass(frozen=True)
class Summary:
    """What the sample holds under one key. For a feature list, lengths are those of its steps."""

    key: str
    sequence: bool
    kinds: tuple[type[ValueList], ...]  # The commonest first. Empty if the key never has a value.
    lengths: tuple[int, int]  # The fewest and the most values, where there is a kind.
    missing: float  # The share of records that lack the key or a kind, in any step.
    pictures: bool

    @property
    def shape(self) -> Shape:
        """Fixed only if every record agrees, because a default would be an invention."""
        fewest, most = self.lengths
        return (None,) if self.missing or fewest != most or most == 0 else () if most == 1 else (most,)

    @property
    def feature(self) -> ValueList:
        return (self.kinds[0] if self.kinds else Bytes)(self.key, self.shape, sequence=self.sequence)


@dataclass(frozen=True)
class Survey:
    """The summaries of a sample, in the order of their keys. There are none if most records are not Examples."""

    records: int
    summaries: tuple[Summary, ...]

    def features(self) -> dict[str, Feature]:
        """Features that read all of the sample. The dict's `repr` can be pasted as `features=`."""
        features: dict[str, Feature] = {}
        for summary in self.summaries:
            # A key may name both a context feature and a list.
            features[f"{summary.key}/sequence" if summary.key in features else summary.key] = summary.feature
        return features or {"record": Record()}


def survey(payloads: Iterable[bytes]) -> Survey:
    """Summarise a sample. A malformed record is passed over here, and reported when it is read."""
    found: dict[tuple[str, bool], list[list[Stored]]] = defaultdict(list)
    records = others = 0
    for payload in payloads:
        records += 1
        try:
            contents = read_contents(payload)
        except Malformed:
            others += 1
            continue
        for key, stored in contents.features.items():
            found[key, False].append([stored])
        for key, steps in contents.lists.items():
            found[key, True].append(steps)
    if 2 * others > records:
        return Survey(records, ())
    return Survey(records, tuple(_summarise(*name, found[name], records - others) for name in sorted(found)))


def _summarise(key: str, sequence: bool, rows: list[list[Stored]], records: int) -> Summary:
    values = [stored for row in rows for stored in row if stored.kind]
    kinds = Counter(stored.kind for stored in values if stored.kind)
    counts = [stored.count for stored in values] or [0]
    heads = [stored.head for stored in values if stored.head]
    return Summary(
        key,
        sequence,
        kinds=tuple(kind for kind, _ in kinds.most_common()),
        lengths=(min(counts), max(counts)),
        missing=1 - sum(all(stored.kind for stored in row) for row in rows) / records,
        pictures=2 * sum(bool(_PICTURE.match(head)) for head in heads) > len(heads),
    )


def resolve(features: Any, sample: Callable[[], Iterable[bytes]]) -> Any:
    """`features` with nothing left to infer, for `features.flatten`. `sample` is called at most once, if needed.

    None gives every feature. The `tfrecord` package's forms, a list of keys or "byte", "float" and "int" as a dict's
    values, give that package's shapes: one number is `[B, 1]`. Where it could not batch rows, ours are ragged.
    """
    surveyed = functools.cache(lambda: survey(sample()))

    def walk(tree: Any) -> Any:
        if isinstance(tree, list) and tree and all(isinstance(key, str) for key in tree):
            tree = dict.fromkeys(tree)
        if isinstance(tree, Mapping):
            return {
                key: _described(key, value, surveyed()) if value is None or isinstance(value, str) else walk(value)
                for key, value in tree.items()
            }
        if isinstance(tree, list | tuple):
            return getattr(tree, "_make", type(tree))(map(walk, tree))
        return tree

    return surveyed().features() if features is None else walk(features)


def _described(key: str, description: str | None, sample: Survey) -> ValueList:
    if description is not None and description not in _DESCRIPTIONS:
        raise ValueError(f"{key!r} is described as {description!r}. Use one of {list(_DESCRIPTIONS)}, or a feature.")
    summary = next((summary for summary in sample.summaries if summary.key == key), None)
    if summary is None and sample.records:
        keys = list_keys(key, {summary.key for summary in sample.summaries})
        raise DataError(f"none of the {sample.records} records sampled has the feature {key!r}. {keys}")
    seen = summary.feature if summary else Bytes(key)
    kind = _DESCRIPTIONS[description] if description else type(seen)
    return kind(key, seen.shape or (() if kind is Bytes else (1,)), sequence=seen.sequence)
