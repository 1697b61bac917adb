"""Several readers with one batch structure, joined end to end or mixed by weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from dali_torch.batch.deferred import Parts
from dali_torch.errors import DataError, RowError
from dali_torch.native.jit import I64, Mask
from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Epoch, Lanes, interleave
from dali_torch.sources.reader import Inflation, Reader, Request
from dali_torch.storage.readahead import ByteRange


class MixReader(Reader):
    """An epoch takes `counts[i]` samples from reader `i`, or without `counts` all. Ids count through the readers."""

    def __init__(self, readers: list[Reader], counts: list[int] | None = None, replaces: bool = False) -> None:
        self._readers, self._weighted, self.replaces = readers, counts is not None, replaces
        self._counts = list(map(len, readers)) if counts is None else counts
        self._bases = np.array([0, *accumulate(reader.size for reader in readers)])
        self._outlines = [reader.outlines() for reader in readers]
        self._first_outlines = [0, *accumulate(map(len, self._outlines))]
        self.size, self.grain = int(self._bases[-1]), min(reader.grain for reader in readers)
        self.remote_bytes = self._mean(reader.remote_bytes for reader in readers)
        self.run = max(reader.run for reader in readers)
        if len(self) and all(reader.turn_block > 1 for reader in readers):
            self.turn_block = round(1 / self._mean(1 / reader.turn_block for reader in readers))
        if any(reader.inflation for reader in readers):
            totals, *means = zip(*(each.inflation or (0, 0, each.remote_bytes) for each in readers), strict=True)
            self.inflation = Inflation(sum(totals), *map(self._mean, means))
        self.users_code = any(reader.users_code for reader in readers)
        self.takes_gil = any(reader.takes_gil for reader in readers)
        self.renews = self._counts != list(map(len, readers)) or any(reader.renews for reader in readers)
        self.pinned = all(reader.pinned for reader in readers)

    def __len__(self) -> int:
        return sum(self._counts)

    def _mean(self, values: Iterable[float]) -> float:
        """Over an epoch's samples, of a value that each reader has."""
        return sum(value * count for value, count in zip(values, self._counts, strict=True)) / max(len(self), 1)

    def _by_reader(self, ids: I64) -> Iterator[tuple[int, I64, I64]]:
        """For each reader that has some of the ids: its number, their rows, and its own ids for them."""
        numbers = np.searchsorted(self._bases, ids, "right") - 1
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows, ids[rows] - self._bases[number]

    def read(self, request: Request) -> Parts:
        parts = []
        for number, rows, own in self._by_reader(request.ids):
            try:
                batch = self._readers[number].read(request.part(rows, own))
            except RowError as error:
                error.row = int(rows[error.row])
                raise
            inner = batch.parts if isinstance(batch, Parts) else [(0, np.arange(len(rows)), batch)]
            parts += [(self._first_outlines[number] + each, rows[within], part) for each, within, part in inner]
        return Parts(parts)

    def outlines(self) -> list[Any]:
        return [outline for outlines in self._outlines for outline in outlines]

    def column_names(self) -> list[dict[int, str]]:
        return [names for reader in self._readers for names in reader.column_names()]

    def fingerprint(self) -> str:
        parts = self._counts, [reader.fingerprint() for reader in self._readers]
        return xxhash.xxh3_64_hexdigest(repr(parts).encode())

    def key(self) -> object:
        return self._counts, self._weighted, self.replaces, [reader.key() for reader in self._readers]

    def warm(self) -> None:
        for reader in self._readers:
            reader.warm()

    def lanes(self, shuffle: bool, world_size: int, memory: int) -> Lanes | None:
        # Dealt in turn, an unshuffled mix of period 2 would show each of 2 ranks one dataset. A lane holds them all.
        unshuffled = Lanes(world_size, 1) if self._weighted and not shuffle else None
        return super().lanes(shuffle, world_size, memory) or unshuffled

    def _turns(self, epoch: Epoch, places: I64, passes: I64 | None = None) -> Iterator[tuple[int, Mask, I64]]:
        """For each reader that has some of the places: its number, their rows, and their places in its own stream."""
        if not epoch.lanes:
            places = epoch.places(places, len(self))
        if self._weighted or epoch.shuffle:
            numbers, items = interleave(places, self._counts)
        else:
            numbers = np.searchsorted(np.cumsum(self._counts), places, "right")
            items = places - np.cumsum([0, *self._counts])[numbers]
        for number in np.unique(numbers).tolist():
            rows, count, length = numbers == number, self._counts[number], len(self._readers[number])
            own = items[rows]
            if passes is not None and count < length:
                # What the epoch leaves out is shared among its items, each of which gives its next with each pass.
                own += count * (passes[rows] % ((length - 1 - own) // count + 1))
            yield number, rows, (epoch.number * count % length + own) % length

    def stream(self, epoch: Epoch, places: I64, counts: I64 | None) -> I64:
        ids = np.empty_like(places)
        for number, rows, turns in self._turns(epoch, places, counts):
            reader = self._readers[number]
            # A dataset that an epoch does not use up keeps one order, so that all its samples come equally often.
            order = 0 if self._counts[number] % len(reader) and not reader.renews else epoch.number
            own = Epoch(hash_of(epoch.seed, number), order, epoch.shuffle, epoch.lanes)
            ids[rows] = self._bases[number] + reader.stream(own, turns, None if counts is None else counts[rows])
        return ids

    def ids_of(self, indexes: I64) -> I64:
        ids = np.empty_like(indexes)
        for number, rows, turns in self._turns(Epoch(0, 0, False), super().ids_of(indexes)):
            ids[rows] = self._bases[number] + self._readers[number].ids_of(turns)
        return ids

    def remote_sizes(self, ids: I64) -> I64:
        sizes = np.zeros_like(ids)
        for number, rows, own in self._by_reader(ids):
            sizes[rows] = self._readers[number].remote_sizes(own)
        return sizes

    def ranges(self, ids: I64) -> list[ByteRange]:
        return [part for number, _, own in self._by_reader(ids) for part in self._readers[number].ranges(own)]

    def _owner(self, sample: int) -> tuple[Reader, int]:
        number, _, own = next(self._by_reader(np.array([sample])))
        return self._readers[number], int(own[0])

    def locate(self, sample: int) -> tuple[str, int | None]:
        reader, own = self._owner(sample)
        return reader.locate(own)

    def error(self, sample: int, cause: object) -> DataError:
        reader, own = self._owner(int(sample))
        return reader.error(own, cause)

    def may_replace(self, sample: int) -> bool:
        reader, own = self._owner(sample)
        return self.replaces or reader.may_replace(own)

    def substitute(self, sample: int, fraction: float) -> int:
        reader, own = self._owner(sample)
        return sample - own + reader.substitute(own, fraction)
