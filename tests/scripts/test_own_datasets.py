"""Datasets as people write them for torch's loader without workers, and wrappers that they change as they train."""

import numpy as np
import pytest
import torch
from torch.utils import data as td
from torchvision import transforms as T

import dali_torch as dt
from tests.sources import cifar, image_folder, labels, numbers


class OneHandle(td.Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 600

    def __getitem__(self, index):
        self.file.seek(8 * index)
        np.sort(np.arange(3000))  # Time for another worker to seek.
        return index, int.from_bytes(self.file.read(8), "little")


def test_workers_do_not_share_the_position_of_an_open_file(tmp_path):
    np.arange(600, dtype="<i8").tofile(tmp_path / "data")
    with open(tmp_path / "data", "rb", buffering=0) as file:
        loader = dt.DataLoader(
            dt.from_dataset(OneHandle(file)), 50, True, num_workers=3, multiprocessing_context="fork"
        )
        assert all(indexes.equal(values) for indexes, values in loader)
        assert file.tell() == 0


class Batched(list):
    def __getitems__(self, indexes):
        return [10 * self[index] for index in indexes]


def test_getitems_is_asked_as_by_torch():
    assert labels(dt.DataLoader(dt.from_dataset(Batched(range(4))), 3)) == labels(td.DataLoader(Batched(range(4)), 3))


class Sliced(dt.ImageFolder):
    def __init__(self, root, rank, world_size):
        self.seed = 7
        super().__init__(root, T.ToTensor())
        self.rank, self.world_size, self.samples = rank, world_size, self.samples[rank::world_size]


def test_a_subclass_keeps_attributes_that_are_named_like_our_settings(tmp_path):
    data = Sliced(image_folder(tmp_path, 8).root, 1, 2)
    assert (labels(dt.DataLoader(data, 3)), data.seed) == ([1, 3, 5, 7], 7)


def test_an_evaluation_on_the_training_loader_is_no_epoch(tmp_path):
    def run(loader, epochs):
        for epoch in epochs:
            loader.set_epoch(epoch)
            yield [images.tolist() for _ in range(2) for images, _ in loader], loader.state_dict()

    data = cifar(tmp_path, 6, T.Compose([T.RandomCrop(2), T.PILToTensor()]))
    whole = list(run(dt.DataLoader(data, 3, True, seed=0), range(3)))
    assert [state["epoch"] for _, state in whole] == [1, 2, 3]
    assert len({repr(batch) for batches, _ in whole for batch in batches}) == 12
    resumed = dt.DataLoader(data, 3, True)
    resumed.load_state_dict(whole[0][1])
    assert [batches for batches, _ in run(resumed, (1, 2))] == [batches for batches, _ in whole[1:]]


def test_the_weights_of_a_mix_may_change(tmp_path):
    mix = dt.Mix([numbers(tmp_path, 20), numbers(tmp_path, 20, 100)], weights := [1, 1], 10)
    loader = dt.DataLoader(mix, 5)
    assert sum(label < 100 for label in labels(loader)) == 5
    weights[0], mix.epoch_size = 4, 20
    assert (len(loader), sum(label < 100 for label in labels(loader))) == (4, 16)


def test_a_transform_is_assigned_through_weighted_or_refused(tmp_path):
    data = cifar(tmp_path, 6)
    loader = dt.DataLoader(dt.Weighted(data, "balanced"), 6)
    loader.dataset.transform = T.Compose([T.CenterCrop(4), T.ToTensor()])
    assert (next(iter(loader))[0].shape, loader.dataset.classes) == ((6, 3, 4, 4), data.classes)
    for wrapper in (data + data, dt.Weighted(td.Subset(data, [0]), [1])):
        with pytest.raises(AttributeError, match="Assign that of"):
            wrapper.transform = None


def test_samples_that_change_with_the_epoch_are_never_frozen(tmp_path):
    inner = dt.Mix([numbers(tmp_path, 30), numbers(tmp_path, 3, 100)], [1, 1], 10)
    for wrap in (lambda: td.Subset(inner, range(5)), lambda: dt.Weighted(inner, [1] * 10)):
        with pytest.raises(ValueError, match="other samples in each epoch"):
            list(dt.DataLoader(wrap()))
    loader = dt.DataLoader(dt.Mix([inner, numbers(tmp_path, 3, 200)], [3, 1], 12), 4, True, seed=0)
    assert {label for _ in range(60) for label in labels(loader)} >= set(range(30))


def test_a_new_loader_for_each_epoch_draws_anew_on_several_ranks(tmp_path):
    data = dt.Weighted(numbers(tmp_path, 100), np.ones(100))
    assert len({tuple(labels(dt.DataLoader(data, 10, rank=0, world_size=2))) for _ in range(3)}) == 3


def test_labels_of_two_types_and_indices_in_a_column(tmp_path):
    first, second = cifar(tmp_path, 2), cifar(tmp_path, 2)
    second.targets = [0.5, 1.5]
    data = td.Subset(first + second, torch.tensor([True, False, True, True]).nonzero())
    assert labels(dt.DataLoader(data, 3)) == [0, 0.5, 1.5]
    with pytest.raises(TypeError, match="batch_sampler="):
        list(dt.DataLoader(first, None, sampler=td.BatchSampler(range(2), 2, False)))
