"""Running passes over one of our datasets, on engines that outlive a pass where nothing can have changed unseen."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from dali_torch.batch.collation import Collation
from dali_torch.batch.deferred import Output, Target, run_deferred
from dali_torch.batch.op import upload
from dali_torch.errors import CannotDecode
from dali_torch.loader.batches import BatchMaker, Replacements
from dali_torch.loader.delivery import Delivery, Info
from dali_torch.loader.epochs import Dealing, Epochs
from dali_torch.loader.explain import explain, missing_for_decoding
from dali_torch.loader.prefetch import Engine, EngineOptions, Steps
from dali_torch.loader.worker import WorkerSetup
from dali_torch.native.locks import ProcessLock
from dali_torch.order.cursor import Pass
from dali_torch.order.draws import hash_of
from dali_torch.sources.readable import reader_of

# A batch, its pass, and that pass's position and whether it is complete once the caller has the batch.
Step = tuple[Any, Pass, int, bool]

_starting = ProcessLock()  # No worker may be forked while another thread's planning is inside an import.


@dataclass(frozen=True)
class PassOptions:
    """The loader's settings as they are when a pass starts."""

    dealing: Dealing
    engine: EngineOptions
    target: Target
    delivery: Delivery
    persistent: bool | None
    looped: bool  # Whether a `for` statement is asking.
    introduce: Callable[[int, int, int, Any], None]  # See `WorkerSetup`.


