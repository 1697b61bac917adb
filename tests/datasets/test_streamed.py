"""Compressed data that does not fit the cap on inflated copies, or that has no cache to go to."""

import gc
import gzip
import json
import pickle
import shutil
import tempfile
import zlib

import numpy as np
import pytest
import torch

import dali_torch as dt
from dali_torch.cache import room
from dali_torch.cache.root import cache_root
from dali_torch.formats import compression
from dali_torch.sources.tfrecord.shards import open_shards
from tests.records import example, frame

COUNT, ID = 3000, dt.Int64("id")
NOISE = np.random.default_rng(0).integers(97, 110, (COUNT, 180), np.uint8)
RECORDS = [frame(example(id=number, text=row.tobytes())) for number, row in enumerate(NOISE)]
PLAIN = b"".join(RECORDS)
# A cap, in sizes of the data, that holds the copies. The windows count too, and with access points as close as they are
# here those take nearly three times the data.
ROOMY = 5


def deflated(data, bits=31, level=6):
    packer = zlib.compressobj(level, wbits=bits, memLevel=2)  # Small blocks, so that small files have access points.
    return packer.compress(data) + packer.flush()


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    for module in ("formats.compression", "cache.inflated", "sources.records"):
        monkeypatch.setattr(f"dali_torch.{module}.POINT_SPACING", 4000)
    for module in ("records", "reader"):
        monkeypatch.setattr(f"dali_torch.sources.{module}.BLOCK_BYTES", 2000)
    monkeypatch.setattr(compression, "_PLAIN_STEP", 2000)
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "0.25")
    cap(monkeypatch, 0.3)


def cap(monkeypatch, share):
    monkeypatch.setenv(room.CAP, str(share * len(PLAIN) / 1e9))


@pytest.fixture
def files(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.gz").write_bytes(deflated(b"".join(RECORDS[1000 * number :][:1000])))
    return sorted(tmp_path.glob("*.gz"))


def copies():
    return sum(path.stat().st_size for path in cache_root().glob("inflated/*.tfrecord"))


def ids(data, ranks=1, state=None, **options):
    found = []
    for rank in range(ranks):
        loader = dt.DataLoader(data, 50, True, seed=1, rank=rank, world_size=ranks, **{"num_workers": 0} | options)
        if state:
            loader.load_state_dict(state)
        found += torch.cat(list(loader)).tolist()
    return found


PACKERS = {
    "gzip": deflated,
    "zlib": lambda data: deflated(data, 15),
    "stored": lambda data: deflated(data, level=0),
    "members": lambda data: b"".join(
        deflated(data[at : at + 30_000], 15 if at % 7 else 31) + bytes(at % 11) for at in range(0, len(data), 30_000)
    ),
    "small members": lambda data: b"".join(gzip.compress(data[at : at + 900]) for at in range(0, len(data), 900)),
}


@pytest.mark.parametrize("step", [61, 1 << 15])
@pytest.mark.parametrize("packer", PACKERS)
def test_any_bytes_can_be_read_from_the_access_points(tmp_path, monkeypatch, packer, step):
    monkeypatch.setattr(compression, "_INFLATE_STEP", step)
    (tmp_path / "a").write_bytes(PACKERS[packer](PLAIN))
    file = open_shards(tmp_path / "a")[0].file
    assert len(file.points) > 10 and file.read() == PLAIN
    for start in np.random.default_rng(0).integers(len(PLAIN) - 9000, size=20).tolist():
        assert file.read(start, start % 9000) == PLAIN[start:][: start % 9000]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"ranks": 3}])
