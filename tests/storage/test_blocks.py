import errno
import fcntl
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dali_torch.cache import ledger as ledger_module
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.cache.ledger import Entry
from dali_torch.storage.paths import Finder

SIZE = 20_000
COST = Entry(b"", SIZE).cost
FORK = multiprocessing.get_context("fork")


class Source:
    """Stands in for a File, and counts its reads."""

    def __init__(self, uri="s3://bucket/a", version="1"):
        self.uri, self.version, self.size, self.reads = uri, version, 1 << 40, 0

    def data(self, offset, size):
        return random.Random(f"{self.uri!r} {self.version} {offset}").randbytes(size)

    def read_into(self, offset, view):
        self.reads += 1
        view[:] = self.data(offset, len(view))


def misses(cache, source, blocks, size=SIZE):
    """Read blocks, check them, and say how many were fetched."""
    before = source.reads
    for block in blocks:
        buffer = bytearray(size)
        cache.read_into(source, block * SIZE, memoryview(buffer))
        assert buffer == source.data(block * SIZE, size)
    return source.reads - before


def entries(folder):
    return sorted(folder.rglob("*.block"))


def disk_use(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def exit_codes(*jobs):
    processes = [FORK.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_hits_need_the_same_object_version_and_range(tmp_path):
    cache = BlockCache(tmp_path / "new", 100 * COST)
    assert misses(cache, Source(), range(5)) == 5
    assert misses(pickle.loads(pickle.dumps(cache)), Source(), range(5)) == 0
    assert misses(BlockCache(str(tmp_path / "new"), 100 * COST), Source(), range(5)) == 0
    assert misses(cache, Source(version="2"), [0]) == 1
    assert misses(cache, Source("s3://bucket/b"), [0]) == 1
    assert misses(cache, Source(), [0], size=10) == 1


def test_data_over_the_cap_hits_as_often_as_it_can(tmp_path):
    cache, source, order = BlockCache(tmp_path, 20 * COST), Source(), random.Random(0)
    assert [misses(cache, source, order.sample(range(50), 50)) for _ in range(3)] == [50, 30, 30]
    assert disk_use(tmp_path) <= cache.limit_bytes


def test_new_data_displaces_stale_data_but_not_what_is_in_use(tmp_path):
    old, new = Source("old"), Source("new")
    misses(BlockCache(tmp_path, 100 * COST), old, range(100))
    cache = BlockCache(tmp_path, 100 * COST)
    assert misses(cache, old, range(10)) == 0
    assert [misses(cache, new, range(90)) for _ in range(2)] == [90, 0]
    assert misses(cache, old, range(10)) == 0
    assert len(entries(tmp_path)) == 100


def test_a_lower_cap_shrinks_the_cache(tmp_path):
    misses(BlockCache(tmp_path, 50 * COST), Source("old"), range(50))
    misses(BlockCache(tmp_path, 5 * COST), Source("new"), range(5))
    assert len(entries(tmp_path)) == 5


def test_a_block_over_the_cap_evicts_nothing(tmp_path):
    misses(BlockCache(tmp_path, COST), Source(), [0])
    assert misses(BlockCache(tmp_path, COST), Source(), [1, 1], size=2 * SIZE) == 2
    assert len(entries(tmp_path)) == 1


def test_a_sound_cache_is_never_walked(tmp_path, monkeypatch):
    misses(BlockCache(tmp_path, 5 * COST), Source("old"), range(5))
    monkeypatch.setattr(BlockCache, "_entries", lambda self: pytest.fail("walked"))
    assert misses(BlockCache(tmp_path, 5 * COST), Source("new"), [*range(8), *range(5)]) == 8


def test_processes_and_threads_stay_under_the_cap(tmp_path):
    def run(name):
        with ThreadPoolExecutor(3) as pool:
            jobs = [(BlockCache(tmp_path, 10 * COST), Source(name), range(n, n + 20)) for n in range(6)]
            list(pool.map(lambda job: misses(*job), jobs))

    assert exit_codes(*(lambda name=name: run(name) for name in "aabc")) == [0] * 4
    assert len(entries(tmp_path)) == 10
    assert disk_use(tmp_path) <= 10 * COST


def test_a_kill_at_any_write_loses_no_space(tmp_path):
    def run(folder, writes):
        def pwrite(*arguments, real=os.pwrite, counter=itertools.count()):  # noqa: B008
            if next(counter) == writes:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        os.pwrite = pwrite
        misses(BlockCache(folder, 3 * COST), Source("killed"), [0])

    for writes in itertools.count():
        folder = tmp_path / str(writes)
        misses(BlockCache(folder, 3 * COST), Source("old"), range(3))
        [code] = exit_codes(lambda folder=folder, writes=writes: run(folder, writes))
        misses(BlockCache(folder, 3 * COST), Source("killed"), [0])
        cache = BlockCache(folder, 3 * COST)
        assert [misses(cache, Source("new"), range(3)) for _ in range(2)] == [3, 0]
        assert len([path for path in folder.rglob("*") if path.is_file()]) == 3 + 1
        if code != -signal.SIGKILL:
            break
    assert (code, writes > 4) == (0, True)


DAMAGE = {
    "flipped": lambda data: data[:70] + bytes([data[70] ^ 1]) + data[71:],
    "cut": lambda data: data[:50],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "grown": lambda data: data + b"x",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_repaired(tmp_path, damage):
    cache = BlockCache(tmp_path, 3 * COST)
    misses(cache, Source(), range(3))
    first, second, third = entries(tmp_path)
    first.write_bytes(DAMAGE[damage](first.read_bytes()))
    shutil.copy(third, second)
    assert [misses(cache, Source(), range(3)) for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_ledger_is_rebuilt(tmp_path, damage):
    misses(BlockCache(tmp_path, 5 * COST), Source("old"), range(5))
    [ledger] = tmp_path.rglob("ledger")
    ledger.write_bytes(DAMAGE[damage](ledger.read_bytes()))
    cache = BlockCache(tmp_path, 5 * COST)
    assert [misses(cache, Source("new"), range(5)) for _ in range(2)] == [5, 0]
    assert len(entries(tmp_path)) == 5


def test_the_folder_can_be_deleted_while_in_use(tmp_path):
    cache = BlockCache(tmp_path / "cache", 3 * COST)
    misses(cache, Source(), range(3))
    shutil.rmtree(tmp_path / "cache")
    assert [misses(cache, Source(), range(3)) for _ in range(2)] == [3, 0]


@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("pwrite", errno.EDQUOT), ("open", errno.EROFS)])
def test_a_full_or_read_only_disk(tmp_path, monkeypatch, caplog, call, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    cache = BlockCache(tmp_path, 5 * COST)
    misses(cache, Source(), range(2))
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert [misses(cache, Source(), range(5)) for _ in range(2)] == [3, 3]
    assert caplog.text.count(os.strerror(code)) == 1
    assert [misses(cache, Source(), range(5)) for _ in range(2)] == [3, 0]


def test_a_ledger_that_stays_locked(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ledger_module, "_PATIENCE_SECONDS", 0.01)
    cache = BlockCache(tmp_path, 5 * COST)
    misses(cache, Source(), range(2))
    with next(tmp_path.rglob("ledger")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert [misses(cache, Source(), range(5)) for _ in range(2)] == [3, 3]
    assert caplog.text.count("keeps it locked") == 1
    assert [misses(cache, Source(), range(5)) for _ in range(2)] == [3, 0]


def test_the_last_of_the_disk_is_left_free(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**12, free=10**9))
    assert misses(BlockCache(tmp_path, 5 * COST), Source(), [0, 0]) == 2
    assert "its disk is full" in caplog.text


def test_other_files_are_safe_and_keys_stay_inside(tmp_path):
    folder = tmp_path / "a" / "b"
    own = [folder / "ledger", folder / "dali_torch-blocks/ab/notes.block", folder / f"ab/{'ab' * 16}-5.block"]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for key in ("../../../x", "/x", "a\0\udcff" + "b" * 1000):
        assert misses(BlockCache(folder, COST), Source(f"s3://bucket/{key}", "../.."), [0, 0]) == 1
    assert [path.read_text() for path in own] == ["mine"] * 3
    made = [path for path in tmp_path.rglob("*") if path.is_file() and path not in own]
    assert [path.is_relative_to(folder / "dali_torch-blocks") for path in made] == [True, True]


def test_limit(monkeypatch):
    monkeypatch.delenv("DALI_TORCH_BLOCK_CACHE_GB", raising=False)
    assert block_cache_limit() == 256 * 10**9
    monkeypatch.setenv("DALI_TORCH_BLOCK_CACHE_GB", "0.5")
    assert block_cache_limit() == 5 * 10**8
    for value in ("lots", "-1", "nan", "inf"):
        monkeypatch.setenv("DALI_TORCH_BLOCK_CACHE_GB", value)
        with pytest.raises(ValueError, match="DALI_TORCH_BLOCK_CACHE_GB"):
            block_cache_limit()


@pytest.mark.s3
def test_s3_object_is_fetched_once_for_each_version(bucket, proxy, tmp_path):
    cache, buffer = BlockCache(tmp_path, 5 * COST), bytearray(3)
    for gets, data in enumerate([b"abcd", b"efgh"], 1):
        file = Finder().get(bucket.put("a", data))
        for _ in range(2):
            cache.read_into(file, 1, memoryview(buffer))
            assert (buffer, proxy.count("GET")) == (data[1:], gets)
