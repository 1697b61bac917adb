"""TFDS's syntax for parts of splits, such as `train[:95%]`, `train[:4shard]+test` and `all`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_PART = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")
_FORMS = "Write a name, or forms such as 'train[:95%]', 'train[100:200]', 'train[:4shard]+test' and 'all'."


class Stretch(NamedTuple):
    """Records [start, stop) of one shard of a split."""

    split: str
    shard: int
    start: int
    stop: int


def stretches(text: str, lengths: Mapping[str, Sequence[int]]) -> list[Stretch]:
    """What `text` chooses, in order, of splits whose shards have these lengths."""
    if not isinstance(text, str):
        raise TypeError(f"split must be a string, not {text!r}. {_FORMS}")
    chosen = []
    for name, start, stop in (each for part in text.split("+") for each in _ranges(part.strip(), lengths)):
        for shard, (length, end) in enumerate(zip(lengths[name], accumulate(lengths[name]), strict=True)):
            first, last = max(start - end + length, 0), min(stop - end + length, length)
            if first < last:
                chosen.append(Stretch(name, shard, first, last))
    if not chosen:
        raise ValueError(f"The split {text!r} has no records. Choose a larger part.")
    return chosen


def _ranges(part: str, lengths: Mapping[str, Sequence[int]]) -> Iterator[tuple[str, int, int]]:
    if part == "all":
        yield from ((name, 0, sum(shards)) for name, shards in lengths.items())
        return
    unknown = ValueError(f"{part!r} is no split. {_FORMS}")
    if not (match := _PART.fullmatch(part)):
        raise unknown
    name, first, first_unit, colon, last, last_unit = match.groups()
    if name not in lengths:
        raise ValueError(f"There is no split {name!r}. Choose from {list(lengths)}.")
    shards, count, unit = lengths[name], sum(lengths[name]), first_unit or last_unit
    if (part != name and not colon and (unit != "shard" or last)) or last_unit not in (None, unit):
        raise unknown
    try:
        start, stop = (None if each is None else float(each) if unit == "%" else int(each) for each in (first, last))
    except ValueError:
        raise unknown from None
    if unit == "shard":
        stop = stop if colon else start + 1  # type: ignore[operator]
        start, stop = sum(shards[: int(start or 0)]), sum(shards[: int(stop or len(shards))])
    elif unit:
        start, stop = (None if each is None else round(each * count / 100) for each in (start, stop))
    if max(abs(start or 0), abs(stop or 0)) > count:
        raise ValueError(f"{part!r} reaches past the {count:,} records of {name!r}.")
    chosen = range(count)[start:stop]  # type: ignore[misc,index]
    yield name, chosen.start, chosen.stop
