"""The steps of many shards of episodes, under one numbering."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import xxhash

from dali_torch.cache.root import cache_roots
from dali_torch.cache.steps import StepCache, StepTable
from dali_torch.formats.tfds.decoding import Storage
from dali_torch.formats.tfds.episode import Cutter
from dali_torch.native.jit import I64
from dali_torch.sources.shards import BUILDERS, OPENERS, build_missing, twice_if_remote
from dali_torch.sources.tfds.folder import Part
from dali_torch.storage.parallel import Chunks, in_parallel

_INDEXING_MEMORY = 512 << 20  # For the episodes that are being cut at one time, unless one alone is larger.


class Episodes:
    """Each array has a value for each episode, and `firsts` its first step's number and then the count of all steps.

    `files` has the shards and then their tables.
    """

    def __init__(self, parts: list[Part], lists: Sequence[Storage]) -> None:
        self.lists, cutter, roots = list(lists), Cutter(lists), cache_roots()
        shards = [part.file for part in parts]

        def look_up(part: Part, _: Chunks) -> tuple[StepCache, StepTable | None]:
            return (cache := StepCache(part.file, cutter, roots)), cache.load()

        def build(place: int, chunks: Chunks) -> StepTable | None:
            return twice_if_remote(partial(self._caches[place].try_build, chunks), shards[place])

        self._caches, found = zip(*in_parallel("Opening", look_up, parts, 0, OPENERS), strict=True)
        largest = max(part.file.size // part.length for part in parts)
        tables = build_missing(list(found), shards, build, int(np.clip(_INDEXING_MEMORY // (largest + 1), 1, BUILDERS)))
        self._tables, self.files = tables, shards + [table.file for table in tables]
        chosen = []
        for place, (part, table) in enumerate(zip(parts, tables, strict=True)):
            part.check(len(table.steps))
            records = np.arange(part.start, part.stop)
            columns = table.steps, table.rows, table.bounds, table.bounds[1:]
            chosen.append([np.full(len(records), place), records, *(column[records] for column in columns)])
        self.shards, self.records, self.lengths, self.rows, self.starts, self.stops = np.concatenate(chosen, axis=1)
        self.firsts = np.concatenate([[0], self.lengths.cumsum()])
        self.count = int(self.firsts[-1])
        bases = np.cumsum([0, *(part.stop - part.start for part in parts)])
        self.damaged = {
            int(base) + record - part.start: cause
            for base, part, table in zip(bases, parts, tables, strict=False)
            for record, cause in table.damaged.items()
            if part.start <= record < part.stop
        }
        steps = sum(int(table.steps.sum()) for table in tables)
        #: For each list, the mean size of a step's piece, counting only those that lie in a shard.
        self.large = np.sum([table.large for table in tables], axis=0) / max(steps, 1)
        identity = [(table.digest, part.start, part.stop) for part, table in zip(parts, tables, strict=True)]
        self.fingerprint = xxhash.xxh3_64_hexdigest(repr(identity).encode())

    def of(self, steps: I64) -> I64:
        """The episodes of some steps."""
        return np.searchsorted(self.firsts, steps, "right") - 1

    def locate(self, episode: int) -> tuple[str, int]:
        return self.files[self.shards[episode]].uri, int(self.records[episode])

    def restore(self, shard: int) -> None:
        self._caches[shard].restore(self._tables[shard])
