"""A container other than TFRecord gets indexing, caching, inflating and reading from its three methods."""

import gzip

import numpy as np

from dali_torch.cache.indexes import CacheEntry
from dali_torch.formats.tfrecord.framing import TFRecord
from dali_torch.sources.records import Records
from dali_torch.sources.shards import index_files
from dali_torch.storage.paths import Finder


class Lines:
    suffix = ".lines"

    def is_compressed(self, head, name):
        return head.startswith(b"\x1f\x8b")

    def scan(self, chunks, name, most=None):
        return np.cumsum([0, *map(len, b"".join(chunks).splitlines(keepends=True))])

    def unframe(self, buffer, starts, sizes):
        return starts, sizes - 1


def test_lines_as_records(tmp_path):
    (tmp_path / "a").write_bytes(b"one\ntwo\n")
    (tmp_path / "b").write_bytes(gzip.compress(b"\nfour\n"))
    files = Finder().find(tmp_path)
    records = Records(index_files(files, Lines()), None)
    assert records.payloads(np.array([3, 0, 2])) == [b"four", b"one", b""]
    assert all(CacheEntry(file, Lines()).load() and not CacheEntry(file, TFRecord()).load() for file in files)
