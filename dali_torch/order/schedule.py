"""What one rank is to load, step by step. Its samples are numbered from 0 in the order of delivery."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dali_torch.native.jit import I64, Mask
from dali_torch.order.draws import Draws
from dali_torch.order.sampling import Deal, Epoch, Lanes

if TYPE_CHECKING:
    from dali_torch.datasets.base import Dataset

_PLAIN_WINDOW = 1 << 16  # For an epoch that was begun on a local copy of remote data, and so has no lanes.


class Schedule(Protocol):
    @property
    def steps(self) -> int: ...

    def bound(self, steps: int) -> int:
        """Samples in the first `steps` steps."""

    def reached(self, steps: int) -> int:
        """The position to resume from after `steps` steps."""

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        """The ids and draws of some samples, and which of them are not padding."""

    def window(self, first: int) -> I64:
        """The ids from sample `first` on that are best fetched together."""


@dataclass(frozen=True)
class Dealt:
    """A rank's share of the dataset's own order."""

    dataset: Dataset
    epoch: Epoch
    deal: Deal

    @property
    def steps(self) -> int:
        return self.deal.steps

    def bound(self, steps: int) -> int:
        return self.deal.bound(steps)

    def reached(self, steps: int) -> int:
        return self.deal.reached(steps)

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        positions = self.deal.positions(numbers)
        valid = positions < self.deal.size
        ids = self.dataset.order(self.epoch, positions if valid.all() else positions % self.deal.size)
        return ids, self.epoch.draws(positions), valid

    def window(self, first: int) -> I64:
        lanes, deal = self.epoch.lanes or Lanes(self.deal.world_size, _PLAIN_WINDOW), self.deal
        stretch, position = lanes.count * lanes.window, deal.start + deal.rank + first * deal.world_size
        count = min(-(-(stretch - position % stretch) // deal.world_size), lanes.window, deal.share - first)
        return self.samples(np.arange(first, first + count))[0]


@dataclass(frozen=True, eq=False)
class Listed:
    """Steps that a user's sampler chose, after `start` samples that it gave this rank before."""

    ids: I64
    bounds: I64
    start: int
    epoch: Epoch
    rank: int
    world_size: int

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1

    def bound(self, steps: int) -> int:
        return int(self.bounds[min(steps, self.steps)])

    def reached(self, steps: int) -> int:
        return self.start + self.bound(steps)

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        draws = self.epoch.draws((self.start + numbers) * self.world_size + self.rank)
        return self.ids[numbers], draws, np.ones(len(numbers), bool)

    def window(self, first: int) -> I64:
        return self.ids[first:]
