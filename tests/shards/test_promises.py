"""Both datasets with the loader's other features, local and remote. TFRecords of the same pictures are the oracle."""

import gzip
import pickle
from collections import Counter

import pytest
import torch
from torch.utils.data import Subset
from torchvision.transforms import v2

import dali_torch as dt
from tests import clouds
from tests.shards.data import opened, write
from tests.sources import AUGMENT, assert_same, image_folder, labels, open_pictures, picture_files, pictures

pytest.importorskip("pyarrow")
SIZE = 31
ALL = list(range(SIZE))


@pytest.fixture(params=["tar", "parquet"])
def kind(request, monkeypatch):
    monkeypatch.setattr("dali_torch.sources.parquet.table.BLOCK_BYTES", 1)  # So that each row group is a run.
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    return tmp_path / write(kind, tmp_path, SIZE)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_tfrecords(path, tmp_path, workers):
    ours, oracle = (
        dt.DataLoader(each, 4, seed=1, num_workers=workers) for each in (opened(path), pictures(tmp_path, SIZE))
    )
    assert len(ours) == len(oracle) == 8
    assert_same(list(ours), list(oracle))


def test_local_tars_are_shuffled_as_tfrecords_are_gzipped_or_not(tmp_path):
    path = tmp_path / write("tar", tmp_path, SIZE)
    oracle = list(dt.DataLoader(pictures(tmp_path, SIZE), 4, True, seed=1, num_workers=0))
    assert_same(list(dt.DataLoader(opened(path), 4, True, seed=1, num_workers=0)), oracle)
    (tmp_path / "part-1.tar").write_bytes(gzip.compress((tmp_path / "part-1.tar").read_bytes()))
    assert_same(list(dt.DataLoader(opened(path), 4, True, seed=1, num_workers=0)), oracle)


def test_spawned_workers_and_a_pickled_copy(path):
    dataset = opened(path)
    expected = list(dt.DataLoader(dataset, 8, True, seed=3, num_workers=0))
    copy = pickle.loads(pickle.dumps(dataset))
    if str(path).endswith("parquet"):  # Its fetches carry the most to other processes.
        assert_same(
            list(dt.DataLoader(copy, 8, True, seed=3, num_workers=1, multiprocessing_context="spawn")), expected
        )
    assert_same(list(dt.DataLoader(copy, 8, True, seed=3, num_workers=0)), expected)


@pytest.mark.parametrize("megabytes", ["0.05", "100"])
def test_each_sample_once_with_equal_steps_resumed_on_another_world_size(path, monkeypatch, megabytes):
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", megabytes)

    def ranks(count, state=None):
        made = [dt.DataLoader(opened(path), 2, True, rank=r, world_size=count, num_workers=0) for r in range(count)]
        for loader in made if state else ():
            loader.load_state_dict(state)
        return made

    first = ranks(3)
    steps = [[next(batches), next(batches)] for batches in list(map(iter, first))]
    rest = [list(loader) for loader in ranks(2, first[1].state_dict())]
    assert len(rest[0]) == len(rest[1])
    seen = [label for batches in steps + rest for label in labels(batches)]
    assert sorted(seen) == ALL != seen


def test_a_state_is_refused_by_other_data(kind, path, tmp_path):
    state = dt.DataLoader(opened(path), 2).state_dict()
    (tmp_path / "other").mkdir()
    other = opened(tmp_path / "other" / write(kind, tmp_path / "other", SIZE, bad=[0]))
    with pytest.raises(dt.DataError, match="other data"):
        dt.DataLoader(other, 2).load_state_dict(state)


def test_indexing_wrappers_and_torchs_loader(path, tmp_path):
    dataset, oracle = opened(path, v2.ToImage()), open_pictures(picture_files(tmp_path, SIZE), v2.ToImage())
    for index in (9, 0, -1, 8):
        assert_same(dataset[index], oracle[index])

    def epoch(data):
        return labels(dt.DataLoader(data, 4, True, num_workers=0))

    assert sorted(epoch(Subset(dataset, [30, 2, 9, 2]))) == [2, 2, 9, 30]
    assert Counter(epoch(dt.Mix([dataset, oracle, dataset]))) == dict.fromkeys(ALL, 3)
    assert set(epoch(dt.Weighted(dataset, [n in (3, 20) for n in ALL]))) == {3, 20}
    shuffled = opened(path, shuffle=True)
    assert sorted(labels(torch.utils.data.DataLoader(shuffled, 4, num_workers=2))) == ALL


def test_a_bad_picture_is_named_or_replaced(kind, tmp_path):
    path = tmp_path / write(kind, tmp_path, SIZE, bad=[12])
    with pytest.raises(dt.DataError, match=rf"part-1\.{kind}, record 5: "):
        list(dt.DataLoader(opened(path), 4, num_workers=0))
    with pytest.warns(UserWarning, match="record 5"):
        seen = labels(dt.DataLoader(opened(path, on_error="replace"), 4, num_workers=0))
    assert len(seen) == SIZE and set(seen) == set(ALL) - {12}


def test_a_changed_file_is_an_error(kind, path, tmp_path):
    dataset = opened(path)
    write(kind, tmp_path, SIZE + 9)
    with pytest.raises(dt.DataError, match="replaced, changed or deleted"):
        list(dt.DataLoader(dataset, 4, num_workers=0))


def test_the_device_decoder_gets_the_same_work(path, tmp_path):
    ours, oracle = (
        dt.DataLoader(each, 4, device="meta", decode="device") for each in (opened(path), pictures(tmp_path, SIZE))
    )
    assert [batch[0].shape for batch in ours] == [batch[0].shape for batch in oracle]


@pytest.mark.parametrize("scheme", clouds.SCHEMES)
def test_from_each_store_with_faults_and_a_cache(kind, scheme, cloud, tmp_path):
    pattern = write(kind, cloud.folder, SIZE)
    expected = list(dt.DataLoader(opened(cloud.folder / pattern), 4, seed=1, num_workers=0))
    dataset = opened(cloud.uri(scheme, pattern), cache_dir=tmp_path / "blocks")
    cloud.faults += [503, "short"]
    with dt.DataLoader(dataset, 4, seed=1, num_workers=1) as loader:
        assert_same(list(loader), expected)
        sent = cloud.sent
        assert labels(loader) == ALL and cloud.sent == sent and not cloud.faults


@pytest.mark.s3
def test_from_s3(kind, bucket, tmp_path):
    (tmp_path / "data").mkdir()
    pattern = write(kind, tmp_path / "data", SIZE)
    assert sorted(labels(dt.DataLoader(opened(bucket.upload(tmp_path / "data") + pattern), 4, True))) == ALL


def test_tfrecords_and_folders_come_from_the_new_stores_too(cloud):
    picture_files(cloud.folder, SIZE)
    assert labels(dt.DataLoader(open_pictures(cloud.uri("gs", "pictures-0")), 4, num_workers=0)) == ALL
    links = [cloud.uri("http", f"pictures-0/{name}?download=true") for name in "ab"]
    assert labels(dt.DataLoader(open_pictures(links), 4, num_workers=0)) == ALL
    image_folder(cloud.folder, 3)
    assert labels(dt.DataLoader(dt.ImageFolder(cloud.uri("hf", "folder"), AUGMENT), 2, num_workers=0)) == [0, 1, 2]
