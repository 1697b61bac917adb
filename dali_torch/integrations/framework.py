"""What a training framework would have told its own sampler, and which of a user's samplers it is to split."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dali_torch.loader.epochs import Dealing
from dali_torch.sources.readable import members

_UNSHARDED = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass(frozen=True)
class Framework:
    rank: int = 0  # In the data-parallel group.
    world_size: int = 1
    seed: int | None = None  # None where its sampler would draw from torch's generator.
    device: torch.device | None = None
    shards: bool = True  # Whether it would split torch's loader among the ranks.
    shuffles: bool = False  # Whether it would shuffle a loader whose order was left open.
    unshuffles: bool = False  # Whether it would turn shuffling off.
    stored_order: bool = False  # As in `Sharing`.
    whole_batches: bool = False


def order_is_open(dataset: Any) -> bool:
    """Whether the user has given `shuffle=` to none of our datasets in it."""
    return all(
        getattr(each, "_order_is_open", False) and not each._setting("shuffle")
        for each in members(dataset) or [dataset]
    )


def ending(dealing: Dealing, size: int) -> str:
    """Its `last_batch`. Where equal steps cannot be had otherwise, samples are repeated, as frameworks do."""
    try:
        dealing.deal(size)
    except ValueError:
        return "pad"
    return dealing.last_batch


def _shards_itself(sampler: Any) -> bool:
    if isinstance(sampler, DistributedSampler) or any(hasattr(sampler, name) for name in ("rank", "process_index")):
        return True
    return any(
        _shards_itself(getattr(sampler, name)) for name in ("sampler", "batch_sampler") if hasattr(sampler, name)
    )


def sampler_to_split(batches: Any, size: int, detected: bool) -> Any:
    """The sampler inside `batches` if it gives every rank a whole epoch, and None if it gives each its share."""
    plain = type(getattr(batches, "_batch_sampler", batches)) is BatchSampler  # Lightning wraps it to predict.
    sampler = batches.sampler if plain else None
    if type(sampler) in _UNSHARDED:
        return sampler
    if not detected or _shards_itself(batches):
        return None
    if isinstance(sampler, Sized) and len(sampler) >= size:
        return sampler
    raise ValueError(
        f"It is unclear whether this {type(sampler if plain else batches).__name__} gives each rank its own samples. If"
        " it does, pass rank= and world_size= to the loader. To have samples split among the ranks, use a Subset, a"
        " SubsetRandomSampler, or a DistributedSampler inside your batch sampler."
    )
