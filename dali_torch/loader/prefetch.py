"""Ordered, bounded prefetch of a schedule's steps.

A load is one step, or several small ones. It is cut into tasks for the workers, so that few loads need be in flight
however many workers there are.
"""

from __future__ import annotations

import multiprocessing
import sys
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import pairwise
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np

from dali_torch.batch.columns import Mismatch, concatenate, map_columns, require_equal, samples, split
from dali_torch.batch.deferred import Output, Program
from dali_torch.batch.memory import Allocate
from dali_torch.errors import DataError
from dali_torch.loader.batches import BatchMaker
from dali_torch.loader.pool import Pool, Processes
from dali_torch.loader.slabs import Placed, Slabs
from dali_torch.loader.transfer import Transfer
from dali_torch.loader.worker import Task, TaskResult, TaskRunner, WorkerSetup
from dali_torch.native.jit import I64, U64, Mask
from dali_torch.native.shared import SharedMemory
from dali_torch.order.ranks import core_share
from dali_torch.order.schedule import Schedule
from dali_torch.storage.readahead import FETCH_THREADS, Fetcher, ReadAhead

_MOST_THREADS = 8  # More only wait for the GIL.
_FEWEST_ROWS = 32  # Each task costs the training process about 0.3 ms.
_LENDABLE = 4
_WORKERS_PER_FETCHER = 8
_WORKERS_PER_SENDER = 4


@dataclass(frozen=True)
class EngineOptions:
    memory: int  # For read-ahead.
    workers: int | None = 0
    prefetch: int = 0
    timeout: float = 0
    context: BaseContext | None = None
    worker_init: Callable[[int], None] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    allocate: Allocate | None = None  # For an engine without workers, in place of its own recycled memory.

    def choose_workers(self, maker: BatchMaker) -> tuple[str, int]:
        """Work that takes the GIL for each sample goes in processes, and one long call without it in threads."""
        count = core_share() if self.workers is None else self.workers
        heavy = maker.takes_gil or self.collate is not None
        if not (heavy or maker.stage.seeds_globals or maker.users_code or (self.workers and self.worker_init)):
            return "threads", min(count, _MOST_THREADS)
        worthwhile = self.workers or (heavy and maker.reader.size > maker.grain)
        if count and worthwhile and not multiprocessing.current_process().daemon:
            return "processes", count
        return "threads", 0

    def start_method(self) -> BaseContext:
        """Unless the user has chosen, Linux forks. Other ways take seconds, and need all code to be picklable."""
        method = multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")
        return self.context or multiprocessing.get_context(method)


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
    parts: list[Future[TaskResult]]
    unlent: list[int]  # Its slab, until that is lent and so will come back by itself.
    assembled: Future[Steps] | None = None


@dataclass(frozen=True)
class _Assembler:
    maker: BatchMaker
    slabs: Slabs
    transfer: Transfer | None  # If one is needed.
    collated: bool

    def __call__(self, load: _Load) -> Steps:
        parts, task = [part.result() for part in load.parts], load.tasks[0]
        made = [part.made for part in parts]
        try:
            batch = made[0].batch if len(parts) == 1 else map_columns(_join, *(part.batch for part in made))
        except Mismatch as mismatch:
            raise self.maker.reader.error(made[mismatch.row].ids[0], mismatch) from None
        batch = self.slabs.lend(load.unlent.pop(), batch) if load.unlent else batch
        if self.collated:
            batches = map(self.transfer.send, batch) if self.transfer else batch
        elif self.maker.target.output is Output.SAMPLES:
            batches = map(samples(batch).__getitem__, map(slice, task.bounds, task.bounds[1:]))
        else:
            batches = (self.transfer.send_load if self.transfer else split)(batch, task.bounds)
        return Steps(
            deque(batches),
            task.bounds,
            concatenate(*(part.ids for part in made)),
            concatenate(*(task.keys for task in load.tasks)),
            concatenate(*(part.valid for part in made)) & load.valid,
            [error for part in made for error in part.replaced],
            sum((part.seconds for part in parts[1:]), parts[0].seconds),
        )


def _join(*parts: Any) -> Any:
    if any(isinstance(part, Placed) for part in parts):
        require_equal([part if isinstance(part, Placed) else "something smaller" for part in parts])
        return parts[0]
    if isinstance(parts[0], Program) and hasattr(parts[0].source, "shape"):  # Packed crops do not show their size.
        require_equal([str(part.source) for part in parts])
    return concatenate(*parts)


