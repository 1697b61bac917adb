"""Local files on mounts where each call is slow, and under a process's limits."""

import multiprocessing
import os
import resource
import threading
import time

import pytest

from dali_torch.errors import DataError
from dali_torch.native.shared import SharedMemory
from dali_torch.storage import descriptors, local
from tests.records import write_index, write_records
from tests.storage.reading import Reading

COUNT = 200
PAYLOADS = [b"%d" % number for number in range(COUNT)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number, payload in enumerate(PAYLOADS):
        write_index(write_records(folder / f"{number:03}", [payload]))
    return folder


@pytest.fixture(params=["mapped", "held open"])
def either_way(request, monkeypatch):
    if request.param == "held open":
        monkeypatch.setattr(local, "_SMALL_RECORD", 0)


@pytest.fixture
def limit():
    before = {}

    def lower(kind, soft):
        hard = before.setdefault(kind, resource.getrlimit(kind))[1]
        resource.setrlimit(kind, (soft, hard))

    yield lower
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


def slow_calls(monkeypatch, name):
    """Makes `os.<name>` take 2 ms. Gives a list that gets each call's thread and path."""
    calls, real = [], getattr(os, name)

    def slow(path, *arguments, **options):
        calls.append((threading.get_ident(), path))
        time.sleep(0.002)
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, name, slow)
    return calls


def held():
    return len(os.listdir("/dev/fd"))


def test_slow_files_are_opened_once_and_together(shards, either_way, monkeypatch, limit):
    read = Reading(shards)
    read([0])
    limit(resource.RLIMIT_NOFILE, soft := held() + 100)
    monkeypatch.setattr(local, "_RECHECK_SECONDS", 0)
    opens = slow_calls(monkeypatch, "open")
    assert read(range(10)) == PAYLOADS[:10] and len(opens) == COUNT - 1
    assert read() == read() == PAYLOADS
    assert len(opens) == COUNT - 1 and len({thread for thread, _ in opens}) > 2
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == soft


def test_a_file_that_is_opened_ahead_fails_only_when_it_is_read(tmp_path, monkeypatch):
    for number in range(8):
        write_records(tmp_path / str(number), [PAYLOADS[number]])
    read = Reading(tmp_path)
    (tmp_path / "7").unlink()
    slow_calls(monkeypatch, "open")
    assert read(range(5)) == PAYLOADS[:5]
    with pytest.raises(DataError, match="7: it was deleted"):
        read([7])


def test_slow_checks_are_rationed_and_reach_every_file(shards, monkeypatch):
    monkeypatch.setattr(local, "_RECHECK_SECONDS", 0)
    read = Reading(shards)
    read()
    monkeypatch.setattr(local, "_CHECKING_SECONDS", 0.001)
    checks = slow_calls(monkeypatch, "stat")
    for _ in range(COUNT):
        read()
    assert sorted(path for _, path in checks) == [file.uri for file in read.records.files]


def test_files_beyond_the_hard_limit_are_opened_for_each_read(shards, monkeypatch, limit):
    monkeypatch.setattr(local, "_SMALL_RECORD", 0)
    monkeypatch.setattr(descriptors, "_MOST_BEYOND_LIMIT", 0)
    read = Reading(shards)
    limit(resource.RLIMIT_NOFILE, soft := (before := held()) + 100)
    slow_calls(monkeypatch, "open")
    assert read() == PAYLOADS and read([199, 3, 199, 198]) == [b"199", b"3", b"199", b"198"]
    assert held() <= before + soft // 4 + 1
    del read
    assert held() <= before + 1


def test_a_changed_file_stays_an_error(tmp_path, either_way, monkeypatch):
    monkeypatch.setattr(local, "_RECHECK_SECONDS", 0)
    read = Reading(path := write_records(tmp_path / "a", PAYLOADS))
    read()
    os.utime(path, (0, 0))
    for _ in range(2):
        with pytest.raises(DataError, match="a: it was replaced"):
            read()


def test_shared_memory_holds_one_descriptor_however_it_grows():
    before, memory = held(), SharedMemory()
    views = [memory.view(0, 1 << bits) for bits in range(10, 30, 4)]
    assert held() == before + 1
    del memory
    views[0][5] = 7
    assert held() == before and all(view[5] == 7 for view in views)


def test_a_limit_on_the_size_of_files(tmp_path):
    payloads = [bytes(1000)] * 3000
    read = Reading(write_records(tmp_path / "a", payloads))
    read([0])

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        assert read(range(5)) == payloads[:5] and read() == payloads
        memory = SharedMemory()
        memory.view(0, 1 << 20)[-1] = 1
        with pytest.raises(OSError, match="`ulimit -f` allows 1,048,576"):
            memory.view(1, 1 << 20)

    child = multiprocessing.get_context("fork").Process(target=limited)
    child.start()
    child.join()
    assert child.exitcode == 0
