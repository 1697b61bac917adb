"""Features from what the records hold, for users who name none, or only keys and kinds."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_torch.batch.features import Bytes, Feature, Float32, Int64, Record, Shape, ValueList
from dali_torch.errors import DataError
from dali_torch.formats.contents import Malformed, read_contents
from dali_torch.formats.example.census import Census, Counts, Tally, merged
from dali_torch.formats.example.explain import list_keys

_DESCRIPTIONS: dict[str, type[ValueList]] = {"byte": Bytes, "float": Float32, "int": Int64}
_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)
_NO_NAME = re.compile("[\0-\x08\n\x0e-\x1f\udc80-\udcff]")  # Control characters, and bytes that are not UTF-8.
_LOOKS = 32  # Records in which to look for pictures.


@dataclass(frozen=True)
class Summary:
    """What the records hold under one key. For a feature list, lengths are those of its steps."""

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
    """Summaries of some records, in the order of their keys. There are none if most records are not Examples."""

    records: int
    summaries: tuple[Summary, ...]
    whole: bool = False  # Whether those are all the records, and all their keys.

    def features(self) -> dict[str, Feature]:
        """Features that read all those records. The dict's `repr` can be pasted as `features=`."""
        features: dict[str, Feature] = {}
        for summary in self.summaries:
            # A key may name both a context feature and a list.
            features[f"{summary.key}/sequence" if summary.key in features else summary.key] = summary.feature
        return features or {"record": Record()}


def survey(payloads: Sequence[bytes], whole: bool = False) -> Survey:
    """Summarise a sample. A malformed record is passed over here, and reported when it is read."""
    census, sizes = Census(), np.array(list(map(len, payloads)), np.int64)
    census.count(np.frombuffer(b"".join([*payloads, bytes(8)]), np.uint8), sizes.cumsum() - sizes, sizes)
    return summarise([census.findings()], whole, pictures_in(payloads))


def are_examples(counts: Counts) -> bool:
    """Whether at least half of the records are. It is not enough that they parse."""
    records, malformed, odd, _, tallies = counts
    unnamed = max((held for key, _, (held, *_) in tallies if _NO_NAME.search(key)), default=0)
    return 2 * (malformed + max(odd, unnamed)) <= records


def summarise(censuses: Iterable[Counts], whole: bool, pictures: Iterable[tuple[str, bool]] = ()) -> Survey:
    counts = merged(censuses)
    if not are_examples(counts):
        return Survey(counts.records, (), whole)
    parsed = counts.records - counts.malformed
    summaries = (_summary(*each, parsed, each[:2] in pictures) for each in counts.tallies)
    return Survey(counts.records, tuple(summaries), whole and counts.complete)


def _summary(key: str, sequence: bool, tally: Tally, records: int, pictures: bool) -> Summary:
    uses: dict[type[ValueList], int] = {Bytes: tally.strings, Float32: tally.floats, Int64: tally.integers}
    kinds = tuple(sorted(filter(uses.get, uses), key=lambda kind: -uses[kind]))
    lengths = (tally.fewest, tally.most) if kinds else (0, 0)
    return Summary(key, sequence, kinds, lengths, 1 - tally.whole / records, pictures)


def pictures_in(payloads: Sequence[bytes]) -> set[tuple[str, bool]]:
    """The keys, and whether each is a feature list's, under which most strings begin as pictures do."""
    votes: Counter[tuple[str, bool]] = Counter()
    for payload in payloads[:: len(payloads) // _LOOKS + 1]:
        with suppress(Malformed):
            contents = read_contents(payload)
            named = [((key, False), stored) for key, stored in contents.features.items()]
            named += [((key, True), stored) for key, steps in contents.lists.items() for stored in steps]
            for name, stored in named:
                votes[name] += 1 if _PICTURE.match(stored.head) else -bool(stored.head)
    return set(+votes)


def resolve(features: Any, look: Callable[[], Survey]) -> Any:
    """`features` with nothing left to infer, for `features.flatten`. `look` is called at most once, if needed.

    None gives every feature. The `tfrecord` package's forms, a list of keys or "byte", "float" and "int" as a dict's
    values, give that package's shapes: one number is `[B, 1]`. Where it could not batch rows, ours are ragged.
    """
    surveyed = functools.cache(look)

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
        none = "no record" if sample.whole else f"none of the {sample.records} records sampled"
        raise DataError(f"{none} has the feature {key!r}. {keys}")
    seen = summary.feature if summary else Bytes(key)
    kind = _DESCRIPTIONS[description] if description else type(seen)
    return kind(key, seen.shape or (() if kind is Bytes else (1,)), sequence=seen.sequence)