class Engine:
    """Its workers end when it is closed or collected. After an error it must not be used again."""

    def __init__(
        self,
        maker: BatchMaker,
        options: EngineOptions,
        batch_size: int,
        transfer: Transfer | None = None,
        setup: WorkerSetup | None = None,
    ) -> None:
        self.maker, self._options, self.closed = maker, options, False
        self.kind, self.workers = options.choose_workers(maker)
        self.description = f"{self.workers} {self.kind}" if self.workers else "the caller's thread"
        grain, self._whole = maker.grain, maker.target.output is Output.SAMPLES
        self._steps_a_load = max(grain // batch_size, 1) if maker.stage.fixed_size or self._whole else 1
        rows = batch_size * self._steps_a_load
        if self._whole or not self.workers:
            self._task_rows = rows
        elif self.kind == "threads":
            self._task_rows = grain if rows >= 2 * grain else rows
        else:
            fewest = grain if maker.target.decodes else _FEWEST_ROWS
            most = int(np.clip(rows // (2 * self.workers), grain, 4 * grain))
            self._task_rows = min(most, max(-(-rows // self.workers), fewest))
        self._depth = max(options.prefetch, -(-2 * self.workers // -(-rows // self._task_rows))) if self.workers else 0
        lendable = _LENDABLE + (self._depth if transfer else 0)
        self.slabs = Slabs(0, 0) if options.allocate else Slabs(self._depth + 2, lendable)
        staging = SharedMemory() if maker.reader.remote_bytes else None
        self._runner = TaskRunner(maker, self.slabs.memories, staging, options.collate, options.allocate)
        self._assembler = _Assembler(maker, self.slabs, transfer, options.collate is not None)
        self._loads: deque[_Load] = deque()
        self._next: tuple[Schedule, int] | None = None
        self._following: Schedule | None = None  # The latest forecast.
        self._foreseen = False  # Whether the present schedule is the one that had been forecast.
        self._start(staging, setup)
        self._ahead = ReadAhead(maker.reader, options.memory, self._fetch.submit) if staging else None

    def _start(self, staging: SharedMemory | None, setup: WorkerSetup | None) -> None:
        context, workers, fetchers = self._options.start_method(), None, None
        try:
            if self.kind == "processes":
                self.maker.warm()
                workers = Processes(self._runner, self.workers, 2, context, setup, overlapped=False)
            # boto3 holds the GIL for long, which would slow the training loop.
            if staging and self.workers and not multiprocessing.current_process().daemon:
                count = 1 + self.workers // _WORKERS_PER_FETCHER
                fetchers = Processes(Fetcher(staging), count, FETCH_THREADS, context, None, overlapped=True)
        finally:  # After an error too, since the pool is what ends the workers.
            self._pool = workers.pool() if workers else Pool([self._runner] * self.workers)
        self._fetch = fetchers.pool() if fetchers else Pool([Fetcher(staging)] * FETCH_THREADS if staging else [])
        self._sends = self._assembler.transfer is not None and self.workers > 0
        # One thread cannot copy into pinned memory all that many processes make.
        senders = 1 + (self.kind == "processes" and self.workers > _WORKERS_PER_SENDER)
        self._sender = Pool([self._assembler] * senders if self._sends else [])

    def close(self) -> None:
        self.closed = True
        for pool in (self._fetch, self._pool, self._sender):
            pool.close()

    def get(self, schedule: Schedule, step: int, following: Schedule | None = None) -> Steps:
        """Steps from `step` on. Once the schedule is all in flight, prefetch goes on with `following`."""
        expected = (self._loads[0].schedule, self._loads[0].step) if self._loads else self._next
        if expected != (schedule, step):
            self._restart(schedule, step)
        self._following = following
        if self._ahead:
            # Remote bytes cost money, so none are fetched on a forecast unless the last one has come true.
            self._ahead.release(schedule.bound(step), following if self._foreseen else None)
        while len(self._loads) <= self._depth and self._submit(following):
            pass
        load = self._loads.popleft()
        if self._options.timeout:
            self._wait([load.assembled] if load.assembled else load.parts)
        return load.assembled.result() if load.assembled else self._assembler(load)

    def _wait(self, futures: list[Future[Any]]) -> None:
        if wait(futures, self._options.timeout or None).not_done:
            raise RuntimeError(f"DataLoader timed out after {self._options.timeout} seconds")

    def _restart(self, schedule: Schedule, step: int) -> None:
        running = [part for load in self._loads for part in load.parts if not part.cancel()]
        if self._ahead:
            self._ahead.cancel()
        self._wait(running)  # They may still write to their slabs.
        while self._loads:
            load = self._loads.pop()
            wait([load.assembled] if load.assembled else [])
            for slab in load.unlent:
                self.slabs.give_back(slab)
        self._next, self._foreseen = (schedule, step), schedule == self._following
        if self._ahead:
            self._ahead.start(schedule, schedule.bound(step))

    def _submit(self, following: Schedule | None) -> bool:
        assert self._next
        schedule, step = self._next
        if step >= schedule.steps:
            # Read-ahead serves one schedule at a time, and only fetches for the next.
            if following is None or following == schedule or not following.steps or self._ahead:
                return False
            schedule, step = following, 0
        stop = min(step + self._steps_a_load, schedule.steps)
        ends = [schedule.bound(number) for number in range(step, stop + 1)]
        if self._ahead and self._loads and not self._ahead.covers(ends[-1]):
            return False
        ids, draws, valid = schedule.samples(np.arange(ends[0], ends[-1]))
        bounds, slab = [end - ends[0] for end in ends], -1 if self._options.allocate else self.slabs.take()
        load = _Load(schedule, step, [], valid, [], [slab] * (slab >= 0))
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

    def _now(self, task: Task, fetches: list[Future[None]]) -> Future[TaskResult]:
        for fetch in fetches:
            fetch.result()
        done: Future[TaskResult] = Future()
        done.set_result(self._runner(task))
        return done
