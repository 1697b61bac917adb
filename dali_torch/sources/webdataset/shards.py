"""From a dataset's paths to tar files whose samples can be read in any order."""

from __future__ import annotations

import re

import numpy as np
import xxhash

from dali_torch.cache.indexes import is_compressed
from dali_torch.errors import DataError
from dali_torch.formats.tfrecord.index import REMAKE
from dali_torch.formats.webdataset.headers import BLOCK, BODY, SIZE
from dali_torch.formats.webdataset.index import read_index
from dali_torch.formats.webdataset.members import Tar, boundaries, list_members
from dali_torch.native.jit import I64
from dali_torch.sources.shards import Shard, index_files
from dali_torch.sources.tfrecord.pairing import find_named, index_finder
from dali_torch.sources.webdataset.listing import Windows, members_in
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks
from dali_torch.storage.paths import Finder, Paths

_TAR_NAME = re.compile(r"\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)
_USUAL_PADDING = range(2 * BLOCK, 23 * BLOCK)  # The end marker, up to a multiple of 10 KiB.


def is_tar_name(name: str) -> bool:
    return bool(_TAR_NAME.search(name))


def open_shards(path: Paths, index_path: Paths | None = None) -> list[Shard]:
    """The shards of `path`, each with the user's index, checked, or else with one from the cache or a scan."""
    finder = Finder()
    if isinstance(path, str) and (path.startswith("pipe:") or ".tar::" in path):
        raise DataError("webdataset's pipe: and :: forms are not read. Give paths or URLs, and several as a list.")
    files = find_named(finder, path, is_tar_name)
    return index_files(files, Tar(), index_finder(finder, files, index_path), stored_bounds, _scan)


def _scan(file: File, _: Chunks) -> I64 | None:
    if not file.remote:
        return members_in(file).bounds()
    from dali_torch.order.errands import once  # It imports torch, which `dali-torch index` does without.

    name = "tar/" + xxhash.xxh3_128_hexdigest(ascii(file).encode())
    found = once(name, lambda: members_in(file).bounds().astype("<i8").tobytes())
    return None if found is None else np.frombuffer(found, "<i8").astype(np.int64)


def stored_bounds(file: File, index: File) -> I64 | None:
    """None if the index cannot apply: the file is compressed, or wds2idx has misplaced members with long names."""
    if file == index:
        raise DataError("it is the data, and not an index. Check index_path.", file.uri)
    ends, long_named = read_index(index.read(), index.uri)
    bounds = boundaries(ends, file.size)
    if not len(ends) or (long_named >= 0 and not _ends_at(file, bounds, ends, long_named)):
        return None
    last = len(ends) - 1
    if (file.remote and last and file.size - int(ends[last]) in _USUAL_PADDING) or _ends_at(file, bounds, ends, last):
        return bounds
    if is_compressed(file, Tar()):
        return None
    if ends[last] + BLOCK > file.size:
        record = int(np.searchsorted(ends, file.size - BLOCK, "right"))
        cause = f"the index {index.uri} has it end at byte {ends[record]:,} of {file.size:,}, so the file was cut short"
        raise DataError(f"{cause}, or is another. Copy it again, or remove the index.", file.uri, record)
    cause = f"the index {index.uri} has it as the last, but the file does not. The file is damaged, or is another."
    raise DataError(f"{cause} {REMAKE}", file.uri, last)


def _ends_at(file: File, bounds: I64, ends: I64, sample: int) -> bool:
    """Whether the headers from a sample's start lead to its end, and for the last sample on to the file's."""
    start, is_last = int(bounds[sample]), sample == len(ends) - 1
    try:
        members = list_members(Windows(file, start), file.uri, start, file.size if is_last else int(ends[sample]))
    except DataError as error:
        if type(error) is not DataError:  # Its subclasses are the store's own faults.
            raise
        return False
    found = members.table[members.lasts()][:, [BODY, SIZE]].sum(1)
    return found[: None if is_last else 1].tolist() == [ends[sample]]
