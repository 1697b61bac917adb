import warnings

import pytest
from torch.utils.data import Subset

import dali_torch as dt
from dali_torch.sources.records import Records
from tests.records import example, write_records
from tests.sources import assert_same, image_folder, labels, numbers, pictures


def lacking(folder, count, bad, first=0, **options):
    records = [example(other=n) if n in bad else example(id=first + n) for n in range(count)]
    return dt.TFRecordDataset(write_records(folder / "lacking", records), features=dt.Int64("id"), **options)


def test_a_truncated_jpeg_raises_by_default(tmp_path):
    with pytest.raises(dt.DataError) as caught:
        list(dt.DataLoader(pictures(tmp_path, 20, bad=[11]), 4, num_workers=2))
    assert (caught.value.file, caught.value.record) == (str(tmp_path / "pictures-0" / "b"), 4)


def test_substitutes_are_marked_reported_and_the_same_for_any_workers(tmp_path):
    data, runs = pictures(tmp_path, 100, bad=[11], on_error="replace"), []
    for workers in (0, 2):
        loaders = [
            dt.DataLoader(data, 20, True, num_workers=workers, seed=0, rank=rank, world_size=2) for rank in range(2)
        ]
        with pytest.warns(UserWarning, match="b, record 4"):
            ranks = [list(loader.with_info()) for loader in loaders]
        steps = ranks[0] + ranks[1]
        assert [len(batch[1]) for batch, _ in steps] == [20, 20, 10] * 2
        assert all(batch[1].equal(info.ids) for batch, info in steps)
        assert sorted(labels(info.ids[info.valid] for _, info in steps)) == [n for n in range(100) if n != 11]
        assert sum(loader.stats()["replaced"] for loader in loaders) == 1
        runs.append([batch for batch, _ in steps])
    assert_same(*runs)


def test_a_missing_file_of_a_folder_is_replaced(tmp_path):
    data = image_folder(tmp_path, 6, on_error="replace")
    (tmp_path / "folder" / "002" / "picture.jpg").unlink()
    with pytest.warns(UserWarning, match=r"002/picture\.jpg: it cannot be read"):
        ((_, info),) = dt.DataLoader(data, 6).with_info()
    assert info.valid.tolist() == [True, True, False, True, True, True]


@pytest.mark.filterwarnings("ignore:Replaced")
@pytest.mark.parametrize(("count", "limit"), [(100, 10), (2000, 20)])
def test_replacing_stops_past_one_percent_and_ten(tmp_path, count, limit):
    loader = dt.DataLoader(lacking(tmp_path, count, range(limit), on_error="replace"), 16)
    assert [len(labels(loader)) for _ in range(2)] == [count] * 2
    with pytest.raises(dt.DataError, match=f"record {limit}: .*More than {limit} samples"):
        list(dt.DataLoader(lacking(tmp_path / "worse", count, range(limit + 1), on_error="replace"), 16))


@pytest.mark.filterwarnings("ignore:Replaced")
def test_many_bad_samples_do_not_each_cost_a_whole_read(tmp_path, monkeypatch):
    data, rows, read = lacking(tmp_path, 10_000, range(0, 10_000, 100), on_error="replace"), [], Records.read
    monkeypatch.setattr(Records, "read", lambda *given: rows.append(len(given[1].ids)) or read(*given))
    ((batch, info),) = dt.DataLoader(data, 10_000, seed=0, num_workers=0).with_info()
    assert sum(rows) < 7 * len(data)
    assert (~info.valid).nonzero().ravel().tolist() == list(range(0, 10_000, 100))
    monkeypatch.setattr("dali_torch.sources.tfrecord.reader._GRAIN_RECORDS", 100)
    assert labels(dt.DataLoader(data, 100, seed=0)) == batch.tolist() == info.ids.tolist()


def test_data_that_is_all_bad_raises(tmp_path):
    with pytest.raises(dt.DataError, match="record 0: it has no feature 'id'"):
        list(dt.DataLoader(lacking(tmp_path, 50, range(50), on_error="replace"), 8))


def test_substitutes_come_from_the_bad_samples_own_subset_and_source(tmp_path):
    whole, other = lacking(tmp_path, 200, [0, 1], on_error="replace"), numbers(tmp_path, 200, 1000)
    part = Subset(whole, range(8))
    cases = [
        (part, range(2, 8)),
        (Subset(Subset(whole, range(100)), range(8)), range(2, 8)),
        (dt.Mix([other, part]), range(2, 8)),
        (Subset(dt.Mix([other, whole]), range(200, 208)), range(2, 8)),
        (dt.Mix([other, lacking(tmp_path / "strict", 8, [0, 1])], on_error="replace"), range(2, 8)),
    ]
    for data, allowed in cases:
        loader = dt.DataLoader(data, 8, True, seed=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            substitutes = labels(batch[~info.valid] for _ in range(8) for batch, info in loader.with_info())
        assert len(substitutes) == 16
        assert set(substitutes) <= set(allowed)
