"""Features that are inferred when a dataset opens hold for all its records, and paths find all its files."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dali_torch as dt
from dali_torch.formats.example import census
from dali_torch.formats.example.infer import survey
from tests.records import example, frame, sequence_example, write_index, write_records

RARE = [example(id=n, size=[1.0] * (2 + (n == 1700)), **({} if n == 1522 else {"tip": n})) for n in range(3000)]


@pytest.mark.parametrize("compressed", [False, True])
def test_one_odd_record_in_thousands_makes_a_feature_ragged(tmp_path, monkeypatch, compressed):
    for name, part in (("a", RARE[:1000]), ("b", RARE[1000:])):
        stream = b"".join(map(frame, part))
        (tmp_path / name).write_bytes(gzip.compress(stream) if compressed else stream)
    expected = {"id": dt.Int64("id"), "size": dt.Float32("size", (None,)), "tip": dt.Int64("tip", (None,))}
    assert dt.TFRecordDataset(tmp_path).features == expected
    monkeypatch.setattr(census.Census, "count", lambda *_: pytest.fail("The answer was not kept."))
    (batch,) = dt.DataLoader(dt.TFRecordDataset(tmp_path), 3000)
    assert (batch["tip"].lengths == 0).nonzero().tolist() == [[1522]]
    assert dt.TFRecordDataset(tmp_path, features={"tip": "int"}).features == {"tip": expected["tip"]}


def test_with_an_index_the_error_names_the_feature_to_paste(tmp_path):
    path = write_records(tmp_path / "a", RARE[:1600])
    with pytest.raises(dt.DataError, match=r"record 1522.*write dt.Int64\('tip', shape=\(None,\)\)"):
        list(dt.DataLoader(dt.TFRecordDataset(path, write_index(path)), 500))


def test_a_key_of_two_kinds_is_refused_at_once(tmp_path):
    path = write_records(tmp_path / "a", [example(id=n, fare=1 if n == 1234 else 0.5) for n in range(3000)])
    with pytest.raises(dt.DataError, match=r"'fare' is stored as Float32.*Int64.*features=\{'id': dt.Int64\('id'\)\}"):
        dt.TFRecordDataset(path)
    assert dt.TFRecordDataset(path, on_error="replace").features["fare"] == dt.Float32("fare")


def test_more_keys_than_a_census_holds_prove_no_key_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(census, "MOST_KEYS", 4)
    path = write_records(tmp_path / "a", [example(**{f"k{n}": n}) for n in range(9)])
    with pytest.warns(UserWarning, match="k8"):
        dt.TFRecordDataset(path, features=dt.Int64("k8", (None,)))


values = st.none() | st.lists(st.integers(-9, 999), max_size=3).map(lambda row: np.array(row, np.int64))
records = st.tuples(*(st.dictionaries(st.sampled_from("abc"), each) for each in (values, st.lists(values, max_size=3))))


@given(st.lists(records, min_size=1, max_size=6), st.integers(1, 200))
def test_a_census_counts_what_was_written_however_it_arrives(written, chunk):
    payloads = [sequence_example(context, **lists) for context, lists in written]
    stream, counter = b"".join(map(frame, payloads)), census.Census()
    for at in range(0, len(stream), chunk):
        counter.feed(stream[at : at + chunk])
    expected = {}
    for context, lists in written:
        for name, steps in [((key, False), [row]) for key, row in context.items()] + [
            ((key, True), steps) for key, steps in lists.items()
        ]:
            expected.setdefault(name, []).append(steps)
    found = {(key, sequence): tally for key, sequence, tally in counter.findings().tallies}
    assert found.keys() == expected.keys() and counter.findings()[:3] == (len(written), 0, 0)
    for name, rows in expected.items():
        lengths = [len(step) for steps in rows for step in steps if step is not None]
        whole = sum(all(step is not None for step in steps) for steps in rows)
        assert found[name][:5] == (len(rows), whole, 0, 0, len(lengths))
        assert not lengths or found[name][5:] == (min(lengths), max(lengths))


def test_only_the_last_of_two_entries_counts():
    assert survey([example(a=[1.0, 2.0]) + example(a=1)]).features() == {"a": dt.Int64("a")}


def delimited(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize(
    "payload",
    [
        delimited(1, example(label=1)) * 2 + delimited(2, example(query="q")),  # An ExampleListWithContext.
        delimited(1, delimited(1, delimited(1, b"\xff\xfe") + delimited(2, b""))),
        delimited(1, delimited(1, delimited(1, b"name") + b"\x10\x05")),
        b"\x08\x01" + delimited(3, b"name"),
    ],
)
def test_bytes_that_merely_parse_are_no_examples(tmp_path, payload):
    assert dt.TFRecordDataset(write_records(tmp_path / "a", [payload] * 3)).features == {"record": dt.Record()}
    with pytest.raises(dt.DataError, match=r"no record has.*not Examples"):
        dt.TFRecordDataset(tmp_path / "a", features=dt.Int64("label", (None,)))
    write_records(tmp_path / "b", [example(label=1)] * 9)
    with pytest.raises(dt.DataError, match="/a: its records are not Examples"):
        dt.TFRecordDataset(tmp_path)


def test_public_records(public_data):
    assert dt.TFRecordDataset(public_data / "records/ranking.tfrecord").features == {"record": dt.Record()}
    assert len(list(dt.DataLoader(dt.TFRecordDataset(public_data / "records/taxi.tfrecord.gz"), 100))) == 5


@pytest.mark.parametrize(("first", "ending"), [(0, ""), (0, ".tfrecord"), (1, ".gz")])
def test_a_missing_shard_is_named_if_the_pattern_would_match_it(tmp_path, first, ending):
    names = [f"train-{first + number:05}-of-00003{ending}" for number in range(3)]
    paths = [write_records(tmp_path / name, [example(id=0)]) for name in names]
    assert len(dt.TFRecordDataset(tmp_path)) == 3
    paths.pop(1).unlink()
    for pattern in (tmp_path, tmp_path / "train-*", tmp_path / "**", [tmp_path / "*-of-*"]):
        with pytest.raises(dt.DataError, match=f"{names[1]}: this shard is missing"):
            dt.TFRecordDataset(pattern)
    for chosen in (paths, tmp_path / f"train-0000[{first}{first + 2}]-*"):
        assert len(dt.TFRecordDataset(chosen)) == 2


def test_partitions_and_download_marks(tmp_path):
    for number, name in enumerate(["day=1/hour=1/part-0", "day=1/hour=2/part-0", "day=2/part-0"]):
        write_records(tmp_path / name, [example(id=number)])
    for name in ("_SUCCESS", "day=2/part-0:Zone.Identifier", "day=2/.part-0.crc", "day=2/_temporary/part-1"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("[ZoneTransfer]\r\nZoneId=3\r\n")
    assert [int(sample["id"]) for sample in dt.TFRecordDataset(tmp_path)] == [0, 1, 2]
    assert len(dt.TFRecordDataset(tmp_path / "day=2")) == 1
