"""Our datasets in torch's DataLoader and torchdata's StatefulDataLoader.

Each of their workers runs our engine on its own steps of the rank's schedule, so the batches come out as our loader
deals them. Where the loader would only stack the samples again, it is handed each batch whole.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from dali_torch.batch.columns import samples
from dali_torch.batch.deferred import Output, Target, run_deferred
from dali_torch.batch.memory import private
from dali_torch.integrations import accelerate, lightning, stock_trainer, torch_internals
from dali_torch.integrations.handover import Whole, as_collated, shared
from dali_torch.integrations.torch_internals import Fetch
from dali_torch.loader.batches import BatchMaker, Replacements
from dali_torch.loader.epochs import Dealing
from dali_torch.loader.prefetch import Engine, EngineOptions
from dali_torch.loader.shares import Sharing
from dali_torch.order.counter import PassCounter, Turn
from dali_torch.order.cursor import Cursor, Pass
from dali_torch.order.draws import Draws, draw_seed
from dali_torch.order.peers import announce, require_company
from dali_torch.order.ranks import placement, process_group
from dali_torch.order.sampling import Deal
from dali_torch.order.schedule import RankSchedule, WorkerSchedule
from dali_torch.order.state import State
from dali_torch.sources.readable import reader_of
from dali_torch.sources.reader import Reader, Request
from dali_torch.storage.readahead import budget

# A wrapper may make several passes in one epoch of torch's loader. Workers agree on the first, and count on alone.
_next_turns: weakref.WeakKeyDictionary[Any, dict[PassCounter, Turn]] = weakref.WeakKeyDictionary()
_planned: weakref.WeakKeyDictionary[Any, BatchMaker] = weakref.WeakKeyDictionary()


class Surroundings(NamedTuple):
    """What a spawned worker cannot find out for itself."""

    group: tuple[int, int] | None = None
    accelerate_deals: bool = False
    seed: int | None = None  # Lightning's.
    training: tuple[bool, int] | None = None  # See `training_order`.

    def now(self, dataset: Any) -> Surroundings:
        inherited, found = self if get_worker_info() else Surroundings(), lightning.running()
        return Surroundings(
            (found.rank, found.world_size) if found else process_group() or inherited.group,
            inherited.accelerate_deals or accelerate.deals_samples(),
            found.seed if found else inherited.seed,
            inherited.training or stock_trainer.training_order(dataset),
        )


def _dealing(dataset: Any, workers: int = 1) -> tuple[Dealing, Dealing]:
    """As in the job, and as this process is to deal, which is all samples to itself if Accelerate will deal them."""
    found, setting = dataset._surroundings.now(dataset), dataset._setting
    given = setting("rank"), setting("world_size")
    place, detected = placement(given[0], given[1], found.group), given == (None, None)
    shuffle, seed = found.training or (False, None)
    shuffle, seed = shuffle or bool(setting("shuffle")), seed if setting("seed") is None else setting("seed")
    job = Dealing(seed, None, shuffle, 1, "uneven", *place, detected, budget() // workers, None, Sharing(found.seed))
    return job, replace(job, rank=0, world_size=1) if found.accelerate_deals else job


def _deal(dealing: Dealing, size: int, batch_size: int | None, drop_last: bool, wrapped: bool) -> Deal:
    if batch_size is None:
        return dealing.deal(size)
    if wrapped and drop_last:  # A wrapper may repeat or skip samples, so only the loader knows its last batch.
        return replace(dealing, batch_size=batch_size).deal(size - size % dealing.world_size)
    return replace(dealing, batch_size=batch_size, last_batch="drop" if drop_last else "split").deal(size)


def visible_length(dataset: Any, size: int) -> int:
    """`size`, but for torch's loader the length that makes it report this rank's steps."""
    if (loader := torch_internals.measuring_loader()) is None:
        return size
    deal = _deal(_dealing(dataset)[1], size, loader.batch_size, loader.drop_last, loader.dataset is not dataset)
    return max(deal.share, (deal.steps - 1) * deal.batch_size + 1) if deal.steps else 0


def items(reader: Reader, indexes: Sequence[int], fetch: Fetch | None = None) -> list[Any]:
    """What `__getitems__` gives. There is no epoch here, so random transforms follow torch's generator."""
    if not len(ids := reader.ids_of(np.asarray(indexes, np.int64))):
        return []
    output = Output.ITEMS if fetch is None else Output.BATCH if fetch.stacks else Output.SAMPLES
    sent = output is Output.BATCH and get_worker_info() is not None
    draws = Draws.at(draw_seed(), np.arange(len(ids))) if fetch else Draws.at(0, ids)
    made = _maker(reader, Target(output=output), fetch).make(Request(ids), draws, shared if sent else private)
    Replacements(len(reader)).report(made.replaced)
    return [_whole(made.batch, sent)] if output is Output.BATCH else samples(made.batch)


def _maker(reader: Reader, target: Target, fetch: Fetch | None) -> BatchMaker:
    """A worker plans the transforms once an epoch. In the user's own process they may change between two batches."""
    if fetch is None or get_worker_info() is None:
        return BatchMaker(reader, target)
    if fetch.fetcher not in _planned:
        _planned[fetch.fetcher] = BatchMaker(reader, target)
    maker = copy.copy(_planned[fetch.fetcher])
    maker.reader = reader
    return maker


def _whole(batch: Any, sent: bool) -> Whole:
    return Whole(as_collated(run_deferred(batch, Target()), sent))


