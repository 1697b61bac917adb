"""A Subset whose indices are reordered in place between epochs."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import dali_torch as dt
from tests.sources import labels, numbers, pictures


def swap_ends(indices):
    indices[0], indices[-1] = int(indices[-1]), int(indices[0])


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: Subset(part, range(4)), lambda part: dt.Mix([part])])
@pytest.mark.parametrize("options", [{}, {"persistent_workers": False}, {"sampler": range(4)}], ids=str)
def test_the_next_epoch_has_the_new_order(tmp_path, container, wrap, options):
    part = Subset(numbers(tmp_path, 9), container([1, 2, 3, 4]))
    with dt.DataLoader(wrap(part), 2, num_workers=1, **options) as loader:
        assert labels(loader) == [1, 2, 3, 4]
        swap_ends(part.indices)
        assert labels(loader) == [4, 2, 3, 1]


def test_worker_processes_are_replaced_only_after_a_change(tmp_path):
    part = Subset(pictures(tmp_path, 9), [1, 2, 3, 4])
    with dt.DataLoader(part, 2, num_workers=2) as loader:
        assert labels(loader) == [1, 2, 3, 4]
        workers = set(multiprocessing.active_children())
        assert labels(loader) == [1, 2, 3, 4] and set(multiprocessing.active_children()) == workers
        part.indices.reverse()
        assert labels(loader) == [4, 3, 2, 1] and set(multiprocessing.active_children()) != workers


def test_state_and_indexing_follow_the_new_order(tmp_path):
    part = Subset(numbers(tmp_path, 9), [1, 2, 3, 4])
    mix = dt.Mix([part])
    loader = dt.DataLoader(mix, 2, num_workers=0)
    state = loader.state_dict()
    assert mix[0] == 1
    part.indices.reverse()
    assert mix[0] == 4
    with pytest.raises(dt.DataError, match="other data"):
        loader.load_state_dict(state)
