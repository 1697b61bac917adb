"""Other ways to share an epoch among ranks, which training frameworks ask for."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dali_torch.batch.seeding import Seeder
from dali_torch.native.jit import I64
from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import Ordered


@dataclass(frozen=True)
class Sharing:
    """What a framework changes about the way an epoch is dealt."""

    seed: int | None = None  # Orders the samples if the user has given no seed.
    sampler: Any = None  # It gives a whole epoch, which is to be dealt.
    stored_order: bool = False  # Without shuffling, remote data is dealt as local data is.
    whole_batches: bool = False  # Without shuffling, each rank's batch is a run of consecutive samples.
    skip: int = 0  # Steps to leave out, from the epoch's start.


@dataclass(frozen=True, eq=False)
class Sampled:
    """The order that a sampler gave."""

    ids: I64

    def order(self, epoch: Epoch, positions: I64, counts: I64 | None) -> I64:
        return self.ids[positions]


def sampler_key(sampler: Any, seed: int, epoch: int) -> int:
    """Ranks with the same key draw the same indexes."""
    generator = getattr(sampler, "generator", None)
    return hash_of(seed, epoch, generator.initial_seed() if isinstance(generator, torch.Generator) else 0)


def draw_indexes(sampler: Any, key: int) -> I64:
    """One epoch of a sampler, with the generators that it may draw from seeded by `key`."""
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator(sampler.generator.device).manual_seed(key)
    with Seeder().borrowed() as seed:
        seed(key)
        indexes = np.fromiter(sampler, np.int64)
    if len(indexes) != len(sampler):
        raise ValueError(f"The sampler gave {len(indexes)} indexes, but its length is {len(sampler)}. Mend __len__.")
    return indexes


@dataclass(frozen=True)
class WholeBatches:
    """Reorders each step of `data`, so that the ranks' batches, joined in the order of the ranks, are in its order."""

    data: Ordered
    deal: Deal

    def order(self, epoch: Epoch, positions: I64, counts: I64 | None) -> I64:
        deal, ranks = replace(self.deal, rank=0), self.deal.world_size
        numbers, rank = np.divmod(positions - deal.start, ranks)
        last = deal.bound(deal.steps - 1)  # The last two steps may be short.
        first = np.where(numbers >= last, last, numbers - numbers % deal.batch_size)
        end = np.where(numbers >= last, deal.share, np.minimum(first + deal.batch_size, last))
        start = deal.start + first * ranks
        each, longer = np.divmod(np.minimum(deal.start + end * ranks, deal.size) - start, ranks)
        moved = start + rank * each + np.minimum(rank, longer) + numbers - first
        return self.data.order(epoch, np.where(numbers < 0, positions, moved), counts)
