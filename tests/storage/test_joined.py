"""Ranks and workers on a machine share one copy of a large index."""

import gc
import gzip
import multiprocessing
import os
import pickle
import sys
import tempfile
from pathlib import Path

import pytest

from dali_torch.cache.root import private_temporary_folder
from dali_torch.errors import DataError
from dali_torch.sources import shards
from dali_torch.sources.tfrecord import shards as tfrecord_shards
from tests.records import frame, write_index, write_records
from tests.storage.reading import Reading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares it")

PAYLOADS = [b"x" * number for number in range(60)]


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """Files with the user's index, with none, empty and compressed."""
    monkeypatch.setattr(shards, "_WORTH_SHARING", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    write_index(write_records(tmp_path / "a", PAYLOADS[:20]))
    write_records(tmp_path / "b", PAYLOADS[20:40])
    write_records(tmp_path / "c", [])
    (tmp_path / "d").write_bytes(gzip.compress(b"".join(map(frame, PAYLOADS[40:]))))
    return tmp_path


def memory_of(read):
    """The inode that the index is mapped from, or 0 for private memory."""
    assert read() == PAYLOADS
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= read.records.bounds.ctypes.data < end:
            return int(line.split()[4])


def rank(folder, barrier, results):
    read = Reading(folder)
    results.put(memory_of(read))
    barrier.wait(60)


def worker(read, results):
    results.put(memory_of(read))


def run(context, count, target, *arguments):
    results = context.Queue()
    processes = [context.Process(target=target, args=(*arguments, results)) for _ in range(count)]
    for process in processes:
        process.start()
    found = [results.get(timeout=120) for _ in processes]
    for process in processes:
        process.join()
    return found


def test_ranks_that_start_together_share_it(folder):
    context = multiprocessing.get_context("fork")
    for _ in ("scanning", "from the cache"):
        (inode,) = set(run(context, 3, rank, folder, context.Barrier(3)))
        assert inode


def test_a_spawned_worker_shares_it(folder):
    read = Reading(folder)
    assert run(multiprocessing.get_context("spawn"), 1, worker, read) == [memory_of(read)] != [0]


def test_later_ranks_read_no_index(folder, monkeypatch):
    first = Reading(folder)
    monkeypatch.setattr(tfrecord_shards, "read_index", lambda *_: pytest.fail("An index was read."))
    assert memory_of(Reading(folder)) == memory_of(first)


def test_other_pickles_hold_the_values(folder):
    data = pickle.dumps(Reading(folder))
    gc.collect()
    assert memory_of(pickle.loads(data)) == 0


def test_another_version_or_index_is_not_taken_for_it(folder):
    first = Reading(folder)
    write_records(folder / "b", PAYLOADS[20:30])
    assert Reading(folder).records.count == first.records.count - 10
    (folder / "a.idx").write_text("0 16\n")
    with pytest.raises(DataError, match=r"a\.idx covers"):
        Reading(folder)


def test_a_link_to_something_else_is_not_followed(folder):
    first = Reading(folder)
    (link,) = private_temporary_folder().iterdir()
    with (folder / "a").open() as other:
        link.unlink()
        link.symlink_to(f"/proc/{os.getpid()}/fd/{other.fileno()}")
        assert memory_of(Reading(folder)) not in (0, memory_of(first))


def test_without_a_temporary_folder_each_has_its_own(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "a" / "temporary"))
    assert memory_of(Reading(folder)) == 0
