"""What all of our datasets share: their settings, indexing, and iteration."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

from torch.utils import data as torch_data

from dali_torch.integrations import timm, torch_internals
from dali_torch.integrations.torch_loader import SampleIterator, Surroundings, items, visible_length
from dali_torch.order.counter import PassCounter
from dali_torch.sources.readable import Readable


class Dataset(Readable, torch_data.Dataset[Any]):
    """`len` and indexing cover all samples, whatever the rank.

    To torch it is a map-style dataset, unless it is told how to order or shard itself. Then it is an `IterableDataset`,
    and iterating gives this rank's share of an epoch.
    """

    _surroundings = Surroundings()

    def __init__(
        self,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        if on_error not in ("raise", "replace"):
            raise ValueError(f"on_error must be 'raise' or 'replace', not {on_error!r}.")
        given = None if seed is None else operator.index(seed)
        self._given = {"shuffle": bool(shuffle), "seed": given, "rank": rank, "world_size": world_size}
        vars(self).update({**self._given, **vars(self)}, on_error=on_error, _passes=PassCounter())
        self._order_is_open = shuffle is None  # Then a trainer that shuffles other datasets shuffles this one.
        if (shuffle, seed, rank, world_size) != (None,) * 4 or self._overrides("__iter__"):
            self.__class__ = _iterable(cast(Any, type(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "transform":
            timm.heed(self)

    def _count(self) -> int:
        """The samples of an epoch, over all ranks."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, in our loader and in torch's, with persistent workers too.

        Args:
            epoch: Its number.
        """
        self._passes.set_epoch(operator.index(epoch))

    def __len__(self) -> int:
        return visible_length(self, self._count())

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self, torch_data.IterableDataset) or torch_internals.iterable_fetch():
            return SampleIterator(self)
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return items(self._open_reader(frozen=False), [operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        if self._overrides("__getitem__"):
            return [self[index] for index in indexes]
        return items(self._open_reader(frozen=False), indexes, torch_internals.map_style_fetch())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_surroundings": self._surroundings.now(self)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that `_iterable` has made."""
        plain = vars(type(self)).get("_map_style_class")
        return super().__reduce_ex__(protocol) if plain is None else (_new_iterable, (plain,), self.__getstate__())


@cache
def _iterable(cls: Any) -> Any:
    if issubclass(cls, torch_data.IterableDataset):
        return cls
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_map_style_class": cls}
    return type(cls.__name__, (cls, torch_data.IterableDataset), names)


def _new_iterable(cls: Any) -> Any:
    return cls.__new__(_iterable(cls))
