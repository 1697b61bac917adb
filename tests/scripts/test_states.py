"""A state holds the place that the training loop has reached."""

import json
from itertools import islice

import pytest

import dali_torch as dt
from tests.scripts.data import SIZE, numbers, records


@pytest.fixture(params=[0, 2], ids="{} workers".format)
def make(request, root):
    def make(state=None, seed=1, **options):
        loader = dt.DataLoader(records(root), 4, shuffle=True, seed=seed, num_workers=request.param, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    return make


def place(state):
    return state["epoch"], state["position"]


def test_after_zip_of_two_loaders(make):
    loaders = make(), make(seed=2)
    assert len(list(zip(*loaders, strict=False))) == 10
    for loader in loaders:
        state = loader.state_dict()
        assert place(state) == (1, 0)
        assert numbers(make(state)) == numbers(loader)


def test_after_a_counted_number_of_steps(make):
    loader = make()
    assert len(list(zip(range(len(loader)), loader, strict=False))) == 10
    state = loader.state_dict()
    assert place(state) == (1, 0)
    assert numbers(make(state)) == numbers(loader)


@pytest.mark.parametrize("looked_at", [1, 3, None], ids=["a peek", "three batches", "a whole pass"])
def test_after_another_pass_in_mid_epoch(make, looked_at):
    loader = make()
    training = iter(loader)
    trained = numbers(islice(training, 5))
    list(islice(loader, looked_at))
    state = loader.state_dict()
    assert place(state) == (0, 20)
    rest = numbers(make(state))
    assert rest == numbers(training)
    assert sorted(trained + rest) == list(range(SIZE))


def test_a_peek_that_is_kept_open_makes_the_place_unclear_until_training_goes_on(make):
    loader = make()
    training, peek = iter(loader), iter(loader)
    list(islice(training, 5))
    next(peek)
    with pytest.raises((RuntimeError, ValueError), match="iterator"):
        loader.state_dict()
    next(training)
    assert place(loader.state_dict()) == (0, 24)


def test_a_peek_before_training_is_no_epoch(make):
    loader = make()
    next(iter(loader))
    assert sorted(numbers(loader)) == list(range(SIZE))
    assert place(loader.state_dict()) == (1, 0)


def test_a_peek_after_loading_keeps_the_rest_of_the_epoch(make):
    loader = make()
    training = iter(loader)
    list(islice(training, 5))
    resumed = make(loader.state_dict())
    next(iter(resumed))
    assert sorted(numbers(resumed)) == sorted(numbers(training))


def test_ctrl_c_while_a_batch_is_on_its_way(make):
    received = []

    def interrupt(batch):
        if len(received) == 3:
            raise KeyboardInterrupt
        return batch

    loader = make(batch_transform=interrupt)
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            received.append(batch)
    state = loader.state_dict()
    assert place(state) == (0, 12)
    assert sorted(numbers(received) + numbers(make(state))) == list(range(SIZE))


def test_a_peek_between_the_chosen_epoch_and_the_checkpoint(make):
    loader = make()
    loader.set_epoch(3)
    numbers(loader)
    next(iter(loader))
    assert place(loader.state_dict()) == (4, 0)


@pytest.mark.parametrize("kept", [1, 2], ids="{} batches".format)
def test_an_iterator_that_was_kept_from_before_training_is_not_the_loop(make, kept):
    loader = make()
    early = iter(loader)
    for _ in range(kept):
        next(early)
    for epoch in range(3):
        loader.set_epoch(epoch)
        for step, _ in enumerate(loader, 1):
            assert place(loader.state_dict()) == (epoch, 4 * step)
        assert place(loader.state_dict()) == (epoch + 1, 0)


def test_after_an_evaluation_on_the_same_loader_at_the_first_step(make):
    loader = make()
    for _ in loader:
        numbers(loader)
        assert place(loader.state_dict()) == (0, 4)
        break
