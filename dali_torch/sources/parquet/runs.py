"""Decoding some rows of a run of row groups, in bounded memory.

A row group can only be decoded from its start. So a process keeps its place in the few that it left unfinished, and the
next shuffle window goes on from there, however large the group is.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from dali_torch.cache.blocks import BlockCache
from dali_torch.formats.parquet.file import READ_WHOLE, Damaged, Pieces, footer_of
from dali_torch.formats.parquet.rows import Column, Strings
from dali_torch.native.jit import I64, U8
from dali_torch.sources.parquet import slots
from dali_torch.storage.files import File
from dali_torch.storage.readahead import FETCH_THREADS, budget
from dali_torch.storage.stop import current_stop

_PIECE_BYTES, _PIECE_ROWS = 2 << 20, 1 << 16
_DECODING_SHARE, _KEPT_SHARE = 1 / 4, 1 / 8  # Of the read-ahead budget. Staged rows fill 3/5 of it.
_LOCAL_DECODERS = 4  # More only crowd the processor's cache.

Piece = tuple[list[Strings], I64]  # Some decoded rows, and which of them are wanted.


@dataclass(frozen=True)
class Run:
    file: File
    cache: BlockCache | None
    groups: range
    columns: tuple[Column, ...]
    rows: int
    row_size: int

    @property
    def piece_rows(self) -> int:
        return min(_PIECE_BYTES // self.row_size + 1, _PIECE_ROWS)

    @property
    def memory(self) -> int:
        """About what decoding it takes: the stored bytes held at a time, and as many for a page."""
        return 2 * min(self.rows * self.row_size, READ_WHOLE)


class _Place:
    """How far a run has been decoded. It holds the last piece, or all of them if rows may be asked for in any order."""

    def __init__(self, run: Run) -> None:
        self.lock, self._run = threading.Lock(), run
        self.reset()

    def reset(self) -> None:
        self._held: list[tuple[int, int, list[Strings]]] = []  # Each piece's first row and end.
        self._batches: Iterator[Any] | None = None
        self._damage: Damaged | None = None
        self._pieces: Any = None

    def pieces(self, rows: I64, keep: bool) -> Iterator[Piece]:
        if self._batches is None or (self._held and rows[0] < self._held[0][0]):
            run, names = self._run, [column.leaf.names for column in self._run.columns]
            self.reset()
            self._pieces = Pieces(run.file, run.cache, run.groups, names, run.piece_rows)
            self._batches = self._pieces.batches()
        number = 0
        while len(rows):
            if number == len(self._held):
                self._held = [*(self._held if keep else ()), self._next_piece()]
                number = len(self._held) - 1
            first, end, strings = self._held[number]
            if count := int(np.searchsorted(rows, end)):
                yield strings, rows[:count] - first
            rows, number = rows[count:], number + 1

    def _next_piece(self) -> tuple[int, int, list[Strings]]:
        if self._damage:
            raise self._damage
        current_stop().pause()
        run, first = self._run, self._held[-1][1] if self._held else 0
        try:
            if (batch := next(self._batches, None)) is None:  # type: ignore[arg-type]
                raise Damaged("its row group has fewer rows than its footer says. Copy the file again.", run.file.uri)
        except Damaged as damage:
            for offset, size in self._pieces.fetched if run.cache else ():
                run.cache.forget(run.file, offset, size)  # type: ignore[union-attr]
            self._damage = damage
            raise
        except BaseException:
            self.reset()
            raise
        return first, first + len(batch), [each for column in run.columns for each in column.strings(batch)]


class _Decoding:
    """What one process is decoding, and where it has stopped."""

    def __init__(self) -> None:
        self._changed, self._active, self._memory = threading.Condition(), 0, 0
        self._places: dict[Run, _Place] = {}  # The last used comes last.

    @contextmanager
    def turn(self, run: Run) -> Iterator[_Place]:
        def has_room() -> bool:
            crowded = not run.file.remote and self._active >= _LOCAL_DECODERS
            return not self._active or (not crowded and self._memory + run.memory <= budget() * _DECODING_SHARE)

        with self._changed:
            self._changed.wait_for(has_room)
            self._active, self._memory = self._active + 1, self._memory + run.memory
            place = self._places[run] = self._places.pop(run, _Place(run))
        try:
            with place.lock:
                yield place
        finally:
            with self._changed:
                self._active, self._memory = self._active - 1, self._memory - run.memory
                self._trim()
                self._changed.notify_all()

    def forget(self, run: Run) -> None:
        with self._changed:
            self._places.pop(run, None)

    def _trim(self) -> None:
        idle = [run for run, place in self._places.items() if not place.lock.locked()]
        excess = sum(max(run.memory, _PIECE_BYTES) for run in idle) - budget() * _KEPT_SHARE
        for run in idle[:-1]:
            if excess > 0:
                excess -= max(run.memory, _PIECE_BYTES)
                del self._places[run]


@lru_cache(1)
def _decoding(process: int) -> _Decoding:
    return _Decoding()


def pieces_of(run: Run, rows: I64, scattered: bool = False) -> Iterator[Piece]:
    """Sorted, distinct rows of a run, a piece at a time. `scattered` says that earlier ones may be wanted later.

    Raises `Damaged` after the rows that come before the damage.
    """
    decoding = _decoding(os.getpid())
    with decoding.turn(run) as place:
        finished = True
        try:
            yield from place.pieces(rows, scattered and run.rows * run.row_size <= 2 * READ_WHOLE)
            finished = rows[-1] == run.rows - 1
        finally:
            if finished and not scattered:
                decoding.forget(run)
                place.reset()
            # Arrow's allocator keeps what a thread has freed for that thread, and any fetching thread may decode a run.
            if not scattered and FETCH_THREADS * run.memory > budget() * _DECODING_SHARE:
                pa.default_memory_pool().release_unused()


def scattered_rows(run: Run, rows: I64) -> Iterator[tuple[U8, I64]]:
    """Rows that were not read ahead, packed, with their sizes. Damage costs only the row group that has it."""
    try:
        for strings, own in pieces_of(run, rows, scattered=True):
            yield slots.packed(strings, own)
            rows = rows[len(own) :]
        return
    except Damaged:
        if len(run.groups) == 1:
            raise
    for group in run.groups:
        count = footer_of(run.file, run.cache).metadata.row_group(group).num_rows
        if len(own := rows[(rows >= 0) & (rows < count)]):
            yield from scattered_rows(replace(run, groups=range(group, group + 1), rows=count), own)
        rows = rows - count