class Loader:
    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epochs = dataset, Epochs(dataset)
        self.counts: Counter[str] = Counter()
        self.workers = "not started"
        self.fallback = ""  # Why decode="auto" has given up on the device.
        self._idle: list[tuple[object, Engine]] = []  # At most one, with what it was built for.
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_idle": [], "_engines": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _engines=weakref.WeakSet())

    def close(self) -> None:
        self._idle.clear()
        for engine in list(self._engines):
            engine.close()

    def maker(self, options: PassOptions) -> BatchMaker:
        collate = options.engine.collate
        one_by_one = Target(output=Output.SAMPLES, unwritten=isinstance(collate, Collation))
        target = options.target if collate is None else one_by_one
        if target.decode == "auto" and target.decodes:
            self.fallback = self.fallback or missing_for_decoding()
            target = replace(target, decode="host") if self.fallback else target
        maker = BatchMaker(reader_of(self.dataset), target, resident=True)
        if not target.on_host and options.engine.choose_workers(maker)[0] == "processes":
            return BatchMaker(maker.reader, target)  # A worker process would send the whole array with each batch.
        return maker

    def explain(self, options: PassOptions) -> list[str]:
        return list(explain(self.maker(options), options.target, self.fallback))

    def _fall_back(self, maker: BatchMaker, error: Exception) -> BatchMaker:
        """The host takes over the decoding, from the step that failed. It gives the same batches."""
        if maker.target.decode != "auto" or not maker.stage.decodes:
            raise error
        memory = "The GPU has too little free memory to decode pictures. Lower the batch size, or pass decode='host'."
        self.fallback = str(error) if isinstance(error, CannotDecode) else memory
        warnings.warn(f"The host decodes from here on. {self.fallback}", stacklevel=4)
        return BatchMaker(maker.reader, replace(maker.target, decode="host"))

    def _swap_idle(self, *entries: tuple[object, Engine], wanted: object = None) -> Engine | None:
        """The idle engine, if it was built for `wanted`. Any other is closed."""
        before, self._idle = self._idle, list(entries)
        for key, engine in before:
            if key == wanted and not engine.slabs.depleted:
                return engine
            engine.close()
        return None

    def _start(self, maker: BatchMaker, options: PassOptions, current: Pass, batch_size: int, users: bool) -> Engine:
        dealing, order, transfer = options.dealing, current.order, options.delivery.transfer
        salts = (hash_of(each.counts[0], each.salts[0]) for each in order.repeats)
        seed = hash_of(order.seed, order.number, dealing.rank, *salts)
        workers, dataset = options.engine.choose_workers(maker)[1], self.dataset if users else None
        setup = WorkerSetup(workers, seed, options.engine.worker_init, dataset, options.introduce)
        with _starting.own:
            engine = Engine(maker, options.engine, batch_size, transfer if transfer.needed else None, setup)
        self._engines.add(engine)
        self.workers = engine.description
        return engine

    def steps(self, choose: Callable[[], PassOptions], with_info: bool) -> Generator[Step, None, None]:
        """One pass. Nothing happens, and no epoch is chosen, until the first batch is asked for."""
        options, epochs, counts = choose(), self.epochs, self.counts
        dealing, settings = options.dealing, options.engine
        with _starting.own:
            maker = self.maker(options)
        forked = settings.choose_workers(maker)[0] == "processes"
        # Nobody can tell whether the user's code has changed, so workers that run any last for one pass.
        collates = settings.collate and not isinstance(settings.collate, Collation)
        users = bool(maker.users_code or collates or (forked and settings.worker_init))
        kept = not users if options.persistent is None else options.persistent
        copied = forked or not options.target.on_host
        key = kept and (os.getpid(), maker.key(copied), settings, dealing.batch_size, options.delivery.transfer)
        engine = self._swap_idle(wanted=key)
        maker = engine.maker if engine else maker
        reader, replacements = maker.reader, Replacements(len(maker.reader) // dealing.world_size)
        current = epochs.begin(reader, dealing)
        current.looped, keep = options.looped, False
        try:
            early = kept and (reader.pinned or options.persistent)
            following = epochs.forecast(reader, dealing, current) if early else None
            for schedule in epochs.schedules(reader, dealing, current):
                step, end = 0, schedule.steps if schedule.final else -1
                while step < schedule.steps:
                    keep, began = False, time.perf_counter()
                    if engine is None or engine.closed:
                        size = dealing.batch_size if dealing.batches is None else schedule.bound(1)
                        engine = self._start(maker, options, current, size, users)
                    try:
                        steps = engine.get(schedule, step, following)
                    except (CannotDecode, torch.OutOfMemoryError) as error:
                        maker, kept = self._fall_back(maker, error), False
                        engine.close()
                        continue
                    counts.update(steps.seconds, replaced=len(steps.replaced))
                    counts["wait"] += time.perf_counter() - began  # type: ignore[assignment]
                    replacements.report(steps.replaced)
                    for first, last in pairwise(steps.bounds):
                        batch, step = self._deliver(steps, slice(first, last), options, with_info), step + 1
                        if step == end:  # Many loops never ask for more.
                            epochs.check_company(dealing, current)
                            self._swap_idle((key, engine)) if kept else engine.close()  # type: ignore[arg-type,union-attr]
                            engine = None
                        epochs.lead(current)
                        keep = bool(options.persistent and kept)
                        yield batch, current, schedule.reached(step), step == end
                        del batch
            epochs.lead(current)
            current.complete = True
        finally:
            if engine and keep and not engine.closed and not self._idle:
                self._swap_idle((key, engine))
            elif engine:
                engine.close()
            epochs.close(current)

    def _deliver(self, steps: Steps, rows: slice, options: PassOptions, with_info: bool) -> Any:
        began, batch, delivery = time.perf_counter(), steps.batches.popleft(), options.delivery
        if delivery.transfer.needed:
            batch = delivery.transfer.receive(batch)
        if options.engine.collate is None:
            batch = run_deferred(batch, options.target)
        batch = delivery.last_touch(batch, int(steps.keys[rows.start]))
        if with_info:
            device = options.target.device
            batch = batch, Info(upload(steps.ids[rows], device), upload(steps.valid[rows], device))
        self.counts["batches"] += 1
        self.counts["samples"] += rows.stop - rows.start
        self.counts["deliver"] += time.perf_counter() - began  # type: ignore[assignment]
        return batch


class Batches(Iterator[Any]):
    """The iterator of a pass. A generator that has raised would pass for one that has ended well. This does not."""

    def __init__(self, steps: Generator[Step, None, None]) -> None:
        self._steps, self._failed = steps, False
        self.complete = False  # Whether the last batch has been delivered.

    def __next__(self) -> Any:
        if self._failed:
            raise RuntimeError(
                "This iterator has failed. `loader.load_state_dict(loader.state_dict())` lets a new one go on from the"
                " batch that failed, and on_error='replace' gets past bad samples."
            )
        try:
            batch, current, position, complete = next(self._steps)
        except BaseException as error:
            self._failed = not isinstance(error, StopIteration)
            self._steps.close()
            raise
        # Python raises KeyboardInterrupt only at calls and loops, so a batch that is counted here reaches the caller.
        current.steps, current.position = current.steps + 1, position
        current.complete = self.complete = complete
        return batch
