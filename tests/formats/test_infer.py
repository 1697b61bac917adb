import numpy as np
import pytest
import torch
from tfrecord.reader import tfrecord_iterator
from tfrecord.torch.dataset import TFRecordDataset

from dali_torch.batch import features as dt
from dali_torch.batch.features import Bytes, Float32, Int64, Record, flatten
from dali_torch.errors import DataError
from dali_torch.formats.example.infer import resolve, survey
from dali_torch.formats.example.parser import Parser
from tests.formats.oracle import expected, rows
from tests.records import example, pack, sequence_example, write_records


def batch_of(features, payloads):
    flat, structure = flatten(resolve(features, lambda: survey(payloads)))
    return structure.rebuild(Parser(flat).parse(*pack(payloads)))


def test_kinds_shapes_and_missing_values():
    common = {"label": 1, "point": [1.0, 2.0], "picture": b"\xff\xd8\xff\xe0", "never": None}
    payloads = [
        sequence_example(common | {"boxes": [1.0] * 4, "rare": "x"}, label=[1, 2], words=[["a"], ["b", "c"]]),
        sequence_example(common | {"boxes": np.array([], np.float32), "rare": None}, label=[3]),
    ]
    found = survey(payloads)
    assert found.features() == {
        "boxes": Float32("boxes", (None,)),
        "label": Int64("label"),
        "label/sequence": Int64("label", sequence=True),
        "never": Bytes("never", (None,)),
        "picture": Bytes("picture"),
        "point": Float32("point", (2,)),
        "rare": Bytes("rare", (None,)),
        "words": Bytes("words", (None,), sequence=True),
    }
    assert {s.key: s.missing for s in found.summaries if s.missing} == {"never": 1, "rare": 0.5, "words": 0.5}
    assert [summary.key for summary in found.summaries if summary.pictures] == ["picture"]
    assert eval(repr(found.features()), {"dt": dt}) == found.features()
    assert batch_of(None, payloads)["words"] == [[[b"a"], [b"b", b"c"]], []]


@pytest.mark.parametrize("payloads", [[], [b""], [b"some text", b"more text", example(a=1)]])
def test_what_is_not_examples_gives_records(payloads):
    assert survey(payloads).features() == {"record": Record()}


def test_one_bad_record_does_not_change_the_features():
    assert survey([example(a=1), b"\xff", example(a=2)]).features() == {"a": Int64("a")}


@pytest.mark.parametrize("description", [{"y": "int", "x": "float", "b": "byte"}, ["y", "x", "b"]])
def test_descriptions_give_what_the_tfrecord_package_gives(tmp_path, description):
    payloads = [example(y=n, x=[n, 0.5, 2], b=b"x" * n, other=1) for n in range(4)]
    theirs = TFRecordDataset(str(write_records(tmp_path / "a", payloads)), None, description)
    want, got = next(iter(torch.utils.data.DataLoader(theirs, 4))), batch_of(description, payloads)
    assert list(got) == list(want) and got.pop("b") == list(want.pop("b"))
    torch.testing.assert_close(got, want)


def test_descriptions_mix_with_features_and_sample_once():
    samples = [survey([example(a=[1, 2], b=1), example(a=3, b=1)])]
    features = resolve(({"a": "int", "b": "int", "c": Int64("b")}, [Record()]), samples.pop)
    assert features == ({"a": Int64("a", (None,)), "b": Int64("b", (1,)), "c": Int64("b")}, [Record()])
    assert resolve(features, samples.pop) == features


def test_bad_descriptions():
    with pytest.raises(ValueError, match="'byte', 'float', 'int'"):
        batch_of({"a": "long"}, [example(a=1)])
    with pytest.raises(DataError, match=r"keys present are \['a'\]"):
        batch_of(["b"], [example(a=1)])


@pytest.mark.parametrize("name, records, keys", [("mnist", 1000, 2), ("sequence", 4500, 3), ("taxi", 424, 18)])
def test_public_examples(public_data, name, records, keys):
    path = public_data / "records" / f"{name}.tfrecord.gz"
    payloads = [bytes(payload) for payload in tfrecord_iterator(str(path), compression_type="gzip")]
    features = survey(payloads).features()
    assert (len(payloads), len(features)) == (records, keys)
    for key, column in batch_of(features, payloads).items():
        assert rows(column) == [expected(payload, features[key]) for payload in payloads]


def test_public_records_of_another_protobuf(public_data):
    payloads = [bytes(payload) for payload in tfrecord_iterator(str(public_data / "records/not-examples.tfrecord"))]
    assert len(payloads) == 5 and batch_of(None, payloads) == {"record": payloads}
