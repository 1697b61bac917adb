import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision import transforms as T

import dali_torch as dt
from dali_torch.cli import pack
from tests.records import example, write_records
from tests.sources import cifar, jpeg, labels, numbers, pictures


def shares(drawn, size):
    return np.bincount(drawn, minlength=size) / len(drawn)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_draws_follow_the_weights_as_torchs_sampler_does(tmp_path, form):
    weights = [0, 1, 0, 3, 4, 0]
    drawn = labels(dt.DataLoader(dt.Weighted(numbers(tmp_path, 6), form(weights), 20_000), 512, seed=0))
    theirs = list(torch.utils.data.WeightedRandomSampler(weights, 20_000, generator=torch.Generator().manual_seed(0)))
    assert set(drawn) == set(theirs) == {1, 3, 4}
    assert np.allclose(shares(drawn, 6), shares(theirs, 6), atol=0.02)
    assert abs(np.corrcoef(drawn[:-1], drawn[1:])[0, 1]) < 0.03


def test_balanced_classes_of_a_subset_follow_new_labels(tmp_path):
    data = cifar(tmp_path, 60)
    data.targets = [0] * 50 + [1] * 7 + [2] * 3
    loader = dt.DataLoader(dt.Weighted(Subset(data, range(58)), "balanced", 6000), 500, seed=0)
    assert np.allclose(shares(labels(loader), 3), 1 / 3, atol=0.03)
    data.targets[57] = 1
    assert np.allclose(shares(labels(loader), 3), [0.5, 0.5, 0], atol=0.03)


def test_ranks_share_one_epoch_of_draws_and_resume_on_another_number(tmp_path):
    data = dt.Weighted(numbers(tmp_path, 500), np.arange(500), 101, seed=3)
    whole = labels(dt.DataLoader(data, 8))
    ranks = [dt.DataLoader(data, 8, rank=rank, world_size=2) for rank in range(2)]
    seen = labels(batch for step in islice(zip(*ranks, strict=True), 3) for batch in step)
    resumed = [dt.DataLoader(data, 5, rank=rank, world_size=3) for rank in range(3)]
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(ranks[1].state_dict())))
    assert sorted(seen + labels(batch for loader in resumed for batch in loader)) == sorted(whole)
    with pytest.raises(dt.DataError, match="other data"):
        dt.DataLoader(dt.Weighted(numbers(tmp_path, 500, 1), np.ones(500), 101)).load_state_dict(ranks[0].state_dict())


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("in_mix", [False, True])
def test_every_pass_draws_anew(tmp_path, world_size, in_mix):
    data = dt.Weighted(numbers(tmp_path, 40), np.ones(40), 10)
    data = dt.Mix([data, numbers(tmp_path, 2, 100)], [2, 1], 9) if in_mix else data
    loader = dt.DataLoader(data, 2, seed=0, rank=0, world_size=world_size)
    assert {label for _ in range(150) for label in labels(loader)} >= set(range(40))


def test_a_bad_sample_is_replaced_by_another_draw(tmp_path):
    data = dt.Weighted(pictures(tmp_path, 10, bad=[2]), [0, 0, 1, 4, 0, 0, 0, 0, 0, 0], 20, on_error="replace")
    with pytest.warns(UserWarning, match="record 2"):
        assert labels(dt.DataLoader(data, 5, seed=0)) == [3] * 20


@pytest.mark.s3
def test_remote_records_are_fetched_in_long_ranges_and_still_mixed(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr("dali_torch.sources.records.BLOCK_BYTES", 4000)
    path = write_records(tmp_path / "a", [example(id=number, pad=b"x" * 160) for number in range(4000)])
    data = dt.TFRecordDataset(bucket.put("a", path.read_bytes()), features=dt.Int64("id"))
    data.targets = [0] * 3800 + [1] * 200
    requests, read = [], type(data.records.files[0]).read_into
    monkeypatch.setattr(type(data.records.files[0]), "read_into", lambda *given: requests.append(1) or read(*given))
    batches = list(dt.DataLoader(dt.Weighted(data, "balanced"), 200, seed=0, num_workers=0))
    assert all(0.3 < (batch >= 3800).float().mean() < 0.7 for batch in batches)
    assert 0 < len(requests) < 250


@pytest.mark.parametrize("labels_file", ["kept", "missing", "stale"])
def test_packed_records_have_targets_and_classes(tmp_path, labels_file):
    for number in range(9):
        (folder := tmp_path / "in" / "aab"[number % 3]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(jpeg(number, (16 + number, 16)))
    pack.run(str(tmp_path / "in"), str(tmp_path / "out"), "train", 3, 0)
    if labels_file == "missing":
        (tmp_path / "out" / "train-labels.json").unlink()
    elif labels_file == "stale":
        pack.run(str(tmp_path / "in"), str(tmp_path / "other"), "train", 3, 1)
        shutil.copy(tmp_path / "other" / "train-labels.json", tmp_path / "out")
    features = dt.Image("image/encoded", T.CenterCrop(8)), dt.Int64("image/class/label")
    data = dt.TFRecordDataset(sorted((tmp_path / "out").glob("*.tfrecord"))[::-1], features=features)
    assert (data.classes, data.targets) == (["a", "b"], labels(dt.DataLoader(data, 4)))
    assert np.allclose(shares(labels(dt.DataLoader(dt.Weighted(data, "balanced", 600), 60, seed=0)), 2), 0.5, atol=0.07)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "for each sample"),
        ([1, -1, 1], "sample 1"),
        ([1, 1, np.nan], "sample 2"),
        ([0] * 3, "All the weights"),
        ("balanced", "targets"),
        ("even", "'balanced'"),
    ],
)
def test_mistakes_are_named(tmp_path, weights, message):
    with pytest.raises(ValueError, match=message):
        dt.Weighted(numbers(tmp_path, 3), weights)
