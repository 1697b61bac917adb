"""Epochs of one of our datasets: the schedule that the cursor calls for, run by an engine that outlives it."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dali_torch.batch.deferred import Target, finish
from dali_torch.batch.op import upload
from dali_torch.datasets.base import Dataset, snapshot
from dali_torch.loader.delivery import Delivery
from dali_torch.loader.prefetch import Engine, Settings, Steps
from dali_torch.loader.samplers import legs
from dali_torch.order.cursor import Cursor, Place
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import Dealt, Schedule
from dali_torch.sources.reader import Replacements
from dali_torch.storage.readahead import budget


@dataclass(frozen=True)
class Info:
    """`ids` numbers the samples of a batch in their dataset. `valid` is False for padding and for substitutes."""

    ids: torch.Tensor
    valid: torch.Tensor


@dataclass(frozen=True)
class Layout:
    """How epochs are ordered and dealt: by `batches`, a user's batch sampler, if there is one."""

    seed: int
    shuffle: bool
    batch_size: int
    last_batch: str
    rank: int
    world_size: int
    batches: Iterable[Any] | None

    def dealt(self, dataset: Dataset, place: Place) -> Dealt:
        deal = Deal(len(dataset), place.position, self.batch_size, self.rank, self.world_size, self.last_batch)
        return Dealt(dataset, Epoch(self.seed, place.epoch, self.shuffle, place.lanes), deal)


class Feed:
    def __init__(self, dataset: Dataset, cursor: Cursor, settings: Settings, persistent: bool | None) -> None:
        self.dataset, self._cursor, self._settings, self._persistent = dataset, cursor, settings, persistent
        self._engine: Engine | None = None
        self.counts: Counter[str] = Counter()
        self._built_for: object = None
        self._passes = 0
        self.workers = "not started"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engine": None, "_built_for": None}

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def _place(self, place: Place, layout: Layout) -> Place:
        if place.position or layout.batches is not None:
            return place
        return place._replace(lanes=self.dataset.lanes(layout.shuffle, layout.world_size, budget()))

    def epoch(
        self, lay_out: Callable[[], Layout], target: Target, delivery: Delivery, with_info: bool
    ) -> Generator[Any, None, None]:
        """Nothing happens, and no epoch is chosen, until the first batch is asked for."""
        layout = lay_out()
        dataset, start = self.dataset, self._place(self._cursor.upcoming(), layout)
        schedules: Iterable[Schedule]
        following = None
        if layout.batches is None:
            schedules = [layout.dealt(dataset, start)]
            with contextlib.suppress(ValueError):  # The rest of a restored epoch may split where a whole one cannot.
                following = layout.dealt(dataset, self._place(Place(start.epoch + 1), layout))
        else:
            epoch = Epoch(layout.seed, start.epoch, False)
            schedules = legs(layout.batches, dataset, epoch, start.position, layout.rank, layout.world_size)
        if self._persistent is False:
            following = None
        # Workers hold a copy of the dataset, so they are replaced if the user has changed it.
        if self._engine and self._built_for != self._signature(self._engine, target):
            self.close()

        current, counts = self._cursor.begin(start, layout.world_size), self.counts
        replacements = Replacements(len(dataset) // layout.world_size)
        keep, self._passes = False, self._passes + 1
        number = self._passes
        try:
            for schedule in schedules:
                step = 0
                while step < schedule.steps:
                    keep, began = False, time.perf_counter()
                    steps = self._started(target, delivery, schedule).get(schedule, step, following)
                    counts.update(steps.seconds, replaced=len(steps.replaced))
                    counts["wait"] += time.perf_counter() - began  # type: ignore[assignment]
                    replacements.report(steps.replaced)
                    for first, last in pairwise(steps.bounds):
                        batch = self._deliver(steps, slice(first, last), target, delivery, with_info)
                        step += 1
                        current.steps, current.position = current.steps + 1, schedule.reached(step)
                        self._cursor.record(current)
                        # Some frameworks stop at the last batch without asking for another: that is no break.
                        keep = bool(self._persistent) or (step == schedule.steps and following is not None)
                        yield batch
                        del batch
            current.finished, keep = True, self._persistent is not False
            self._cursor.record(current)
        except GeneratorExit:
            keep = keep or number != self._passes  # A later iterator is using the workers.
            raise
        finally:
            if not keep:
                self.close()

    def _signature(self, engine: Engine, target: Target) -> object:
        parts = self.dataset.changeable()
        if engine.kind == "threads" and target.on_host:
            # These read the user's own array of pictures. Hashing it would be a large part of an epoch.
            parts = [
                id(part) if isinstance(part, np.ndarray) and part.ndim == 4 and part.flags.carray else part
                for part in parts
            ]
        return os.getpid(), target, snapshot(*parts)

    def _started(self, target: Target, delivery: Delivery, schedule: Schedule) -> Engine:
        if self._engine is None:
            self._engine = Engine(self.dataset, target, delivery.transfer, self._settings, schedule.bound(1))
            self._built_for, self.workers = self._signature(self._engine, target), self._engine.description
        return self._engine

    def _deliver(self, steps: Steps, rows: slice, target: Target, delivery: Delivery, with_info: bool) -> Any:
        began, batch = time.perf_counter(), steps.batches.popleft()
        if delivery.transfer.needed:
            batch = delivery.transfer.receive(batch)
        if self._settings.collate is None:
            batch = finish(batch, target)
        batch = delivery.last_touch(batch, int(steps.keys[rows.start]))
        if with_info:
            batch = batch, Info(upload(steps.ids[rows], target.device), upload(steps.valid[rows], target.device))
        self.counts["batches"] += 1
        self.counts["samples"] += rows.stop - rows.start
        self.counts["deliver"] += time.perf_counter() - began  # type: ignore[assignment]
        return batch


class Batches(Iterator[Any]):
    """A generator that has raised would pass for one that has ended well. This does not."""

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches, self._failed = batches, False

    def __next__(self) -> Any:
        if self._failed:
            raise RuntimeError(
                "This iterator has failed. `loader.load_state_dict(loader.state_dict())` lets a new one go on from the"
                " batch that failed, and on_error='replace' gets past bad samples."
            )
        try:
            return next(self._batches)
        except BaseException as error:
            self._failed = not isinstance(error, StopIteration)
            raise
