import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from dali_torch.batch import features as dt
from dali_torch.batch.features import Bytes, Float32, Image, Int64, Items, Ragged, Raw, Record, flatten

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "feature",
    [
        Int64("a", (2,), [1, 2], -1),
        Float32("a", [None, 4], sequence=True),
        Bytes("a", default="é"),
        Raw("a", "bfloat16", 3),
        Image("a", mode="L"),
        Record(),
    ],
    ids=repr,
)
def test_features_are_values_that_can_be_pasted(feature):
    assert {feature} == {eval(repr(feature), {"dt": dt, "torch": torch}), pickle.loads(pickle.dumps(feature))}


def test_arguments_have_one_form():
    assert (
        Int64("a", 2, np.array([1, 2])) == Int64("a", torch.Size([2]), torch.tensor([1, 2])) == Int64("a", (2,), (1, 2))
    )
    dtypes = [torch.float16, np.float16, np.dtype("<f2"), "float16", "torch.half"]
    assert {Raw("a", dtype, ()).dtype for dtype in dtypes} == {torch.float16}


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Int64(b"a"), "name first"),
        (lambda: Int64("a", (-1,)), "None for any length"),
        (lambda: Int64("a", (2, None)), "positive integers"),
        (lambda: Int64("a", None), "positive integers"),
        (lambda: Int64("a", (2**40,)), "more values"),
        (lambda: Int64("a", (None,), 0), "Remove default"),
        (lambda: Int64("a", (3,), [1, 2]), "Give one, or all 3"),
        (lambda: Int64("a", default=0.5), "cannot hold"),
        (lambda: Int64("a", default=2**63), "cannot hold"),
        (lambda: Int64("a", offset=0.5), "offset"),
        (lambda: Bytes("a", default=3), "cannot hold"),
        (lambda: Raw("a", ">i4", ()), "little-endian"),
        (lambda: Raw("a", "tensor", ()), "dtype"),
        (lambda: Raw("a", None, ()), "dtype"),
        (lambda: Image("a", [abs]), "Compose"),
        (lambda: Image("a", mode="BGR"), "mode"),
        (lambda: flatten({"a": Int64}), "Use Int64"),
        (lambda: flatten({}), "empty"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_batch_mirrors_the_features():
    flat, structure = flatten({"z": [Int64("a"), (Int64("b"),)], "y": Pair(Int64("c"), Int64("a"))})
    batch = pickle.loads(pickle.dumps(structure)).rebuild([feature.key for feature in flat])
    assert batch == {"z": ["a", ("b",)], "y": ("c", "a")}
    assert list(batch) == ["z", "y"] and batch["y"].x == "c"
    assert flatten(Record())[1].rebuild(["column"]) == "column"


def test_items_are_a_leaf():
    assert tree_leaves({"a": Items([b"x", b"y"])}) == [[b"x", b"y"]]


def test_padding():
    rows = Ragged(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 3, 3, 4]))
    assert rows.lengths.tolist() == [3, 0, 1]
    assert rows.to_padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert rows.to_padded(-1, length=2).tolist() == [[1, 2], [-1, -1], [4, -1]]
    nested = Ragged(rows, torch.tensor([0, 1, 3])).to_padded(9)
    assert nested.tolist() == [[[1, 2, 3], [9, 9, 9]], [[9, 9, 9], [4, 9, 9]]]
    assert Ragged(torch.empty(0, 4), torch.tensor([0, 0])).to_padded().shape == (1, 0, 4)


def test_padding_to_a_given_length_reads_no_tensor():
    assert Ragged(torch.empty(5, 4, device="meta"), torch.empty(3, dtype=torch.int64, device="meta")).to_padded(
        length=7
    ).shape == (2, 7, 4)
