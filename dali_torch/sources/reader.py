"""What the loader needs of any dataset: an order, a fingerprint, and the columns of some samples."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dali_torch.cache.inflated import fits, worthwhile_run
from dali_torch.errors import DataError
from dali_torch.native.jit import I64
from dali_torch.native.shared import SharedMemory
from dali_torch.order.sampling import FEWEST_TURNS, Epoch, Lanes
from dali_torch.storage.readahead import BLOCK_BYTES, ByteRange, window_records

_FEWEST_RUNS = 16  # In a window.
_SHARE_WITH_TURNS = 2 / 5  # Of the budget. The sizes of many blocks even out, so such a window needs less to spare.


class Inflation(NamedTuple):
    """A reader's compressed files, whether they have inflated copies on this machine or not."""

    total: float  # Their inflated size.
    mean: float  # The mean, over an epoch's samples, of the bytes that come from them,
    fetched: float  # and of the bytes that come from remote plain files.


@dataclass(frozen=True)
class Request:
    ids: I64
    # Where read-ahead has put each sample's bytes in `staging`, or -1.
    staged: I64 | None = None
    staging: SharedMemory | None = None
    seconds: Counter[str] = field(default_factory=Counter)

    def part(self, rows: I64, ids: I64) -> Request:
        """Some rows, under other ids."""
        return replace(self, ids=ids, staged=None if self.staged is None else self.staged[rows])

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]


class Reader:
    """A dataset as it is when a pass starts. Several threads may use it at once.

    Its samples have ids from 0 to `size`. An epoch has `len(reader)` of them, as a subset or a mix chooses.
    """

    size: int
    replaces: bool  # Whether bad samples are replaced.
    grain = 1 << 14  # The samples that make a call of `read` worth its fixed cost.
    block = 1  # Consecutive ids that are worth fetching together.
    run = 1  # Blocks that an epoch with lanes keeps together. Unlike `block` it is saved in states, so it may change.
    turn_block = 1  # The mean `block` of its stream, if a window's blocks may take turns. See `Lanes.block`.
    remote_bytes = 0.0  # The mean, over an epoch's samples, of the bytes that must be fetched or streamed.
    inflation: Inflation | None = None
    users_code = False  # Whether it runs the user's code, or holds objects that the user can change unseen.
    takes_gil = False  # Whether it takes the GIL for each sample, and so belongs in processes.
    renews = False  # Whether each epoch has other samples, and not only another order.
    constant = False  # Whether its dataset always has the same fingerprint, which can then wait until it is needed.
    pinned = False  # Whether its samples cannot change, so that they may be read before their pass starts.

    def read(self, request: Request) -> Any:
        """A nest of columns, in which pictures are still encoded. Raises `BadRow` about a sample."""
        raise NotImplementedError

    def outlines(self) -> list[Any]:
        """For each dataset in it, what `read` gives, to plan by. Only the deferred columns need to be real."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Tells this data from other data, wherever it is kept."""
        raise NotImplementedError

    def key(self) -> object:
        """Equal for two readers if either can stand for the other, given that they run no code of the user's."""
        raise NotImplementedError

    def locate(self, sample: int) -> tuple[str, int | None]:
        """The file and record of a sample."""
        raise NotImplementedError

    def column_names(self) -> list[dict[int, str]]:
        """For each outline, what to call the columns of pictures, by their tags."""
        return [{}]

    def warm(self) -> None:
        """Compile the kernels, so that forked workers need not each do so."""

    def __len__(self) -> int:
        return self.size

    def lanes(self, shuffle: bool, world_size: int, memory: int) -> Lanes | None:
        """Ranks must agree, and their disks may differ. So among several, the cap alone says what is streamed."""
        total, inflated, size = self.inflation or (0, 0, self.remote_bytes)
        run = self.run
        if total and (not fits(total) or (world_size == 1 and self.remote_bytes > size)):
            size += inflated
            run = max(min(worthwhile_run(total), memory // 2 // _FEWEST_RUNS) // BLOCK_BYTES, run)
        if not size:
            return None
        turns = window_records(size, memory, _SHARE_WITH_TURNS) // (block := self.turn_block)
        if shuffle and run == 1 and block > 1 and min(turns, len(self) // world_size // block) >= FEWEST_TURNS:
            return Lanes(world_size, turns * block, block=block)
        return Lanes(world_size, window_records(size, memory), run)

    def order(self, epoch: Epoch, positions: I64, counts: I64 | None) -> I64:
        return self.stream(epoch, epoch.places(positions, len(self)) if epoch.lanes else positions, counts)

    def stream(self, epoch: Epoch, places: I64, counts: I64 | None) -> I64:
        """The ids at some places of a stream in which, with lanes, neighbours on disk stay together."""
        return epoch.stream(places, self.size, self.block)

    def ids_of(self, indexes: I64) -> I64:
        """The ids that indexes stand for, as `dataset[index]` or a sampler gives them."""
        size = len(self)
        for index in indexes[(indexes < -size) | (indexes >= size)]:
            raise IndexError(f"Index {index} is out of range for a dataset of {size} samples.")
        return np.where(indexes < 0, indexes + size, indexes)

    def remote_sizes(self, ids: I64) -> I64:
        return np.zeros_like(ids)

    def ranges(self, ids: I64) -> list[ByteRange]:
        return []

    def may_replace(self, sample: int) -> bool:
        return self.replaces

    def substitute(self, sample: int, fraction: float) -> int:
        """The id to try in place of `sample`, given a number in [0, 1)."""
        return int(fraction * self.size)

    def error(self, sample: int, cause: object) -> DataError:
        return DataError(str(cause), *self.locate(int(sample)))