def test_each_sample_comes_once_and_no_copy_stays(files, monkeypatch, options):
    cap(monkeypatch, 0.7)  # Above the compressed size, so that copies are begun.
    found = ids(dt.TFRecordDataset(files, features=ID), **options)
    assert sorted(found) == list(range(COUNT)) and not copies()
    assert len({number // 100 for number in found[:50]}) > 5


def test_an_epoch_inflates_little_more_than_the_data(files, monkeypatch):
    data, sizes = dt.TFRecordDataset(files, features=ID), []
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "1")
    monkeypatch.setattr(compression, "_INFLATE_STEP", 256)
    counted = lambda *given: (sizes.append(len(plain)) or plain for plain in compression.inflate_from(*given))  # noqa: E731
    monkeypatch.setattr("dali_torch.cache.streamed.inflate_from", counted)
    assert sorted(ids(data)) == list(range(COUNT)) and len(PLAIN) <= sum(sizes) < 1.5 * len(PLAIN)


@pytest.mark.parametrize(("before", "after"), [(0.3, 0.3), (0.3, ROOMY), (ROOMY, 0.3)])
def test_a_state_resumes_on_other_ranks_and_under_another_cap(files, monkeypatch, before, after):
    cap(monkeypatch, before)
    loader = dt.DataLoader(dt.TFRecordDataset(files, features=ID), 50, True, seed=1, num_workers=0)
    batches = iter(loader)
    seen = torch.cat([next(batches) for _ in range(17)]).tolist()
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["version"] == (3 if before < 1 else 1)
    cap(monkeypatch, after)
    assert sorted(seen + ids(dt.TFRecordDataset(files, features=ID), 2, state)) == list(range(COUNT))


def test_wrappers_indexing_pickling_and_torchs_loader(files):
    data = pickle.loads(pickle.dumps(dt.TFRecordDataset(files, features=ID)))
    assert [int(data[number]) for number in (0, 1777, -1)] == [0, 1777, COUNT - 1]
    assert sorted(ids(torch.utils.data.Subset(data, range(5, COUNT, 7)), 2)) == list(range(5, COUNT, 7))
    assert set(ids(dt.Weighted(data, np.arange(COUNT) % 2))) <= set(range(1, COUNT, 2))
    assert sorted(ids(dt.Mix([dt.TFRecordDataset(file, features=ID) for file in files]), 2)) == list(range(COUNT))
    theirs = torch.utils.data.DataLoader(dt.TFRecordDataset(files, features=ID, shuffle=True), 50, num_workers=2)
    assert sorted(torch.cat(list(theirs)).tolist()) == list(range(COUNT))


def test_ranks_agree_though_only_one_can_write_a_cache(files, monkeypatch, caplog):
    cap(monkeypatch, ROOMY)
    cached = dt.TFRecordDataset(files, features=ID)
    assert copies() == len(PLAIN)
    monkeypatch.setenv("DALI_TORCH_CACHE", str(files[0] / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(files[0] / "temporary"))
    streamed = dt.TFRecordDataset(files, features=ID)
    assert "inflated again in each epoch" in caplog.text and sorted(ids(streamed)) == list(range(COUNT))
    loaders = [dt.DataLoader(data, 500, True, rank=rank, world_size=2) for rank, data in enumerate((cached, streamed))]
    assert sorted(torch.cat([batch for loader in loaders for batch in loader]).tolist()) == list(range(COUNT))


def test_the_copies_used_longest_ago_make_room_unless_they_are_in_use(files, monkeypatch):
    cap(monkeypatch, 0.8)
    monkeypatch.setattr(compression, "POINT_SPACING", 1 << 20)
    first, second, third = (dt.TFRecordDataset(file, features=ID) for file in files)
    assert [data.records.files[0].remote for data in (first, second, third)] == [False, False, True]
    kept = first.records.files[0].uri
    del first, second, third
    gc.collect()
    dt.TFRecordDataset(files[0], features=ID)
    gc.collect()
    third = dt.TFRecordDataset(files[2], features=ID)
    assert set(map(str, cache_root().glob("inflated/*"))) == {kept, third.records.files[0].uri}


@pytest.mark.parametrize("damage", ["deleted", "zeroed"])
def test_lost_windows_are_found_again(files, damage):
    data = dt.TFRecordDataset(files, features=ID)
    for path in cache_root().glob("inflated/*.windows"):
        path.write_bytes(bytes(path.stat().st_size))
    if damage == "deleted":
        shutil.rmtree(cache_root())
    assert sorted(ids(data)) == list(range(COUNT))


def test_a_bad_record_is_named_or_replaced(tmp_path):
    at = len(b"".join(RECORDS[:1234])) + 50
    (tmp_path / "a").write_bytes(deflated(PLAIN[:at] + b"!" + PLAIN[at + 1 :]))
    with pytest.raises(dt.DataError, match="a, record 1234: the checksum"):
        ids(dt.TFRecordDataset(tmp_path / "a", features=ID))
    with pytest.warns(UserWarning, match="record 1234"):
        assert set(range(COUNT)) - set(ids(dt.TFRecordDataset(tmp_path / "a", None, ID, on_error="replace"))) == {1234}


@pytest.mark.s3
def test_remote_files_and_damage_in_transit(bucket, proxy, tmp_path):
    data = dt.TFRecordDataset(bucket.put("a", deflated(b"".join(RECORDS[:1500]))), features=ID, cache_dir=tmp_path)
    rule = proxy.inject("flip", 2)
    assert sorted(ids(data)) == sorted(ids(data)) == list(range(1500)) and rule.fired == 2
