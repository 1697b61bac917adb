"""Iterating a dataset sample by sample, as torch's DataLoader and torchdata's StatefulDataLoader do.

Those loaders form a batch from one worker's samples, and take batches from the workers in turn. So worker `k` of `n`
yields the samples of steps `k`, `k + n`, ... of its rank, and the batches come out as our own loader deals them.
Where the loader would only stack the samples again, it is handed each batch whole.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import get_worker_info

from dali_torch.batch.columns import samples, split
from dali_torch.batch.deferred import Target, finish
from dali_torch.batch.per_sample import Allocate, private
from dali_torch.integrations.callers import Fetch, accelerate_shards, current_fetch
from dali_torch.integrations.handover import Whole, as_collated, shared
from dali_torch.native.jit import I64
from dali_torch.native.shared import SharedMemory
from dali_torch.order.counter import draw_seed
from dali_torch.order.ranks import placement
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import Dealt
from dali_torch.order.state import State
from dali_torch.sources.reader import Reader, Replacements, Request
from dali_torch.storage.readahead import FETCH_THREADS, Fetcher, ReadAhead, budget
from dali_torch.storage.stop import Stop

if TYPE_CHECKING:
    from dali_torch.datasets.base import Dataset

_PEEK_STEPS = 4  # More steps than a worker prefetches when the caller takes one.


def _placement(dataset: Dataset) -> tuple[int, int]:
    return placement(dataset.rank, dataset.world_size, dataset.parent_group if get_worker_info() else None)


def _own_share(dataset: Dataset) -> tuple[int, int]:
    """The rank and world size to deal by. All samples are this rank's if Accelerate will deal them."""
    return (0, 1) if dataset.resharded or accelerate_shards() else _placement(dataset)


def length_for(dataset: Dataset, size: int, loader: Any) -> int:
    """The length that makes torch's loader, which divides it by the batch size, report this rank's steps."""
    last_batch = "uneven" if loader.batch_size is None else "drop" if loader.drop_last else "split"
    deal = Deal(size, 0, loader.batch_size or 1, *_own_share(dataset), last_batch)
    return deal.steps * deal.batch_size


class SampleIterator(Iterator[Any]):
    def __init__(self, dataset: Dataset) -> None:
        info = get_worker_info()
        self._dataset = dataset
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        self._rank, self._world_size = _own_share(dataset)
        self._alone = _placement(dataset)[1] == 1
        seed = dataset.seed
        if seed is None:
            seed = 0 if not self._alone else info.seed - info.id if info else draw_seed()
        number, self._ticket = dataset.passes.begin()
        self._memory = budget() // self._workers
        lanes = dataset.lanes(dataset.shuffle, self._world_size, self._memory)
        self._epoch, self._yielded = Epoch(seed, number, dataset.shuffle, lanes), 0
        self._follow_with(number)
        self._batching: list[Any] | None = None
        self._steps: Iterator[tuple[int, Any]] | None = None
        self._waiting: list[Any] = []  # The rest of a step's samples, last first.

    def _follow_with(self, number: int) -> None:
        if self._worker == 0:
            self._dataset.passes.follow_with(number, self._ticket)

    def _layout(self) -> list[int]:
        return [self._world_size, self._workers]

    @cached_property
    def _start(self) -> dict[str, Any]:
        """torchdata asks for the state at every step, and a fingerprint may take long."""
        return State(self._epoch, 0).to_dict(self._dataset)

    def state_dict(self) -> dict[str, Any]:
        """One worker's place. Unlike our loader's state, it resumes only with the same ranks, workers and batches."""
        return {**self._start, "position": self._yielded, "layout": self._layout(), "batching": self._batching}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = State.from_dict(saved, self._dataset, self._dataset.shuffle)
        if saved.get("layout") != self._layout():
            raise ValueError("This state is of other ranks or workers. dali_torch's DataLoader can resume on any.")
        self._epoch, self._yielded, self._batching = state.epoch, state.position, saved.get("batching")
        self._steps, self._waiting = None, []
        vars(self).pop("_start", None)
        self._follow_with(state.epoch.number + 1)

    def _begin(self, fetch: Fetch | None) -> Iterator[tuple[int, Any]]:
        batch_size = len(fetch.placeholders) if fetch else 1
        last_batch = "uneven" if fetch is None else "drop" if fetch.drop_last else "split"
        if self._yielded and self._batching != [batch_size, last_batch]:
            raise ValueError(
                "This state is of another batch_size or drop_last. dali_torch's DataLoader can change them."
            )
        self._batching, self._counts_after = [batch_size, last_batch], 0 if self._alone else _PEEK_STEPS * batch_size
        deal = Deal(len(self._dataset), 0, batch_size, self._rank, self._world_size, last_batch)
        self._share = _Share(self._dataset, self._epoch, deal, self._worker, self._workers, self._memory)
        if fetch and fetch.plain:
            return self._share.batches(self._yielded, fetch.sent)
        return self._share.samples(self._yielded, by_step=fetch is not None)

    def __next__(self) -> Any:
        count = 1
        if not self._waiting:
            fetch = current_fetch(self)
            self._steps = self._steps or self._begin(fetch)
            try:
                size, step = next(self._steps)
            except StopIteration:
                self._follow_with(self._epoch.number + 1)
                raise
            if isinstance(step, Whole):
                count, size, step = size, 1, [step]
            # torch ends a batch early only when the worker is done, and the step before the last may be short too.
            if fetch and (fetch.plain or self._yielded + size < self._share.count):
                del fetch.placeholders[size:]
            self._waiting = step[::-1]
        if self._yielded <= self._counts_after < self._yielded + count:
            self._follow_with(self._epoch.number + 1)
        self._yielded += count
        return self._waiting.pop()


