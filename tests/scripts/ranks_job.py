"""One rank of the job that test_two_ranks.py launches."""

import hashlib
import os
from datetime import timedelta
from itertools import islice
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import Subset, random_split

import dali_torch as dt
from tests.scripts.data import AUGMENT, SIZE, WithIndex, folder, numbers, records
from tests.scripts.launch import run_scenarios

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def make(dataset, shuffle=True, **options):
    return dt.DataLoader(dataset, 5, shuffle, num_workers=0, **options)


def steps(batches):
    return [numbers([batch]) for batch in batches]


def digests(batches):
    return [hashlib.sha256(batch[0].numpy().tobytes()).hexdigest()[:16] for batch in batches]


def error_of(loader):
    """The message of the RuntimeError that a pass raises, if it does."""
    with mock.patch.dict(os.environ, DALI_TORCH_RANK_WAIT="1"):
        try:
            list(loader)
        except RuntimeError as error:
            return str(error)
    return None


@scenario
def rank_0_takes_two_batches(root):
    loader = make(records(root))
    if dist.get_rank() == 0:
        list(islice(loader, 2))
    return [steps(loader) for _ in range(3)]


@scenario
def rank_0_takes_a_whole_pass(root):
    loader = make(records(root), seed=1)
    list(loader)
    if dist.get_rank() == 0:
        list(loader)
    return [steps(loader) for _ in range(3)]


@scenario
def rank_1_breaks_at_step_0(root):
    loader = make(records(root), seed=2)
    for _ in loader:
        if dist.get_rank() == 1:
            break
    return [steps(loader) for _ in range(3)]


@scenario
def set_epoch_on_the_dataset(root):
    loader, epochs = make(records(root), seed=3), []
    if dist.get_rank() == 0:
        list(islice(loader, 2))
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        epochs.append(steps(loader))
    return epochs


@scenario
def twenty_peeks(root):
    loader = make(folder(root))
    return digests(next(iter(loader)) for _ in range(20))


@scenario
def zip_with_itself(root):
    loader = make(folder(root))
    return digests(batch for pair in zip(loader, loader, strict=True) for batch in pair)


@scenario
def nested_passes(root):
    loader = make(folder(root))
    return digests(batch for outer in loader for batch in (outer, *loader))


@scenario
def manual_seeds(root):
    def run(seed):
        torch.manual_seed(seed)
        return digests(make(folder(root)))

    return [run(1), run(2), run(1)]


@scenario
def a_new_loader_each_epoch(root):
    dataset = folder(root)
    return digests(batch for _ in range(3) for batch in make(dataset))


@scenario
def zip_of_two_loaders(root):
    dataset = folder(root)
    return digests(batch for pair in zip(make(dataset), make(dataset), strict=True) for batch in pair)


@scenario
def subset_of_a_subclass(root):
    loader = make(Subset(WithIndex(root / "folder", AUGMENT), range(SIZE)))
    return [steps(loader) for _ in range(2)]


@scenario
def sum_of_subsets(root):
    dataset = folder(root)
    loader = make(Subset(dataset, range(15)) + Subset(dataset, range(15, SIZE)))
    return [steps(loader) for _ in range(2)]


@scenario
def resuming_from_rank_1s_state(root):
    """The ranks have unequal torch seeds and counts of passes, which only they know."""
    torch.manual_seed(dist.get_rank())
    loader = make(folder(root))
    if dist.get_rank() == 0:
        list(islice(loader, 2))
    training = iter(loader)
    next(training)
    dist.barrier()
    state = [loader.state_dict()]
    dist.broadcast_object_list(state, src=1)
    uninterrupted = digests(training)
    resumed = make(folder(root))
    resumed.load_state_dict(state[0])
    return [digests(resumed), uninterrupted]


@scenario
def only_rank_0_validates(root):
    return error_of(make(Subset(folder(root), range(30)), shuffle=False)) if dist.get_rank() == 0 else None


@scenario
def only_rank_0_validates_with_torchs_loader(root):
    loader = torch.utils.data.DataLoader(records(root, seed=77), 5)
    return error_of(loader) if dist.get_rank() == 0 else None


@scenario
def only_rank_0_validates_with_the_fix(root):
    loader = make(Subset(folder(root), range(30)), shuffle=False, world_size=1)
    return numbers(loader) if dist.get_rank() == 0 else None


@scenario
def each_rank_passes_its_own_files(root):
    return error_of(make(records(root, f"half{dist.get_rank()}")))


@scenario
def random_split_under_a_seed_for_each_rank(root):
    torch.manual_seed(dist.get_rank())
    return error_of(make(random_split(folder(root), [32, 8])[0]))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    run_scenarios(SCENARIOS, before_each=dist.barrier)
    dist.barrier()
    dist.destroy_process_group()
