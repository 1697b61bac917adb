"""The records of many files of one container, local or remote, under one numbering."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from dali_torch.cache.blocks import BlockCache
from dali_torch.cache.joined import JoinedIndex
from dali_torch.cache.streamed import Streamed
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.compression import POINT_SPACING
from dali_torch.native.jit import I64, U8, Mask, kernel
from dali_torch.sources.reader import Inflation, Request
from dali_torch.sources.shards import Shard, SharedShards
from dali_torch.storage.local import OpenFiles, ReadFailed, gather, read_buffer
from dali_torch.storage.readahead import BLOCK_BYTES, FETCH_THREADS, ByteRange, copy_ranges
from dali_torch.storage.stop import current_stop

_LONGEST_GAP = 256 << 10  # Unwanted bytes between two records that cost less to fetch than another request would.
_LONGEST_BLOCK = 4 * BLOCK_BYTES  # Where records are far above the mean, a block is cut at multiples of this.
_LONGEST_STREAMED = 32 << 20  # Of one range in a compressed file, where each new range has a fixed cost.
_REREADS = 3  # Of a record that arrives damaged in another way each time.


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
def _runs(ids: I64, firsts: I64, bounds: I64, remote: Mask, block: int) -> I64:
    """For each run of neighbours among the sorted ids that are remote: shard, block start and end, offset, size."""
    runs, count = np.empty((len(ids), 5), np.int64), 0
    shard = block_start = block_end = limit = 0
    for sample in ids:
        if sample >= limit:
            shard = np.searchsorted(firsts, sample, "right") - 1
            start = sample // block * block
            low, high = max(start, firsts[shard]), min(start + block, firsts[shard + 1])
            own = bounds[low + shard : high + shard + 1]
            cut = own[0] + (own[sample - low] - own[0]) // _LONGEST_BLOCK * _LONGEST_BLOCK
            last = min(np.searchsorted(own, cut + _LONGEST_BLOCK), high - low)
            block_start, block_end, limit = own[np.searchsorted(own, cut)], own[last], low + last
        if remote[shard]:
            offset = bounds[sample + shard]
            run = runs[count - 1]
            if not count or run[0] != shard or run[1] != block_start or run[3] + run[4] != offset:
                run, count = runs[count], count + 1
                run[0], run[1], run[2], run[3] = shard, block_start, block_end, offset
            run[4] = bounds[sample + shard + 1] - run[3]
    return runs[:count]


class Records:
    """Records are numbered through the shards in turn, and `firsts` has each shard's first number.

    `bounds` joins the shards' boundaries, so record `i` of shard `s` lies from `bounds[i + s]` to the next boundary.
    Remote records are shuffled and cached in blocks of `block` neighbours. `remote_bytes` is the mean to fetch for one.
    """

    def __init__(self, shards: list[Shard], cache: BlockCache | None) -> None:
        self.names, self.files = [shard.name for shard in shards], [shard.file for shard in shards]
        self.firsts = np.cumsum([0] + [len(shard.offsets) - 1 for shard in shards])
        if isinstance(shards, SharedShards):
            self._index = shards.joined
        else:
            self._index = JoinedIndex(np.concatenate([shard.offsets for shard in shards]))
        self.count, self._container = int(self.firsts[-1]), shards[0].container
        self._remote, self._cache = np.array([file.remote for file in self.files]), cache
        self._skipped = [shard.first for shard in shards]
        sizes, count = np.array([shard.offsets[-1] - shard.offsets[0] for shard in shards]), max(self.count, 1)
        self.mean_size, self.remote_bytes = int(sizes.sum()) / count, int(sizes[self._remote].sum()) / count
        self.block = int(BLOCK_BYTES // max(self.mean_size, 1)) + 1
        self._inflated = {number: shard.inflated for number, shard in enumerate(shards) if shard.inflated}
        self._streamed = np.array([isinstance(file, Streamed) for file in self.files])
        compressed = int(sizes[self._streamed].sum() + sizes[list(self._inflated)].sum())
        fetched = int(sizes[self._remote & ~self._streamed].sum())
        self.inflation = Inflation(compressed, compressed / count, fetched / count) if compressed else None
        self._damaged_at_source: set[int] = set()  # Shards whose inflated copy need not be checked for each bad record.

    @property
    def bounds(self) -> I64:
        return self._index.bounds

    def extents(self, ids: I64) -> tuple[I64, I64, I64]:
        """The shard, offset and framed size of each record."""
        return _extents(ids, self.firsts, self.bounds)

    def locate(self, sample: int) -> tuple[str, int]:
        shard = self.extents(np.array([sample]))[0][0]
        return self.names[shard], sample - int(self.firsts[shard]) + self._skipped[shard]

    def remote_sizes(self, ids: I64) -> I64:
        shards, _, sizes = self.extents(ids)
        return sizes * self._remote[shards]

    def ranges(self, ids: I64) -> list[ByteRange]:
        """The requests that fetch the remote records among sorted, distinct `ids`.

        With a cache each is for one whole block, since those are the same in every epoch.
        """
        shards, block_starts, block_ends, offsets, sizes = _runs(
            ids, self.firsts, self.bounds, self._remote, self.block
        ).T
        ends = offsets + sizes
        streamed, gaps = self._streamed[shards], offsets[1:] - ends[:-1]
        apart = np.diff(block_starts) != 0
        if self._cache is None:
            # Whole blocks that are neighbours share a request, as long as that leaves one for each thread.
            whole = (offsets == block_starts) & (ends == block_ends)
            stretches = offsets // int(np.clip(sizes.sum() // FETCH_THREADS, 1, _LONGEST_BLOCK))
            apart &= ~(whole[1:] & whole[:-1] & (gaps == 0) & (np.diff(stretches) == 0))
            apart |= gaps > _LONGEST_GAP
            block_starts, block_ends = offsets, ends
        apart = np.where(streamed[1:], (gaps > POINT_SPACING) | (np.diff(offsets // _LONGEST_STREAMED) != 0), apart)
        apart |= np.diff(shards) != 0
        ranges: list[ByteRange] = []
        for first, last in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(sizes)] if len(sizes) else []):
            file, start, end = self.files[shards[first]], int(block_starts[first]), int(block_ends[last - 1])
            if isinstance(file, Streamed):
                ranges.append(file.range(offsets[first:last], sizes[first:last].copy(), self._cache))
            else:
                runs = offsets[first:last] - start, sizes[first:last].copy()
                ranges.append(ByteRange(file, start, end - start, *runs, self._cache))
        return ranges

    def read(self, request: Request, files: OpenFiles) -> tuple[U8, I64, I64]:
        """A buffer, and the start and size in it of each payload. The container's checksums have been verified."""
        buffer, starts, sizes = self._read_framed(request, files)
        rereads: Counter[int] = Counter()
        while True:
            try:
                return buffer, *self._container.unframe(buffer, starts, sizes)
            except BadRow as bad:
                row = bad.row
                rereads[row] += 1
                record = buffer[starts[row] : starts[row] + sizes[row]]
                if rereads[row] > _REREADS or not self._read_again(request.ids[row : row + 1], record, files):
                    raise

    def _read_framed(self, request: Request, files: OpenFiles) -> tuple[U8, I64, I64]:
        """An inflated copy that was deleted, cut short or replaced is restored on the way."""
        restored: set[int] = set()
        while True:
            try:
                return self._gather(request, files)
            except DataError as error:
                lost = {shard for shard in self._inflated if error.file in (self.names[shard], self.files[shard].uri)}
                if lost <= restored:
                    raise
            for shard in lost:
                self._inflated[shard].restore()
                files.reopen(shard)
            restored |= lost

    def _read_again(self, sample: I64, record: U8, files: OpenFiles) -> bool:
        """Replace a damaged record's bytes from the user's own file. False if that has the same ones."""
        shard, offset, size = (int(each[0]) for each in self.extents(sample))
        file, inflated = self.files[shard], self._inflated.get(shard)
        if self._streamed[shard] or not (inflated or file.remote):  # Streaming checks its own bytes.
            return False
        if inflated and shard not in self._damaged_at_source:
            inflated.restore()
        if self._cache:
            for block in self.ranges(sample):
                self._cache.forget(file, block.offset, block.length)
        fresh = np.frombuffer(file.read(offset, size), np.uint8)
        if np.array_equal(fresh, record):
            self._damaged_at_source.add(shard)
            return False
        record[:] = fresh
        if inflated:
            files.reopen(shard)
        return True

    def _gather(self, request: Request, files: OpenFiles) -> tuple[U8, I64, I64]:
        shards, offsets, sizes = self.extents(request.ids)
        ends = sizes.cumsum()
        starts, local = ends - sizes, ~self._remote[shards] if self.remote_bytes else slice(None)
        try:
            if isinstance(local, slice):
                buffer = files.read_joined(shards, offsets, sizes, starts, int(ends[-1]))
            else:
                buffer = read_buffer.take(int(ends[-1]))
                self._read_remote(request, ~local, sizes, buffer, starts)
                files.read(shards[local], offsets[local], sizes[local], buffer, starts[local])
        except ReadFailed as failed:
            cause = "it cannot be read: the file was cut short after it was opened, or its disk failed. Restore it."
            raise DataError(cause, *self.locate(int(request.ids[local][failed.args[0]]))) from None
        return buffer, starts, sizes

    def _read_remote(self, request: Request, remote: np.ndarray, sizes: I64, buffer: U8, starts: I64) -> None:
        if request.staged is not None and request.staging:
            staged = request.staged >= 0
            source = request.staging.view(0, int((request.staged + sizes).max()))
            copy_ranges(source, request.staged, sizes, buffer, starts)
            remote = remote & ~staged
        if not remote.any():
            return
        ids, rows = np.unique(request.ids[remote], return_inverse=True)
        places, ranges = np.concatenate([[0], self.remote_sizes(ids).cumsum()]), self.ranges(ids)
        fetched = np.empty(places[-1], np.uint8)
        with ThreadPoolExecutor(FETCH_THREADS, initializer=current_stop().obey) as pool:
            parts = np.split(fetched, np.cumsum([wanted.size for wanted in ranges[:-1]], dtype=np.int64))
            list(pool.map(lambda wanted, part: wanted.read_into(part), ranges, parts))
        copy_ranges(fetched, places[rows], sizes[remote], buffer, starts[remote])

    def warm(self) -> None:
        """Compile the kernels that `read` uses."""
        nothing, buffer = np.empty(0, np.int64), np.empty(0, np.uint8)
        gather(*self.extents(nothing), buffer, nothing)
        self._container.unframe(buffer, nothing, nothing)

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
