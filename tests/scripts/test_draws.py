"""Random draws in the user's own code never repeat, and those of the training loop are left alone."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info
from torchvision import transforms as T
from torchvision.transforms import v2

import dali_torch as dt
from tests.scripts.data import AUGMENT, SIZE, cifar, folder, labels

WORKER = {}


def seed_from_torch(worker):
    WORKER["generator"] = np.random.default_rng(torch.initial_seed() % 2**32)


def seed_from_info(worker):
    WORKER["generator"] = np.random.default_rng(get_worker_info().seed)


def workers_draw(label):
    return WORKER["generator"].random()


def tag_dataset(worker):
    get_worker_info().dataset.tag = worker


def set_target_transform(worker):
    get_worker_info().dataset.target_transform = Constant(9)


def fail(worker):
    raise ValueError("worker_init_fn was called")


def unchanged(picture):
    return picture


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, label):
        return self.value


class Tagged(dt.ImageFolder):
    tag = -1

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.tag


class OwnGenerators:
    """Makes its generators once, from the system's entropy, as albumentations' Compose does."""

    def __init__(self):
        self.random_generator, self.py_random = np.random.default_rng(), random.Random()

    def __call__(self, picture):
        return torch.tensor([self.random_generator.random(), self.py_random.random()], dtype=torch.float64)


@pytest.mark.parametrize("batches", [2, None], ids=["with a break", "whole epochs"])
@pytest.mark.parametrize("seed_worker", [seed_from_torch, seed_from_info])
def test_a_generator_that_worker_init_fn_seeds(root, seed_worker, batches):
    loader = dt.DataLoader(folder(root, target_transform=workers_draw), 10, num_workers=2, worker_init_fn=seed_worker)
    draws = [draw for _ in range(2) for draw in labels(islice(loader, batches))]
    assert len(set(draws)) == len(draws) == (40 if batches else 80)


def test_worker_init_fn_sets_an_attribute_of_a_subclass(root):
    loader = dt.DataLoader(Tagged(root / "folder", AUGMENT), 4, num_workers=2, worker_init_fn=tag_dataset)
    tags = labels(loader)
    assert len(tags) == SIZE
    assert set(tags) <= {0, 1}


@pytest.mark.parametrize("dataset", [folder, cifar])
def test_worker_init_fn_sets_a_transform(root, dataset):
    assert labels(dt.DataLoader(dataset(root), 8, num_workers=2, worker_init_fn=set_target_transform)) == [9] * SIZE


def test_worker_init_fn_is_called_for_data_that_needs_no_processes(root):
    with pytest.raises(Exception, match="worker_init_fn was called"):
        list(dt.DataLoader(cifar(root), 8, num_workers=1, worker_init_fn=fail))


def test_a_transform_with_generators_of_its_own(root):
    def run(workers):
        loader = dt.DataLoader(folder(root, T.Compose([OwnGenerators()])), 8, num_workers=workers, seed=1)
        return torch.cat([draws for _ in range(2) for draws, _ in loader]).flatten().tolist()

    draws = run(workers=2)
    assert len(set(draws)) == 4 * SIZE
    assert run(workers=2) == run(workers=0) == draws


def global_draws():
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()


LOADERS = {
    "known transforms": lambda root, **options: dt.DataLoader(folder(root), 8, num_workers=0, **options),
    "own transform": lambda root, **options: dt.DataLoader(
        folder(root, T.Compose([unchanged, AUGMENT])), 8, num_workers=0, **options
    ),
    "own transform in workers": lambda root, **options: dt.DataLoader(
        folder(root, T.Compose([unchanged, AUGMENT])), 8, num_workers=1, **options
    ),
    "batch_transform": lambda root, **options: dt.DataLoader(
        folder(root, T.ToTensor()), 8, num_workers=0, batch_transform=v2.MixUp(num_classes=4), **options
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_training_threads_draws_never_repeat_while_the_loader_runs_in_another(root, kind):
    loader = LOADERS[kind](root)
    epochs, draws = 2 if loader.num_workers else 20, []
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: sum(1 for _ in range(epochs) for _ in loader))
        while not loading.done():
            draws += global_draws()
            time.sleep(0.0001)  # Lets the loader's thread go on, so that the two interleave finely.
    assert loading.result() == 5 * epochs
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_seeded_loader_leaves_the_global_generators_as_they_were(root, kind):
    def draws_between(steps):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        return [global_draws() for _ in steps]

    assert draws_between(LOADERS[kind](root, seed=1)) == draws_between(range(5))
