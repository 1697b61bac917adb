from collections import Counter
from itertools import product

import numpy as np
import pytest

from dali_torch.order.draws import Draws, hash_of
from dali_torch.order.sampling import LAST_BATCH, Deal, Epoch, Lanes, Repeat, interleave, permute, take_turns


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator from seed 0.
    assert [hash_of(0), hash_of(1), hash_of(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hash_of(1, 2, 3) == 2869315087210772132


def test_golden_orders():
    assert permute(np.arange(10), 10, 1).tolist() == [8, 0, 9, 2, 7, 5, 1, 6, 4, 3]
    assert permute(np.arange(3), 10**9, 1).tolist() == [730600045, 530565588, 157378509]
    local, remote, positions = Epoch(7, 2, True), Epoch(7, 2, True, Lanes(2, 4)), np.arange(12)
    assert local.stream(positions, 12, 1).tolist() == [3, 9, 1, 0, 8, 5, 7, 10, 2, 6, 4, 11]
    assert remote.stream(remote.places(positions, 12), 12, 3).tolist() == [11, 4, 6, 0, 10, 3, 9, 5, 7, 1, 8, 2]
    in_turns = Epoch(7, 2, True, Lanes(2, 210, block=3))
    assert ids_of(in_turns, 1000)[::100].tolist() == [41, 520, 710, 57, 70, 410, 285, 313, 861, 322]
    assert local.draws(np.arange(2)).keys.tolist() == [4724392793024540598, 13989116441629670299]


def test_every_order_is_a_permutation():
    for size, lanes, window, block in product((1, 2, 7, 64, 65, 200), (1, 3, 8), (1, 5, 500), (1, 4, 300)):
        epoch = Epoch(size, window, True, Lanes(lanes, window))
        assert sorted(epoch.stream(epoch.places(np.arange(size), size), size, block)) == list(range(size))


def ids_of(epoch, size):
    own = epoch.resolve(np.arange(size), size)[0]
    return epoch.stream(epoch.places(own, size), size, epoch.lanes.block)


def test_turns_are_a_permutation_that_visits_each_part_once_a_round():
    for size, parts in product((7, 8, 64, 100, 1001), (1, 2, 7)):
        taken = take_turns(np.arange(size), size, parts, hash_of(size))
        assert sorted(taken) == list(range(size))
        owners = np.searchsorted(np.arange(parts) * size // parts, taken, "right")[: size // parts * parts]
        assert all(len(set(owners[at : at + parts])) == parts for at in range(len(owners) - parts))


@pytest.mark.parametrize("size", [500, 1001, 5004])
@pytest.mark.parametrize(("lanes", "passes"), [(1, 0), (3, 0), (3, 2)])
def test_an_order_whose_blocks_take_turns_is_a_permutation(size, lanes, passes):
    epoch = Epoch(size, 0, True, Lanes(lanes, 350, block=5), (Repeat(0, (passes,) * lanes, (0,) * lanes),))
    assert sorted(ids_of(epoch, size)) == list(range(size))


@pytest.mark.parametrize("passes", [0, 1])
def test_a_batch_of_sorted_remote_data_comes_from_all_over_it(passes):
    size, block, turns = 200_003, 10, 100
    epoch = Epoch(1, 0, True, Lanes(2, block * turns, block=block), (Repeat(0, (passes,) * 2, (0, 0)),))
    batches = ids_of(epoch, size)[1::2][:100_000].reshape(-1, turns)
    # A uniform shuffle would reach 63 of the 100 classes.
    assert np.mean([len(set(batch * turns // size)) for batch in batches]) > 97


def test_turns_favour_no_place_and_no_pair():
    orders = np.array([ids_of(Epoch(seed, 0, True, Lanes(1, 256, block=4)), 1024) for seed in range(400)])
    places = orders.argsort(1)
    assert np.abs(places.mean(0) - 511.5).max() < 4.5 * 296 / 20  # In deviations of a mean of 400 uniform places.
    assert Counter(orders[np.arange(400), (places[:, 0] + 1) % 1024].tolist()).most_common(1)[0][1] < 7


def test_small_permutations_are_equally_likely():
    counts = np.array(list(Counter(tuple(permute(np.arange(4), 4, hash_of(key))) for key in range(4800)).values()))
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 50  # Chi-squared with 23 degrees of freedom, at 0.1%.


def test_draws_are_uniform_independent_and_per_sample():
    draws = Draws.at(5, np.arange(20_000))
    first, second = draws.uniform(0), draws.uniform(1)
    assert np.abs(np.histogram(first, 10, (0, 1))[0] - 2000).max() < 170
    assert max(abs(np.corrcoef(first, second)[0, 1]), abs(np.corrcoef(first[1:], first[:-1])[0, 1])) < 0.03
    assert Draws.at(5, np.array([17])).uniform(0) == first[17]


@pytest.mark.parametrize("counts", [[5], [3, 0, 9], [1, 100], [7, 7, 7, 30]])
def test_interleaving_keeps_each_stream_in_order_and_in_proportion(counts):
    streams, items = interleave(np.arange(sum(counts)), counts)
    for stream, count in enumerate(counts):
        assert items[streams == stream].tolist() == list(range(count))
        assert np.abs((streams == stream).cumsum() - np.arange(1, sum(counts) + 1) * count / sum(counts)).max() < 3


def steps_of(deal):
    return [deal.positions(np.arange(deal.bound(step), deal.bound(step + 1))).tolist() for step in range(deal.steps)]


@pytest.mark.parametrize("policy", LAST_BATCH)
def test_dealing(policy):
    for size, start, batch, world in product(range(38), (0, 5), (1, 2, 3, 6), (1, 2, 3, 4)):
        left, whole = size - start, batch * world
        if left < 0:
            continue
        if policy == "split" and not any(steps * world <= left <= steps * whole for steps in range(left + 1)):
            with pytest.raises(ValueError, match=r"'pad'.*'drop'.*'uneven'"):
                Deal(size, start, batch, 0, world, policy)
            continue
        deals = [Deal(size, start, batch, rank, world, policy) for rank in range(world)]
        ranks = [steps_of(deal) for deal in deals]
        lengths, counts = {len(step) for rank in ranks for step in rank}, [len(rank) for rank in ranks]
        end = start + {"drop": left // whole * whole, "pad": -(-left // whole) * whole}.get(policy, left)
        assert sorted(position for rank in ranks for step in rank for position in step) == list(range(start, end))
        assert lengths <= ({batch} if policy in ("drop", "pad") else set(range(1, batch + 1)))
        assert max(counts) == -(-(end - start) // whole)
        assert max(counts) - min(counts) <= (policy == "uneven")
        for taken in range(1, max(counts)):
            (reached,) = {deal.reached(taken) for deal in deals}
            assert sorted(p for rank in ranks for step in rank[:taken] for p in step) == list(range(start, reached))
            resumed = [steps_of(Deal(size, reached, batch, rank, world, policy)) for rank in range(world)]
            assert resumed == [rank[taken:] for rank in ranks]
        assert {deal.reached(max(counts)) for deal in deals} == {size}


@pytest.mark.parametrize("start", [0, 10])
def test_fewer_samples_than_ranks_names_each_way_on(start):
    with pytest.raises(ValueError, match=r"2 samples .*3 ranks.*last_batch='pad'.*'drop'.*'uneven'") as caught:
        Deal(start + 2, start, 4, 0, 3, "split")
    assert ("after load_state_dict, call set_epoch(state['epoch'] + 1)" in str(caught.value)) == (start > 0)
    for way, steps in {"pad": [1, 1, 1], "drop": [0, 0, 0], "uneven": [1, 1, 0]}.items():
        assert [Deal(start + 2, start, 4, rank, 3, way).steps for rank in range(3)] == steps
