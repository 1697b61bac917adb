"""Other people's datasets, and torch's arguments, against torch's own loader."""

import random
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.utils import data as td

import dali_torch as dt
from tests.numbered import ids, numbered, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = namedtuple("Pair", "left right")


class Noisy(td.Dataset):
    offset = 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"id": index + self.offset, "noise": Pair(torch.rand(2), random.random())}


class Stream(td.IterableDataset):
    def __iter__(self):
        return (torch.rand(1) + number for number in range(7))


def shift(worker):
    td.get_worker_info().dataset.offset = 100 * (worker + 1)


def reverse(samples):
    return td.default_collate(samples[::-1])


def epochs(make, dataset, options, **extras):
    torch.manual_seed(3)
    random.seed(3)
    loader = make(dataset, **options(), **extras)
    return [list(loader), list(loader), torch.rand(1)]


CASES = {
    "defaults": lambda: {},
    "shuffle": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "sampler": lambda: {"batch_size": 2, "sampler": td.WeightedRandomSampler(range(11), 7)},
    "batch_sampler": lambda: {"batch_sampler": [[3, 1], [4], [1, 5, 9]], "collate_fn": reverse},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(8)},
    "workers": lambda: {"batch_size": 2, "num_workers": 2, "worker_init_fn": shift, "timeout": 60},
    "persistent": lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True, "prefetch_factor": 1},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("extras", [{}, {"device": "cpu", "batch_transform": dict}])
def test_same_batches_as_torch(case, extras):
    ours, theirs = epochs(dt.DataLoader, Noisy(), CASES[case], **extras), epochs(td.DataLoader, Noisy(), CASES[case])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_dataset(workers):
    def options():
        return {"batch_size": 2, "num_workers": workers}

    torch.testing.assert_close(epochs(dt.DataLoader, Stream(), options), epochs(td.DataLoader, Stream(), options))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    def options():
        return {"batch_size": 3, "shuffle": True, "num_workers": 1, "persistent_workers": True}

    ours = epochs(dt.DataLoader, list(range(9)), options, multiprocessing_context=method)
    torch.testing.assert_close(ours, epochs(td.DataLoader, list(range(9)), options))


def test_timeout():
    release = torch.multiprocessing.Event()
    loader = dt.DataLoader(range(3), num_workers=1, timeout=0.1, collate_fn=lambda _: release.wait(), device="meta")
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    release.set()


@pytest.fixture
def ours(tmp_path):
    return numbered(write_numbered(tmp_path / "data.tfrecord", 11))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"sampler": [0], "shuffle": True},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"num_workers": -1},
        {"timeout": -1},
        {"num_workers": 0, "prefetch_factor": 2},
        {"num_workers": 0, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
    ],
    ids=str,
)
def test_refuses_what_torch_refuses(ours, options):
    for make, dataset in [(td.DataLoader, Noisy()), (dt.DataLoader, Noisy()), (dt.DataLoader, ours)]:
        with pytest.raises(ValueError):
            make(dataset, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": td.BatchSampler(range(11), 4, drop_last=True)},
        {"batch_sampler": [[3, 1], [4], [1, 5, 9]], "collate_fn": reverse},
        {"sampler": [5, 4, 3, 2, 1], "batch_size": 2, "drop_last": True},
        {"sampler": [5, 4], "batch_size": None},
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True, "in_order": False},
    ],
)
def test_torch_arguments_over_our_datasets(ours, options):
    loader = dt.DataLoader(ours, **options)
    oracle = td.DataLoader([{"id": torch.tensor(number)} for number in range(11)], **options)
    assert (ids(loader), len(loader)) == (ids(oracle), len(oracle))


@dataclass(frozen=True)
class Box:
    pictures: torch.Tensor
    notes: list


def test_nested_batches_reach_the_device():
    def collate(samples):
        return {"box": Box(torch.zeros(len(samples), 3, 2, 2), ["a", Pair(torch.ones(1), None)]), "ids": samples}

    def transform(batch):
        return {**batch, "seen on": batch["box"].pictures.device.type}

    options = {"device": "meta", "batch_transform": transform, "memory_format": torch.channels_last}
    batches = list(dt.DataLoader(range(5), 2, collate_fn=collate, **options))
    assert [(batch["ids"], batch["seen on"]) for batch in batches] == [
        ([0, 1], "meta"),
        ([2, 3], "meta"),
        ([4], "meta"),
    ]
    box = batches[0]["box"]
    assert box.notes[1].left.is_meta and box.pictures.is_contiguous(memory_format=torch.channels_last)


def test_an_error_comes_in_its_turn():
    batches = iter(dt.DataLoader([1, 0, 2], collate_fn=lambda samples: 2 // samples[0], device="meta"))
    assert next(batches) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]
