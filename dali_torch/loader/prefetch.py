"""Ordered, bounded prefetch of a schedule's steps.

A load is one step, or several small ones. It is cut into tasks for the workers, so that few loads need be in flight
however many workers there are.
"""

from __future__ import annotations

import multiprocessing
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import pairwise
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np

from dali_torch.batch.columns import Mismatch, concatenate, map_columns, require_equal, split
from dali_torch.batch.deferred import Target
from dali_torch.datasets.base import Dataset
from dali_torch.errors import DataError
from dali_torch.loader.pool import Pool, Processes
from dali_torch.loader.slabs import Placed, Slabs
from dali_torch.loader.transfer import Transfer
from dali_torch.loader.worker import Job, Part, Setup, Task
from dali_torch.native.jit import I64, U64, Mask
from dali_torch.native.scratch import keep_freed_memory
from dali_torch.native.shared import SharedMemory
from dali_torch.order.ranks import core_share
from dali_torch.order.schedule import Schedule
from dali_torch.sources.reader import Reader
from dali_torch.storage.readahead import FETCH_THREADS, Fetcher, ReadAhead, budget

_MOST_THREADS = 8  # More only wait for the GIL.
_FEWEST_ROWS = 32  # Each task costs the training process about 0.3 ms.
_LENDABLE = 4
_WORKERS_PER_FETCHER = 8
_WORKERS_PER_SENDER = 4


@dataclass(frozen=True)
class Settings:
    batch_size: int | None
    workers: int | None
    prefetch: int
    timeout: float
    context: BaseContext | None
    worker_init: Callable[[int], None] | None
    collate: Callable[[list[Any]], Any] | None


class Steps(NamedTuple):
    """Consecutive steps. Step `i` has rows `bounds[i]` to `bounds[i + 1]` of the arrays."""

    batches: deque[Any]  # Each is `Sent` if the transfer is needed.
    bounds: list[int]
    ids: I64
    keys: U64
    valid: Mask
    replaced: list[DataError]
    seconds: Counter[str]


@dataclass
class _Load:
    schedule: Schedule
    step: int
    tasks: list[Task]
    valid: Mask
    parts: list[Future[Part]]
    unlent: list[int]  # Its slab, until that is lent and so will come back by itself.
    assembled: Future[Steps] | None = None


@dataclass(frozen=True)
class _Assembler:
    reader: Reader
    slabs: Slabs
    transfer: Transfer
    collated: bool

    def __call__(self, load: _Load) -> Steps:
        parts, task = [part.result() for part in load.parts], load.tasks[0]
        loaded = [part.loaded for part in parts]
        try:
            batch = loaded[0].batch if len(parts) == 1 else map_columns(_join, *(part.batch for part in loaded))
        except Mismatch as mismatch:
            raise self.reader.error(loaded[mismatch.row].ids[0], mismatch) from None
        batch = self.slabs.lend(load.unlent.pop(), batch)
        if self.collated:
            batches = map(self.transfer.send, batch) if self.transfer.needed else batch
        else:
            batches = (self.transfer.send_load if self.transfer.needed else split)(batch, task.bounds)
        return Steps(
            deque(batches),
            task.bounds,
            concatenate(*(part.ids for part in loaded)),
            concatenate(*(task.keys for task in load.tasks)),
            concatenate(*(part.valid for part in loaded)) & load.valid,
            [error for part in loaded for error in part.replaced],
            sum((part.seconds for part in parts[1:]), parts[0].seconds),
        )


def _join(*parts: Any) -> Any:
    if any(isinstance(part, Placed) for part in parts):
        require_equal(parts)
        return parts[0]
    return concatenate(*parts)


