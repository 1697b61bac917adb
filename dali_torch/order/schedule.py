"""What one rank is to load, step by step. Its samples are numbered from 0 in the order of delivery."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from dali_torch.native.jit import I64, Mask
from dali_torch.order.draws import Draws
from dali_torch.order.sampling import Deal, Epoch, Lanes

_PLAIN_WINDOW = 1 << 20  # For an epoch without lanes, such as one that was begun on a local copy of remote data.


class Ordered(Protocol):
    def order(self, epoch: Epoch, positions: I64, counts: I64 | None) -> I64:
        """The ids at some positions of an epoch. `counts` are the passes that their ranks have made over it before."""


class Schedule(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def final(self) -> bool:
        """Whether the pass ends with this schedule's last step."""

    def bound(self, steps: int) -> int:
        """Samples in the first `steps` steps."""

    def reached(self, steps: int) -> int:
        """The position to resume from after `steps` steps."""

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        """The ids and draws of some samples, and which of them are not padding."""

    def window(self, first: int) -> I64:
        """The ids from sample `first` on that are best fetched together."""


@dataclass(frozen=True)
class RankSchedule:
    """A rank's share of the dataset's own order."""

    data: Ordered
    epoch: Epoch
    deal: Deal
    final = True

    @property
    def steps(self) -> int:
        return self.deal.steps

    def bound(self, steps: int) -> int:
        return self.deal.bound(steps)

    def reached(self, steps: int) -> int:
        return self.deal.reached(steps)

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        positions = self.deal.positions(numbers)
        own, counts, draws = self.epoch.resolve(positions, self.deal.size)
        return self.data.order(self.epoch, own, counts), draws, positions < self.deal.size

    def window(self, first: int) -> I64:
        lanes, deal = self.epoch.lanes or Lanes(self.deal.world_size, _PLAIN_WINDOW), self.deal
        stretch, position = lanes.count * lanes.window, deal.start + deal.rank + first * deal.world_size
        count = min(-(-(stretch - position % stretch) // deal.world_size), lanes.window, deal.share - first)
        return self.samples(np.arange(first, first + count))[0]


@dataclass(frozen=True)
class WorkerSchedule:
    """The steps of a rank that fall to one of torch's workers, after the `start` samples that it has given already.

    torch takes batches from its workers in turn, so worker `k` of `n` makes steps `k`, `k + n`, ...
    """

    rank: RankSchedule
    worker: int
    workers: int
    start: int
    final = True

    def _length(self, worker: int) -> int:
        deal, steps = self.rank.deal, range(worker, self.rank.steps, self.workers)
        last = [deal.bound(step + 1) - deal.bound(step) for step in steps[-2:]]
        return (len(steps) - len(last)) * deal.batch_size + sum(last)

    @cached_property
    def _span(self) -> range:
        """This worker's stretch of the rank's samples, if the workers took theirs one after another."""
        lengths = [self._length(other) for other in range(self.worker + 1)]
        return range(sum(lengths[:-1]), sum(lengths))

    def _bound(self, steps: int) -> int:
        """`bound`, had nothing been given. With several workers, only the last step of each can be short."""
        return self.rank.bound(steps) if self.workers == 1 else min(steps * self.rank.deal.batch_size, len(self._span))

    @cached_property
    def _left(self) -> range:
        count = len(range(self.worker, self.rank.steps, self.workers))
        return range(bisect_right(range(1, count + 1), self.start, key=self._bound), count)

    @property
    def steps(self) -> int:
        return len(self._left)

    def bound(self, steps: int) -> int:
        return max(self._bound(self._left.start + steps) - self.start, 0)

    def reached(self, steps: int) -> int:
        return self.start + self.bound(steps)

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        own, deal = self.start + numbers, self.rank.deal
        if self.rank.epoch.lanes or self.workers == 1:
            return self.rank.samples(self._span.start + own)  # One stretch, so that no two workers fetch one block.
        steps, within = np.divmod(own, deal.batch_size)
        steps = steps * self.workers + self.worker
        firsts = np.where(steps == deal.steps - 1, deal.bound(deal.steps - 1), steps * deal.batch_size)
        return self.rank.samples(firsts + within)

    def window(self, first: int) -> I64:
        if self.rank.epoch.lanes or self.workers == 1:
            return self.rank.window(self._span.start + self.start + first)
        return self.samples(np.arange(first, min(first + _PLAIN_WINDOW, self.bound(self.steps))))[0]


@dataclass(frozen=True, eq=False)
class SamplerSchedule:
    """Steps that a user's sampler chose, after `start` samples that it gave this rank before."""

    ids: I64
    bounds: I64
    draws: Draws
    start: int
    final: bool

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1

    def bound(self, steps: int) -> int:
        return int(self.bounds[min(steps, self.steps)])

    def reached(self, steps: int) -> int:
        return self.start + self.bound(steps)

    def samples(self, numbers: I64) -> tuple[I64, Draws, Mask]:
        return self.ids[numbers], self.draws[numbers], np.ones(len(numbers), bool)

    def window(self, first: int) -> I64:
        return self.ids[first:]
