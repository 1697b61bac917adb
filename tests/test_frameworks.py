"""Lightning and Accelerate on two real ranks. One launch runs every scenario, and each sample is marked with +100."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.numbered import flat, write_numbered
from tests.s3 import free_port

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["lightning", "accelerate", "torchdata"])),
    reason="needs lightning, accelerate and torchdata",
)
ALL = list(range(100, 125))
SAMPLES = {"subset": ALL[1::2], "sampler": ALL[:24], "foreign": ALL[:12]}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each rank saw, by scenario."""
    folder = tmp_path_factory.mktemp("frameworks")
    write_numbered(folder / "data.tfrecord", len(ALL))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "TORCHELASTIC_RUN_ID": "test"}
    job |= {"DALI_TORCH_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-m", "tests.frameworks_job", folder]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            environment = {**os.environ, **job, "RANK": rank, "LOCAL_RANK": rank}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1])))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [result[name] for result in results] for name in results[0]}


def assert_once(shares, name=""):
    assert len(shares[0]) == len(shares[1])
    assert sorted(flat(flat(shares))) == SAMPLES.get(name.rpartition(" ")[2], ALL)


@pytest.mark.parametrize(
    "name",
    [
        *(f"predict{where}{kind}" for where in ("", " in a hook") for kind in ("", " subset", " sampler", " foreign")),
        *(f"{framework}{kind}" for framework in ("fabric", "accelerate") for kind in ("", " subset", " foreign")),
        "validate subset",
    ],
)
def test_each_sample_once_and_transformed(seen, name):
    assert_once(seen[name], name)


@pytest.mark.parametrize("name", ["fit", "fit subset", "fit sampler"])
def test_fit_validates_and_resumes(seen, name):
    steps = len(seen[name][0]["trained"]) // 2
    first, second = ([rank["trained"][part] for rank in seen[name]] for part in (slice(steps), slice(steps, None)))
    assert_once(first, name)
    assert_once(second, name)
    assert first != second
    assert sorted(flat(flat(rank["validated"] for rank in seen[name]))) == sorted(ALL * 2)
    for rank in seen[name]:
        assert rank["resumed"] == {str(step): rank["trained"][step:] for step in (1, steps, steps + 1)}


@pytest.mark.parametrize("name", ["fabric resume", "accelerate resume"])
def test_resume(seen, name):
    for resumed, uninterrupted in seen[name]:
        assert resumed == uninterrupted
        assert 0 < len(resumed[0]) < len(resumed[1])


@pytest.mark.parametrize("kind", ["split", "pad", "objects split", "objects pad", "torch True"])
def test_gather_for_metrics(seen, kind):
    assert [sorted(flat(steps)) for steps in seen[f"gather {kind}"]] == [ALL, ALL]


def test_accelerate_shards_torchs_loader_once(seen):
    steps = seen["gather torch False"][0]
    assert sorted(flat(steps)[: len(ALL)]) == ALL  # It fills the last batch of any iterable dataset.
    assert len(steps) == 4


def test_accumulation_ends_with_the_epoch(seen):
    assert seen["accumulate"] == [[False, False, True, True]] * 2


def test_what_would_lose_data_raises(seen):
    assert "load_state_dict" in seen["skip_first_batches"][0]
    assert "batch_transform" in seen["prepare foreign"][0]
    assert "whole epoch" in seen["prepare sampler"][0]
