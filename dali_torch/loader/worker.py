"""What a worker does with one task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker

from dali_torch.batch.columns import map_columns, samples
from dali_torch.batch.seeding import borrowed_generators
from dali_torch.loader.slabs import Allocator
from dali_torch.native.jit import I64, U64
from dali_torch.native.shared import SharedMemory
from dali_torch.order.draws import Draws
from dali_torch.sources.reader import Loaded, Reader, Request

_COLLATE_TAG = 1 << 33


class Task(NamedTuple):
    """Rows from `first` on of a load that has `bounds[-1]` rows, and whose steps begin at `bounds`."""

    ids: I64
    keys: U64
    staged: I64 | None
    slab: int
    first: int
    bounds: list[int]


class Part(NamedTuple):
    loaded: Loaded
    seconds: Counter[str]


@dataclass(frozen=True)
class Setup:
    """Readies a worker process. Users' `worker_init_fn`s and transforms ask torch's `get_worker_info` who they are."""

    workers: int
    worker_init: Callable[[int], None] | None
    dataset: Any

    def __call__(self, number: int) -> None:
        seed = (torch.initial_seed() + number) % 2**63
        worker._worker_info = worker.WorkerInfo(id=number, num_workers=self.workers, seed=seed, dataset=self.dataset)
        if self.worker_init:
            self.worker_init(number)


@dataclass(frozen=True)
class Job:
    reader: Reader
    slabs: list[SharedMemory]
    staging: SharedMemory | None
    collate: Callable[[list[Any]], Any] | None  # With it, a task is a whole load, and gives a list of batches.

    def __call__(self, task: Task) -> Part:
        allocator = Allocator(self.slabs[task.slab], task.first, task.bounds[-1])
        if self.collate is None:
            request = Request(task.ids, Draws(task.keys), allocator, task.staged, self.staging)
            loaded = self.reader.load(request, before_retry=allocator.reset)
            return Part(loaded._replace(batch=allocator.refer(loaded.batch)), request.seconds)

        request = Request(task.ids, Draws(task.keys), staged=task.staged, staging=self.staging)
        loaded = self.reader.load(request)
        rows, batches, keys = samples(loaded.batch), [], request.draws.child(_COLLATE_TAG).keys
        with request.timing("collate"), borrowed_generators() as seed:
            for start, stop in pairwise(task.bounds):
                seed(int(keys[start]))
                batches.append(map_columns(allocator.adopt, self.collate(rows[start:stop])))
        return Part(loaded._replace(batch=allocator.refer(batches)), request.seconds)
