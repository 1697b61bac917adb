"""Damage that came about after the user's file was read is repaired, and never blamed on that file."""

import fcntl
import gzip
import os
import shutil
from pathlib import Path

import pytest

from dali_torch.cache import indexes, inflated
from dali_torch.cache.blocks import BlockCache
from dali_torch.cache.root import cache_root
from dali_torch.errors import BadRow, DataError
from dali_torch.storage import local
from tests.records import frame, write_index
from tests.storage.reading import Reading

PAYLOADS = [bytes([number]) * 1000 for number in range(100)]
STREAM = b"".join(map(frame, PAYLOADS))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flip_in_place(path):
    with path.open("r+b") as file:
        file.write(flipped(flipped(STREAM, 5000), 1016))


DAMAGE = {
    "flipped": flip_in_place,
    "cut": lambda path: os.truncate(path, 100),
    "deleted": lambda path: shutil.rmtree(cache_root()),
}


@pytest.fixture
def packed(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(STREAM))
    return tmp_path / "packed"


@pytest.fixture
def inflations(monkeypatch):
    names, inflate = [], inflated.inflate
    monkeypatch.setattr(inflated, "inflate", lambda *given: names.append(given[1]) or inflate(*given))
    return names


@pytest.mark.parametrize("small_record", [0, 4096], ids=["held open", "mapped"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_copy_is_inflated_again_once(packed, inflations, monkeypatch, damage, small_record):
    monkeypatch.setattr(local, "_SMALL_RECORD", small_record)
    first, second, unopened = Reading(packed), Reading(packed), Reading(packed)
    assert first() == second() == PAYLOADS
    DAMAGE[damage](Path(first.records.files[0].uri))
    assert first() == second() == unopened() == PAYLOADS
    assert len(inflations) == 2


def test_a_record_that_is_damaged_at_the_source_is_reported(packed, inflations):
    packed.write_bytes(gzip.compress(flipped(STREAM, 5000)))
    read = Reading(packed)
    for _ in range(2):
        with pytest.raises(BadRow) as caught:
            read()
        assert caught.value.row == 4
    assert len(inflations) == 1


def test_a_copy_is_not_restored_from_another_file(packed):
    read, status = Reading(packed), packed.stat()
    shutil.rmtree(cache_root())
    packed.write_bytes(gzip.compress(frame(b"other")).ljust(status.st_size, b"\0"))
    os.utime(packed, ns=(0, status.st_mtime_ns))
    with pytest.raises(DataError, match="packed: it was replaced"):
        read()


def test_nodes_that_cannot_see_each_others_locks_both_inflate(packed, inflations, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    monkeypatch.setattr(indexes.CacheEntry, "load", lambda entry: None)
    monkeypatch.setattr(local, "_RECHECK_SECONDS", 0)
    first, unopened = Reading(packed), Reading(packed)
    assert first() == Reading(packed)() == first() == unopened() == PAYLOADS
    assert len(inflations) == 3


@pytest.mark.s3
@pytest.mark.parametrize("cached", [False, True])
def test_a_record_damaged_in_transit_is_fetched_again(bucket, proxy, tmp_path, cached):
    read = Reading(bucket.put("a", STREAM), BlockCache(tmp_path, 10**7) if cached else None)
    rule = proxy.inject("flip", 2)
    assert read() == read() == PAYLOADS and rule.fired == 2
    proxy.reset()
    assert read() == PAYLOADS and proxy.count() == (not cached)


@pytest.mark.s3
def test_a_record_damaged_in_the_store_costs_one_more_request(bucket, proxy):
    read = Reading(bucket.put("a", flipped(STREAM, 5000)))
    proxy.reset()
    with pytest.raises(BadRow):
        read()
    assert proxy.count() == 2


@pytest.mark.s3
@pytest.mark.parametrize("spoilt", ["index", "headers", "compressed"])
def test_damage_in_transit_while_opening(bucket, proxy, tmp_path, spoilt):
    (tmp_path / "a").write_bytes(STREAM)
    if spoilt == "index":
        bucket.put("a.idx", write_index(tmp_path / "a").read_bytes())
    uri = bucket.put("a", gzip.compress(STREAM) if spoilt == "compressed" else STREAM)
    rule = proxy.inject("flip", after=spoilt != "index")  # Without an index, the first request tells the format.
    read = Reading(uri)
    assert rule.fired and read() == PAYLOADS
