"""`Text`, `Json` and `Tensor`."""

import io
import json

import numpy as np
import pytest
import torch

import dali_torch as dt
from tests.records import example, sequence_example, write_records

# What TensorFlow 2.22's `tf.io.serialize_tensor` gave.
SERIALIZED = {
    "08011208120208021202080222100000c03f000000400000404000008040": torch.tensor([[1.5, 2], [3, 4]]),
    "0809120022080700000000000000": torch.tensor(7),
    "080a12041202080222020100": torch.tensor([True, False]),
    "08031206120012020803": torch.zeros(0, 3, dtype=torch.int32),
    "080e1204120208012202c03f": torch.tensor([1.5], dtype=torch.bfloat16),
    "08131204120208012202003e": torch.tensor([1.5], dtype=torch.float16),
    "081112041202080122020102": torch.tensor([513], dtype=torch.uint16),
    "08121204120208012210000000000000f03f0000000000000040": torch.tensor([1 + 2j], dtype=torch.complex128),
}
ARRAYS = [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">f4"), np.array(True), np.zeros((0, 2), np.uint8)]


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def dataset(folder, feature, values, **options):
    path = write_records(folder / "a", [example(x=value) for value in values])
    return dt.TFRecordDataset(path, features=feature, **options)


def batch(data, **options):
    return next(iter(dt.DataLoader(data, len(data), **options)))


@pytest.mark.parametrize("workers", [0, 2])
def test_text_and_json(tmp_path, workers):
    values = [{"a": [1, None]}, [1, 2], "größe", 3] * 20
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    data = dataset(tmp_path, (dt.Text("x"), dt.Json("x")), ["\ufeff" + texts[0], *texts[1:]])
    assert batch(data, num_workers=workers) == (texts, values)
    assert data[1] == (texts[1], values[1])


def test_text_with_a_shape_a_default_or_steps(tmp_path):
    path = write_records(tmp_path / "a", [sequence_example({"x": ["a", "é"]}, s=["b", "c"]), sequence_example(s=[])])
    features = dt.Text("x", (None,)), dt.Text("y", default="none"), dt.Text("s", sequence=True)
    assert batch(dt.TFRecordDataset(path, features=features)) == ([["a", "é"], []], ["none"] * 2, [["b", "c"], []])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(bytes.fromhex(text), tensor) for text, tensor in SERIALIZED.items()]
    + [(saved(array), torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))) for array in ARRAYS],
)
def test_tensors_keep_shape_and_type(tmp_path, stored, expected):
    data = dataset(tmp_path, dt.Tensor("x"), [stored] * 2)
    for given in (data[0], *batch(data)):
        assert (given.dtype, given.shape, given.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def test_tensors_of_unequal_length(tmp_path):
    arrays = [np.full((n, 2), n) for n in (1, 0, 2)]
    data = dataset(tmp_path, dt.Tensor("x"), map(saved, arrays))
    with pytest.raises(dt.DataError, match=r"record 1.*unequal size"):
        batch(data)
    assert [each.tolist() for each in batch(data, collate_fn=list)] == [array.tolist() for array in arrays]
    data.features = dt.Tensor("x", ragged=True)
    assert batch(data).to_padded().tolist() == [[[1, 1], [0, 0]], [[0, 0], [0, 0]], [[2, 2], [2, 2]]]


@pytest.mark.parametrize(
    ("feature", "bad", "cause"),
    [
        (dt.Text("x"), b"\xff", "not UTF-8"),
        (dt.Json("x"), b"{", "not JSON"),
        (dt.Json("x"), b"[" * 100_000, "not JSON"),
        (dt.Tensor("x"), b"\xff\xd8\xff", "not a tensor"),
        (dt.Tensor("x"), b"", "not a tensor"),
        (dt.Tensor("x"), bytes.fromhex("0807120412020801420161"), "strings"),
        (dt.Tensor("x"), bytes.fromhex("0801120c120a08ffffffffffffffff3f"), "0 bytes do not make"),
        (dt.Tensor("x"), saved(np.array([{}])), "pickled"),
        (dt.Tensor("x"), saved(np.array(["a"])), "not a tensor"),
        (dt.Tensor("x"), saved(np.arange(4))[:-8], "not a tensor"),
        (dt.Tensor("x"), saved(np.arange(4))[:30], "header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_named_or_replaced(tmp_path, feature, bad, cause):
    values = [saved(np.arange(4)) if isinstance(feature, dt.Tensor) else b"1"] * 5
    values[3] = bad
    with pytest.raises(dt.DataError, match=f"a, record 3: 'x' is .*{cause}|a, record 3: 'x' is {cause}"):
        batch(dataset(tmp_path, feature, values))
    with pytest.warns(UserWarning, match="record 3"):
        assert len(batch(dataset(tmp_path, feature, values, on_error="replace"), num_workers=0)) == 5
