"""Our datasets inside other people's code."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset

import dali_torch as dt
from tests.scripts.data import AUGMENT, SIZE, cifar, folder, numbers, records


class Repeated(IterableDataset):
    def __init__(self, dataset, times):
        self.dataset, self.times = dataset, times

    def __iter__(self):
        for _ in range(self.times):
            yield from self.dataset


class Filtered(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (number for number in self.dataset if number % 5)


class FolderWithLen(dt.ImageFolder):
    def __len__(self):
        return super().__len__()


class CifarWithLen(dt.CIFAR100):
    def __len__(self):
        return super().__len__()


@pytest.mark.parametrize("batch_size", [16, 64])
def test_a_wrapper_that_repeats_loses_only_its_own_last_batch(root, batch_size):
    ours = DataLoader(Repeated(records(root), 5), batch_size, drop_last=True)
    assert numbers(ours) == numbers(DataLoader(Repeated(range(SIZE), 5), batch_size, drop_last=True))


def test_a_wrapper_that_filters_loses_only_its_own_last_batch(root):
    ours = DataLoader(Filtered(records(root)), 16, drop_last=True)
    assert numbers(ours) == numbers(DataLoader(Filtered(range(SIZE)), 16, drop_last=True))


@pytest.mark.parametrize("kind", ["folder", "cifar"])
def test_len_of_torchs_loader_over_a_subclass_that_calls_super(root, kind):
    share = {"rank": 0, "world_size": 2}
    dataset = (
        FolderWithLen(root / "folder", AUGMENT, **share)
        if kind == "folder"
        else cifar(root, AUGMENT, CifarWithLen, **share)
    )
    loader = DataLoader(dataset, 5)
    assert len(loader) == len(list(loader)) == 4


def test_torchs_loader_shuffles_samples_and_joins_a_folder(root):
    dataset = folder(root)
    shuffled = numbers(DataLoader(dataset, 8, shuffle=True))
    assert shuffled != sorted(shuffled) == list(range(SIZE))
    sampler = DistributedSampler(dataset, 2, 1)
    assert numbers(DataLoader(dataset, 8, sampler=sampler)) == list(sampler)
    assert numbers(DataLoader(ConcatDataset([dataset, dataset]), 8)) == list(range(SIZE)) * 2


@pytest.mark.parametrize("world_size", [1, 2])
def test_set_epoch_on_the_dataset_is_as_on_the_loader(root, world_size):
    told, other = (
        dt.DataLoader(folder(root), 8, True, num_workers=0, seed=1, rank=0, world_size=world_size) for _ in "ab"
    )
    for epoch in (5, 2, 2):
        told.dataset.set_epoch(epoch)
        other.set_epoch(epoch)
        torch.testing.assert_close(list(told), list(other), rtol=0, atol=0)
        assert told.state_dict()["epoch"] == epoch + 1


@pytest.mark.parametrize(("last_batch", "count"), [("split", SIZE), ("uneven", SIZE), ("drop", 32), ("pad", 48)])
def test_dalis_iterator_keeps_the_loaders_last_batch(root, last_batch, count):
    dataset = dt.TFRecordDataset(root / "all.tfrecord", features={"id": dt.Int64("id")})
    iterator = dt.DALIGenericIterator(dt.DataLoader(dataset, 16, num_workers=0, last_batch=last_batch), ["id"])
    assert numbers(step["id"] for (step,) in iterator) == [number % SIZE for number in range(count)]
