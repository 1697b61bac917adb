"""The frameworks on two real ranks. One job runs most scenarios and is killed, and a second resumes from it.

Samples that have been through `batch_transform` are marked with +100.
"""

import json
import signal
from contextlib import ExitStack

import pytest

from tests.frameworks.launch import started
from tests.numbered import flat, write_numbered
from tests.s3 import free_port

ALL = list(range(100, 125))
SAMPLES = {"subset": ALL[1::2], "drawn": ALL[1::2], "sampler": ALL[:24], "explicit": ALL[:24], "foreign": ALL[:12]}
FRAMEWORKS = ["lightning", "fabric", "accelerate"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each rank saw, by scenario."""
    folder = tmp_path_factory.mktemp("frameworks")
    write_numbered(folder / "data.tfrecord", len(ALL))
    job = {"MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "test"}
    cache = {"DALI_TORCH_CACHE": folder / "cache"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started("-m", "tests.frameworks.job", folder, **job, **cache, RANK=n, LOCAL_RANK=n))
            for n in range(2)
        ]
        assert [rank.wait(500) for rank in ranks] == [-signal.SIGKILL] * 2
    with started("-m", "tests.frameworks.second_job", folder, **cache) as second:
        assert second.wait(300) == 0
    results = [{}, {}]
    for rank, result in enumerate(results):
        for name in ("first", "second"):
            result.update(json.loads((folder / f"{name}-{rank}.json").read_text()))
    return {name: [result[name] for result in results] for name in results[0]}


def assert_once(shares, name=""):
    assert len(shares[0]) == len(shares[1])
    assert sorted(flat(flat(shares))) == SAMPLES.get(name.rpartition(" ")[2], ALL)


@pytest.mark.parametrize(
    "name",
    [
        *(f"predict{where}{kind}" for where in ("", " in a hook") for kind in ("", " subset", " sampler", " foreign")),
        *(f"{framework}{kind}" for framework in ("fabric", "accelerate") for kind in ("", " subset", " foreign")),
        *(
            f"{name} {kind}"
            for name in FRAMEWORKS
            for kind in ("drawn", "map-style drawn", "own", "sampler", "explicit")
        ),
        "validate subset",
    ],
)
def test_each_sample_once_and_transformed(seen, name):
    assert_once(seen[name], name)


@pytest.mark.parametrize("name", ["fit", "fit subset", "fit sampler", "fit drawn"])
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


@pytest.mark.parametrize("kind", ["split", "pad", "objects split", "objects pad", "sampler", "remote"])
def test_gather_for_metrics_is_in_dataset_order(seen, kind):
    assert [flat(steps) for steps in seen[f"gather {kind}"]] == [ALL, ALL]


def test_accelerate_shards_torchs_loader_once(seen):
    assert [sorted(flat(steps)) for steps in seen["gather torch True"]] == [ALL, ALL]
    steps = seen["gather torch False"][0]
    assert sorted(flat(steps)[: len(ALL)]) == ALL  # It fills the last batch of any iterable dataset.
    assert len(steps) == 4


def test_accumulation_ends_with_the_epoch(seen):
    assert seen["accumulate"] == [[False, False, True, True]] * 2


def test_what_would_lose_data_raises(seen):
    assert "load_state_dict" in seen["skip_first_batches"][0]
    assert "batch_transform" in seen["prepare foreign"][0]
    assert "world_size=1" in seen["unsharded"][0]
    assert all("rank= and world_size=" in seen[f"{name} unclear"][0] for name in FRAMEWORKS)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_weighted_draws_are_split(seen, name):
    first, second = seen[f"{name} weighted"]
    assert list(map(len, first + second)) == [4] * 10
    assert first != second and set(flat(first + second)) <= set(ALL[1::2])


def test_lightning_can_be_told_not_to_split_a_sampler(seen):
    assert [len(steps) for steps in seen["unsharded weighted"]] == [10, 10]


def test_a_split_sampler_draws_anew_without_set_epoch(seen):
    first, second = zip(*seen["accelerate redraws"], strict=True)
    assert_once(second, "drawn")
    assert first != second


@pytest.mark.parametrize("name", ["fabric", "accelerate"])
def test_tensor_parallel_partners_get_the_same_batches(seen, name):
    first, second = seen[f"{name} partners"]
    assert first == second and sorted(flat(first)) == ALL != flat(first)


def test_lightning_shuffles_for_training_unless_told_not_to(seen):
    for rank, (left_open, told) in enumerate(seen["left open"]):
        assert flat(told) == ALL[rank::2] != flat(left_open)


def test_lightnings_seed_orders_the_samples(seen):
    first, again, other = seen["seed_everything"][0]
    assert first == again != other


def test_lightning_predicts_in_dataset_order_and_tells_the_writer(seen):
    for rank, (indexes, predictions) in enumerate(seen["writer"]):
        assert flat(predictions) == ALL[rank::2]
        assert [[index + 100 for index in step] for step in indexes] == predictions


def test_under_lightnings_own_launcher(seen):
    assert seen["len before fit"] == [7, 7]
    assert seen["workers of 16"] == [8, 8]
    assert seen["tested alone"] == [[*range(25)] * 2, []]


@pytest.mark.parametrize("name", ["ours", "stock"])
def test_hugging_faces_trainer_shuffles_and_resumes(seen, name):
    ranks = seen[f"trainer {name}"]
    first, second = (flat(flat(rank["trained"][part] for rank in ranks)) for part in (slice(4), slice(4, None)))
    assert first != second
    assert set(first) == set(second) == set(range(25))
    assert len(first) == (25 if name == "ours" else 26)  # Accelerate pads.
    assert all(rank["resumed"] == rank["trained"][5:] for rank in ranks)


@pytest.mark.parametrize("size", [1, 4, 32])
def test_our_trainer_predicts_in_dataset_order_with_an_exact_loss(seen, size):
    assert seen[f"trainer predicts by {size}"] == [[list(range(25)), pytest.approx(12)]] * 2


@pytest.mark.parametrize("name", [*FRAMEWORKS, "stateful_accelerate", "trainer"])
def test_a_killed_job_resumes_to_the_same_weights(seen, name):
    assert seen[f"resumed with_{name}"] == [[weights, [7, 8]] for weights in seen[f"whole with_{name}"]]