class _Share:
    """One worker's samples, numbered from 0."""

    def __init__(self, dataset: Dataset, epoch: Epoch, deal: Deal, worker: int, workers: int, memory: int) -> None:
        self._dataset, self._schedule, self._deal = dataset, Dealt(dataset, epoch, deal), deal
        self._worker, self._workers, self._memory = worker, workers, memory
        lengths = [self._length(other) for other in range(worker + 1)]
        self.count, self._base = lengths[-1], sum(lengths[:-1])

    def _length(self, worker: int) -> int:
        deal, steps = self._deal, range(worker, self._deal.steps, self._workers)
        last = [deal.bound(step + 1) - deal.bound(step) for step in steps[-2:]]
        return (len(steps) - len(last)) * deal.batch_size + sum(last)

    def _in_rank(self, first: int, last: int) -> I64:
        """The numbers that the rank's schedule has for some of this worker's samples."""
        own, deal = np.arange(first, last), self._deal
        if self._schedule.epoch.lanes or self._workers == 1:
            return self._base + own  # A stretch of the rank's lane, so that no two workers fetch one block.
        steps, within = np.divmod(own, deal.batch_size)
        steps = steps * self._workers + self._worker
        return np.where(steps == deal.steps - 1, deal.bound(deal.steps - 1), steps * deal.batch_size) + within

    def _bound(self, steps: int) -> int:
        """Samples in this worker's first `steps` steps. With several workers, only the last of each can be short."""
        return self._deal.bound(steps) if self._workers == 1 else min(steps * self._deal.batch_size, self.count)

    def batches(self, start: int, sent: bool) -> Iterator[tuple[int, Whole]]:
        """The size and batch of each step."""
        reader = self._dataset.reader(Target())
        for bounds, batch in self._loads(reader, start, reader.uniform, shared if sent else private):
            # All are finished first: sending one may move their common memory, in another thread.
            parts = [Whole(as_collated(finish(part, Target()), sent)) for part in split(batch, bounds)]
            yield from zip(np.diff(bounds).tolist(), parts, strict=True)

    def samples(self, start: int, by_step: bool) -> Iterator[tuple[int, list[Any]]]:
        """The size and samples of each step, or of any runs of them."""
        for bounds, batch in self._loads(self._dataset.reader(Target(stacked=False)), start, True, private):
            rows = samples(batch)
            for first, last in pairwise(bounds if by_step else [0, len(rows)]):
                yield last - first, rows[first:last]

    def _loads(self, reader: Reader, start: int, grouped: bool, allocate: Allocate) -> Iterator[tuple[list[int], Any]]:
        """One step, or several small ones, and the rows at which they begin and end."""
        replacements, steps = Replacements(self._deal.share), len(range(self._worker, self._deal.steps, self._workers))
        together = max(reader.grain // self._deal.batch_size, 1) if grouped else 1
        with ExitStack() as stack:
            ahead = staging = None
            if self._dataset.remote_bytes:
                staging, stop = SharedMemory(), Stop()
                pool = stack.enter_context(ThreadPoolExecutor(FETCH_THREADS, initializer=stop.obey))
                fetch, ends = Fetcher(staging), (self._base + start, self._base + self.count)
                ahead = ReadAhead(
                    self._dataset, self._schedule.window, *ends, self._memory, lambda task: pool.submit(fetch, task)
                )
                stack.callback(ahead.cancel)
                stack.callback(stop.set)
            for step in range(bisect_right(range(1, steps + 1), start, key=self._bound), steps, together):
                bounds = [max(self._bound(each), start) for each in range(step, min(step + together, steps) + 1)]
                first, last = bounds[0], bounds[-1]
                ids, draws, _ = self._schedule.samples(self._in_rank(first, last))
                request = Request(ids, draws, allocate)
                if ahead:
                    ahead.release(self._base + first)
                    staged, fetches = ahead.claim(self._base + first, self._base + last)
                    request = replace(request, staged=staged, staging=staging)
                    for fetched in fetches:
                        fetched.result()
                loaded = reader.load(request)
                replacements.report(loaded.replaced)
                yield [bound - first for bound in bounds], loaded.batch
