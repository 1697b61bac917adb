"""The wanted columns of a table's rows. Local or remote, they are decoded ahead, a shuffle window at a time."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dali_torch.batch.selection import Selection
from dali_torch.errors import BadRow
from dali_torch.formats.parquet.file import Damaged
from dali_torch.formats.parquet.rows import Strings, unpack
from dali_torch.native.jit import I64, U8
from dali_torch.order.sampling import Epoch, Lanes
from dali_torch.sources.parquet import slots
from dali_torch.sources.parquet.runs import Run, pieces_of, scattered_rows
from dali_torch.sources.parquet.table import Table
from dali_torch.sources.reader import Reader, Request
from dali_torch.storage.local import read_buffer
from dali_torch.storage.readahead import FETCH_THREADS, ByteRange, copy_ranges
from dali_torch.storage.stop import current_stop

_GRAIN_ROWS, _GRAIN_BYTES = 16_384, 8 << 20
_NOTHING = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class _Rows(ByteRange):
    """To read-ahead, the rows `starts` of a run are a range that fills `length` bytes of slots."""

    run: Run

    @property
    def size(self) -> int:
        return self.length

    def read_into(self, out: U8) -> None:
        stride, row, used = self.length // len(self.starts), 0, 0
        with suppress(Damaged):  # Those who read the rest try again, and report it.
            for strings, rows in pieces_of(self.run, self.starts):
                used, row = slots.put(strings, rows, out, stride, row, used), row + len(rows)
        slots.reserve(np.full(len(self.starts) - row, slots.LEFT_OUT), out, stride, row, used)


class TableReader(Reader):
    pinned = constant = True  # A file that has changed is an error.

    def __init__(self, table: Table, selection: Selection, replaces: bool) -> None:
        self._table, self._selection, self._columns = table, selection, table.columns(selection.stored)
        self._strides, rows = table.row_sizes(self._columns) + slots.HEADER, np.diff(table.firsts)
        self.size, self.block = table.count, table.count // max(len(rows), 1) or 1
        self.remote_bytes = float(self._strides @ rows.astype(float)) / max(self.size, 1)
        self.replaces, self.takes_gil = replaces, selection.takes_gil
        self.grain = int(np.clip(_GRAIN_BYTES / max(self.remote_bytes, 1), 1, _GRAIN_ROWS))
        self.locate = table.locate  # type: ignore[method-assign]
        self._order: tuple[object, I64, I64] = None, _NOTHING, _NOTHING

    def lanes(self, shuffle: bool, world_size: int, memory: int) -> Lanes | None:
        """Windows are of equal length: a short last one would end before the next pass's first had been decoded."""
        if not (lanes := super().lanes(shuffle, world_size, memory)):
            return None
        length = -(-self.size // world_size)
        return replace(lanes, window=-(-length // -(-length // lanes.window)))

    def stream(self, epoch: Epoch, places: I64, counts: I64 | None) -> I64:
        """Whole runs are shuffled, so that a window cuts only the two at its ends."""
        if not epoch.lanes or not epoch.shuffle:
            return super().stream(epoch, places, counts)
        key, starts, shifts = self._order
        if key != (epoch.seed, epoch.number, epoch.lanes):
            firsts = self._table.firsts
            runs = epoch.stream(np.arange(len(firsts) - 1), len(firsts) - 1, 1)
            starts = np.diff(firsts)[runs].cumsum() - np.diff(firsts)[runs]
            self._order = _, _, shifts = (epoch.seed, epoch.number, epoch.lanes), starts, firsts[runs] - starts
        return places + shifts[np.searchsorted(starts, places, "right") - 1]

    def remote_sizes(self, ids: I64) -> I64:
        return self._strides[self._table.runs_of(ids)]

    def ranges(self, ids: I64) -> list[ByteRange]:
        return [
            _Rows(run.file, 0, len(rows) * run.row_size, rows, _NOTHING, None, run) for run, rows in self._by_run(ids)
        ]

    def _by_run(self, ids: I64) -> Iterator[tuple[Run, I64]]:
        """Each run that has some of the sorted ids, and their rows in it."""
        numbers, firsts = self._table.runs_of(ids), self._table.firsts
        for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(ids)]):
            number = int(numbers[start])
            yield self._table.run(number, self._columns, self._strides[number]), ids[start:stop] - firsts[number]

    def read(self, request: Request) -> Any:
        with request.timing("read"):
            buffer, starts = self._gather(request)
        with request.timing("parse"):
            return self._selection.batch(unpack(self._columns, buffer, starts))

    def _gather(self, request: Request) -> tuple[U8, I64]:
        """A buffer of packed rows, and where each begins."""
        ids, strides = request.ids, self.remote_sizes(request.ids)
        staging, places, sizes = np.empty(0, np.uint8), np.full(len(ids), -1), np.full(len(ids), slots.LEFT_OUT)
        if request.staged is not None and request.staging:
            places = request.staged
            end = slots.measure(request.staging.view(0, int(places.max()) + slots.HEADER), places, strides, sizes)
            staging = request.staging.view(0, end)
        left = np.flatnonzero(sizes < 0)
        fetched, offsets, lengths = self._fetch(ids[left], left)
        every = sizes.copy()
        every[left] = lengths
        buffer, starts = read_buffer.take(int(every.sum())), every.cumsum() - every
        slots.get(staging, places, strides, sizes, buffer, starts)
        copy_ranges(fetched, offsets, lengths, buffer, starts[left])
        return buffer, starts

    def _fetch(self, ids: I64, rows: I64) -> tuple[U8, I64, I64]:
        """What was not read ahead: a buffer, and each row's start and size in it. `rows` are for errors."""
        if not len(ids):
            return np.empty(0, np.uint8), _NOTHING, _NOTHING
        distinct, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
        runs = list(self._by_run(distinct))
        befores = np.cumsum([0, *(len(own) for _, own in runs)])

        def fetch(number: int) -> list[tuple[U8, I64]]:
            parts: list[tuple[U8, I64]] = []
            try:
                parts.extend(scattered_rows(*runs[number]))
            except Damaged as damage:
                bad = befores[number] + sum(len(sizes) for _, sizes in parts)
                raise BadRow(int(rows[first_rows[bad]]), damage.cause) from None
            return parts

        if len(runs) == 1:
            parts = fetch(0)
        else:
            with ThreadPoolExecutor(FETCH_THREADS, initializer=current_stop().obey) as pool:
                parts = [part for each in pool.map(fetch, range(len(runs))) for part in each]
        packed, sizes = map(np.concatenate, zip(*parts, strict=True))
        return packed, (sizes.cumsum() - sizes)[inverse], sizes[inverse]

    def outlines(self) -> list[Any]:
        return [self._selection.outline()]

    def column_names(self) -> list[dict[int, str]]:
        return [self._selection.column_names()]

    def fingerprint(self) -> str:
        return self._table.fingerprint

    def key(self) -> object:
        return id(self._table), self._selection.key(), self.replaces

    def warm(self) -> None:
        nothing = np.empty(0, np.uint8)
        slots.measure(nothing, _NOTHING, _NOTHING, _NOTHING)
        slots.put(
            [Strings(np.frombuffer(b"", np.uint8), _NOTHING, _NOTHING)], _NOTHING, nothing, slots.HEADER + 1, 0, 0
        )
        unpack(self._columns, *self._gather(Request(_NOTHING)))
