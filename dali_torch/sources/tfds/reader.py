"""Steps with their neighbours. Each sample is put together as a short episode, which is then parsed like any record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dali_torch.batch.features import Int64, Keyed
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.example.parser import Parser
from dali_torch.formats.tfds.decoding import Storage
from dali_torch.formats.tfds.episode import PIECE, Joiner, first_damaged
from dali_torch.native.jit import I64, U8, Mask
from dali_torch.sources.reader import Reader, Request
from dali_torch.sources.tfds.episodes import Episodes
from dali_torch.storage.local import OpenFiles, ReadFailed, read_buffer
from dali_torch.storage.readahead import FETCH_THREADS, ByteRange, copy_ranges
from dali_torch.storage.stop import current_stop

_GRAIN_PIECES, _GRAIN_BYTES = 1 << 16, 8 << 20
# Of the neighbours that are fetched with a sample. Then 1 in 1,500 of the others in its window is one of them.
_RUN_BYTES = 260_000
_WINDOW_SHARE = 0.6  # Of the usual window, since batches with several frames a sample need memory too.
_LONGEST_GAP = 64 << 10
_CACHED_BLOCK = 1 << 20
_DAMAGED = "the checksum of a step is wrong, so the file was damaged after it was indexed. Copy or download it again."


class _Pieces(NamedTuple):
    """`[samples, pieces]`. `files` are numbers in `Episodes.files`."""

    files: I64
    offsets: I64
    sizes: I64
    checksums: I64
    inside: Mask  # `[samples, steps of the span]`: which steps the episode has.


class _Lost(Exception):
    """The piece of this row, or its place in the table, is not as it was."""


@dataclass(frozen=True, eq=False)
class _Scattered(ByteRange):
    """Runs that lie in a few places of a file, in any order, and may overlap. Each place takes a request."""

    def read_into(self, out: U8) -> None:
        order, places = self.starts.argsort(), self.sizes.cumsum() - self.sizes
        starts, sizes = self.starts[order], self.sizes[order]
        ends = np.maximum.accumulate(starts + sizes)
        for first, last in pairwise([0, *(np.flatnonzero(starts[1:] - ends[:-1] > _LONGEST_GAP) + 1), len(order)]):
            start, end, runs = int(starts[first]), int(ends[last - 1]), slice(first, last)
            if self.cache:  # Only the very same range hits.
                start, end = start - start % _CACHED_BLOCK, min(end + -end % _CACHED_BLOCK, self.file.size)
            fetched = np.empty(end - start, np.uint8)
            if self.cache:
                for at in range(0, len(fetched), _CACHED_BLOCK):
                    self.cache.read_into(self.file, start + at, fetched[at : at + _CACHED_BLOCK].data)
            else:
                self.file.read_into(start, fetched.data)
            copy_ranges(fetched, starts[runs] - start, sizes[runs], out, places[order[runs]])


class StepReader(Reader):
    """A sample has, in the list under each key of `reach`, the steps at those distances from its own.

    Past an episode's ends, its first or last step is repeated. A key that no episode has is a mask, which says where.
    """

    pinned = constant = True

    def __init__(
        self,
        episodes: Episodes,
        selection: Selection,
        reach: Mapping[str, Sequence[int]],
        replaces: bool,
        cache: BlockCache | None = None,
    ) -> None:
        self._episodes, self._selection, self._cache, self._files = (
            episodes,
            selection,
            cache,
            OpenFiles(episodes.files),
        )
        numbers = {each.key: number for number, each in enumerate(episodes.lists)}
        keys = dict.fromkeys(each.key for each in selection.stored if isinstance(each, Keyed))
        self._reach = {key: list(reach.get(key, [0])) for key in keys}
        stored, masks = [key for key in keys if key in numbers], [key for key in keys if key not in numbers]
        lists = [episodes.lists[numbers[key]] for key in stored] + [Storage(key, Int64, (), 1, None) for key in masks]
        self._joiner = Joiner(lists, [len(self._reach[each.key]) for each in lists])
        distances = [distance for each in self._reach.values() for distance in each]
        self._span = np.arange(min(0, *distances), max(0, *distances) + 1)
        self._lists = np.array([numbers[key] for key in stored for _ in self._reach[key]], np.int64)
        self._distances = np.array([distance for key in stored for distance in self._reach[key]], np.int64)
        self._masks = np.array([distance for key in masks for distance in self._reach[key]], np.int64) - self._span[0]
        self._remote, self._sizes = np.array([(file.remote, file.size) for file in episodes.files]).T
        self._remote, large = self._remote.astype(bool), float(episodes.large[self._lists].sum())
        self._damaged = np.array(list(episodes.damaged), np.int64)
        self.size, self.replaces, self.takes_gil = episodes.count, replaces, selection.takes_gil
        self.grain = max(int(min(_GRAIN_BYTES / (large + 1), _GRAIN_PIECES / (len(self._span) * len(numbers)) * 8)), 1)
        if self._remote.any() and large:
            self.remote_bytes = large / _WINDOW_SHARE
            self.run = 1 + int(_RUN_BYTES / self.remote_bytes)

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self._selection.stored)

    def read(self, request: Request) -> Any:
        if len(self._damaged):
            episodes = self._episodes.of(request.ids)
            for row in np.flatnonzero(np.isin(episodes, self._damaged))[:1].tolist():
                raise BadRow(row, self._episodes.damaged[int(episodes[row])])
        with request.timing("read"):
            buffer, bounds = self._mending(request.ids, lambda again: self._examples(request, again))
        with request.timing("parse"):
            return self._selection.batch(self._parser.parse(buffer, bounds[:-1], np.diff(bounds)))

    def _mending(self, ids: I64, attempt: Any) -> Any:
        """Tries again, past any cache and with the table restored, unless the same sample has failed before."""
        failed: set[int] = set()
        while True:
            try:
                return attempt(bool(failed))
            except _Lost as lost:
                if (row := lost.args[0]) in failed:
                    raise BadRow(row, _DAMAGED) from None
                shard = int(self._episodes.shards[self._episodes.of(ids[row : row + 1])[0]])
            failed.add(row)
            self._episodes.restore(shard)
            self._files.reopen(len(self._episodes.files) // 2 + shard)

    def _gather(self, files: I64, offsets: I64, sizes: I64, buffer: U8, starts: I64, rows: I64) -> None:
        try:
            self._files.read(files, offsets, sizes, buffer, starts)
        except ReadFailed as failed:
            raise _Lost(int(rows[failed.args[0]])) from None
        except DataError as error:
            names = [file.uri for file in self._episodes.files]
            tables = [number for number in range(len(names) // 2, len(names)) if names[number] == error.file]
            if not tables:
                raise
            raise _Lost(int(rows[np.isin(files, tables).argmax()])) from None

    def _pieces(self, ids: I64) -> _Pieces:
        episodes, width = self._episodes, len(self._episodes.lists)
        own = episodes.of(ids)
        steps, lasts, shards = ids - episodes.firsts[own], episodes.lengths[own] - 1, episodes.shards[own]
        sound = ~np.isin(own, self._damaged) if len(self._damaged) else np.ones(len(ids), bool)
        low, high = np.maximum(steps + self._span[0], 0), np.minimum(steps + self._span[-1], lasts)
        rows, tables = np.zeros((len(ids), len(self._span), width), PIECE), shards + len(episodes.files) // 2
        samples, row_size = np.arange(len(ids)), width * PIECE.itemsize
        offsets, sizes = episodes.rows[own] + low * row_size, (high - low + 1) * row_size * sound
        self._gather(tables, offsets, sizes, rows.view(np.uint8).ravel(), samples * rows.strides[0], samples)
        wanted = np.clip(steps[:, None] + self._distances, 0, lasts[:, None]) - low[:, None]
        found = rows.ravel()[(samples[:, None] * len(self._span) + wanted) * width + self._lists]
        copied, sizes = found["offset"] < 0, found["size"].astype(np.int64)
        files = np.where(copied, tables[:, None], shards[:, None])
        offsets = np.where(copied, ~found["offset"], found["offset"])
        unlikely = (offsets > self._sizes[files] - sizes) | (sizes > (episodes.stops - episodes.starts)[own, None])
        for row in np.flatnonzero(unlikely.any(1))[:1].tolist():
            raise _Lost(row)
        reached = steps[:, None] + self._span
        inside = (reached >= 0) & (reached <= lasts[:, None])
        return _Pieces(files, offsets, sizes, found["checksum"].astype(np.int64), inside)

    def _examples(self, request: Request, again: bool) -> tuple[U8, I64]:
        pieces, count = self._pieces(request.ids), len(self._lists)
        all_sizes = np.concatenate([pieces.sizes, np.ones((len(request.ids), len(self._masks)), np.int64)], axis=1)
        buffer = read_buffer.take(self._joiner.size(all_sizes))
        all_starts, bounds = self._joiner.lay_out(all_sizes, buffer)
        buffer[all_starts[:, count:]] = pieces.inside[:, self._masks]
        starts, rows = all_starts[:, :count], np.broadcast_to(np.arange(len(all_starts))[:, None], pieces.sizes.shape)
        remote = self._remote[pieces.files]
        if self.remote_bytes:
            self._fetch(request, pieces, pieces.sizes * remote, buffer, starts, again)
        local = ~remote
        self._gather(
            pieces.files[local], pieces.offsets[local], pieces.sizes[local], buffer, starts[local], rows[local]
        )
        if (bad := first_damaged(buffer, starts.ravel(), pieces.sizes.ravel(), pieces.checksums.ravel())) >= 0:
            raise _Lost(bad // count)
        return buffer, bounds

    def _fetch(self, request: Request, pieces: _Pieces, sizes: I64, buffer: U8, starts: I64, again: bool) -> None:
        """Fill in the remote pieces, which have these sizes. Those of a sample are staged end to end."""
        within, totals = sizes.cumsum(1) - sizes, sizes.sum(1)

        def copy(source: U8, places: I64) -> None:
            offsets = np.where((places[:, None] >= 0) & (sizes > 0), places[:, None] + within, -1)
            copy_ranges(source, offsets.ravel(), sizes.ravel(), buffer, starts.ravel())

        if request.staged is not None and request.staging and not again:
            copy(request.staging.view(0, int((request.staged + totals).max(initial=0))), request.staged)
            totals = totals * (request.staged < 0)
        if (missing := np.flatnonzero(totals)).size:
            missing = missing[request.ids[missing].argsort()]
            own = _Pieces._make(each[missing] for each in pieces)
            ranges = self._ranges(request.ids[missing], own, None if again else self._cache)
            fetched, places = np.empty(totals.sum(), np.uint8), np.full(len(totals), -1)
            places[missing] = totals[missing].cumsum() - totals[missing]
            with ThreadPoolExecutor(FETCH_THREADS, initializer=current_stop().obey) as pool:
                parts = np.split(fetched, np.cumsum([wanted.size for wanted in ranges[:-1]], dtype=np.int64))
                list(pool.map(_Scattered.read_into, ranges, parts))
            copy(fetched, places)

    def _planned(self, ids: I64) -> list[tuple[I64, _Pieces]]:
        """In portions, since a window's rows would take more memory than its pieces' places."""
        portions = np.split(ids, range(self.grain * 8, len(ids), self.grain * 8))
        return [(each, self._mending(each, lambda _, each=each: self._pieces(each))) for each in portions]

    def remote_sizes(self, ids: I64) -> I64:
        if not self.remote_bytes:
            return np.zeros_like(ids)
        return np.concatenate([(each.sizes * self._remote[each.files]).sum(1) for _, each in self._planned(ids)])

    def ranges(self, ids: I64) -> list[ByteRange]:
        planned = self._planned(ids) if self.remote_bytes else []
        return [each for portion in planned for each in self._ranges(*portion, self._cache)]

    def _ranges(self, ids: I64, pieces: _Pieces, cache: BlockCache | None) -> list[_Scattered]:
        """One for each run of neighbours among sorted ids."""
        wanted, episodes, ranges = self._remote[pieces.files] & (pieces.sizes > 0), self._episodes.of(ids), []
        apart = (np.diff(episodes) != 0) | (np.diff(ids) > self.run) | (np.diff(ids // (16 * self.run)) != 0)
        for first, last in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(ids)]):
            if (own := wanted[first:last]).any():
                file = self._episodes.files[self._episodes.shards[episodes[first]]]
                runs = pieces.offsets[first:last][own], pieces.sizes[first:last][own]
                ranges.append(_Scattered(file, 0, file.size, *runs, cache))
        return ranges

    def outlines(self) -> list[Any]:
        return [self._selection.outline()]

    def column_names(self) -> list[dict[int, str]]:
        return [self._selection.column_names()]

    def fingerprint(self) -> str:
        return self._episodes.fingerprint

    def key(self) -> object:
        return id(self._episodes), self._selection.key(), self._reach, self.replaces

    def locate(self, sample: int) -> tuple[str, int]:
        return self._episodes.locate(int(self._episodes.of(np.array([sample]))[0]))

    def error(self, sample: int, cause: object) -> DataError:
        episode = int(self._episodes.of(np.array([sample]))[0])
        if episode not in self._episodes.damaged:
            reached = " or one that its history or horizon reaches" * (len(self._span) > 1)
            cause = f"at step {sample - self._episodes.firsts[episode]}{reached}, {cause}"
        return super().error(sample, cause)

    def warm(self) -> None:
        nothing = np.empty(0, np.int64)
        self._examples(Request(nothing), False)
        self._parser.parse(np.zeros(8, np.uint8), nothing, nothing)
