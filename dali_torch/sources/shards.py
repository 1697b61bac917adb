"""Indexing files of any container, so that their records can be read in any order."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from dali_torch.cache import indexes as index_cache
from dali_torch.cache.indexes import Indexed
from dali_torch.formats.container import Container
from dali_torch.native.jit import I64
from dali_torch.storage.files import File

_OPENERS = 32  # Threads that wait on small requests. Each holds a descriptor or two at a time.
_BUILDERS = 8  # Threads that scan whole files. Each holds a few chunks.
_POLL_SECONDS = 0.05
_BAR_DELAY_SECONDS = 1


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of records. Record `i`, with its framing, is bytes `offsets[i]` to `offsets[i + 1]` of `file`."""

    name: str  # The user's file, for errors.
    file: File  # The file itself, or its inflated copy in the cache.
    offsets: I64
    container: Container


def index_files(files: list[File], container: Container, stored: Callable[[int], I64 | None]) -> list[Shard]:
    """Each file with its records' boundaries: from `stored`, given its position, else from the cache or a scan."""

    def without_scan(place: int) -> Indexed | None:
        offsets = stored(place)
        return index_cache.load(files[place], container) if offsets is None else (files[place], offsets)

    known = _in_threads(_OPENERS, without_scan, range(len(files)))
    known |= _build(files, container, [place for place in range(len(files)) if place not in known])
    return [Shard(file.uri, *known[place], container) for place, file in enumerate(files)]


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


def _build(files: list[File], container: Container, places: list[int]) -> dict[int, Indexed]:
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
            built |= _in_threads(
                _BUILDERS, lambda place: index_cache.try_build(files[place], container, chunks), places, stop
            )
            if places := [place for place in places if place not in built]:
                time.sleep(_POLL_SECONDS)
    return built
