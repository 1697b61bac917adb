"""Reading the plain bytes of a compressed file that has no inflated copy, from its nearest access point."""

from __future__ import annotations

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import xxhash

from dali_torch.formats.compression import Point, inflate_from
from dali_torch.native.jit import I64, U8, copy_bytes, kernel
from dali_torch.storage.errors import changed
from dali_torch.storage.files import CHUNK_BYTES, File
from dali_torch.storage.readahead import ByteRange, RangeCache
from dali_torch.storage.stop import current_stop

_TRIES = 3  # For bytes that are damaged in transit.


@dataclass(frozen=True)
class Streamed(File):
    """Stands for the plain bytes of `source`. Like remote ones, they are best read ahead and in long runs."""

    source: File
    points: list[Point] = field(compare=False, repr=False)
    window: Callable[[int], bytes] = field(compare=False, repr=False)  # That of a point, by its number.

    @property
    def remote(self) -> bool:
        return True

    def read_into(self, offset: int, view: memoryview) -> None:
        self._check_range(offset, view.nbytes)
        if view.nbytes:
            self.range(np.array([offset]), np.array([view.nbytes]), None).read_into(np.asarray(view.cast("B")))

    def range(self, offsets: I64, sizes: I64, cache: RangeCache | None) -> InflatedRange:
        """For runs of plain bytes that are in order and do not overlap."""
        start, end = int(offsets[0]), int(offsets[-1] + sizes[-1])
        first = bisect_right(self.points, start, key=_plain) - 1
        points = self.points[first : bisect_left(self.points, end, key=_plain) + 1]
        cache = cache if self.source.remote else None
        return InflatedRange(self.source, start, end - start, offsets - start, sizes, cache, points, self.window(first))


def _plain(point: Point) -> int:
    return point.plain


@dataclass(frozen=True, eq=False)
class InflatedRange(ByteRange):
    """`offset` and `length` count plain bytes. A member's checksum is out of reach, so those of `points` stand in."""

    points: list[Point]
    window: bytes

    def read_into(self, out: U8) -> None:
        places = self.sizes.cumsum() - self.sizes
        for attempt in range(_TRIES):
            packed, at, run = self._packed(None if attempt else self.cache), self.points[0].plain - self.offset, 0
            try:
                for plain in inflate_from(self.points[0], self.window, packed):
                    run = _copy_runs(np.frombuffer(plain, np.uint8), at, self.starts, self.sizes, run, out, places)
                    at += len(plain)
                    if at >= self.length:
                        for _ in packed:  # The rest is not inflated, but its checksum covers what was.
                            pass
                        return
            except zlib.error:
                pass
        raise changed(self.file.uri)

    def _packed(self, cache: RangeCache | None) -> Iterator[bytes]:
        for point, following in pairwise(self.points):
            digest = xxhash.xxh3_64()
            for offset in range(point.packed, following.packed, CHUNK_BYTES):
                current_stop().pause()
                chunk = bytearray(min(CHUNK_BYTES, following.packed - offset))
                if cache:
                    cache.read_into(self.file, offset, memoryview(chunk))
                else:
                    self.file.read_into(offset, memoryview(chunk))
                digest.update(chunk)
                yield chunk  # type: ignore[misc]
            if digest.intdigest() != following.packed_digest:
                raise zlib.error


@kernel
def _copy_runs(plain: U8, at: int, starts: I64, sizes: I64, run: int, out: U8, places: I64) -> int:
    """Copy what `plain`, which begins at `at`, has of the runs from `run` on. Gives the first that is unfinished."""
    while run < len(starts):
        first, last = max(starts[run], at), min(starts[run] + sizes[run], at + len(plain))
        if first < last:
            copy_bytes(out, places[run] + first - starts[run], plain, first - at, last - first)
        if last < starts[run] + sizes[run]:
            break
        run += 1
    return run
