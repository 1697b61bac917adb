import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import Subset

import dali_torch as dt
from tests import sources
from tests.sources import assert_same, labels, numbers

SIZE = 25  # In batches of 4 on 2 ranks, the last two steps must be spread.
STATE = {
    "version": 1,
    "data": "b8961a143ca1ebd2",
    "size": 12,
    "seed": "7",
    "shuffle": True,
    "lanes": None,
    "epoch": 2,
    "position": 4,
    "sampler_ranks": None,
}


def on_s3(folder, request):
    return sources.open_pictures(
        request.getfixturevalue("bucket").upload(sources.picture_files(folder, SIZE)[0].parent, "p/")
    )


def mixed(folder, **options):
    return dt.Mix([sources.image_folder(folder, 10), sources.pictures(folder, 15, first=10)], **options)


SOURCES = {
    "plain": lambda folder, _: sources.pictures(folder, SIZE),
    "gzip": lambda folder, _: sources.compressed(folder, SIZE),
    "s3": on_s3,
    "folder": lambda folder, _: sources.image_folder(folder, SIZE),
    "cifar": lambda folder, _: sources.cifar(folder, SIZE),
    "mix": lambda folder, _: mixed(folder),
    "weighted": lambda folder, _: mixed(folder, weights=[2, 3]),
    "subset": lambda folder, _: Subset(sources.pictures(folder, SIZE + 9), range(SIZE)[::-1]),
}


def job(data, world=2, batch=4, state=None, **options):
    options = {"shuffle": True, "num_workers": 0, "seed": 99 if state else 5, **options}
    loaders = [dt.DataLoader(data, batch, rank=rank, world_size=world, **options) for rank in range(world)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def common_state(loaders):
    states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * len(states)
    return states[0]


@pytest.mark.parametrize("source", [pytest.param(name, marks=[pytest.mark.s3] * (name == "s3")) for name in SOURCES])
def test_resuming_at_every_step(source, tmp_path, request):
    data = SOURCES[source](tmp_path, request)
    loaders, epochs, stops = job(data, num_workers=1), [], []
    for epoch in range(2):
        epochs.append([])
        stops.append((epoch, 0, common_state(loaders)))
        for step in zip(*loaders, strict=True):
            epochs[-1].append(step)
            stops += [(0, len(epochs[0]), common_state(loaders))] * (epoch == 0)
    assert len(stops) == 6

    for epoch, taken, state in stops:
        same = job(data, state=state)
        for later in range(epoch, 2):
            assert_same(list(zip(*same, strict=True)), epochs[later][taken if later == epoch else 0 :])
        seen = labels(batch for step in epochs[epoch][:taken] for batch in step)
        for world, batch, workers in ((1, 7, 2), (3, 2, 0)):
            ranks = [list(loader) for loader in job(data, world, batch, state, num_workers=workers)]
            assert len(set(map(len, ranks))) == 1
            assert sorted(seen + labels(batch for rank in ranks for batch in rank)) == list(range(SIZE))


@pytest.mark.s3
def test_an_epoch_may_move_between_s3_and_a_local_copy(tmp_path, request):
    local, remote = sources.pictures(tmp_path, SIZE), on_s3(tmp_path / "other", request)
    for first, second in ((local, remote), (remote, local)):
        (loader,) = job(first, 1)
        seen = labels(islice(loader, 2))
        assert sorted(seen + labels(*job(second, 1, state=loader.state_dict()))) == list(range(SIZE))


def test_a_version_1_state_always_loads(tmp_path):
    (loader,) = job(numbers(tmp_path, 12), 1, state=STATE)
    assert loader.state_dict() == STATE
    assert labels(loader) == [8, 5, 7, 10, 2, 6, 4, 11]


def test_one_step_on_one_rank_and_the_rest_on_two(tmp_path):
    data = numbers(tmp_path, 16)
    (loader,) = job(data, 1)
    seen = next(iter(loader)).tolist()
    assert sorted(seen + [n for rank in job(data, 2, 4, loader.state_dict()) for n in labels(rank)]) == list(range(16))


def test_set_epoch_and_probes_keep_the_restored_position(tmp_path):
    (loader,) = job(numbers(tmp_path, 12), 1, state=STATE)
    loader.set_epoch(2)
    iter(loader)
    next(iter(loader))
    loader.sampler.set_epoch(2)
    assert [len(labels(loader)), len(labels(loader))] == [8, 12]


def test_announcing_the_running_epoch_again_does_not_freeze_the_state(tmp_path):
    (loader,) = job(numbers(tmp_path, 20), 1)
    positions = []
    for _ in loader:
        positions.append(loader.state_dict()["position"])
        loader.set_epoch(0)
    assert positions == [4, 8, 12, 16, 20]
    assert loader.state_dict()["epoch"] == 1


def test_too_few_samples_left_for_the_ranks_says_what_to_do(tmp_path):
    data, state = numbers(tmp_path, 12), {**STATE, "position": 10}
    loader = job(data, 3, state=state)[0]
    with pytest.raises(ValueError, match=r"2 samples that are left of the restored epoch.*'pad'.*set_epoch"):
        list(loader)
    loader.set_epoch(state["epoch"] + 1)
    assert len(labels(loader)) == 4
    padded = [step for loader in job(data, 3, state=state, last_batch="pad") for step in loader.with_info()]
    assert labels(batch[info.valid] for batch, info in padded) == [4, 11]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"version": 2}, "damaged"),
        ({"position": -1}, "damaged"),
        ({"position": 13}, "damaged"),
        ({"seed": None}, "damaged"),
        ({"lanes": [0, 1]}, "damaged"),
        ({"shuffle": False}, "shuffle=False"),
        ({"sampler_ranks": 1}, "sampler"),
    ],
)
def test_unfit_states_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        job(numbers(tmp_path, 12), state={**STATE, **change})


def test_other_data_is_refused(tmp_path):
    for data in (numbers(tmp_path, 12, first=1), Subset(numbers(tmp_path, 12), range(12)[::-1])):
        with pytest.raises(dt.DataError, match="other data"):
            job(data, state=STATE)


def test_a_killed_torchrun_job_restarts_and_ends_with_the_same_weights(tmp_path):
    sources.picture_files(tmp_path, SIZE)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launch, "-m", "tests.loader.killed_job", tmp_path]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    whole, restarted = (torch.load(tmp_path / name) for name in ("whole.pt", "restarted.pt"))
    assert (whole["began_at"], restarted["began_at"]) == ([0, 0], [1, 16])
    assert whole["seen"].tolist() == restarted["seen"].tolist() == [3] * SIZE
    assert_same(restarted["weights"], whole["weights"])
