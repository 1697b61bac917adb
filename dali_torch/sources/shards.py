"""Indexing files of any container, so that their records can be read in any order."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dali_torch.cache.indexes import CacheEntry, Indexed, Inflated, Scan
from dali_torch.cache.joined import JoinedIndex, Sharing
from dali_torch.cache.lock import POLL_SECONDS
from dali_torch.cache.root import cache_roots
from dali_torch.errors import DataError
from dali_torch.formats.container import Container
from dali_torch.native.jit import I64
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks, in_parallel

_OPENERS = 32  # Threads that wait on small requests. Each holds a descriptor or two at a time.
_BAR_DELAY = 1  # Seconds.
_BUILDERS = 8  # Threads that scan whole files. Each holds a few chunks.
_WORTH_SHARING = 8 << 20  # Bytes of index.

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of records. Record `i`, with its framing, is bytes `offsets[i]` to `offsets[i + 1]` of `file`."""

    name: str  # The user's file, for errors.
    file: File  # The file itself, or its inflated copy in the cache.
    offsets: I64
    container: Container
    inflated: Inflated | None = None


class SharedShards(list[Shard]):
    """Shards whose offsets are the consecutive parts of `joined`, which other processes on the machine use too."""

    joined: JoinedIndex


def index_files(
    files: list[File],
    container: Container,
    index_of: Callable[[int], File | None] = lambda place: None,
    read_index: Callable[[File, File], I64 | None] = lambda file, index: None,
    scan: Scan | None = None,
) -> list[Shard]:
    """Each file with its records' boundaries: from the user's index, else from the cache, else from a scan.

    `index_of` gives the user's index for a position in `files`. `read_index` checks one against its file and gives the
    boundaries, or None if it does not apply. `scan` takes the place of the container's own for plain files.
    """
    roots, places = cache_roots(), range(len(files))

    def identify(place: int, _: Chunks) -> tuple[CacheEntry, File | None, int]:
        entry, index = CacheEntry(files[place], container, roots), index_of(place)
        return entry, index, index.size if index else entry.index_bytes()

    known = in_parallel("Opening", identify, places, 0, _OPENERS)
    entries, indexes = [entry for entry, _, _ in known], [index for _, index, _ in known]
    sharing = Sharing(entry.key + ascii(index).encode() for entry, index, _ in known)

    def look_up(place: int, _: Chunks) -> Indexed | None:
        file, index = files[place], indexes[place]
        offsets = _twice_if_remote(lambda: read_index(file, index), index) if index else None
        return entries[place].load() if offsets is None else Indexed(offsets)

    if sum(size for _, _, size in known) < _WORTH_SHARING:
        found = in_parallel("Opening", look_up, places, 0, _OPENERS)
    else:
        with sharing.turn() as joined:  # Only the first rank reads the indexes.
            if joined:
                return _from_joined(joined, files, container)
            found = in_parallel("Opening", look_up, places, 0, _OPENERS)
            if None not in found:
                return _shared(sharing, list(filter(None, found)), files, container)
    indexed = _build_missing(found, entries, scan)
    if sum(each.offsets.nbytes for each in indexed) < _WORTH_SHARING:
        return _shards(indexed, files, container)
    with sharing.turn() as joined:
        return _from_joined(joined, files, container) if joined else _shared(sharing, indexed, files, container)


def _build_missing(found: list[Indexed | None], entries: list[CacheEntry], scan: Scan | None) -> list[Indexed]:
    def build(place: int, chunks: Chunks) -> Indexed | None:
        return _twice_if_remote(lambda: entries[place].try_build(chunks, scan), entries[place].file)

    while missing := [place for place, each in enumerate(found) if each is None]:
        size = sum(entries[place].file.size for place in missing)
        built = in_parallel("Indexing", build, missing, size, _BUILDERS, _BAR_DELAY)
        for place, each in zip(missing, built, strict=True):
            found[place] = each
        if None in built:  # Another rank has locked that file, and will leave its index in the cache.
            time.sleep(POLL_SECONDS)
    return list(filter(None, found))


def _twice_if_remote(read: Callable[[], _Result], file: File) -> _Result:
    """Damage that a second reading does not show came about in transit."""
    try:
        return read()
    except DataError as error:
        if not file.remote or type(error) is not DataError:  # Its subclasses are the store's own faults.
            raise
    return read()


def _shards(indexed: list[Indexed], files: list[File], container: Container) -> list[Shard]:
    return [
        Shard(file.uri, inflated.copy if inflated else file, offsets, container, inflated)
        for file, (offsets, inflated) in zip(files, indexed, strict=True)
    ]


def _shared(sharing: Sharing, indexed: list[Indexed], files: list[File], container: Container) -> list[Shard]:
    notes = [(len(offsets), inflated and (inflated.copy.uri, inflated.digest)) for offsets, inflated in indexed]
    joined = sharing.make((each.offsets for each in indexed), notes)
    return _from_joined(joined, files, container) if joined else _shards(indexed, files, container)


def _from_joined(joined: JoinedIndex, files: list[File], container: Container) -> SharedShards:
    parts = np.split(joined.bounds, np.cumsum([length for length, _ in joined.notes[:-1]], dtype=np.int64))
    indexed = [
        Indexed(offsets, copy and Inflated(file, File(copy[0], int(offsets[-1]), ""), copy[1]))
        for file, offsets, (_, copy) in zip(files, parts, joined.notes, strict=True)
    ]
    shards = SharedShards(_shards(indexed, files, container))
    shards.joined = joined
    return shards
