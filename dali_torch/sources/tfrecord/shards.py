"""From a dataset's paths to files whose records can be read in any order."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from dali_torch.cache import indexes as index_cache
from dali_torch.cache.indexes import Indexed
from dali_torch.errors import DataError
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.formats.tfrecord.index import REMAKE, parse_index, read_index
from dali_torch.native.jit import I64
from dali_torch.sources.tfrecord.pairing import find_data, index_finder
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder, Paths

_OPENERS = 32  # Threads that wait on small requests. Each holds a descriptor or two at a time.
_BUILDERS = 8  # Threads that scan whole files. Each holds a few chunks.
_SPOT_CHECKS = 5
_LARGE_INDEX = 64 << 20
_POLL_SECONDS = 0.05
_BAR_DELAY_SECONDS = 1


@dataclass(frozen=True, eq=False)
class Shard:
    """One TFRecord file. Record `i`, with its framing, is bytes `offsets[i]` to `offsets[i + 1]` of `file`."""

    name: str  # The user's file, for errors.
    file: File  # The file itself, or its inflated copy in the cache.
    offsets: I64


def open_shards(path: Paths, index_path: Paths | None = None, split: str | None = None) -> list[Shard]:
    """The shards of `path`, each with the user's index, checked, or else with one from the cache or a scan."""
    finder = Finder()
    files = find_data(finder, path, split)
    index_of = index_finder(finder, files, index_path)
    known = _in_threads(_OPENERS, lambda place: _without_scan(files[place], index_of(place)), range(len(files)))
    missing = [place for place in range(len(files)) if place not in known]
    known |= _build(files, missing)
    return [Shard(file.uri, *known[place]) for place, file in enumerate(files)]


def _in_threads(
    count: int, work: Callable[[int], Indexed | None], places: Iterable[int], stop: threading.Event | None = None
) -> dict[int, Indexed]:
    """The results that are not None. The first error in order, or Ctrl-C, drops waiting work and sets `stop`."""
    with ThreadPoolExecutor(count, "dali_torch-open") as pool:
        try:
            futures = {place: pool.submit(work, place) for place in places}
            return {place: result for place, future in futures.items() if (result := future.result())}
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            if stop:
                stop.set()
            raise


def _without_scan(file: File, index: File | None) -> Indexed | None:
    if index is not None:
        try:
            return file, _checked_offsets(file, index)
        except DataError:
            # No index can address a compressed stream. For what is no TFRecord at all, this raises the better error.
            if not index_cache.is_compressed(file):
                raise
    return index_cache.load(file)


def _checked_offsets(file: File, index: File) -> I64:
    if index.size > _LARGE_INDEX:  # Data given as an index is refused before all of it is read.
        parse_index(index.read(0, 4096).rpartition(b"\n")[0], index.uri)
    offsets = read_index(index.read(), index.uri, file.uri, file.size)
    records = len(offsets) - 1
    # tfrecord2idx takes a small compressed file for one record, so such an index is worth a request.
    if records == 1 or (records and not file.remote):
        for record in np.unique(np.linspace(0, records - 1, _SPOT_CHECKS, dtype=np.int64)).tolist():
            start, stop = offsets[record : record + 2].tolist()
            if tfrecord.framed_size(file.read(start, tfrecord.HEADER)) != stop - start:
                raise DataError(
                    f"the index {index.uri} says that it has {stop - start} bytes from byte {start}, but the file "
                    f"does not. The file is damaged or cut short, or the index is another file's. {REMAKE}",
                    file.uri,
                    record,
                )
    return offsets


def _build(files: list[File], places: list[int]) -> dict[int, Indexed]:
    """Scan files in rounds. One that another rank has locked is passed over, and is in the cache by a later round."""
    built: dict[int, Indexed] = {}
    stop, counting = threading.Event(), threading.Lock()
    with ExitStack() as stack:
        bar = None
        if places and sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            total = sum(files[place].size for place in places)
            bar = stack.enter_context(
                tqdm(desc="Indexing", total=total, unit="B", unit_scale=True, delay=_BAR_DELAY_SECONDS)
            )

        def chunks(file: File) -> Iterator[bytes]:
            for chunk in file.chunks():
                if stop.is_set():
                    raise CancelledError
                yield chunk
                if bar is not None:
                    with counting:
                        bar.update(len(chunk))

        while places:
            built |= _in_threads(_BUILDERS, lambda place: index_cache.try_build(files[place], chunks), places, stop)
            if places := [place for place in places if place not in built]:
                time.sleep(_POLL_SECONDS)
    return built