class SampleIterator(Iterator[Any]):
    def __init__(self, dataset: Any) -> None:
        torch_internals.check()
        info, fetch = get_worker_info(), torch_internals.iterable_fetch()
        self._dataset, self._reader = dataset, reader_of(dataset)
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        self._drawn = info.seed - info.id if info else None
        self._job, self._dealing = _dealing(dataset, self._workers)
        self._turns = _next_turns.setdefault(fetch.fetcher, {}) if fetch and info else {}
        self._yielded = 0
        self._batching: list[Any] | None = None
        self._steps: Iterator[tuple[int, Any]] | None = None
        self._waiting: list[Any] = []  # The rest of a step's samples, last first.

    @cached_property
    def _turn(self) -> Turn:
        counter = self._dataset._passes
        turn = self._turns.get(counter) or counter.begin()
        self._turns[counter] = turn._replace(passes=turn.passes + 1)
        return turn

    @cached_property
    def _pass(self) -> Pass:
        cursor = Cursor(self._turn.split, self._turn.passes)
        cursor.chosen = (self._turn.split, False) if self._turn.call else None
        self._job.seed_cursor(cursor, self._drawn)
        return cursor.begin(self._dealing.template(self._reader), self._dealing.world_size, len(self._reader))

    @cached_property
    def _data(self) -> tuple[int, str]:
        return len(self._reader), self._reader.fingerprint()

    def _count_pass(self) -> None:
        if self._worker == 0:
            self._dataset._passes.follow_with(self._turn._replace(passes=self._turn.passes + 1))

    @cached_property
    def _start(self) -> dict[str, Any]:
        """torchdata asks for the state at every step."""
        order = self._pass.order
        return State(order.number, order, 1, (1,)).to_dict(*self._data)

    def state_dict(self) -> dict[str, Any]:
        """One worker's place. Unlike our loader's state, it resumes only with the same ranks, workers and batches."""
        layout = [self._dealing.world_size, self._workers]
        return {**self._start, "position": self._yielded, "layout": layout, "batching": self._batching}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = State.from_dict(saved, *self._data, self._dealing.shuffle)
        if saved.get("layout") != [self._dealing.world_size, self._workers]:
            raise ValueError("This state is of other ranks or workers. dali_torch's DataLoader can resume on any.")
        self._pass.order, self._yielded, self._batching = state.order, state.position, saved.get("batching")
        passes = sum(repeat.counts[self._dealing.rank] for repeat in state.order.repeats)
        self._turn, self._steps, self._waiting = Turn(state.order.number, passes, self._turn.call), None, []
        vars(self).pop("_start", None)
        self._count_pass()

    def _run(self, fetch: Fetch | None) -> Iterator[tuple[int, Any]]:
        """The size of each step, and its batch or its samples."""
        batched, direct = fetch is not None and fetch.slots is not None, fetch is not None and fetch.reads(self)
        size, drops = (len(fetch.slots), fetch.drop_last) if fetch and fetch.slots is not None else (None, False)
        deal = _deal(self._dealing, len(self._reader), size, drops, wrapped=not direct)
        if self._yielded and self._batching != [deal.batch_size, deal.last_batch]:
            raise ValueError(
                "This state is of another batch_size or drop_last. dali_torch's DataLoader can change them."
            )
        self._batching, self._cuts = [deal.batch_size, deal.last_batch], batched and deal.last_batch == "split"
        whole = bool(fetch and batched and direct and fetch.stacks)
        sent = whole and self._drawn is not None
        rank = RankSchedule(self._reader, self._pass.order, deal)
        self._count_pass()
        maker = BatchMaker(self._reader, Target(output=Output.BATCH if whole else Output.SAMPLES))
        options = EngineOptions(self._dealing.memory, allocate=shared if sent else private)
        self._pass.data = self._data if self._worker == 0 and self._dealing.world_size > 1 else None
        agreement = self._dealing.agreement(self._pass) if self._pass.data else None
        schedule = WorkerSchedule(rank, self._worker, self._workers, self._yielded)
        self._total = schedule.reached(schedule.steps)
        return _steps(maker, options, schedule, whole, sent, agreement, self._dataset._passes)

    def __next__(self) -> Any:
        count = 1
        if not self._waiting:
            fetch = torch_internals.iterable_fetch() if self._steps is None or self._batching != [1, "uneven"] else None
            self._steps = self._steps or self._run(fetch)
            size, step = next(self._steps)
            whole = isinstance(step, Whole)
            count, self._waiting = (size, [step]) if whole else (1, step[::-1])
            # torch ends a batch early only when the worker is done, and the step before the last may be short too.
            if fetch and fetch.slots and (whole or (self._cuts and self._yielded + size < self._total)):
                del fetch.slots[len(self._waiting) :]
        self._yielded += count
        return self._waiting.pop()


def _steps(
    maker: BatchMaker,
    options: EngineOptions,
    schedule: WorkerSchedule,
    whole: bool,
    sent: bool,
    agreement: str | None,
    counter: PassCounter,
) -> Iterator[tuple[int, Any]]:
    deal, step = schedule.rank.deal, 0
    replacements = Replacements(deal.share)
    if agreement:
        announce(agreement, deal.rank)
    with closing(Engine(maker, options, deal.batch_size)) as engine:
        while step < schedule.steps:
            steps = engine.get(schedule, step)
            replacements.report(steps.replaced)
            # All are finished first: sending one may move their common memory, in another thread.
            batches = [_whole(batch, sent) for batch in steps.batches] if whole else steps.batches
            for size, batch in zip(np.diff(steps.bounds).tolist(), batches, strict=True):
                step += 1
                if step == schedule.steps and agreement and counter.first_time(int(agreement, 16) >> 1):
                    require_company(agreement, deal.rank, deal.world_size)
                yield size, batch
