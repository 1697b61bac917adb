import pickle
import pickletools

import numpy as np
import pytest

from dali_torch.errors import DataError
from dali_torch.formats import cifar
from tests.cifar import python2_pickle

ROWS = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
BATCH = {"data": ROWS, "labels": [4, 0, 9]}


def test_the_look_alike_has_python_2_strings_and_names():
    opcodes = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(python2_pickle(BATCH))]
    assert {("SHORT_BINSTRING", "data"), ("GLOBAL", "numpy.core.multiarray _reconstruct")} <= set(opcodes)
    assert "BINSTRING" in dict(opcodes) and "BINUNICODE" not in dict(opcodes)


@pytest.mark.filterwarnings("error")
def test_python_2_pickle():
    pictures, labels = cifar.parse_python_batch(python2_pickle(BATCH), "f", 10)
    assert np.array_equal(pictures, ROWS.reshape(3, 3, 32, 32)) and labels == [4, 0, 9]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("labels", [[4, 0, 9], np.array([4, 0, 9], ">i4"), list(np.array([4, 0, 9]))])
@pytest.mark.parametrize("order", "CF")
def test_pickles_saved_again_by_python_3(protocol, labels, order):
    content = pickle.dumps({b"data": np.asarray(ROWS, order=order), "fine_labels": labels}, protocol)
    pictures, found = cifar.parse_python_batch(content, "f", 10)
    assert np.array_equal(pictures.reshape(3, -1), ROWS)
    assert found == [4, 0, 9] and {type(label) for label in found} == {int}


def test_a_pickle_cannot_run_code(tmp_path):
    content = f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR.".encode()
    with pytest.raises(DataError, match=r"^f: .*os\.mkdir, which is not allowed"):
        cifar.parse_python_batch(content, "f", 10)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({**BATCH, "data": ROWS[:, :1024]}, r"uint8 \[3, 1024\], not uint8 \[N, 3072\]"),
        ({**BATCH, "data": ROWS.astype(np.float32)}, "float32"),
        ({**BATCH, "data": ROWS.astype(object)}, "object are not allowed"),
        ({**BATCH, "data": "text"}, "is a str"),
        ({**BATCH, "labels": [1, 2]}, "one label for each of its 3"),
        ({**BATCH, "labels": [1, 10, 2]}, "record 1: its label is 10, not one of 0 to 9"),
        ({**BATCH, "labels": [1, 2, -1]}, "record 2: its label is -1"),
        ({**BATCH, "labels": [1.5, 2, 3]}, "record 0: its label is 1.5"),
        ({"data": ROWS}, r"no 'labels' or 'fine_labels', only \['data'\]"),
        ([1, 2], "not a pickle of CIFAR data"),
    ],
)
def test_wrong_contents(batch, message):
    with pytest.raises(DataError, match=message):
        cifar.parse_python_batch(pickle.dumps(batch), "f", 10)


@pytest.mark.parametrize("content", [b"", b"<html>", python2_pickle(BATCH)[:5000]], ids=["empty", "page", "cut"])
def test_damaged_pickles(content):
    with pytest.raises(DataError, match="not a pickle"):
        cifar.parse_python_batch(content, "f", 10)


def test_class_names():
    assert cifar.parse_python_classes(python2_pickle({"names": ["café", "b"]}), "f", "names") == ["café", "b"]
    assert cifar.parse_binary_classes(b"a\r\nb c\n\n", "f") == ["a", "b c"]
    with pytest.raises(DataError, match="not a list of class names"):
        cifar.parse_python_classes(python2_pickle({"names": [1]}), "f", "names")
    with pytest.raises(DataError, match="no class names"):
        cifar.parse_binary_classes(b"\n", "f")


def test_binary_records():
    content = bytes([3, 77]) + bytes([1] * 1024 + [2] * 1024 + [3] * 1024)
    pictures, labels = cifar.parse_binary_batch(content, "f", 100, label_bytes=2)
    assert labels == [77] and (cifar.interleave([pictures]) == [1, 2, 3]).all()
    with pytest.raises(DataError, match="record 0: its label is 77"):
        cifar.parse_binary_batch(content, "f", 10, label_bytes=2)
    for damaged in (b"", content[:-1]):
        with pytest.raises(DataError, match="records of 3,074 bytes"):
            cifar.parse_binary_batch(damaged, "f", 100, label_bytes=2)
