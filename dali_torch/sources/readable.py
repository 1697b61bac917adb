"""Recognising our datasets, also inside torch's `Subset` and `ConcatDataset`, and opening their readers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, Subset

from dali_torch.order.counter import PassCounter
from dali_torch.order.sampling import MAX_SAMPLES
from dali_torch.sources.map_style import ItemReader
from dali_torch.sources.mix import MixReader
from dali_torch.sources.reader import Reader
from dali_torch.sources.subset import SubsetReader


class Readable:
    """What the loader knows of our datasets. Its own names begin with `_`, to keep clear of a subclass's."""

    shuffle: bool | None = None
    seed: int | None = None
    rank: int | None = None
    world_size: int | None = None
    on_error: str = "raise"
    _given: Mapping[str, Any] = MappingProxyType({})  # The settings that `__init__` was given.

    @cached_property
    def _passes(self) -> PassCounter:
        """Made on first use only for a subclass that never calls `__init__`."""
        return PassCounter()

    def _open_reader(self, frozen: bool) -> Reader:
        """The samples as our own class makes them. Unless `frozen`, it must be quick, and is used at once."""
        raise NotImplementedError

    def _overrides(self, method: str) -> bool:
        """Whether a user's subclass has its own."""
        return not str(getattr(getattr(type(self), method), "__module__", "")).startswith("dali_torch.")

    def _setting(self, name: str) -> Any:
        """`shuffle`, `seed`, `rank` or `world_size`. A user's subclass may use these names for itself."""
        return getattr(self, name) if type(self).__module__.startswith("dali_torch.") else self._given.get(name)

    def _listens(self) -> bool:
        """Whether code of the user's is waiting for `set_epoch`."""
        return self._overrides("set_epoch")

    def _parts(self) -> list[Any]:
        """The datasets that it is made of."""
        return []

    def fingerprint(self) -> str:
        """A short text that tells this data from other data, wherever it is kept."""
        return self._open_reader(frozen=True).fingerprint()


def members(dataset: Any) -> list[Readable]:
    """Our datasets that it is or wraps. None, if any is someone else's or has its own `__iter__`."""
    if isinstance(dataset, Readable):
        return [] if dataset._overrides("__iter__") else [dataset]
    found = list(map(members, _wrapped(dataset)))
    return [member for each in found for member in each] if all(found) else []


def counters(dataset: Any) -> list[PassCounter]:
    """Of every dataset in it on which `set_epoch` can be called."""
    own = isinstance(dataset, Readable)
    parts = dataset._parts() if own else _wrapped(dataset)
    return [*([dataset._passes] if own else []), *(counter for part in parts for counter in counters(part))]


def _wrapped(dataset: Any) -> list[Any]:
    return [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets if _is_concat(dataset) else []


def _is_concat(dataset: Any) -> bool:
    return isinstance(dataset, ConcatDataset)


def common(datasets: list[Readable], name: str, place: str) -> Any:
    """The `shuffle`, `seed`, `rank` or `world_size` of them all."""
    values = {bool(dataset._setting(name)) if name == "shuffle" else dataset._setting(name) for dataset in datasets}
    if len(values) > 1:
        raise ValueError(f"The datasets differ in {name}. Pass {name}= to {place}, which decides for all of them.")
    return values.pop()


def reader_of(dataset: Any, frozen: bool = True, foreign: Callable[[Any], Reader] | None = None) -> Reader:
    """For a dataset that has `members`, or else with `foreign`, which opens other people's."""
    if isinstance(dataset, Readable):
        reader = _own_reader(dataset, frozen)
    elif parts := [reader_of(part, frozen, foreign) for part in _wrapped(dataset)]:
        reader = _wrapper_reader(dataset, parts, frozen)
    else:
        assert foreign
        reader = foreign(dataset)
    if len(reader) > MAX_SAMPLES:
        raise ValueError(f"An epoch of {len(reader):,} samples is over the limit of {MAX_SAMPLES:,}.")
    return reader


def _own_reader(dataset: Any, frozen: bool) -> Reader:
    if dataset._overrides("__getitem__") or dataset._overrides("__getitems__"):
        return ItemReader(dataset, dataset.fingerprint, False, batched=dataset._overrides("__getitems__"))
    reader = dataset._open_reader(frozen)
    shortened = dataset._overrides("__len__") and len(dataset) != len(reader)
    return SubsetReader(reader, range(len(dataset)), frozen) if shortened else reader


def _wrapper_reader(dataset: Any, parts: list[Reader], frozen: bool) -> Reader:
    base = ConcatDataset if _is_concat(dataset) else Subset
    own = [
        method
        for method in ("__getitem__", "__getitems__", "__len__")
        if getattr(type(dataset), method, None) is not getattr(base, method, None)
    ]
    if own:
        fingerprint = partial(_wrapper_fingerprint, dataset, parts)
        return ItemReader(dataset, fingerprint, False, batched="__getitems__" in own)
    if base is Subset:
        return SubsetReader(parts[0], dataset.indices, frozen)
    if ConcatDataset.cumsum(parts) != list(dataset.cumulative_sizes):
        raise ValueError("A dataset has changed its size since this ConcatDataset was made. Make it again.")
    return MixReader(parts)


def _wrapper_fingerprint(dataset: Any, parts: list[Reader]) -> str:
    indices = list(map(int, getattr(dataset, "indices", ())))
    return xxhash.xxh3_64_hexdigest(repr((indices, [part.fingerprint() for part in parts])).encode())
