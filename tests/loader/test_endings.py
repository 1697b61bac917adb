"""However a loader ends, the caller learns why and nothing is left behind; and batches belong to the caller."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import psutil
import pytest
import torch

import dali_torch as dt
from dali_torch.loader.transfer import Transfer
from tests.sources import assert_same, cifar, labels, numbers, picture_files, pictures

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@pytest.fixture(autouse=True)
def no_earlier_workers():
    """A caught exception can keep an earlier test's loader in a cycle."""
    gc.collect()


SCRIPT = """
import sys, time
import dali_torch as dt
from dali_torch.loader.transfer import Transfer
from tests.sources import *

loader = dt.DataLoader(open_pictures(sys.argv[1], T.Compose([T.Resize((256, 256)), T.ToTensor()])), 8, num_workers=2)
"""
ROOT = Path(__file__).parents[2]


def resources():
    process = psutil.Process()
    shared = Path("/proc/self/maps").read_text().count("memfd:dali_torch")
    return len(multiprocessing.active_children()), threading.active_count(), process.num_fds(), shared


@contextmanager
def nothing_left():
    gc.collect()
    before = resources()
    yield before
    gc.collect()
    assert all(now <= then for now, then in zip(resources(), before, strict=True)), (resources(), before)


@pytest.mark.parametrize("make", [numbers, pictures])
@pytest.mark.parametrize("ending", ["break", "close", "with", "drop", "drop while iterating", "interrupt"])
def test_nothing_is_left(tmp_path, make, ending):
    data = make(tmp_path, 20)
    list(dt.DataLoader(data, 4, num_workers=0))  # The caches that a process keeps for good.
    with nothing_left() as before:
        loader = dt.DataLoader(data, 4, num_workers=2)
        batches = iter(loader)
        next(batches)
        assert resources()[1] > before[1]
        if ending in ("close", "drop"):
            list(batches)
        if ending == "close":
            loader.close()
        elif ending == "with":
            with loader:
                next(batches)
        elif ending == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                list(
                    dt.DataLoader(data, 4, num_workers=2, batch_transform=lambda _: signal.default_int_handler(2, None))
                )
        elif ending != "break":
            del loader
        del batches
        assert resources()[:2] == before[:2]  # Without help from the cycle collector.


def test_a_hundred_dropped_loaders_leave_everything_flat(tmp_path):
    kinds, memory = [cifar(tmp_path, 90), pictures(tmp_path, 20)], []
    for data in kinds:
        list(dt.DataLoader(data, 4, num_workers=0))
    with nothing_left():
        for number in range(100):
            assert len(list(islice(dt.DataLoader(kinds[number % 10 == 0], 4, num_workers=2), 3))) == 3
            memory.append(psutil.Process().memory_info().rss)
    assert memory[-1] - memory[20] < 20 << 20


class Unpicklable(Exception):
    def __init__(self, *, why):
        super().__init__(why)


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda _: 1 / 0, ZeroDivisionError, "division"),
        (lambda _: fail(Unpicklable(why="odd")), RuntimeError, "Unpicklable: odd"),
        (lambda _: fail(StopIteration()), RuntimeError, "StopIteration"),
        (lambda _: os._exit(3), RuntimeError, "exited with code 3"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "SIGKILL.*memory"),
    ],
)
def test_a_workers_failure_reaches_the_caller(tmp_path, transform, error, message):
    data = pictures(tmp_path, 20, transform=transform)
    batches = iter(dt.DataLoader(data, 4, num_workers=2))
    with pytest.raises(error, match=message):
        next(batches)
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="has failed"):
        next(batches)


