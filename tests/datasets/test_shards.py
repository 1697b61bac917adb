import errno
import fcntl
import gzip
import os
import resource
import shutil
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from dali_torch.cache import room
from dali_torch.cache.root import cache_root, cache_roots
from dali_torch.errors import DataError
from dali_torch.formats import compression
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.native import file_lock as lock
from dali_torch.sources.tfrecord import shards
from dali_torch.sources.tfrecord.shards import open_shards
from tests.records import frame, write_index, write_records

PAYLOADS = [b"x" * (n % 50) for n in range(1000)]
STREAM = b"".join(map(frame, PAYLOADS))


def payloads(path, index_path=None):
    found = []
    for shard in open_shards(path, index_path):
        data = shard.file.read()
        found += [data[start + 12 : stop - 4] for start, stop in pairwise(shard.offsets)]
    return found


def cached(pattern):
    return sorted(cache_root().glob(pattern))


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    return folder


@pytest.fixture
def plain(tmp_path):
    return write_records(tmp_path / "data", PAYLOADS)


@pytest.fixture
def packed(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(STREAM, mtime=0))
    return tmp_path / "packed"


@pytest.fixture
def scans(monkeypatch):
    """The name of each file that is scanned."""
    names, scan = [], tfrecord.scan
    monkeypatch.setattr(tfrecord.TFRecord, "scan", lambda _, *given: names.append(given[1]) or scan(*given))
    return names


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_files(tmp_path, scans, count, indexed):
    path = write_records(tmp_path / "data", PAYLOADS[:count])
    assert payloads(path, write_index(path, tmp_path / "index") if indexed else None) == PAYLOADS[:count]
    assert len(scans) == (not indexed)


@pytest.mark.parametrize(
    "others", [[], PAYLOADS[:-1], [*PAYLOADS, b""], PAYLOADS[::-1]], ids=["empty", "short", "long", "same size"]
)
def test_a_wrong_index_names_both_files(tmp_path, plain, others):
    index = write_index(write_records(tmp_path / "other", others))
    with pytest.raises(DataError) as caught:
        open_shards(plain, index)
    assert caught.value.file == str(plain) and str(index) in caught.value.cause


@pytest.mark.parametrize("indexed", ["never", "before", "after"])
def test_a_file_cut_short_names_the_record(plain, indexed):
    if indexed == "before":
        write_index(plain)
    plain.write_bytes(STREAM[:-20])
    if indexed == "after":
        write_index(plain)
    with pytest.raises(DataError, match=r"data, record 999: .*cut short"):
        open_shards(plain)


def test_a_pointer_is_named_even_with_an_index(plain):
    write_index(plain)
    plain.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="Git LFS"):
        open_shards(plain)


def test_swapped_arguments(plain, monkeypatch):
    index = write_index(plain)
    with pytest.raises(DataError, match="seems to be an index"):
        open_shards(index, plain)
    monkeypatch.setattr(shards, "_LARGE_INDEX", 5000)
    assert payloads(plain, index) == PAYLOADS
    with pytest.raises(DataError, match="line 1"):
        open_shards(plain, plain)


def test_an_index_is_built_once_for_each_version_and_not_beside_the_data(plain, scans):
    assert payloads(plain) == payloads(plain) == PAYLOADS
    assert len(scans) == 1 and os.listdir(plain.parent) == ["data"]
    write_records(plain, PAYLOADS[::-1])
    os.utime(plain, ns=(1, 1))
    assert payloads(plain) == PAYLOADS[::-1]


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_files_are_inflated_once(plain, scans, compress):
    plain.write_bytes(compress(STREAM))
    assert payloads(plain) == payloads(plain) == PAYLOADS
    (shard,) = open_shards(plain)
    assert len(scans) == 1 and shard.name == str(plain) and [Path(shard.file.uri)] == cached("inflated/*")


def test_the_junk_index_of_a_compressed_file_is_ignored(packed):
    assert payloads(packed, write_index(packed)) == PAYLOADS


@pytest.mark.parametrize("pattern", ["indexes/*.index", "inflated/*"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 16)], ids=["deleted", "cut"])
def test_a_damaged_cache_is_mended(plain, packed, scans, pattern, damage):
    open_shards([plain, packed])
    for path in cached(pattern):
        damage(path)
    assert payloads([plain, packed]) == PAYLOADS * 2
    scans.clear()
    assert payloads([plain, packed]) == PAYLOADS * 2 and not scans


@pytest.mark.parametrize("fault", ["unusable", errno.ENOSPC, errno.EDQUOT])
def test_the_temporary_folder_takes_what_the_cache_cannot(plain, packed, monkeypatch, scans, caplog, fault):
    def open_unless_in_cache(path, mode="r", *arguments, real=Path.open, **options):
        if "w" in mode and path.is_relative_to(cache_root()):
            raise OSError(fault, os.strerror(fault))
        return real(path, mode, *arguments, **options)

    if fault == "unusable":
        monkeypatch.setenv("DALI_TORCH_CACHE", str(plain / "cache"))
    else:
        monkeypatch.setattr(Path, "open", open_unless_in_cache)
    assert payloads([plain, packed]) == payloads([plain, packed]) == PAYLOADS * 2
    assert len(scans) == 2 and str(cache_roots()[1]) in caplog.text


