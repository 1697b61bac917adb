"""Each sample once, equal steps, and output that depends on data, seed, epoch and position alone."""

import random

import numpy as np
import pytest
import torch
from torchvision import transforms as T

import dali_torch as dt
from tests.sources import AUGMENT, assert_same, labels, numbers, pictures


@pytest.mark.parametrize(
    ("size", "world", "batch", "workers"), [(5, 2, 2, 0), (10, 4, 2, 1), (26, 4, 6, 2), (41, 2, 4, 4)]
)
def test_ranks_take_equal_steps_and_each_sample_once(tmp_path, size, world, batch, workers):
    data = pictures(tmp_path, size)
    loaders = [
        dt.DataLoader(data, batch, True, num_workers=workers, rank=rank, world_size=world) for rank in range(world)
    ]
    epochs = [list(loader) for loader in loaders]
    assert len({*map(len, epochs), *map(len, loaders)}) == 1
    assert all(0 < len(step[1]) <= batch for epoch in epochs for step in epoch)
    assert sorted(labels(step for epoch in epochs for step in epoch)) == list(range(size))
    assert loaders[0].epoch_size() == size


@pytest.mark.parametrize(("size", "batch", "steps"), [(100, 32, 3), (46, 8, 5), (3, 8, 0)])
def test_drop_last(tmp_path, size, batch, steps):
    data = numbers(tmp_path, size)
    for workers in (0, 1, 3):
        loader = dt.DataLoader(data, batch, drop_last=True, num_workers=workers)
        assert len(loader) == steps
        assert labels(loader) == list(range(steps * batch))


def test_padding_is_marked(tmp_path):
    data = numbers(tmp_path, 5)
    steps = [
        s for rank in range(4) for s in dt.DataLoader(data, 3, last_batch="pad", rank=rank, world_size=4).with_info()
    ]
    assert all(len(batch) == 3 and batch.equal(info.ids) for batch, info in steps)
    assert sorted(labels(batch[info.valid] for batch, info in steps)) == list(range(5))


def test_sorted_classes_are_mixed_in_every_batch(tmp_path):
    batches = list(dt.DataLoader(numbers(tmp_path, 20_000), 256, True, seed=0))
    assert min(len((batch // 1000).unique()) for batch in batches[:-1]) >= 19
    assert sorted(labels(batches)) == list(range(20_000))


@pytest.mark.parametrize("persistent", [None, True, False])
def test_epochs_advance_and_can_be_chosen(tmp_path, persistent):
    loader = dt.DataLoader(pictures(tmp_path, 20), 6, True, num_workers=2, persistent_workers=persistent)
    epochs = [list(loader) for _ in range(3)]
    assert len({tuple(labels(epoch)) for epoch in epochs}) == 3
    for number in (1, 1, 0):
        loader.set_epoch(number)
        assert_same(list(loader), epochs[number])
    assert_same(list(loader), epochs[1])


def test_an_unset_seed_follows_torch_in_one_process_and_is_common_to_ranks(tmp_path):
    data = numbers(tmp_path, 50)

    def order(seed, **options):
        torch.manual_seed(seed)
        return labels(dt.DataLoader(data, 8, True, **options))

    assert order(1) == order(1) != order(2)
    assert order(1, rank=0, world_size=2) == order(2, rank=0, world_size=2)


def test_the_rank_is_read_when_it_is_needed(tmp_path, monkeypatch):
    loader = dt.DataLoader(numbers(tmp_path, 6), 2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(loader), labels(loader)) == (2, [1, 3, 5])


def test_a_peek_on_one_rank_leaves_the_ranks_in_step(tmp_path):
    data = numbers(tmp_path, 40)
    first, second = (dt.DataLoader(data, 4, True, rank=rank, world_size=2) for rank in range(2))
    for _ in range(2):
        next(iter(first))
        assert sorted(labels(first) + labels(second)) == list(range(40))


def test_two_iterators_of_one_loader_do_not_disturb_each_other(tmp_path):
    data = pictures(tmp_path, 20)
    loader, alone = (dt.DataLoader(data, 4, True, seed=1, num_workers=workers) for workers in (2, 0))
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert_same([list(first), list(second)], [list(alone), list(alone)])


def noisy(picture):
    return picture + torch.rand(()) + np.random.rand() + random.random()


def test_output_is_the_same_for_any_workers_start_method_and_cache(tmp_path, monkeypatch):
    data = pictures(tmp_path, 45, transform=T.Compose([AUGMENT, noisy]))

    def run(**options):
        with dt.DataLoader(data, 20, True, seed=3, **options) as loader:
            return [list(loader), list(loader)]

    expected = run(num_workers=0)
    for options in ({"num_workers": 1}, {"num_workers": 3, "prefetch_factor": 1}, {}):
        assert_same(run(**options), expected)
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path / "cold"))
    assert_same(run(num_workers=2), expected)
    for method in ("spawn", "forkserver"):
        assert_same(run(num_workers=1, multiprocessing_context=method), expected)


def test_augmentation_follows_the_position_and_not_the_batch(tmp_path):
    data = pictures(tmp_path, 20)
    whole = next(iter(dt.DataLoader(data, 20, True, seed=0, num_workers=0)))[0]
    odd = dt.DataLoader(data, 3, True, seed=0, num_workers=0, rank=1, world_size=2)
    assert_same(torch.cat([images for images, _ in odd]), whole[1::2])