def test_a_transforms_error_names_the_record_and_keeps_its_traceback(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        list(dt.DataLoader(pictures(tmp_path, 20, transform=lambda _: 1 / 0), 4, num_workers=1))
    assert "/a, record 0" in caught.value.__notes__[0]
    assert "1 / 0" in str(caught.value.__cause__)


def test_after_a_killed_worker_the_epoch_can_go_on(tmp_path):
    loader, seen = dt.DataLoader(pictures(tmp_path, 400), 32, True, num_workers=1), []
    with pytest.raises(RuntimeError, match="SIGKILL"):
        for batch in loader:
            seen.append(batch)
            for worker in multiprocessing.active_children():
                worker.kill()
    with loader:
        loader.load_state_dict(loader.state_dict())
        assert sorted(labels(seen) + labels(loader)) == list(range(400))


def test_a_failed_copy_that_nobody_asked_for_frees_its_memory_once(tmp_path, monkeypatch):
    data, send, calls = pictures(tmp_path, 600), Transfer.send_load, count()
    monkeypatch.setattr(Transfer, "needed", True)
    monkeypatch.setattr(Transfer, "send_load", lambda *given: 1 / 0 if next(calls) == 1 else send(*given))
    with dt.DataLoader(data, 64, num_workers=1, persistent_workers=True, seed=0) as loader:
        next(iter(loader))
        (engine,) = loader._loader.engines.started
        engine._loads[0].assembled.exception()
        loader.set_epoch(0)
        assert_same(list(loader), list(dt.DataLoader(data, 64, num_workers=0, seed=0)))
        gc.collect()
        free = engine.slabs._free
        assert len(set(free)) == len(free)


def test_timeout(tmp_path):
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(dt.DataLoader(pictures(tmp_path, 8, transform=lambda _: time.sleep(600)), 4, num_workers=1, timeout=0.2))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_workers_end_with_their_parent(tmp_path, how):
    script = SCRIPT + "for batch in loader:\n    print(flush=True)\n    time.sleep(600)"
    command = [sys.executable, "-c", script, picture_files(tmp_path, 30)[1]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - Background jobs inherit SIG_IGN.
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, preexec_fn=restore, **pipes) as parent:
        try:
            assert parent.stdout.readline(), parent.stderr.read()
            assert len(psutil.Process(parent.pid).children()) >= 2
            os.killpg(parent.pid, signal.SIGINT) if how == "ctrl-c" else parent.kill()
            errors = parent.communicate(timeout=120)[1]  # The pipes close only when the workers have gone too.
        finally:
            parent.kill()
    assert errors.count("Traceback") == (how == "ctrl-c")


def test_needs_no_dev_shm(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o ro,size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("This machine allows no private mounts.")
    script = SCRIPT + "assert labels(loader) == list(range(7, 30))"
    command = [*mount, sys.executable, "-c", script, picture_files(tmp_path, 30)[1]]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("make", [cifar, pictures])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:, 0], lambda x: x.numpy()[0], torch.Tensor.detach])
def test_kept_batches_and_views_never_change(tmp_path, make, keep):
    loader, kept, copies = dt.DataLoader(make(tmp_path, 12), 4, True, num_workers=2), [], []
    for epoch in range(40):
        for step, (images, _) in enumerate(loader):
            if (epoch + step) % 4 == 0:
                kept.append(keep(images))
                copies.append(keep(images.clone()))
        if epoch == 10:
            descriptors = resources()[2]
    assert resources()[2] <= descriptors + 8
    loader.close()
    assert_same(kept, copies)


def test_changing_a_batch_in_place_changes_nothing_else(tmp_path):
    data = cifar(tmp_path, 20, transform=None)
    loader, weight = dt.DataLoader(data, 4), torch.ones((), requires_grad=True)
    expected = [(images.clone(), targets.clone()) for images, targets in loader]
    for batch, wanted in zip(loader, expected, strict=True):
        assert_same(batch, wanted)
        loss = (batch[1].zero_() * weight).sum()
        batch[0].zero_()
        loss.backward()
    assert_same(list(loader), expected)


UNGUARDED = """
import multiprocessing, sys
import dali_torch as dt

if sys.argv[1] == "spawn":
    multiprocessing.set_start_method("spawn", force=True)
data = dt.from_dataset([bytes(100_000)] * 4)  # More than a pipe holds.
print(len(list(dt.DataLoader(data, 2, num_workers=1))))
"""


@pytest.mark.parametrize("method", ["default", "spawn"])
def test_a_script_without_a_main_guard_runs_or_is_told(tmp_path, method):
    (script := tmp_path / "train.py").write_text(UNGUARDED)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, script, method], env=environment, capture_output=True, text=True, timeout=300
    )
    if method == "default":
        assert result.stdout == "2\n", result.stderr
    else:
        assert "WorkerDied" in result.stderr.splitlines()[-1] and "__main__" in result.stderr.splitlines()[-1]
