"""The loader leaves the user's process alone: its signals, its garbage collector, its threads and its children."""

import gc
import multiprocessing
import signal

import pytest
import torch
from torchvision import transforms as T

import dali_torch as dt
from tests.scripts.data import AUGMENT, folder, needs_fork
from tests.scripts.launch import launch, result_of


@pytest.fixture(scope="module")
def results(root, tmp_path_factory):
    return launch("tests.scripts.process_job", root, tmp_path_factory.mktemp("process"), [{}])[0]


def test_loaders_start_from_several_threads(results):
    assert result_of(results, "loaders_in_four_threads") == [5] * 4


@pytest.mark.parametrize("name", ["sigterm", "sigusr1"])
def test_only_the_training_process_reacts_to_a_signal_to_its_group(results, name):
    assert result_of(results, name) == {"handled by": ["trainer"], "steps": 40}


def test_ctrl_c_during_a_fork_reaches_the_training_loop(results):
    assert result_of(results, "ctrl_c_during_a_fork") == {"interrupted": True, "steps of the next pass": 5}


def test_after_ctrl_c_the_state_counts_what_the_loop_received(results):
    counts = result_of(results, "ctrl_c_at_any_time")
    assert [pair for pair in counts if pair[0] != pair[1]] == []


def unchanged(picture):
    return picture


def process_settings():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), gc.isenabled(), gc.get_freeze_count()


@pytest.mark.parametrize("transform", [AUGMENT, T.Compose([unchanged, AUGMENT])], ids=["known", "own"])
@pytest.mark.parametrize("workers", [0, 2])
def test_signals_and_the_collector_stay_as_they_were(root, workers, transform):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    try:
        before = process_settings()
        with dt.DataLoader(folder(root, transform), 8, num_workers=workers) as loader:
            assert [process_settings() for _ in loader] == [before] * 5
            next(iter(loader))
        assert process_settings() == before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ask_a_child(question, meanwhile=lambda: None):
    """Forks, calls `meanwhile` here, and then gives what `question` returns in the child."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.recv() and theirs.send(question()), daemon=True)
    child.start()
    meanwhile()
    ours.send(True)
    assert ours.poll(60)
    answer = ours.recv()
    child.join()
    return answer


@needs_fork
@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_child_that_is_not_ours_keeps_its_collector_and_signals(root, device):
    if device and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")

    def settings():
        handlers, *others = process_settings()
        return repr(handlers), others

    before = settings()
    with dt.DataLoader(folder(root), 8, num_workers=2, device=device) as loader:
        batches = iter(loader)
        next(batches)
        assert ask_a_child(settings) == before
    assert ask_a_child(settings) == before


@needs_fork
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_stays_as_it_is_in_a_forked_process(root, workers):
    transform = T.Compose([T.Resize((128, 128)), T.ToTensor()])
    with dt.DataLoader(folder(root, transform), 8, shuffle=True, num_workers=workers) as loader:
        batches = iter(loader)
        held = [next(batches)[0]]
        copy = torch.clone(held[0]).numpy()

        def drop_it_and_train_on():
            held.clear()
            assert sum(1 for _ in batches) + sum(1 for _ in range(3) for _ in loader) == 19

        assert ask_a_child(lambda: bool((held[0].numpy() == copy).all()), drop_it_and_train_on)
