import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from hypothesis import assume, given
from hypothesis import strategies as st

import dali_torch as dt
from dali_torch.integrations.frames import UnknownInternals
from dali_torch.loader.shares import Sampled, WholeBatches
from dali_torch.order.sampling import LAST_BATCH, Deal, Epoch
from dali_torch.order.schedule import RankSchedule
from tests.numbered import flat, ids, numbered


def prepared(records, sampled=False, **configuration):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    order = {"sampler": torch.utils.data.RandomSampler(range(40))} if sampled else {"shuffle": True}
    return accelerator, accelerator.prepare(dt.DataLoader(numbered(records), 8, **order))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("inside_the_loop", [False, True])
def test_a_default_accelerator_goes_on_with_the_next_epoch(records, inside_the_loop, sampled):
    accelerator, loader = prepared(records, sampled)
    for step, _ in enumerate(loader):
        if inside_the_loop and step == len(loader) - 1:
            accelerator.save_state("state")
    if not inside_the_loop:
        accelerator.save_state("state")
    later = [ids(loader), ids(loader)]
    accelerator, loader = prepared(records, sampled)
    accelerator.load_state("state")
    assert [ids(loader), ids(loader)] == later


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("how", ["skip_first_batches", "by hand", "stateful and skip_first_batches"])
def test_a_script_may_skip_the_steps_that_it_has_taken(records, how, sampled):
    stateful = how.startswith("stateful")
    accelerator, loader = prepared(records, sampled, use_stateful_dataloader=stateful)
    ids(loader)
    batches = iter(loader)
    ids(islice(batches, 2))
    accelerator.save_state("state")
    later = [ids(batches), ids(loader)]
    accelerator, loader = prepared(records, sampled, use_stateful_dataloader=stateful)
    accelerator.load_state("state")
    rest = islice(loader, 2, None) if how == "by hand" else accelerator.skip_first_batches(loader, 2)
    assert [ids(rest), ids(loader)] == later
    assert loader.stats()["batches"] == (10 if how == "by hand" else 8)


def test_a_script_with_other_loaders_can_load_the_state(records):
    accelerator, loader = prepared(records)
    ids(loader)
    accelerator.save_state("state")
    accelerator = Accelerator(cpu=True)
    other = accelerator.prepare(dt.DataLoader(torch.utils.data.Subset(numbered(records), range(5)), 8))
    accelerator.load_state("state")
    assert ids(other) == [list(range(5))]


def test_the_accelerator_can_be_pickled(records):
    accelerator, loader = prepared(records)
    ids(loader)
    copy, copied = pickle.loads(pickle.dumps((accelerator, loader)))
    assert ids(copy.skip_first_batches(copied, 2)) == ids(loader)[2:]


def test_data_seed_orders_the_samples(records):
    first, again, other = (ids(prepared(records, data_seed=seed)[1]) for seed in (1, 1, 2))
    assert first == again != other


@given(st.integers(1, 60), st.integers(0, 20), st.integers(1, 7), st.integers(2, 5), st.sampled_from(LAST_BATCH))
def test_whole_batches_join_in_order(left, start, batch_size, ranks, last_batch):
    size = start + left
    try:
        deals = [Deal(size, start, batch_size, rank, ranks, last_batch) for rank in range(ranks)]
    except ValueError:
        assume(False)
    joined = []
    for step in range(deals[0].steps):
        for deal in deals:
            schedule = RankSchedule(WholeBatches(Sampled(np.arange(size)), deal), Epoch(0, 0, False), deal)
            samples, _, valid = schedule.samples(np.arange(deal.bound(step), deal.bound(step + 1)))
            joined.append(samples[valid].tolist())
    assert flat(joined) == list(range(start, size - (left % (batch_size * ranks) if last_batch == "drop" else 0)))


@pytest.mark.parametrize("name", ["Accelerator._prepare_device_mesh", "state.GradientState._add_dataloader"])
def test_renamed_internals_are_noticed(records, monkeypatch, name):
    monkeypatch.delattr(f"accelerate.{name}")
    with pytest.raises(UnknownInternals, match="accelerate"):
        ids(prepared(records)[1])
