"""Two real ranks that do different things. One launch runs all the scenarios of ranks_job.py."""

import sys

import pytest

from tests.numbered import flat
from tests.s3 import free_port
from tests.scripts.data import SIZE
from tests.scripts.launch import launch, result_of


@pytest.fixture(scope="module")
def seen(root, tmp_path_factory):
    """Gives each rank's result of a scenario."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environments = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = launch("tests.scripts.ranks_job", root, tmp_path_factory.mktemp("ranks"), environments)
    return lambda name: [result_of(results, name) for results in ranks]


@pytest.mark.parametrize(
    "name",
    [
        "rank_0_takes_two_batches",
        "rank_0_takes_a_whole_pass",
        "rank_1_breaks_at_step_0",
        "set_epoch_on_the_dataset",
        "subset_of_a_subclass",
        "sum_of_subsets",
    ],
)
def test_every_epoch_has_each_sample_once_in_a_new_order(seen, name):
    epochs = list(zip(*seen(name), strict=True))
    for shares in epochs:
        assert [len(steps) for steps in shares] == [4, 4]
        assert sorted(flat(flat(shares))) == list(range(SIZE))
    assert len({str(share) for shares in epochs for share in shares}) == 2 * len(epochs)


@pytest.mark.parametrize(
    ("name", "batches"),
    [
        ("twenty_peeks", 20),
        ("zip_with_itself", 8),
        ("nested_passes", 20),
        ("a_new_loader_each_epoch", 12),
        ("zip_of_two_loaders", 8),
    ],
)
def test_no_batch_comes_twice(seen, name, batches):
    digests = flat(seen(name))
    assert len(set(digests)) == len(digests) == 2 * batches


def test_without_a_seed_the_crops_follow_torchs_generator(seen):
    for first, other, first_again in seen("manual_seeds"):
        assert first == first_again
        assert not set(first) & set(other)


def test_one_ranks_state_resumes_both(seen):
    for resumed, uninterrupted in seen("resuming_from_rank_1s_state"):
        assert len(resumed) == 3
        assert resumed == uninterrupted


@pytest.mark.parametrize("name", ["only_rank_0_validates", "only_rank_0_validates_with_torchs_loader"])
def test_a_rank_that_shards_alone_is_told_the_fix(seen, name):
    assert "world_size=1" in str(seen(name)[0])


def test_the_fix_gives_one_rank_all_the_data(seen):
    assert seen("only_rank_0_validates_with_the_fix")[0] == list(range(30))


@pytest.mark.parametrize("name", ["each_rank_passes_its_own_files", "random_split_under_a_seed_for_each_rank"])
def test_ranks_with_different_data_are_told_the_fix(seen, name):
    for message in seen(name):
        assert "world_size=1" in str(message)
