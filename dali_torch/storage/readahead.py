"""Fetching remote records before they are needed, in long ranges and bounded memory.

A rank's samples are known in order. They are cut into spans, and the records of a span are sorted, joined into ranges
and fetched into one half of a shared buffer while the other half is being read.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dali_torch.jit import I64, U8
from dali_torch.storage.blocks import BlockCache
from dali_torch.storage.files import File
from dali_torch.storage.settings import positive_number
from dali_torch.storage.shared import SharedMemory

BLOCK_BYTES = 2 << 20
FETCH_THREADS = 32
_MAX_WINDOW = 1 << 21  # Records. It bounds the bookkeeping for very small ones.


def budget() -> int:
    """Bytes that one loader may hold."""
    return int(positive_number("DALI_TORCH_READ_AHEAD_MB", 1024) * 2**20)


def window_records(bytes_per_record: float, memory: int) -> int:
    """A shuffle window that fits half of `memory`, with a quarter to spare for records above the mean."""
    return int(min(max(memory * 3 / 8 / max(bytes_per_record, 1), 1), _MAX_WINDOW))


@dataclass(frozen=True)
class Range:
    """Consecutive records of one block. The cache keeps whole blocks, which are the same in every epoch."""

    file: File
    offset: int
    size: int
    block_offset: int
    block_size: int
    cache: BlockCache | None

    def read_into(self, out: U8) -> None:
        if self.cache is None:
            self.file.read_into(self.offset, out.data)
        elif self.size == self.block_size:
            self.cache.read_into(self.file, self.offset, out.data)
        else:
            block = np.empty(self.block_size, np.uint8)
            self.cache.read_into(self.file, self.block_offset, block.data)
            out[:] = block[self.offset - self.block_offset :][: self.size]


class Remote(Protocol):
    def remote_sizes(self, ids: I64) -> I64:
        """The bytes to fetch for each sample; 0 for a local one."""

    def ranges(self, ids: I64) -> list[Range]:
        """Ranges whose bytes, joined, are the remote records among `ids`, which are sorted and distinct."""


@dataclass(frozen=True)
class Fetcher:
    memory: SharedMemory

    def __call__(self, task: tuple[Range, int]) -> None:
        wanted, at = task
        wanted.read_into(self.memory.view(at, wanted.size))


@dataclass(frozen=True)
class _Span:
    first: int
    last: int
    places: I64  # For each sample, its offset in the buffer, or -1.
    needs: I64  # For each sample, the fetch that brings it, or -1.
    fetches: list[Future[None]]


class ReadAhead:
    """Stages samples [first, last) of a stream.

    `window(start)` gives the ids from `start` to the end of their shuffle window. `submit` runs a `Fetcher`'s task.
    """

    def __init__(
        self,
        source: Remote,
        window: Callable[[int], I64],
        first: int,
        last: int,
        memory: int,
        submit: Callable[[tuple[Range, int]], Future[None]],
    ) -> None:
        self._source, self._window, self._submit = source, window, submit
        self._next, self._last, self._half, self._turn = first, last, memory // 2, 0
        self._spans: deque[_Span] = deque()
        self.release(first)

    def covers(self, last: int) -> bool:
        return last <= self._next

    def claim(self, first: int, last: int) -> tuple[I64, list[Future[None]]]:
        """Where samples [first, last) will be once the futures are done. Those at -1 are left to the reader."""
        places, futures = np.full(last - first, -1), []
        for span in self._spans:
            start, stop = max(first, span.first), min(last, span.last)
            if start < stop:
                rows = slice(start - span.first, stop - span.first)
                places[start - first : stop - first] = span.places[rows]
                futures += [span.fetches[need] for need in np.unique(span.needs[rows]) if need >= 0]
        return places, futures

    def release(self, done: int) -> None:
        """The samples before `done` have been read, so their memory may be used again."""
        while self._spans and self._spans[0].last <= done:
            self._drop()
        self._next = max(self._next, done)
        while len(self._spans) < 2 and self._next < self._last:
            self._spans.append(self._stage(self._next, self._turn * self._half))
            self._next, self._turn = self._spans[-1].last, 1 - self._turn

    def cancel(self) -> None:
        while self._spans:
            self._drop()

    def _drop(self) -> None:
        # A fetch that is under way must not write into the next span's memory.
        wait([fetch for fetch in self._spans.popleft().fetches if not fetch.cancel()])

    def _stage(self, first: int, base: int) -> _Span:
        ids = self._window(first)[: self._last - first]
        fitting = int(np.searchsorted(self._source.remote_sizes(ids).cumsum(), self._half, "right"))
        if fitting == 0:
            return _Span(first, first + 1, np.array([-1]), np.array([-1]), [])
        distinct, first_use, rows = np.unique(ids[:fitting], return_index=True, return_inverse=True)
        sizes, ranges = self._source.remote_sizes(distinct), self._source.ranges(distinct)
        places, starts = sizes.cumsum() - sizes, np.cumsum([0] + [wanted.size for wanted in ranges])
        needs = np.where(sizes > 0, np.searchsorted(starts, places, "right") - 1, -1)
        urgency = np.full(len(ranges) + 1, fitting)
        np.minimum.at(urgency, needs, first_use)
        fetches = {need: self._submit((ranges[need], base + int(starts[need]))) for need in urgency[:-1].argsort()}
        places = np.where(sizes > 0, base + places, -1)
        return _Span(first, first + fitting, places[rows], needs[rows], [fetches[need] for need in sorted(fetches)])
