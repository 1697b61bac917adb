"""What a worker does with one task, and how a worker process gets ready."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

from dali_torch.batch.collation import Collation
from dali_torch.batch.columns import map_columns, samples
from dali_torch.batch.memory import Allocate, private
from dali_torch.batch.seeding import Seeder, global_generators
from dali_torch.errors import RowError
from dali_torch.loader.batches import BatchMaker, Made
from dali_torch.loader.forks import unshare_file_positions
from dali_torch.loader.slabs import Allocator
from dali_torch.native.jit import I64, U64
from dali_torch.native.shared import SharedMemory
from dali_torch.order.draws import Draws, hash_of
from dali_torch.sources.readable import reader_of
from dali_torch.sources.reader import Request

_COLLATE_TAG = 1 << 33


class Task(NamedTuple):
    """Rows from `first` on of a load that has `bounds[-1]` rows, and whose steps begin at `bounds`."""

    ids: I64
    keys: U64
    staged: I64 | None
    slab: int
    first: int
    bounds: list[int]


class TaskResult(NamedTuple):
    made: Made
    seconds: Counter[str]


@dataclass
class TaskRunner:
    maker: BatchMaker
    slabs: list[SharedMemory]
    staging: SharedMemory | None
    collate: Callable[[list[Any]], Any] | None  # With it, a task is a whole load, and gives a list of batches.
    allocate: Allocate | None  # In place of the slabs.

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.collate)

    def __call__(self, task: Task) -> TaskResult:
        request, draws = Request(task.ids, task.staged, self.staging), Draws(task.keys)
        if self.allocate:
            return TaskResult(self.maker.make(request, draws, self.allocate), request.seconds)
        allocator = Allocator(self.slabs[task.slab], task.first, task.bounds[-1])
        if self.collate is None:
            made = self.maker.make(request, draws, allocator, before_retry=allocator.reset)
            return TaskResult(made._replace(batch=allocator.refer(made.batch)), request.seconds)
        if isinstance(self.collate, Collation):
            finish = partial(_write_batches, self.collate, request, task.bounds, allocator)
            made = self.maker.make(request, draws, private, allocator.reset, finish)
            return TaskResult(made._replace(batch=allocator.refer(made.batch)), request.seconds)

        made = self.maker.make(request, draws, private)
        rows, batches, keys = samples(made.batch), [], draws.child(_COLLATE_TAG).keys
        with request.timing("collate"), self._seeder.borrowed() as seed:
            for start, stop in pairwise(task.bounds):
                seed(int(keys[start]))
                batches.append(map_columns(allocator.adopt, self.collate(rows[start:stop])))
        return TaskResult(made._replace(batch=allocator.refer(batches)), request.seconds)


def _write_batches(collate: Collation, request: Request, bounds: list[int], allocator: Allocator, load: Any) -> Any:
    rows, batches = samples(load), []
    with request.timing("collate"):
        for start, stop in pairwise(bounds):
            try:
                batches.append(map_columns(allocator.adopt, collate(rows[start:stop], allocator.empty)))
            except RowError as error:
                error.row += start
                raise
    return batches


@dataclass(frozen=True)
class WorkerSetup:
    """Readies a worker process as torch does its own. `introduce` tells torch's `get_worker_info` who it is."""

    workers: int
    seed: int
    worker_init: Callable[[int], None] | None
    dataset: Any  # None unless the worker runs code of the user's.
    introduce: Callable[[int, int, int, Any], None]

    def __call__(self, runner: TaskRunner, number: int) -> None:
        seed = (self.seed >> 2) + number
        torch_generator, *others = global_generators()
        torch_generator.seed(seed)
        for generator in others:
            generator.seed(hash_of(seed))
        if self.dataset is not None:
            unshare_file_positions()
        self.introduce(number, self.workers, seed, self.dataset)
        if self.worker_init:
            self.worker_init(number)
            runner.maker = BatchMaker(reader_of(self.dataset), runner.maker.target)  # It may have changed the dataset.