def test_no_file_needs_somewhere_to_write(plain, packed, monkeypatch):
    monkeypatch.setenv("DALI_TORCH_CACHE", str(plain / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(plain / "temporary"))
    assert payloads(plain) == payloads(packed) == PAYLOADS


def test_a_temporary_folder_that_others_can_write_is_not_used(temporary):
    assert len(cache_roots()) == 2
    next(temporary.iterdir()).chmod(0o777)
    assert cache_roots() == [cache_root()]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_file_system_that_refuses_locks(packed, monkeypatch, code):
    def refuse(descriptor, operation):
        raise OSError(code, "No locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert payloads(packed) == PAYLOADS


def test_a_lock_whose_holder_shows_no_life_is_broken(packed, monkeypatch):
    open_shards(packed)
    (index,) = cached("indexes/*")
    with index.rename(index.with_suffix(".lock")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        monkeypatch.setattr(lock, "_ABANDONED_SECONDS", 0.1)
        assert payloads(packed) == PAYLOADS


def test_a_live_holder_keeps_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.001)
    path = tmp_path / "lock"
    with lock.locked(path):
        for _ in range(2):
            os.utime(path, (0, 0))
            while not path.stat().st_mtime:
                os.sched_yield()
        with lock.try_lock(path) as ours:
            assert not ours and path.exists()
    assert not path.exists()


@pytest.mark.parametrize("change", ["compressed", "middle member", "plain", "frozen times"])
def test_a_file_replaced_by_one_of_equal_size_and_time(tmp_path, monkeypatch, change):
    def stat_without_change_time(path, real=os.stat, **options):
        status = real(path, **options)
        return os.stat_result(status, {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": 0})

    if change == "frozen times":
        monkeypatch.setattr(os, "stat", stat_without_change_time)
    path = tmp_path / "data"
    for middle in ([b"a", b"bb"], [b"cc", b"d"]):
        records = [b"first", *middle, bytes(100)]
        parts = [frame(records[0]), b"".join(map(frame, middle)), frame(records[-1])]
        parts = parts if change in ("plain", "middle member") else [b"".join(parts)]
        content = b"".join(part if change == "plain" else gzip.compress(part, 0, mtime=0) for part in parts)
        time.sleep(0.02)  # The clock that stamps files ticks as seldom as every 10 ms.
        path.write_bytes(content)
        os.utime(path, (0, 0))
        assert payloads(path) == records


def test_a_small_gzip_of_countless_empty_records_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "RECORD_ALLOWANCE", 1000)
    (tmp_path / "bomb").write_bytes(gzip.compress(frame(b"") * 100_000))
    with pytest.raises(DataError, match=r"bomb: it holds more than [\d,]+ records.*decompress it first"):
        open_shards(tmp_path / "bomb")
    assert not cached("inflated/*")


def test_inflating_leaves_room_on_the_disk_and_nothing_behind(packed, monkeypatch, caplog):
    monkeypatch.setattr(room, "FREE_RESERVE", 2 * shutil.disk_usage(cache_root()).total)
    assert payloads(packed) == PAYLOADS and "nearly full" in caplog.text
    assert not os.listdir(cache_root() / "inflated")


def test_ranks_that_start_together_share_the_work(tmp_path, scans):
    for number in range(20):
        (tmp_path / f"{number:02}").write_bytes(gzip.compress(STREAM) if number % 2 else STREAM)
    with ThreadPoolExecutor(4) as ranks:  # File locks hold between threads as they do between processes.
        assert list(ranks.map(payloads, [tmp_path] * 4)) == [PAYLOADS * 20] * 4
    assert len(scans) == 20


def test_many_files_with_few_descriptors(tmp_path):
    for number in range(1000):
        path = write_records(tmp_path / f"{number:04}", [b"%d" % number])
        if number % 4:
            write_index(path)
    limits, threads = resource.getrlimit(resource.RLIMIT_NOFILE), set(threading.enumerate())
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert payloads(tmp_path) == [b"%d" % number for number in range(1000)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert set(threading.enumerate()) <= threads


def test_a_terminal_gets_a_progress_bar(plain, monkeypatch, capsys):
    monkeypatch.setattr("dali_torch.sources.shards._BAR_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    open_shards(plain)
    assert "Indexing: 100%" in capsys.readouterr().err


@pytest.mark.s3
def test_data_and_index_on_s3_in_any_mix(plain, bucket, scans):
    index = write_index(plain)
    for path in (plain, bucket.put("data/a", STREAM)):
        for index_path in (index, bucket.put("indexes/a.idx", index.read_bytes())):
            assert payloads(path, index_path) == PAYLOADS
    assert not scans


@pytest.mark.s3
@pytest.mark.parametrize("folder, index_path", [("idx", "idx/{name}.idx"), ("idx", "idx/"), ("data", None)])
def test_indexed_shards_on_s3_open_without_reading_data(plain, bucket, proxy, folder, index_path):
    for number in range(12):
        bucket.put(f"data/{number}.tfrecord", STREAM)
        bucket.put(f"{folder}/{number}.idx", write_index(plain).read_bytes())
    found = open_shards(bucket.uri("data/*.tfrecord"), index_path and bucket.uri(index_path))
    assert [len(shard.offsets) for shard in found] == [1001] * 12
    assert proxy.count("GET") == proxy.count("GET", ".idx") == 12
    assert proxy.count() <= 12 + 4


@pytest.mark.s3
def test_shards_on_s3_are_scanned_once(packed, bucket, proxy):
    bucket.put("data/a", STREAM)
    bucket.put("data/b", packed.read_bytes())
    assert payloads(bucket.uri("data")) == PAYLOADS * 2
    proxy.reset()
    assert [shard.file.remote for shard in open_shards(bucket.uri("data"))] == [True, False]
    assert proxy.count("GET") == 0
    assert payloads(bucket.uri("data/b"), write_index(packed)) == PAYLOADS
