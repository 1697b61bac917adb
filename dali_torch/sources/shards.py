"""Indexing files of any container, so that their records can be read in any order."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dali_torch.cache.indexes import CacheEntry, Indexed, Scan
from dali_torch.cache.inflated import Inflated, Inflating
from dali_torch.cache.joined import JoinedIndex, Sharing
from dali_torch.cache.root import cache_roots
from dali_torch.errors import DataError
from dali_torch.formats.container import Container, Observer
from dali_torch.native.file_lock import POLL_SECONDS
from dali_torch.native.jit import I64
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks, in_parallel

OPENERS = 32  # Threads that wait on small requests. Each holds a descriptor or two at a time.
_BAR_DELAY = 1  # Seconds.
BUILDERS = 8  # Threads that scan whole files. Each holds a few chunks.
_WORTH_SHARING = 8 << 20  # Bytes of index.

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of records. Record `i`, with its framing, is bytes `offsets[i]` to `offsets[i + 1]` of `file`."""

    name: str  # The user's file, for errors.
    file: File  # The file itself or, if that is compressed, its inflated copy or a `Streamed`.
    offsets: I64
    container: Container
    inflated: Inflated | None = None
    findings: Any = None  # The observer's, if the file was scanned.
    first: int = 0  # The number in the file of record 0, where only some of its records are wanted.


class SharedShards(list[Shard]):
    """Shards whose offsets are the consecutive parts of `joined`, which other processes on the machine use too."""

    joined: JoinedIndex


def index_files(
    files: list[File],
    container: Container,
    index_of: Callable[[int], File | None] = lambda place: None,
    read_index: Callable[[File, File], I64 | None] = lambda file, index: None,
    scan: Scan | None = None,
    observer: Callable[[], Observer | None] = lambda: None,
) -> list[Shard]:
    """Each file with its records' boundaries: from the user's index, else from the cache, else from a scan.

    `index_of` gives the user's index for a position in `files`. `read_index` checks one against its file and gives the
    boundaries, or None if it does not apply. `scan` takes the place of the container's own for plain files.
    `observer` makes one for each file that the container scans.
    """
    roots, places = cache_roots(), range(len(files))

    def identify(place: int, _: Chunks) -> tuple[CacheEntry, File | None, int]:
        entry, index = CacheEntry(files[place], container, roots), index_of(place)
        return entry, index, index.size if index else entry.index_bytes()

    known = in_parallel("Opening", identify, places, 0, OPENERS)
    entries, indexes = [entry for entry, _, _ in known], [index for _, index, _ in known]
    sharing = Sharing(entry.key + ascii(index).encode() for entry, index, _ in known)

    def look_up(place: int, _: Chunks) -> Indexed | None:
        file, index = files[place], indexes[place]
        offsets = twice_if_remote(lambda: read_index(file, index), index) if index else None
        return entries[place].load() if offsets is None else Indexed(offsets, {})

    inflating = Inflating(files, [entry.name for entry in entries], container.suffix, roots)

    def build(place: int, chunks: Chunks) -> Indexed | None:
        entry, inflate = entries[place], partial(inflating.scan, place)
        return twice_if_remote(lambda: entry.try_build(chunks, inflate, scan, observer()), entry.file)

    joined, found = None, []
    if sum(size for _, _, size in known) < _WORTH_SHARING:
        found = in_parallel("Opening", look_up, places, 0, OPENERS)
    else:
        with sharing.turn() as joined:  # Only the first rank reads the indexes.
            if not joined and None not in (found := in_parallel("Opening", look_up, places, 0, OPENERS)):
                joined = _join(sharing, list(filter(None, found)))
    indexed = [] if joined else build_missing(found, files, build)
    if sum(each.offsets.nbytes for each in indexed) >= _WORTH_SHARING:
        with sharing.turn() as joined:
            joined = joined or _join(sharing, indexed)
    if not joined:
        return _shards(indexed, files, container, inflating)
    parts = np.split(joined.bounds, np.cumsum([length for length, _ in joined.notes[:-1]], dtype=np.int64))
    indexed = [Indexed(offsets, notes) for offsets, (_, notes) in zip(parts, joined.notes, strict=True)]
    shards = SharedShards(_shards(indexed, files, container, inflating))
    shards.joined = joined
    return shards


def build_missing(
    found: list[_Result | None],
    files: list[File],
    build: Callable[[int, Chunks], _Result | None],
    threads: int = BUILDERS,
) -> list[_Result]:
    """Fill the gaps in what was `found` for each file. `build` gives None while another rank has locked that file."""
    while missing := [place for place, each in enumerate(found) if each is None]:
        built = in_parallel("Indexing", build, missing, sum(files[at].size for at in missing), threads, _BAR_DELAY)
        for place, each in zip(missing, built, strict=True):
            found[place] = each
        if any(each is None for each in built):
            time.sleep(POLL_SECONDS)
    return [each for each in found if each is not None]


def twice_if_remote(read: Callable[[], _Result], file: File) -> _Result:
    """Damage that a second reading does not show came about in transit."""
    try:
        return read()
    except DataError as error:
        if not file.remote or type(error) is not DataError:  # Its subclasses are the store's own faults.
            raise
    return read()


def _shards(indexed: list[Indexed], files: list[File], container: Container, inflating: Inflating) -> list[Shard]:
    compressed = {place: notes["inflated"] for place, (_, notes) in enumerate(indexed) if "inflated" in notes}
    shards, placed = [], inflating.place(compressed)
    for place, (file, (offsets, notes)) in enumerate(zip(files, indexed, strict=True)):
        plain = placed.get(place, file)
        readable, inflated = (plain.copy, plain) if isinstance(plain, Inflated) else (plain, None)
        shards.append(Shard(file.uri, readable, offsets, container, inflated, notes.get("findings")))
    return shards


def _join(sharing: Sharing, indexed: list[Indexed]) -> JoinedIndex | None:
    return sharing.make((each.offsets for each in indexed), [(len(offsets), notes) for offsets, notes in indexed])
