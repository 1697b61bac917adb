"""A user's sampler as schedules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from operator import xor
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from dali_torch.batch.seeding import Seeder
from dali_torch.order.cursor import Pass
from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Epoch
from dali_torch.order.schedule import SamplerSchedule
from dali_torch.sources.reader import Reader

_READ_AHEAD = 1 << 18  # A sampler may never end, so it is read this many samples ahead and no further.
_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def innermost(batches: Any) -> Any:
    return batches.sampler if type(batches) is BatchSampler else batches


def _indexes(batches: Iterable[Any], key: int) -> Iterator[list[int]]:
    """torch's random samplers draw from the global generator. Seeded by the pass, they can be resumed."""
    inner = innermost(batches)
    if type(inner) in _RANDOM and not inner.generator:
        with Seeder().borrowed() as seed:
            seed(key)
            batches = iter(batches)
            batches = chain(list(islice(batches, 1)), batches)  # They have made all their global draws by then.
    return map(list, batches)


def sampler_schedules(
    batches: Iterable[Any], reader: Reader, current: Pass, rank: int, skipped: int = 0
) -> Iterator[SamplerSchedule]:
    """The steps of a batch sampler from the pass's start on, in pieces of bounded size."""
    order, start, world_size = current.order, current.start, len(current.order.repeats[-1].counts)
    # The sampler has split the samples, so each of a rank's passes can be an epoch of its own.
    whole = [repeat for repeat in order.repeats if not repeat.start]
    epoch = Epoch(order.seed, order.number + sum(repeat.counts[rank] for repeat in whole), False)
    key = hash_of(epoch.seed, epoch.number, rank, 0) ^ (whole[0].salts[rank] if whole and not current.chosen else 0)
    salt = np.uint64(reduce(xor, (repeat.salts[rank] for repeat in order.repeats)))

    def schedule(final: bool) -> SamplerSchedule:
        draws = epoch.draws((start + np.arange(len(ids))) * world_size + rank).salted(np.full(len(ids), salt))
        return SamplerSchedule(reader.ids_of(np.array(ids, np.int64)), np.array(bounds), draws, start, final)

    if skipped:
        start = max(start, sum(map(len, islice(_indexes(batches, key), skipped))))
    if start:
        seen, again = (list(islice(chain.from_iterable(_indexes(batches, key)), start)) for _ in range(2))
        if seen != again:
            raise ValueError(
                "The sampler gives another order each time, so resuming inside an epoch would lose and repeat samples."
                " Give it a set_epoch that seeds it, or resume from the end of an epoch."
            )
    ids: list[int] = []
    bounds, skip = [0], start
    for step in _indexes(batches, key):
        if len(ids) >= _READ_AHEAD and step:
            yield schedule(final=False)
            start, ids, bounds = start + len(ids), [], [0]
        if step and np.ndim(step[0]):
            raise TypeError("The sampler gives lists of indexes. Pass it as batch_sampler=, and leave batch_size out.")
        ids += step[skip:]
        skip = max(skip - len(step), 0)
        bounds += [len(ids)] * (len(ids) > bounds[-1])
    if ids:
        yield schedule(final=True)
