import json
import os
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

import dali_torch as dt
from dali_torch import LastBatchPolicy
from tests.numbered import flat, numbered, write_numbered
from tests.records import write_index


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "data.tfrecord", 10)


def loaders(path, batch_size=4, shards=1, **options):
    data = numbered(path)
    return [dt.DataLoader(data, batch_size, num_workers=0, rank=n, world_size=shards, **options) for n in range(shards)]


def run(iterator):
    return [[part["id"].tolist() for part in step] for step in iterator]


def shapes(steps):
    return [list(map(len, step)) for step in steps]


@pytest.mark.skipif("DALI_TORCH_TEST_DALI_PYTHON" not in os.environ, reason="DALI_TORCH_TEST_DALI_PYTHON is not set")
def test_agrees_with_real_dali(tmp_path):
    sizes = {str(write_numbered(tmp_path / f"{size}.tfrecord", size)): size for size in (12, 13, 17, 24, 26)}
    for path in sizes:
        write_index(path)
    cases = list(product(sizes, (2, 4), (1, 2, 3), LastBatchPolicy.__members__))
    script, packages = Path(__file__).with_name("real_dali.py"), Path(torch.__file__).parents[1]
    command = [os.environ["DALI_TORCH_TEST_DALI_PYTHON"], "-I", script, packages]
    output = subprocess.run(command, input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True).stdout
    for case, theirs in zip(cases, json.loads(output.splitlines()[-1]), strict=True):
        path, batch_size, shards, policy = case
        ours = dt.DALIGenericIterator(
            loaders(path, batch_size, shards), ["id"], last_batch_policy=LastBatchPolicy[policy]
        )
        steps, size = run(ours), sizes[path]
        assert (ours.size, len(ours), len(steps)) == (theirs["size"], theirs["len"], len(theirs["steps"])), case
        if policy != "PARTIAL":
            assert shapes(steps) == shapes(theirs["steps"]), case
        elif all(flat(shapes(theirs["steps"]))):
            assert list(map(sorted, shapes(steps))) == list(map(sorted, shapes(theirs["steps"]))), case
        if policy != "DROP":
            assert set(flat(flat(steps))) == set(flat(flat(theirs["steps"]))) == set(range(size)), case
        if shards == 1:
            assert flat(flat(steps))[:size] == flat(flat(theirs["steps"]))[:size], case


@pytest.mark.parametrize(
    ("policy", "size", "expected"),
    [
        (None, 4, [[[0, 3], [1, 4], [2, 5]], [[6, 9], [7], [8]]]),
        (LastBatchPolicy.FILL, 4, [[[0, 3, 6], [1, 4, 7], [2, 5, 8]], [[9, 2, 5], [0, 3, 6], [1, 4, 7]]]),
        (LastBatchPolicy.DROP, 3, [[[0, 3, 6], [1, 4, 7], [2, 5, 8]]]),
        (LastBatchPolicy.PARTIAL, 4, [[[0, 3], [1, 4], [2, 5]], [[6, 9], [7], [8]]]),
    ],
)
def test_policies(path, policy, size, expected):
    iterator = dt.DALIGenericIterator(loaders(path, 3, 3), ["id"], reader_name="Reader", last_batch_policy=policy)
    assert (iterator.size, len(iterator), run(iterator), run(iterator)) == (size, len(expected), expected, expected)


def test_a_loader_keeps_its_own_choice(path):
    assert shapes(run(dt.DALIGenericIterator(loaders(path, drop_last=True), ["id"]))) == [[4], [4]]
    assert run(dt.DALIGenericIterator(loaders(path, sampler=[3, 1]), ["id"])) == [[[3, 1]]]
    with pytest.raises(ValueError, match="settled on 'drop'"):
        dt.DALIGenericIterator(loaders(path, drop_last=True), ["id"], last_batch_policy=LastBatchPolicy.FILL)


def test_reset(path):
    iterator = dt.DALIGenericIterator(loaders(path), ["id"])
    iterator.next()
    with pytest.warns(UserWarning, match="ignored"):
        iterator.reset()
    assert len(run(iterator)) == 2
    assert next(iterator, None) is None
    iterator.reset()
    assert next(iterator)[0]["id"].tolist() == [0, 1, 2, 3]

    automatic = dt.DALIGenericIterator(loaders(path), ["id"], auto_reset=True)
    assert [next(automatic, None) is None for _ in range(8)] == [False, False, False, True] * 2


def test_epochs_advance_without_being_exhausted(path):
    iterator, orders = dt.DALIGenericIterator(loaders(path, 5, 2, shuffle=True), ["id"]), set()
    for _ in range(3):
        orders.add(tuple(flat(run([next(iterator)])[0])))
        iterator.reset()
    assert len(orders) == 3


def test_resumes_on_other_devices(path):
    first = dt.DALIGenericIterator(loaders(path, 2, 2, shuffle=True), ["id"], fill_last_batch=False)
    seen = flat(flat(run([next(first)])))
    second = dt.DALIGenericIterator(loaders(path, 2, 3, shuffle=True), ["id"], fill_last_batch=False)
    second.load_state_dict(first.state_dict())
    assert sorted(seen + flat(flat(run([next(second)])))) == list(range(10))
    assert sorted(flat(flat(run(second)))) == list(range(10))


def test_a_loader_for_each_device(path):
    data = dt.TFRecordDataset(path, features=(dt.Int64("boxes", (None,)), dt.Int64("id", (1,))))
    each = [dt.DataLoader(data, 2, rank=n, world_size=2, device=name) for n, name in enumerate(["cpu", "meta"])]
    step = next(dt.DALIClassificationIterator(each, reader_name="Reader"))
    assert [(part["data"].values.device.type, part["label"].shape) for part in step] == [
        ("cpu", (2, 1)),
        ("meta", (2, 1)),
    ]


def test_refusals(path, tmp_path):
    other = write_numbered(tmp_path / "other.tfrecord", 11)
    with pytest.raises(ValueError, match=r"epoch_size\(\): \[10, 11\]"):
        dt.DALIGenericIterator(loaders(path) + loaders(other), ["id"])
    with pytest.raises(ValueError, match="size=50"):
        dt.DALIGenericIterator(loaders(path), ["id"], size=50)
    with pytest.raises(ValueError, match="2 names"):
        next(dt.DALIClassificationIterator(loaders(path)))
    swapped = dt.TFRecordDataset(path, features={"label": dt.Int64("id"), "name": dt.Bytes("name")})
    with pytest.raises(ValueError, match="mislabel"):
        next(dt.DALIClassificationIterator(dt.DataLoader(swapped)))
