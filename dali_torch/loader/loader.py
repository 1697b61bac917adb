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
from dali_torch.order.schedule import Schedule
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


class Engines:
    """A loader's engines: those of its open passes, and at most one that waits for the next pass. A copy has none."""

    def __init__(self) -> None:
        self.started: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.idle: tuple[object, Engine] | None = None  # With what it was built for.

    def __reduce__(self) -> tuple[Any, ...]:
        return Engines, ()

    def take(self, wanted: object) -> Engine | None:
        """The idle engine, if it was built for `wanted`. Any other is closed."""
        idle, self.idle = self.idle, None
        if idle and idle[0] == wanted and not idle[1].slabs.depleted:
            return idle[1]
        if idle:
            idle[1].close()
        return None

    def keep(self, key: object, engine: Engine) -> None:
        before, self.idle = self.idle, (key, engine)
        if before:
            before[1].close()

    def close(self) -> None:
        self.idle = None
        for engine in list(self.started):
            engine.close()


class Loader:
    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epochs = dataset, Epochs(dataset)
        self.counts: Counter[str] = Counter()
        self.workers = "not started"
        self.fallback = ""  # Why decode="auto" has given up on the device.
        self.engines = Engines()

    def close(self) -> None:
        self.engines.close()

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

    def steps(self, choose: Callable[[], PassOptions], with_info: bool) -> Generator[Step, None, None]:
        """One pass. Nothing happens, and no epoch is chosen, until the first batch is asked for."""
        options, epochs = choose(), self.epochs
        engine, dealing = _PassEngine(self, options), options.dealing
        current = epochs.begin(engine.reader, dealing)
        current.looped = options.looped
        try:
            following = epochs.forecast(engine.reader, dealing, current) if engine.reads_early else None
            for schedule in epochs.schedules(engine.reader, dealing, current):
                for step, (steps, rows) in enumerate(engine.steps(schedule, current, following), 1):
                    batch = self._deliver(steps, rows, options, with_info)
                    last = schedule.final and step == schedule.steps
                    if last:  # Many loops never ask for more.
                        epochs.check_company(dealing, current)
                        engine.finish()
                    epochs.lead(current)
                    yield batch, current, schedule.reached(step), last
                    del batch
            epochs.lead(current)
            current.complete = True
        finally:
            engine.leave()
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


class _PassEngine:
    """The engine of one pass. It is taken over or started, replaced if the device fails, and then kept or closed."""

    def __init__(self, loader: Loader, options: PassOptions) -> None:
        self._loader, self._options, settings = loader, options, options.engine
        with _starting.own:
            maker = loader.maker(options)
        forked = settings.choose_workers(maker)[0] == "processes"
        # Nobody can tell whether the user's code has changed, so workers that run any last for one pass.
        collates = settings.collate and not isinstance(settings.collate, Collation)
        self._users_code = bool(maker.users_code or collates or (forked and settings.worker_init))
        self._key: object = None  # What a later pass must have in common with this one, if it may have the engine.
        if not self._users_code if options.persistent is None else options.persistent:
            made = maker.key(copied=forked or not options.target.on_host)
            self._key = os.getpid(), made, settings, options.dealing.batch_size, options.delivery.transfer
        self._engine = loader.engines.take(self._key)
        self._maker = self._engine.maker if self._engine else maker
        self._sound = False  # Whether the engine has answered the latest request, and so could go on.
        self.reader = self._maker.reader
        self.reads_early = bool(self._key and (self.reader.pinned or options.persistent))  # The next pass's samples.
        self._replacements = Replacements(len(self.reader) // options.dealing.world_size)

    def steps(self, schedule: Schedule, current: Pass, following: Schedule | None) -> Iterator[tuple[Steps, slice]]:
        """For each step, the load that holds its batch, and its rows there."""
        step, counts = 0, self._loader.counts
        while step < schedule.steps:
            self._sound, began = False, time.perf_counter()
            if self._engine is None or self._engine.closed:
                self._engine = self._start(schedule, current)
            try:
                steps = self._engine.get(schedule, step, following)
            except (CannotDecode, torch.OutOfMemoryError) as error:
                self._fall_back(error)
                self._engine.close()
                continue
            counts.update(steps.seconds, replaced=len(steps.replaced))
            counts["wait"] += time.perf_counter() - began  # type: ignore[assignment]
            self._replacements.report(steps.replaced)
            self._sound, step = True, step + len(steps.bounds) - 1
            for first, last in pairwise(steps.bounds):
                yield steps, slice(first, last)

    def finish(self) -> None:
        """The pass's last batch has been made."""
        self._release(keep=True)

    def leave(self) -> None:
        """The pass's iterator has ended. Only persistent workers outlive one that ends early."""
        usable = self._sound and self._engine is not None and not self._engine.closed
        self._release(keep=bool(self._options.persistent and usable and not self._loader.engines.idle))

    def _release(self, keep: bool) -> None:
        engine, self._engine = self._engine, None
        if engine and keep and self._key:
            self._loader.engines.keep(self._key, engine)
        elif engine:
            engine.close()

    def _start(self, schedule: Schedule, current: Pass) -> Engine:
        loader, options, maker = self._loader, self._options, self._maker
        dealing, order, transfer = options.dealing, current.order, options.delivery.transfer
        salts = (hash_of(each.counts[0], each.salts[0]) for each in order.repeats)
        seed = hash_of(order.seed, order.number, dealing.rank, *salts)
        workers, dataset = options.engine.choose_workers(maker)[1], loader.dataset if self._users_code else None
        setup = WorkerSetup(workers, seed, options.engine.worker_init, dataset, options.introduce)
        batch_size = dealing.batch_size if dealing.batches is None else schedule.bound(1)
        with _starting.own:
            engine = Engine(maker, options.engine, batch_size, transfer if transfer.needed else None, setup)
        loader.engines.started.add(engine)
        loader.workers = engine.description
        return engine

    def _fall_back(self, error: Exception) -> None:
        """The host takes over the decoding, from the step that failed. It gives the same batches."""
        maker = self._maker
        if maker.target.decode != "auto" or not maker.stage.decodes:
            raise error
        memory = "The GPU has too little free memory to decode pictures. Lower the batch size, or pass decode='host'."
        self._loader.fallback = str(error) if isinstance(error, CannotDecode) else memory
        warnings.warn(f"The host decodes from here on. {self._loader.fallback}", stacklevel=5)
        self._maker, self._key = BatchMaker(maker.reader, replace(maker.target, decode="host")), None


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
