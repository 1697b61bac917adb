"""Iterating a dataset sample by sample, as torch's DataLoader and torchdata's StatefulDataLoader do.

Those loaders form a batch from one worker's samples, and take batches from the workers in turn. So worker `k` of `n`
yields the samples of steps `k`, `k + n`, ... of its rank, and the batches come out as our own loader deals them.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dali_torch.columns import samples
from dali_torch.datasets.reader import Replacements, Request
from dali_torch.datasets.schedule import Dealt
from dali_torch.datasets.state import State
from dali_torch.jit import I64
from dali_torch.ranks import placement
from dali_torch.sampling import Deal, Epoch
from dali_torch.storage.readahead import FETCH_THREADS, Fetcher, ReadAhead, budget
from dali_torch.storage.shared import SharedMemory
from dali_torch.transforms.finish import Target

if TYPE_CHECKING:
    from dali_torch.datasets.base import Dataset

_MAX_WORKERS = 500
_PEEK_STEPS = 4  # More steps than a worker prefetches when the caller takes one.


class PassCounter:
    """Gives all workers of one pass over a dataset the same epoch, though each has its own copy of the dataset.

    Each worker counts its own passes, in shared memory. Worker 0 writes down the epoch of the pass after.
    """

    def __init__(self) -> None:
        # The epochs of even and odd passes, the number of `set_epoch` calls, and each worker's passes.
        self._cells = torch.zeros(3 + _MAX_WORKERS, dtype=torch.int64, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        self._cells = state["_cells"].share_memory_()  # A deep copy's are private.

    def set_epoch(self, epoch: int) -> None:
        self._cells[:2] = epoch
        self._cells[2] += 1

    def begin(self, worker: int, workers: int) -> tuple[int, tuple[int, int]]:
        """The epoch of a new pass, and a ticket for `follow_with`."""
        if workers > _MAX_WORKERS:
            raise ValueError(f"{workers} workers are over the limit of {_MAX_WORKERS}.")
        count = int(self._cells[3 + worker])
        self._cells[3 + worker :: workers] = count + 1  # Also for the extra workers that a later pass may have.
        return int(self._cells[count % 2]), (1 - count % 2, int(self._cells[2]))

    def follow_with(self, epoch: int, ticket: tuple[int, int]) -> None:
        if self._cells[2] == ticket[1]:
            self._cells[ticket[0]] = epoch


def _torch_batch() -> tuple[list[None], bool] | None:
    """The placeholders of the batch that torch's loader is filling, and its `drop_last`, if it is the caller.

    Ranks can only take equal steps if the batch size is known, and torch tells a dataset nothing.
    """
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "fetch" and "possibly_batched_index" in frame.f_code.co_varnames):
        frame = frame.f_back
    if frame is None or not frame.f_locals["self"].auto_collation:
        return None
    return frame.f_locals["possibly_batched_index"], frame.f_locals["self"].drop_last


class SampleIterator(Iterator[Any]):
    def __init__(self, dataset: Dataset) -> None:
        from dali_torch.datasets.base import draw_seed

        info = get_worker_info()
        self._dataset = dataset
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        inherited = dataset.parent_group if info else None
        self._rank, self._world_size = placement(dataset.rank, dataset.world_size, inherited)
        seed = dataset.seed
        if seed is None:
            seed = 0 if self._world_size > 1 else info.seed - info.id if info else draw_seed()
        number, self._ticket = dataset.passes.begin(self._worker, self._workers)
        self._memory = budget() // self._workers
        lanes = dataset.lanes(dataset.shuffle, self._world_size, self._memory)
        self._epoch, self._yielded = Epoch(seed, number, dataset.shuffle, lanes), 0
        self._follow_with(number)
        self._samples: Iterator[Any] | None = None

    def _follow_with(self, number: int) -> None:
        if self._worker == 0:
            self._dataset.passes.follow_with(number, self._ticket)

    def _layout(self) -> list[int]:
        return [self._world_size, self._workers]

    def state_dict(self) -> dict[str, Any]:
        """One worker's place. Unlike our loader's state, it resumes only with the same ranks, workers and batches."""
        return {**State(self._epoch, self._yielded).to_dict(self._dataset), "layout": self._layout()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = State.from_dict(saved, self._dataset, self._dataset.shuffle)
        if saved.get("layout") != self._layout():
            raise ValueError("This state is of other ranks or workers. dali_torch's DataLoader can resume on any.")
        self._epoch, self._yielded, self._samples = state.epoch, state.position, None
        self._follow_with(state.epoch.number + 1)

    def __next__(self) -> Any:
        if self._samples is None:
            batch = _torch_batch()
            last_batch = "uneven" if batch is None else "drop" if batch[1] else "split"
            deal = Deal(len(self._dataset), 0, len(batch[0]) if batch else 1, self._rank, self._world_size, last_batch)
            self._samples = _Share(self._dataset, self._epoch, deal, self._worker, self._workers).samples(
                self._yielded, self._memory
            )
            self._counts_after = _PEEK_STEPS * deal.batch_size if self._world_size > 1 else 0
        try:
            sample = next(self._samples)
        except StopIteration:
            self._follow_with(self._epoch.number + 1)
            raise
        if self._yielded == self._counts_after:
            self._follow_with(self._epoch.number + 1)
        self._yielded += 1
        return sample


class _Share:
    """One worker's samples, numbered from 0."""

    def __init__(self, dataset: Dataset, epoch: Epoch, deal: Deal, worker: int, workers: int) -> None:
        self._dataset, self._schedule, self._deal = dataset, Dealt(dataset, epoch, deal), deal
        self._worker, self._workers = worker, workers
        lengths = [self._length(other) for other in range(worker + 1)]
        self._count, self._base = lengths[-1], sum(lengths[:-1])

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

    def samples(self, start: int, memory: int) -> Iterator[Any]:
        reader, deal = self._dataset.reader(Target(stacked=False)), self._deal
        replacements = Replacements(deal.share)
        with ExitStack() as stack:
            ahead = staging = None
            if self._dataset.remote_bytes:
                staging, pool = SharedMemory(), stack.enter_context(ThreadPoolExecutor(FETCH_THREADS))
                fetch, ends = Fetcher(staging), (self._base + start, self._base + self._count)
                ahead = ReadAhead(
                    self._dataset, self._schedule.window, *ends, memory, lambda task: pool.submit(fetch, task)
                )
                stack.callback(ahead.cancel)
            # A short batch before the last must be ended by hand: torch ends one early only when the worker is done.
            short = deal.steps - 2 if self._workers == 1 and deal.steps > 1 else 0
            cut_at = deal.bound(short) if self._workers == 1 and deal.bound(short + 1) % deal.batch_size else -1
            for first in range(start, self._count, reader.grain):
                last = min(first + reader.grain, self._count)
                ids, draws, _ = self._schedule.samples(self._in_rank(first, last))
                request = Request(ids, draws)
                if ahead:
                    ahead.release(self._base + first)
                    staged, fetches = ahead.claim(self._base + first, self._base + last)
                    request = replace(request, staged=staged, staging=staging)
                    for fetched in fetches:
                        fetched.result()
                loaded = reader.load(request)
                replacements.report(loaded.replaced)
                waiting = deque(samples(loaded.batch))
                for number in range(first, last):
                    if number == cut_at and (batch := _torch_batch()):
                        del batch[0][deal.bound(short + 1) - cut_at :]
                    yield waiting.popleft()
