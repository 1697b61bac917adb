"""The records of many TFRecord files, local or remote, under one numbering."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from dali_torch.datasets.reader import Request
from dali_torch.datasets.shards import Shard
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.tfrecord import FRAMING, HEADER, verify
from dali_torch.jit import I64, U8, copy_bytes, kernel
from dali_torch.storage.blocks import BlockCache
from dali_torch.storage.local import OpenFiles, ReadFailed, gather
from dali_torch.storage.readahead import BLOCK_BYTES, FETCH_THREADS, Range


@kernel
def _extents(ids: I64, firsts: I64, bounds: I64) -> tuple[I64, I64, I64]:
    shards, offsets, sizes = np.empty_like(ids), np.empty_like(ids), np.empty_like(ids)
    for row in range(len(ids)):
        shard, count = 0, len(firsts) - 1
        while count > 1:  # A binary search without a branch to mispredict.
            half = count >> 1
            shard, count = shard + half * (firsts[shard + half] <= ids[row]), count - half
        shards[row] = shard
    # In a loop of their own, the cache misses of these loads overlap.
    for row in range(len(ids)):
        at = ids[row] + shards[row]
        offsets[row], sizes[row] = bounds[at], bounds[at + 1] - bounds[at]
    return shards, offsets, sizes


@kernel
def _copy_ranges(source: U8, offsets: I64, sizes: I64, buffer: U8, starts: I64) -> None:
    """Except those at a negative offset."""
    for row in range(len(sizes)):
        if offsets[row] >= 0:
            copy_bytes(buffer, starts[row], source, offsets[row], sizes[row])


class Records:
    def __init__(self, shards: list[Shard], cache: BlockCache | None) -> None:
        self.names, self.files = [shard.name for shard in shards], [shard.file for shard in shards]
        self.firsts = np.cumsum([0] + [len(shard.offsets) - 1 for shard in shards])
        self.bounds = np.concatenate([shard.offsets for shard in shards])
        self.count = int(self.firsts[-1])
        self.mean_size = sum(file.size for file in self.files) / max(self.count, 1)
        self.remote_bytes = sum(file.size for file in self.files if file.remote) / max(self.count, 1)
        self.block = int(BLOCK_BYTES // max(self.mean_size, FRAMING)) + 1
        self._remote, self._cache = np.array([file.remote for file in self.files]), cache

    def extents(self, ids: I64) -> tuple[I64, I64, I64]:
        """The shard, offset and framed size of each record."""
        return _extents(ids, self.firsts, self.bounds)

    def locate(self, sample: int) -> tuple[str, int]:
        shard = self.extents(np.array([sample]))[0][0]
        return self.names[shard], sample - int(self.firsts[shard])

    def remote_sizes(self, ids: I64) -> I64:
        shards, _, sizes = self.extents(ids)
        return sizes * self._remote[shards]

    def ranges(self, ids: I64) -> list[Range]:
        ids = ids[self.remote_sizes(ids) > 0]
        shards, offsets, sizes = self.extents(ids)
        breaks = np.flatnonzero((np.diff(ids) != 1) | (np.diff(shards) != 0) | (ids[1:] % self.block == 0)) + 1
        ranges = []
        for first, last in pairwise([0, *breaks.tolist(), len(ids)] if len(ids) else []):
            shard, start = shards[first], ids[first] // self.block * self.block
            block = np.clip([start, start + self.block], *self.firsts[shard : shard + 2])
            block_start, block_end = self.bounds[block + shard].tolist()
            offset, end = int(offsets[first]), int(offsets[last - 1] + sizes[last - 1])
            ranges.append(
                Range(self.files[shard], offset, end - offset, block_start, block_end - block_start, self._cache)
            )
        return ranges

    def read(self, request: Request, files: OpenFiles) -> tuple[U8, I64, I64]:
        """A buffer, and the start and size in it of each payload. Both checksums have been verified."""
        shards, offsets, sizes = self.extents(request.ids)
        ends = sizes.cumsum()
        starts, local = ends - sizes, ~self._remote[shards] if self.remote_bytes else slice(None)
        try:
            if isinstance(local, slice):
                buffer = files.read_joined(shards, offsets, sizes, starts, int(ends[-1]))
            else:
                buffer = np.empty(ends[-1], np.uint8)
                self._read_remote(request, ~local, sizes, buffer, starts)
                files.read(shards[local], offsets[local], sizes[local], buffer, starts[local])
        except ReadFailed as failed:
            cause = "it cannot be read: the file was cut short after it was opened, or its disk failed. Restore it."
            raise DataError(cause, *self.locate(int(request.ids[local][failed.args[0]]))) from None
        verify(buffer, starts, sizes)
        return buffer, starts + HEADER, sizes - FRAMING

    def _read_remote(self, request: Request, remote: np.ndarray, sizes: I64, buffer: U8, starts: I64) -> None:
        if request.staged is not None and request.staging:
            staged = request.staged >= 0
            source = request.staging.view(0, int((request.staged + sizes).max()))
            _copy_ranges(source, request.staged, sizes, buffer, starts)
            remote = remote & ~staged
        if not remote.any():
            return
        ids, rows = np.unique(request.ids[remote], return_inverse=True)
        places, ranges = np.concatenate([[0], self.remote_sizes(ids).cumsum()]), self.ranges(ids)
        fetched = np.empty(places[-1], np.uint8)
        with ThreadPoolExecutor(FETCH_THREADS) as pool:
            parts = np.split(fetched, np.cumsum([wanted.size for wanted in ranges[:-1]], dtype=np.int64))
            list(pool.map(Range.read_into, ranges, parts))
        _copy_ranges(fetched, places[rows], sizes[remote], buffer, starts[remote])

    def warm(self) -> None:
        nothing, buffer = np.empty(0, np.int64), np.empty(0, np.uint8)
        gather(*self.extents(nothing), buffer, nothing)
        verify(buffer, nothing, nothing)

    def payloads(self, ids: I64) -> list[bytes]:
        """For looking at a sample of the data. Damaged records are left out: an epoch reports them."""
        files = OpenFiles(self.files)
        while len(ids):
            try:
                buffer, starts, sizes = self.read(Request(ids, None), files)  # type: ignore[arg-type]
                return [buffer[start : start + size].tobytes() for start, size in zip(starts, sizes, strict=True)]
            except BadRow as bad:
                ids = np.delete(ids, bad.row)
        return []

    def spread(self, count: int, runs: int) -> I64:
        """The ids of about `count` records, in `runs` runs from the first record to the last."""
        length = min(-(-count // runs), self.count)
        starts = np.linspace(0, self.count - length, runs).astype(np.int64)
        return np.unique(starts[:, None] + np.arange(length))
