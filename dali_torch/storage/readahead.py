"""Fetching remote records before they are needed, in long ranges and bounded memory.

A rank's samples are known in order. They are cut into spans, and the records of a span are sorted, joined into ranges
and fetched into one half of a shared buffer while the other half is being read. During a pass's last span,
that other half can take the first span of the next pass.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dali_torch.environment import positive_number
from dali_torch.native.jit import I32, I64, U8, Mask, copy_bytes, kernel
from dali_torch.native.shared import SharedMemory
from dali_torch.storage.files import File

if TYPE_CHECKING:  # It imports torch, which `dali-torch index` does without.
    from dali_torch.order.schedule import Schedule

BLOCK_BYTES = 2 << 20
FETCH_THREADS = 32
_ROW_BITS = 21
_MAX_WINDOW = 1 << _ROW_BITS  # Records. It bounds the bookkeeping for very small ones.
_SHORT_ENDING = 1 / 6  # Of a window. So many more samples still fit its half of the buffer.


def budget() -> int:
    """Bytes that one loader may hold."""
    return int(positive_number("DALI_TORCH_READ_AHEAD_MB", 1024) * 2**20)


def window_records(bytes_per_record: float, memory: int, share: float = 3 / 8) -> int:
    """A shuffle window that takes a `share` of `memory`. The rest of a half is for records above the mean."""
    return int(min(max(memory * share / max(bytes_per_record, 1), 1), _MAX_WINDOW))


@kernel
def copy_ranges(source: U8, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
    """Copy `sizes[i]` bytes from `source[offsets[i]:]` to `buffer[starts[i]:]`, unless the offset is negative."""
    for row in range(len(sizes)):
        if offsets[row] >= 0:
            copy_bytes(buffer, starts[row], source, offsets[row], sizes[row])


class RangeCache(Protocol):
    def read_into(self, file: File, offset: int, view: memoryview) -> None:
        """As `file.read_into`, but from a local copy of that range if there is one."""


@dataclass(frozen=True, eq=False)
class ByteRange:
    """One request, for `length` bytes from `offset`. Runs of `sizes` bytes, from `starts` within those, are wanted."""

    file: File
    offset: int
    length: int
    starts: I64
    sizes: I64
    cache: RangeCache | None

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def read_into(self, out: U8) -> None:
        """Fetch the range, and fill `out` with its wanted runs, one after another."""
        fetched = out if len(out) == self.length else np.empty(self.length, np.uint8)
        if self.cache is None:
            self.file.read_into(self.offset, fetched.data)
        else:
            self.cache.read_into(self.file, self.offset, fetched.data)
        if fetched is not out:
            copy_ranges(fetched, self.starts, self.sizes, out, self.sizes.cumsum() - self.sizes)


class Remote(Protocol):
    """Samples of which some must be fetched."""

    def remote_sizes(self, ids: I64) -> I64:
        """The bytes to fetch for each sample; 0 for a local one."""

    def ranges(self, ids: I64) -> list[ByteRange]:
        """Ranges whose bytes, joined, are the remote records among `ids`, which are sorted and distinct."""


@dataclass(frozen=True)
class Fetcher:
    """Called with a range and an offset in `memory`, it fetches the range to there."""

    memory: SharedMemory

    def __call__(self, task: tuple[ByteRange, int]) -> None:
        wanted, at = task
        wanted.read_into(self.memory.view(at, wanted.size))


@dataclass(frozen=True)
class _Span:
    """Samples [first, last) of a schedule, whose records share one half of the buffer."""

    first: int
    last: int
    places: I64  # For each sample, its offset in the buffer, or -1.
    needs: I32  # For each sample, the fetch that brings it, or -1.
    fetches: list[Future[None]]

    @property
    def failed(self) -> bool:
        return any(fetch.done() and (fetch.cancelled() or fetch.exception()) for fetch in self.fetches)


def _end(fetches: list[Future[None]]) -> None:
    """A fetch that is under way must not write into the next span's memory, so it is waited for."""
    wait([fetch for fetch in fetches if not fetch.cancel()])


