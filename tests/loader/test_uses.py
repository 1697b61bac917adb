"""Our datasets in the ways that people use datasets."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)
from torchvision.transforms import v2

import dali_torch as dt
from tests.records import example, write_records
from tests.sources import assert_same, cifar, jpeg, labels, numbers, open_pictures, pictures


def test_indexing(tmp_path):
    data = numbers(tmp_path, 10, rank=1, world_size=2)
    assert (len(data), data[3], data[-1], data[np.int64(0)]) == (10, 3, 9, 0)
    for index in (10, -11):
        with pytest.raises(IndexError):
            data[index]


def test_splits_and_nested_subsets(tmp_path):
    parts = random_split(numbers(tmp_path, 30), [20, 10], torch.Generator().manual_seed(0))
    for part in parts:
        assert labels(dt.DataLoader(part, 4)) == list(part.indices)
        ranks = [dt.DataLoader(part, 4, True, rank=rank, world_size=2) for rank in range(2)]
        assert sorted(labels(ranks[0]) + labels(ranks[1])) == sorted(part.indices)
    inner = Subset(parts[0], torch.tensor([5, 5, -1]))
    assert labels(dt.DataLoader(inner, 2)) == [parts[0].indices[index] for index in (5, 5, -1)]
    assert labels(dt.DataLoader(parts[0], 2, sampler=[3, 1])) == [parts[0].indices[index] for index in (3, 1)]


def test_a_subsets_indices_may_change_between_epochs(tmp_path):
    part = Subset(numbers(tmp_path, 30), [1, 2, 3])
    loader = dt.DataLoader(part, 2)
    assert labels(loader) == [1, 2, 3]
    part.indices = [7, 8, 9]
    assert labels(loader) == [7, 8, 9]
    part.indices.extend([20, 21])
    assert (len(loader), labels(loader)) == (3, [7, 8, 9, 20, 21])


def test_a_distributed_sampler_decides_order_and_share(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    data = pictures(tmp_path, 21)
    sampler = DistributedSampler(data, 2, 1)
    loader = dt.DataLoader(data, 4, sampler=sampler, num_workers=2)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert (len(loader), labels(loader)) == (3, list(sampler))


def test_a_weighted_sampler_is_followed_and_resumed(tmp_path):
    data = numbers(tmp_path, 4)
    first, second = (dt.DataLoader(data, 50, sampler=WeightedRandomSampler([0, 1, 0, 3], 2000)) for _ in range(2))
    batches = iter(first)
    seen = labels([next(batches)])
    second.load_state_dict(first.state_dict())
    rest = labels(batches)
    assert labels(second) == rest
    assert np.allclose(np.bincount(seen + rest) / 2000, [0, 0.25, 0, 0.75], atol=0.04)
    assert labels(first) != seen + rest


def test_a_batch_sampler_and_no_batching(tmp_path):
    data, steps = numbers(tmp_path, 9), [[8], [0, 3, 3], [1, 2]]
    assert [batch.tolist() for batch in dt.DataLoader(data, batch_sampler=steps)] == steps
    assert [sample.tolist() for sample in dt.DataLoader(data, None)] == list(range(9))


class Fields(OrderedDict):
    pass


@pytest.mark.parametrize("workers", [0, 2])
def test_collate_fn_gets_samples_and_its_result_arrives_as_it_is(tmp_path, workers):
    def collate(samples):
        images, ids = default_collate(samples)
        batch = Fields(ids=ids, large=images.repeat(1, 1, 8, 8), size=images.shape, lone=torch.ones(1, 5)[:, 0])
        batch.note = "kept"
        return batch

    data = pictures(tmp_path, 10)
    plain = list(dt.DataLoader(data, 4, seed=0, num_workers=0))
    collated = list(dt.DataLoader(data, 4, seed=0, num_workers=workers, collate_fn=collate))
    for batch, (images, ids) in zip(collated, plain, strict=True):
        assert (type(batch), batch.note, type(batch["size"])) == (Fields, "kept", torch.Size)
        assert_same([batch["ids"], batch["large"], batch["lone"]], [ids, images.repeat(1, 1, 8, 8), torch.ones(1)])


@pytest.mark.parametrize("workers", [0, 2])
def test_unequal_pictures_need_a_resize_or_a_collate_fn(tmp_path, workers):
    sizes = [(16, 16)] * 8 + [(16, 24)] * 8
    path = write_records(tmp_path / "a", [example(id=0, image=jpeg(0, size)) for size in sizes])
    data = open_pictures(path, None)
    with pytest.raises(dt.DataError, match=r"record 8: .*resize"):
        list(dt.DataLoader(data, 16, num_workers=workers))
    (batch,) = dt.DataLoader(data, 16, num_workers=workers, collate_fn=list)
    assert [image.shape[1:] for image, _ in batch] == sizes


def test_workers_know_who_they_are(tmp_path):
    def start(number):
        info = get_worker_info()
        assert (info.id, info.num_workers, len(info.dataset)) == (number, 2, 8)
        started.append(info.seed)

    started = []
    data = pictures(tmp_path, 8, transform=lambda _: len(started))
    assert [batch[0].tolist() for batch in dt.DataLoader(data, 4, num_workers=2, worker_init_fn=start)] == [[1] * 4] * 2


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
def test_batch_transform_is_reproducible_and_leaves_the_generators_alone(tmp_path, kind):
    data, mix = cifar(tmp_path, 24), kind(num_classes=100)

    def run(seed, workers):
        torch.manual_seed(seed)
        before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        batches = list(dt.DataLoader(data, 4, True, seed=1, num_workers=workers, batch_transform=mix))
        assert before == (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate())
        return batches

    batches = run(1, 0)
    assert_same(run(2, 2), batches)
    assert all(torch.allclose(targets.sum(1), torch.ones(4)) for _, targets in batches)
    assert len({targets.max().item() for _, targets in batches}) > 2


@pytest.mark.parametrize("make", [cifar, pictures])
def test_memory_format_and_device(tmp_path, make):
    data = make(tmp_path, 20)
    plain = list(dt.DataLoader(data, 9, seed=0, num_workers=0))
    for device in ("meta", None):
        batches = list(dt.DataLoader(data, 9, seed=0, num_workers=2, memory_format=torch.channels_last, device=device))
        assert [images.shape for images, _ in batches] == [images.shape for images, _ in plain]
        assert all(images.is_contiguous(memory_format=torch.channels_last) for images, _ in batches)
        assert {tensor.device.type for batch in batches for tensor in batch} == {device or "cpu"}
    torch.testing.assert_close(batches, plain)
