"""The scenarios of test_process.py that need a fresh process, or signal their own process group."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from torchvision import transforms as T

import dali_torch as dt
from tests.scripts.data import AUGMENT, folder, records
from tests.scripts.launch import run_scenarios


def unchanged(picture):
    return picture


def loaders_in_four_threads(root):
    """Comes first: the danger is a fork while another thread loads machine code, and so holds numba's lock."""
    transform = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    loaders = [dt.DataLoader(dt.ImageFolder(root / "jpegs", transform), 8, num_workers=2) for _ in range(4)]
    steps = []
    threads = [threading.Thread(target=lambda it=it: steps.append(len(list(it))), daemon=True) for it in loaders]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + 150  # Enough to compile everything.
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return list(steps)


def signal_to_the_group(root, number):
    """Says who ran the handler that saves, and how many steps two epochs took."""
    log = Path(sys.argv[2]).with_name(f"handled-{number}")
    log.touch()

    def save(*_):
        with log.open("a") as file:
            print("trainer" if os.getpid() == trainer else "worker", file=file)

    trainer, previous, steps = os.getpid(), signal.signal(number, save), 0
    try:
        with dt.DataLoader(folder(root, T.Compose([unchanged, AUGMENT])), 2, num_workers=2) as loader:
            for _ in range(2):
                for _ in loader:
                    steps += 1
                    if steps == 3:
                        os.killpg(trainer, number)
                        time.sleep(0.3)  # A worker that reacts has time to.
    finally:
        signal.signal(number, previous)
    return {"handled by": log.read_text().split(), "steps": steps}


def sigterm(root):
    return signal_to_the_group(root, signal.SIGTERM)


def sigusr1(root):
    return signal_to_the_group(root, signal.SIGUSR1)


def ctrl_c_during_a_fork(root):
    """Python swallows an exception that is raised in a fork hook, such as those of `logging`."""
    armed = [True]

    def interrupt():
        if armed:
            armed.clear()
            os.killpg(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.register_at_fork(after_in_parent=interrupt)
    with dt.DataLoader(folder(root), 8, num_workers=2, multiprocessing_context="fork") as loader:
        try:
            list(loader)
        except KeyboardInterrupt:
            return {"interrupted": True, "steps of the next pass": len(list(loader))}
    return {"interrupted": False}


def ctrl_c_at_any_time(root):
    """For each interrupted pass: the samples that the loop received, and those that the state counts."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    counts = []
    for trial in range(200):
        loader, received = dt.DataLoader(records(root), 1, shuffle=True, seed=0, num_workers=0), []
        batches = iter(loader)
        received.append(next(batches))
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 2e-6 * (1 + trial))
            received.extend(batches)  # One call, so that no signal falls between getting a batch and noting it.
            signal.setitimer(signal.ITIMER_REAL, 0)
        state = loader.state_dict()
        counts.append([len(received), state["epoch"] * state["size"] + state["position"]])
    return counts


if __name__ == "__main__":
    run_scenarios([loaders_in_four_threads, sigterm, sigusr1, ctrl_c_during_a_fork, ctrl_c_at_any_time])