class ReadAhead:
    """Fetches a schedule's samples into a buffer of `memory` bytes, ahead of their reader.

    `submit` runs a `Fetcher`'s task.
    """

    def __init__(self, source: Remote, memory: int, submit: Callable[[tuple[ByteRange, int]], Future[None]]) -> None:
        self._source, self._submit, self._half = source, submit, memory // 2
        self._spans: deque[_Span] = deque()
        self._early: tuple[Schedule, _Span] | None = None  # The first span of the pass that is likely to follow.
        self._base = 0  # Of the half that the next span takes.

    def start(self, schedule: Schedule, first: int) -> None:
        """Turn to a schedule's samples from `first` on. Nothing that was claimed before may still be read."""
        early, self._early = self._early, None
        self.cancel()
        self._schedule, self._next, self._last = schedule, first, schedule.bound(schedule.steps)
        if early and (early[0], 0) == (schedule, first) and not early[1].failed:
            self._spans.append(early[1])
            self._next = early[1].last
        else:
            _end(early[1].fetches if early else [])
            self._base = 0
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
                needed = np.zeros(len(span.fetches) + 1, bool)
                needed[span.needs[rows]] = True
                futures += [span.fetches[need] for need in np.flatnonzero(needed[:-1]).tolist()]
        return places, futures

    def release(self, done: int, following: Schedule | None = None) -> None:
        """The samples before `done` have been read, so their memory may be used again, at last for `following`."""
        while self._spans and self._spans[0].last <= done:
            _end(self._spans.popleft().fetches)
        self._next = max(self._next, done)
        while len(self._spans) < 2 and self._next < self._last:
            self._spans.append(self._stage(self._schedule, self._next))
            self._next = self._spans[-1].last
        if following and following.steps and len(self._spans) < 2 and not self._early:
            self._early = following, self._stage(following, 0)

    def cancel(self) -> None:
        """The fetches for the present schedule."""
        _end([fetch for span in self._spans for fetch in span.fetches])
        self._spans.clear()

    def _stage(self, schedule: Schedule, first: int) -> _Span:
        base, self._base = self._base, self._half - self._base
        left = schedule.bound(schedule.steps) - first
        ids = schedule.window(first)
        if len(ids) < left <= min(len(ids) * (1 + _SHORT_ENDING), _MAX_WINDOW):
            # On its own, a short last window would be read before the next pass's first had arrived.
            ids = np.concatenate([ids, schedule.window(first + len(ids))])
        ids = ids[: min(left, _MAX_WINDOW)]
        # Sorting ids with their rows in the low bits is many times quicker than an argsort.
        keys = np.sort(ids << _ROW_BITS | np.arange(len(ids)))
        ids, rows = keys >> _ROW_BITS, keys & (_MAX_WINDOW - 1)
        distinct = np.concatenate([[True], ids[1:] != ids[:-1]])
        sizes = self._source.remote_sizes(ids)
        if (sizes * distinct).sum() > self._half:
            in_order = np.empty_like(sizes)
            in_order[rows] = sizes * distinct
            fits = rows < np.searchsorted(in_order.cumsum(), self._half, "right")
            if not fits.any():
                return _Span(first, first + 1, np.array([-1]), np.array([-1], np.int32), [])
            ids, rows, sizes, distinct = ids[fits], rows[fits], sizes[fits], distinct[fits]
        ranges = self._source.ranges(ids[distinct])
        ends = np.cumsum([wanted.size for wanted in ranges], dtype=np.int64)
        places, needs, first_use = _lay_out(rows, sizes, distinct, ends, base)
        fetches = {
            need: self._submit((ranges[need], base + int(ends[need]) - ranges[need].size))
            for need in first_use.argsort().tolist()
        }
        return _Span(first, first + len(rows), places, needs, [fetches[need] for need in range(len(ranges))])


@kernel
def _lay_out(rows: I64, sizes: I64, distinct: Mask, ends: I64, base: int) -> tuple[I64, I32, I64]:
    """For samples sorted by id: `_Span.places`, `_Span.needs`, and the first row that needs each range."""
    places, needs = np.full(len(rows), -1, np.int64), np.full(len(rows), -1, np.int32)
    first_use, end, need = np.full(len(ends), len(rows), np.int64), 0, 0
    for at in range(len(rows)):
        if sizes[at]:
            end += sizes[at] * distinct[at]
            while need < len(ends) - 1 and end > ends[need]:
                need += 1
            places[rows[at]], needs[rows[at]] = base + end - sizes[at], need
            first_use[need] = min(first_use[need], rows[at])
    return places, needs, first_use