class Engine:
    """Its workers end when it is closed or collected. After an error it must not be used again."""

    def __init__(
        self, dataset: Dataset, target: Target, transfer: Transfer, settings: Settings, first_batch: int
    ) -> None:
        self._dataset, self._timeout = dataset, settings.timeout or None
        one_by_one = Target(stacked=False)
        reader = dataset.reader(target if settings.collate is None else one_by_one)
        self.kind, self.workers = _choose_workers(reader, settings)
        self.description = f"{self.workers} {self.kind}" if self.workers else "the caller's thread"
        batch_size = settings.batch_size or first_batch
        grouped = reader.uniform or settings.collate is not None
        self._steps_a_load = max(reader.grain // batch_size, 1) if grouped else 1
        rows = batch_size * self._steps_a_load
        if settings.collate or not self.workers:
            self._task_rows = rows
        elif self.kind == "threads":
            self._task_rows = reader.grain if rows >= 2 * reader.grain else rows
        else:
            fewest = reader.grain if target.decodes else _FEWEST_ROWS
            most = int(np.clip(rows // (2 * self.workers), reader.grain, 4 * reader.grain))
            self._task_rows = min(most, max(-(-rows // self.workers), fewest))
        self._whole = settings.collate is not None
        self._depth = max(settings.prefetch, -(-2 * self.workers // -(-rows // self._task_rows))) if self.workers else 0
        self._slabs = Slabs(self._depth + 2, _LENDABLE + (transfer.needed and self._depth))
        self._memory, staging = budget(), SharedMemory() if dataset.remote_bytes else None
        self._job = Job(reader, self._slabs.memories, staging, settings.collate)
        self._assembler = _Assembler(reader, self._slabs, transfer, settings.collate is not None)
        self._loads: deque[_Load] = deque()
        self._next: tuple[Schedule, int] | None = None
        self._ahead: ReadAhead | None = None
        self._start(settings, staging, transfer.needed)

    def _start(self, settings: Settings, staging: SharedMemory | None, transfers: bool) -> None:
        context = settings.context or multiprocessing.get_context()
        workers = fetchers = None
        keep_freed_memory()
        if self.kind == "processes":
            self._job.reader.warm()
            setup = Setup(self.workers, settings.worker_init, self._dataset if settings.worker_init else None)
            workers = Processes(self._job, self.workers, 2, context, setup, overlapped=False)
        # boto3 holds the GIL for long, which would slow the training loop.
        if staging and self.workers and not multiprocessing.current_process().daemon:
            count = 1 + self.workers // _WORKERS_PER_FETCHER
            fetchers = Processes(Fetcher(staging), count, FETCH_THREADS, context, None, overlapped=True)
        self._pool = workers.pool() if workers else Pool([self._job] * self.workers)
        self._fetch = fetchers.pool() if fetchers else Pool([Fetcher(staging)] * FETCH_THREADS if staging else [])
        self._sends = transfers and self.workers > 0
        # One thread cannot copy into pinned memory all that many processes make.
        senders = 1 + (self.kind == "processes" and self.workers > _WORKERS_PER_SENDER)
        self._sender = Pool([self._assembler] * senders if self._sends else [])

    def close(self) -> None:
        for pool in (self._fetch, self._pool, self._sender):
            pool.close()

    def get(self, schedule: Schedule, step: int, following: Schedule | None) -> Steps:
        """Steps from `step` on. Once the schedule is all in flight, prefetch goes on with `following`."""
        expected = (self._loads[0].schedule, self._loads[0].step) if self._loads else self._next
        if expected != (schedule, step):
            self._restart(schedule, step)
        if self._ahead:
            self._ahead.release(schedule.bound(step))
        while len(self._loads) <= self._depth and self._submit(following):
            pass
        load = self._loads.popleft()
        if self._timeout:
            self._wait([load.assembled] if load.assembled else load.parts)
        return load.assembled.result() if load.assembled else self._assembler(load)

    def _wait(self, futures: list[Future[Any]]) -> None:
        if wait(futures, self._timeout).not_done:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def _restart(self, schedule: Schedule, step: int) -> None:
        running = [part for load in self._loads for part in load.parts if not part.cancel()]
        if self._ahead:
            self._ahead.cancel()
        self._wait(running)  # They may still write to their slabs.
        while self._loads:
            load = self._loads.pop()
            wait([load.assembled] if load.assembled else [])
            for slab in load.unlent:
                self._slabs.give_back(slab)
        self._next = schedule, step
        if self._job.staging:
            ends = schedule.bound(step), schedule.bound(schedule.steps)
            self._ahead = ReadAhead(self._dataset, schedule.window, *ends, self._memory, self._fetch.submit)

    def _submit(self, following: Schedule | None) -> bool:
        assert self._next
        schedule, step = self._next
        if step >= schedule.steps:
            # Remote bytes cost money, so none are fetched for an epoch that nobody has asked for.
            if following is None or following == schedule or not following.steps or self._ahead:
                return False
            schedule, step = following, 0
        stop = min(step + self._steps_a_load, schedule.steps)
        ends = [schedule.bound(number) for number in range(step, stop + 1)]
        if self._ahead and self._loads and not self._ahead.covers(ends[-1]):
            return False
        ids, draws, valid = schedule.samples(np.arange(ends[0], ends[-1]))
        bounds, slab = [end - ends[0] for end in ends], self._slabs.take()
        load = _Load(schedule, step, [], valid, [], [slab])
        count = 1 if self._whole or not self.workers else -(-len(ids) // self._task_rows)
        for first, last in pairwise(len(ids) * number // count for number in range(count + 1)):
            staged, fetches = self._ahead.claim(ends[0] + first, ends[0] + last) if self._ahead else (None, [])
            task = Task(ids[first:last], draws.keys[first:last], staged, slab, first, bounds)
            load.tasks.append(task)
            load.parts.append(self._pool.submit(task, fetches) if self.workers else self._now(task, fetches))
        if self._sends:
            load.assembled = self._sender.submit(replace(load))
        self._loads.append(load)
        self._next = schedule, stop
        return True

    def _now(self, task: Task, fetches: list[Future[None]]) -> Future[Part]:
        for fetch in fetches:
            fetch.result()
        done: Future[Part] = Future()
        done.set_result(self._job(task))
        return done


def _choose_workers(reader: Reader, settings: Settings) -> tuple[str, int]:
    """Work that takes the GIL for each sample goes in processes, and one long call without it in threads."""
    count = core_share() if settings.workers is None else settings.workers
    if not (reader.per_sample or reader.users_code or settings.collate):
        return "threads", min(count, _MOST_THREADS)
    worthwhile = settings.workers or ((reader.per_sample or settings.collate) and reader.size > reader.grain)
    if count and worthwhile and not multiprocessing.current_process().daemon:
        return "processes", count
    return "threads", 0
