"""From a dataset's paths to TFRecord files whose records can be read in any order."""

import numpy as np

from dali_torch.cache import indexes as index_cache
from dali_torch.errors import DataError
from dali_torch.formats.example.census import Census
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.formats.tfrecord.index import REMAKE, parse_index, read_index
from dali_torch.native.jit import I64
from dali_torch.sources.shards import Shard, index_files
from dali_torch.sources.tfrecord.pairing import find_data, index_finder
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder, Paths

_SPOT_CHECKS = 5
_LARGE_INDEX = 64 << 20


def open_shards(path: Paths, index_path: Paths | None = None, split: str | None = None) -> list[Shard]:
    """The shards of `path`, each with the user's index, checked, or else with one from the cache or a scan."""
    finder = Finder()
    return index_records(finder, find_data(finder, path, split), index_path)


def index_records(finder: Finder, files: list[File], index_path: Paths | None = None) -> list[Shard]:
    index_of = index_finder(finder, files, index_path)
    return index_files(files, tfrecord.TFRecord(), index_of, _stored_offsets, observer=Census)


def _stored_offsets(file: File, index: File) -> I64 | None:
    try:
        return _checked_offsets(file, index)
    except DataError:
        # No index can address a compressed stream. For what is no TFRecord at all, this raises the better error.
        if index_cache.is_compressed(file, tfrecord.TFRecord()):
            return None
        raise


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
