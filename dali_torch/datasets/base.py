"""What all of our datasets share: order, ranks, indexing and iteration."""

from __future__ import annotations

import operator
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import DataLoader, IterableDataset, Subset

from dali_torch.batch.columns import samples
from dali_torch.batch.deferred import Target
from dali_torch.integrations.callers import accelerate_shards
from dali_torch.integrations.iteration import SampleIterator, length_for
from dali_torch.native.jit import I64
from dali_torch.order.counter import PassCounter, draw_seed
from dali_torch.order.draws import Draws
from dali_torch.order.ranks import process_group
from dali_torch.order.sampling import MAX_SAMPLES, Epoch, Lanes
from dali_torch.sources.reader import Reader, Replacements, Request
from dali_torch.storage.readahead import ByteRange, window_records


def snapshot(*values: object) -> bytes:
    """A digest that changes when the values do, even in place."""
    digest = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, Subset):
            value = np.asarray(value.indices, np.int64)
        try:
            pickle.Pickler(_Sink(digest), protocol=5).dump(value)
        except Exception:  # A lambda, a lock or a file: anything can be in a user's transform.
            digest.update(repr((id(value), value)).encode())
    return digest.digest()


class _Sink:
    def __init__(self, digest: xxhash.xxh3_128) -> None:
        self.write = digest.update


class Dataset(IterableDataset[Any]):
    """Samples with ids from 0 to `size`.

    Iterating gives this rank's share of an epoch. `len` and indexing cover all samples, whatever the rank.
    """

    size: int
    block = 1  # Consecutive ids that are worth fetching together.
    remote_bytes = 0.0  # The mean, over an epoch's samples, of the bytes that must be fetched.

    def __init__(
        self,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        if on_error not in ("raise", "replace"):
            raise ValueError(f"on_error must be 'raise' or 'replace', not {on_error!r}.")
        self.shuffle, self.rank, self.world_size, self.on_error = shuffle, rank, world_size, on_error
        self.seed = None if seed is None else operator.index(seed)
        self.passes = PassCounter()
        self.parent_group: tuple[int, int] | None = None
        self.resharded = False  # Whether this is a spawned worker's copy, whose samples Accelerate deals to ranks.
        self._cached: tuple[list[object], Reader] | None = None

    def reader(self, target: Target) -> Reader:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Tells this data from other data, wherever it is kept."""
        raise NotImplementedError

    def changeable(self) -> list[object]:
        """What users may change between epochs, and readers depend on."""
        return [self.on_error]

    def customised(self) -> bool:
        """Whether a user's subclass makes its own samples, which a reader would pass by."""
        return type(self).__getitem__ is not Dataset.__getitem__ or type(self).__iter__ is not Dataset.__iter__

    def epoch_size(self) -> int:
        """Samples in an epoch, over all ranks."""
        return self.size

    def lanes(self, shuffle: bool, world_size: int, memory: int) -> Lanes | None:
        return Lanes(world_size, window_records(self.remote_bytes, memory)) if self.remote_bytes else None

    def order(self, epoch: Epoch, positions: I64) -> I64:
        """The ids at some positions of an epoch."""
        return self.stream(epoch, epoch.places(positions, len(self)) if epoch.lanes else positions)

    def stream(self, epoch: Epoch, places: I64) -> I64:
        return epoch.stream(places, self.size, self.block)

    def ids_of(self, indexes: I64) -> I64:
        """The ids that indexes stand for, as `dataset[index]` or a sampler gives them."""
        size = len(self)
        for index in indexes[(indexes < -size) | (indexes >= size)]:
            raise IndexError(f"Index {index} is out of range for a dataset of {size} samples.")
        return np.where(indexes < 0, indexes + size, indexes)

    def remote_sizes(self, ids: I64) -> I64:
        return np.zeros_like(ids)

    def ranges(self, ids: I64) -> list[ByteRange]:
        return []

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next iteration. It reaches the workers of torch's DataLoader, persistent ones too."""
        self.passes.set_epoch(operator.index(epoch))

    def __len__(self) -> int:
        size = self.epoch_size()
        if size > MAX_SAMPLES:
            raise ValueError(f"An epoch of {size:,} samples is over the limit of {MAX_SAMPLES:,}.")
        if (caller := sys._getframe(1)).f_code is DataLoader.__len__.__code__:
            return length_for(self, size, caller.f_locals["self"])
        return size

    def __iter__(self) -> Iterator[Any]:
        from dali_torch.sources.map_style import Custom  # It subclasses this class.

        return SampleIterator(self if type(self).__getitem__ is Dataset.__getitem__ else Custom(self))

    def __getitem__(self, index: int) -> Any:
        return self._items([operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        return [self[index] for index in indexes] if self.customised() else self._items(indexes)

    def _items(self, indexes: Sequence[int]) -> list[Any]:
        """There is no epoch here, so random transforms follow torch's generator, as they do in torchvision."""
        parts = self.changeable()
        if self._cached is None or list(map(id, parts)) != list(map(id, self._cached[0])):
            self._cached = parts, self.reader(Target(stacked=False, plain=True))
        reader, ids = self._cached[1], self.ids_of(np.asarray(indexes, np.int64))
        if not len(ids):
            return []
        loaded = reader.load(Request(ids, Draws.at(draw_seed(), np.arange(len(ids)))))
        Replacements(len(self)).report(loaded.replaced)
        return samples(loaded.batch)

    def __add__(self, other: Any) -> Any:
        from dali_torch.datasets.mix import Mix  # It subclasses this class.

        return Mix([self, other])

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        inherited = {"parent_group": process_group() or self.parent_group, "resharded": accelerate_shards()}
        return {**self.__dict__, "_cached": None, **inherited}
