"""Indexing files of any container, so that their records can be read in any order."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from dali_torch.cache import indexes as index_cache
from dali_torch.cache.indexes import Indexed
from dali_torch.formats.container import Container
from dali_torch.native.jit import I64
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks, in_parallel

_OPENERS = 32  # Threads that wait on small requests. Each holds a descriptor or two at a time.
_BUILDERS = 8  # Threads that scan whole files. Each holds a few chunks.
_POLL_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of records. Record `i`, with its framing, is bytes `offsets[i]` to `offsets[i + 1]` of `file`."""

    name: str  # The user's file, for errors.
    file: File  # The file itself, or its inflated copy in the cache.
    offsets: I64
    container: Container


def index_files(files: list[File], container: Container, stored: Callable[[int], I64 | None]) -> list[Shard]:
    """Each file with its records' boundaries: from `stored`, given its position, else from the cache or a scan."""

    def look_up(place: int, _: Chunks) -> Indexed | None:
        offsets = stored(place)
        return index_cache.load(files[place], container) if offsets is None else (files[place], offsets)

    def build(place: int, chunks: Chunks) -> Indexed | None:
        return index_cache.try_build(files[place], container, chunks)

    found = in_parallel("Opening", look_up, range(len(files)), 0, _OPENERS)
    while missing := [place for place, each in enumerate(found) if each is None]:
        built = in_parallel("Indexing", build, missing, sum(files[place].size for place in missing), _BUILDERS)
        for place, each in zip(missing, built, strict=True):
            found[place] = each
        if None in built:  # Another rank has locked that file, and will leave its index in the cache.
            time.sleep(_POLL_SECONDS)
    return [Shard(file.uri, *each, container) for file, each in zip(files, filter(None, found), strict=True)]
