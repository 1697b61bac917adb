"""Users' samplers as schedules, and the sampler that a loader shows when it has none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dali_torch.batch.seeding import borrowed_generators
from dali_torch.datasets.base import Dataset
from dali_torch.order.cursor import Cursor
from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Epoch
from dali_torch.order.schedule import Listed

_LEG_SAMPLES = 1 << 18  # A sampler may never end, so it is read this far ahead and no further.


_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class EpochSampler(DistributedSampler[int]):
    """Frameworks announce epochs to `loader.sampler.set_epoch`, and add no sharding to a sampler of this type."""

    def __init__(self, cursor: Cursor, shuffle: bool) -> None:
        self._cursor, self.shuffle = cursor, shuffle
        self._restored = self._offset = 0

    def restored(self, epoch: int) -> None:
        self._restored, self._offset = epoch, 0

    def set_epoch(self, epoch: int) -> None:
        if epoch == 0 and self._restored:  # Fabric counts from 0 in each run, whatever has been restored.
            self._offset = self._restored
        self._restored = 0
        self._cursor.set_epoch(epoch + self._offset)

    def __len__(self) -> int:
        raise TypeError("A dali_torch DataLoader has no sampler of its own. Use len(loader) or loader.epoch_size().")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[int]:
        raise TypeError(
            "A dali_torch DataLoader decides its own order, so another loader cannot be built from its sampler."
            " Iterate the loader itself. To resume, use its state_dict and load_state_dict."
        )


@dataclass(frozen=True)
class Sampled:
    """A loader's `shuffle` where a sampler decides. Lightning's `predict` rebuilds it with this, and no samplers."""

    sampler: Any
    batch_sampler: Any

    def __bool__(self) -> bool:
        return False


def innermost(batches: Any) -> Any:
    return batches.sampler if type(batches) is BatchSampler else batches


def ignores_ranks(batches: Any) -> bool:
    """Whether this is one of torch's samplers that cover the whole dataset on every rank."""
    return type(innermost(batches)) in (SequentialSampler, RandomSampler, WeightedRandomSampler)


def sample_count(batches: Any) -> int | None:
    """The samples that a batch sampler gives, if that can be known without running it."""
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, Sized):
        return None
    return len(batches) * batches.batch_size if batches.drop_last else len(batches.sampler)


def _indexes(batches: Iterable[Any], epoch: Epoch, rank: int) -> Iterator[list[int]]:
    """torch's random samplers draw from the global generator. Seeded by the epoch, they can be resumed."""
    inner = innermost(batches)
    with ExitStack() as stack:
        if type(inner) in _RANDOM and not inner.generator:
            stack.enter_context(borrowed_generators())(hash_of(epoch.seed, epoch.number, rank, 0))
            batches = iter(batches)
            batches = chain(list(islice(batches, 1)), batches)  # They have made all their global draws by then.
    return map(list, batches)


def legs(
    batches: Iterable[Any], dataset: Dataset, epoch: Epoch, start: int, rank: int, world_size: int
) -> Iterator[Listed]:
    """The steps of a batch sampler after its first `start` samples, in pieces of bounded size."""
    steps, ids, bounds = _indexes(batches, epoch, rank), [], [0]
    if start:
        seen = list(islice(chain.from_iterable(_indexes(batches, epoch, rank)), start))
        if seen != list(islice(chain.from_iterable(_indexes(batches, epoch, rank)), start)):
            raise ValueError(
                "The sampler gives another order each time, so resuming inside an epoch would lose and repeat samples."
                " Give it a set_epoch that seeds it, or resume from the end of an epoch."
            )
    skip = start
    for step in chain(steps, [None]):
        if step is not None:
            ids += step[skip:]
            skip = max(skip - len(step), 0)
            bounds += [len(ids)] * (len(ids) > bounds[-1])
        if ids and (step is None or len(ids) >= _LEG_SAMPLES):
            yield Listed(dataset.ids_of(np.array(ids, np.int64)), np.array(bounds), start, epoch, rank, world_size)
            start, ids, bounds = start + len(ids), [], [0]
