import errno
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dali_torch.cache.root import cache_root
from dali_torch.cache.tables import TableStore
from dali_torch.images import decode
from tests.formats.pictures import array, encode, inside, picture, pillow

BOX = np.array([70, 90, 110, 130])
JPEGS = [encode(picture(160, 200, seed), quality=90) for seed in range(6)]


def entries(count, seed=0, size=200):
    rng = random.Random(seed)
    return {rng.randbytes(16): rng.randbytes(rng.randrange(size)) for _ in range(count)}


def fill(store, values):
    for key, value in values.items():
        store.put(key, value)


def built(jpegs=JPEGS):
    """Open the cache as a new run would, check the pixels, and count the tables that had to be built."""
    decode._store.cache_clear()
    pictures = decode.Encoded(list(map(array, jpegs)), "RGB")
    with mock.patch.object(decode, "build_table", wraps=decode.build_table) as build:
        for row, data in enumerate(jpegs):
            source, (_, _, height, width, _) = pictures.region(row, BOX)
            pixels = source[: 4 * height * width].reshape(height, width, 4)[..., :3]
            assert np.array_equal(pixels, inside(pillow(data), BOX))
    return build.call_count


def stored(name):
    return cache_root() / decode.SEEK_TABLES / name


def test_values_outlive_the_store(tmp_path):
    values = entries(500) | {b"k" * 16: b""}
    fill(TableStore(tmp_path, 1 << 26), values)
    store = TableStore(tmp_path, 1 << 26)
    assert {key: store.get(key) for key in values} == values
    assert store.get(b"x" * 16) is None and store.get(bytes(16)) is None


def test_the_cap_holds_and_a_full_store_keeps_what_it_has(tmp_path):
    store, values = TableStore(tmp_path, 1 << 18), entries(100, size=12000)
    fill(store, values)
    assert not store.writable
    assert 1 << 17 < (tmp_path / "values").stat().st_size <= 1 << 18
    first = next(iter(values))
    assert store.get(first) == values[first]


def test_a_store_of_small_values_keeps_them_until_it_is_full(tmp_path):
    """Small pictures have tables of a few hundred bytes. Evicted ones would be built and stored again each epoch."""
    store, values = TableStore(tmp_path, 1 << 20), {}
    for key in entries(4000):
        store.put(key, key * 25)
        if store.writable:
            values[key] = key * 25
    assert not store.writable
    assert sum(store.get(key) == value for key, value in values.items()) > 0.9 * len(values)


def test_a_change_of_cap_keeps_the_values(tmp_path):
    values = entries(50)
    fill(TableStore(tmp_path, 1 << 24), values)
    for limit in (1 << 30, 1 << 22):
        store = TableStore(tmp_path, limit)
        assert {key: store.get(key) for key in values} == values


def fill_in_threads(folder, seed):
    store = TableStore(folder, 1 << 28)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fill, [store] * 2, [entries(200, seed), entries(200)]))


def test_racing_writers_cost_misses_at_worst(tmp_path):
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=fill_in_threads, args=(tmp_path, seed)) for seed in (1, 2, 3)]
    for writer in writers:
        writer.start()
    store = TableStore(tmp_path, 1 << 28)
    values = {key: value for seed in range(4) for key, value in entries(200, seed).items()}
    assert all(store.get(key) in (None, value) for key, value in values.items())
    for writer in writers:
        writer.join()
        assert writer.exitcode == 0
    assert sum(store.get(key) == value for key, value in values.items()) > 0.98 * len(values)


def test_threads_lose_no_value(tmp_path):
    store, parts = TableStore(tmp_path, 1 << 28), [entries(200, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, [store] * 4, parts))
    assert all(store.get(key) == value for part in parts for key, value in part.items())


def test_a_later_run_builds_no_table():
    assert (built(), built()) == (len(JPEGS), 0)


def test_a_full_cache_gives_the_same_pixels(monkeypatch):
    monkeypatch.setenv("DALI_TORCH_SEEK_CACHE_GB", str(16384 / 2**30))
    jpegs = [data + bytes(spare) for data in JPEGS for spare in range(6)]
    assert built(jpegs) == len(jpegs) > built(jpegs) > 0


def test_a_full_disk_gives_the_same_pixels(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert built() == built() == len(JPEGS)


@pytest.mark.parametrize("call", ["write", "pwrite"])
def test_a_store_over_its_quota_keeps_what_it_has(tmp_path, monkeypatch, call):
    def over_quota(*arguments):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    store, old, new = TableStore(tmp_path, 1 << 20), b"a" * 16, b"b" * 16
    store.put(old, b"kept")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, over_quota)
        store.put(new, b"lost")
    assert (store.get(old), store.get(new), store.writable) == (b"kept", None, False)


def test_a_cache_that_cannot_be_made_gives_the_same_pixels(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path / "file"))
    assert built() == built() == len(JPEGS)


def test_a_read_only_cache_is_used_as_far_as_it_goes(monkeypatch):
    built(JPEGS[:2])

    def read_only(path, flags, *args, real=os.open):  # Permissions do not bind root.
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        assert built() == len(JPEGS) - 2


DAMAGE = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "shifted": lambda data: bytes(16) + data,
    "noise": lambda data: np.random.default_rng(0).bytes(len(data)),
    "ones": lambda data: b"\xff" * len(data),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["index", "values"])
def test_a_damaged_cache_heals(name, damage, monkeypatch):
    monkeypatch.setattr(decode, "TableStore", partial(TableStore, buckets=64))
    built()
    stored(name).write_bytes(DAMAGE[damage](stored(name).read_bytes()))
    built()
    assert built() == 0


def test_an_index_of_other_values_is_not_believed():
    built()
    stale = stored("index").rename(stored("stale"))
    stored("values").unlink()
    built(JPEGS[::-1])  # Tables of equal sizes, so each stale slot points at another picture's whole table.
    stale.replace(stored("index"))
    assert built() == len(JPEGS)
