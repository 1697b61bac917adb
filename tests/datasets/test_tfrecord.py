"""Record files, sound and damaged, through the public API."""

import gzip
import multiprocessing
import os
import resource
import warnings
import zlib

import numpy as np
import pytest
import torch
from tfrecord import example_pb2
from tfrecord.reader import tfrecord_iterator

import dali_torch as dt
from dali_torch.storage import local
from tests.records import example, frame, sequence_example, write_index, write_records
from tests.sources import flip_bit, labels

ID = dt.Int64("id")


def numbered(path, count, first=0, padding=0):
    return write_records(path, [example(id=first + n, padding=b"x" * padding) for n in range(count)])


def one_batch(path, features):
    (batch,) = dt.DataLoader(dt.TFRecordDataset(path, features=features), 10_000)
    return batch


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_files_open_with_their_indexes(tmp_path, count):
    path = numbered(tmp_path / "a", count)
    loader = dt.DataLoader(dt.TFRecordDataset(path, write_index(path), ID), 4, True)
    assert (len(loader), sorted(labels(loader))) == (min(count, 1), list(range(count)))


@pytest.mark.parametrize("fault", ["empty", "foreign", "short"])
def test_a_wrong_index_is_refused_with_both_names(tmp_path, fault):
    path = numbered(tmp_path / "data", 9)
    index = write_index(numbered(tmp_path / "other", 9, padding=5) if fault == "foreign" else path, tmp_path / "index")
    index.write_text("".join(index.read_text().splitlines(True)[: {"empty": 0, "short": 5}.get(fault)]))
    with pytest.raises(dt.DataError) as caught:
        dt.TFRecordDataset(path, index, ID)
    assert str(path) in str(caught.value) and str(index) in str(caught.value)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS"),
        (b"<!DOCTYPE html><html></html>", "HTML"),
    ],
)
def test_other_files_are_recognised(tmp_path, content, kind):
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(dt.DataError, match=kind):
        dt.TFRecordDataset(tmp_path / "a.tfrecord")


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_files_are_shuffled_and_sharded_like_plain_ones(tmp_path, compress):
    plain = numbered(tmp_path / "plain", 1000, padding=500)
    (tmp_path / "packed").write_bytes(compress(plain.read_bytes()))
    orders = [
        [n for rank in range(2) for n in labels(dt.DataLoader(data, 64, True, rank=rank, world_size=2))]
        for data in (dt.TFRecordDataset(path, features=ID) for path in (plain, tmp_path / "packed"))
    ]
    assert orders[0] == orders[1] != sorted(orders[1]) == list(range(1000))


def test_inference_keeps_the_lists_of_a_sequence_example(tmp_path):
    path = write_records(tmp_path / "a", [sequence_example({"id": n}, steps=range(n)) for n in (2, 3)])
    batch = one_batch(path, None)
    assert (batch["id"].tolist(), batch["steps"].to_padded(-1).tolist()) == ([2, 3], [[0, 1, -1], [0, 1, 2]])


def test_several_strings(tmp_path):
    path = write_records(tmp_path / "a", [example(words=["a", "b", "c"])])
    assert one_batch(path, dt.Bytes("words", (None,))) == [[b"a", b"b", b"c"]]
    with pytest.raises(dt.DataError, match=r"record 0: .*3 strings"):
        one_batch(path, dt.Bytes("words"))


def test_ragged_rows_in_batches_that_are_read_together(tmp_path):
    rows = [[1.0, 2.0, 3.0], np.empty(0), [4.0], None, [5.0]]
    data = dt.TFRecordDataset(
        write_records(tmp_path / "a", [example(box=row) for row in rows]), None, dt.Float32("box", (None,))
    )
    batches = [(batch.values.tolist(), batch.offsets.tolist()) for batch in dt.DataLoader(data, 2)]
    assert batches == [([1, 2, 3], [0, 3, 3]), ([4], [0, 1, 1]), ([5], [0, 1])]


def test_a_missing_key_lists_those_present(tmp_path):
    with pytest.raises(dt.DataError, match=r"'image/encoded'.*\['img_raw', 'label'\]"):
        one_batch(write_records(tmp_path / "a", [example(img_raw=b"", label=1)]), dt.Image("image/encoded"))


@pytest.mark.parametrize(
    ("feature", "advice"),
    [
        (dt.Float32("boxs", (None,)), r"\['boxes', 'steps'\]\. Did you mean 'boxes'"),
        (dt.Raw("raw", "uint8", (None,)), "keys present"),
        (dt.Int64("step", default=0, sequence=True), "Did you mean 'steps'"),
        (dt.Int64("steps", (None,)), "pass sequence=True"),
        (dt.Float32("boxes", (None,), sequence=True), "remove sequence=True"),
    ],
)
def test_a_mistyped_variable_length_key_is_noticed_at_once(tmp_path, feature, advice):
    record = sequence_example({"boxes": [1.0]}, steps=[1])
    few, many = write_records(tmp_path / "few", [record] * 1000), write_records(tmp_path / "many", [record] * 1100)
    for path, index in ((few, write_index(few)), (many, None)):
        with pytest.raises(dt.DataError, match=f"no record has.*{advice}"):
            dt.TFRecordDataset(path, index, feature)
    with pytest.warns(UserWarning, match=f"records sampled.*{advice}"):
        dt.TFRecordDataset(many, write_index(many), feature)


def test_a_rare_variable_length_key_is_no_mistake(tmp_path):
    path = write_records(tmp_path / "a", [example(id=n, **({"rare": [1]} if n == 3 else {})) for n in range(500)])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert one_batch(path, dt.Int64("rare", (None,))).lengths.nonzero().tolist() == [[3]]


def test_fixed_features_read_no_record_at_construction(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_torch.sources.records.Records.read", lambda *_: pytest.fail("A record was read."))
    assert len(dt.TFRecordDataset(numbered(tmp_path / "a", 5), features=(ID, dt.Int64("absent", default=0)))) == 5


@pytest.mark.parametrize("indexed", [False, True])
def test_any_flipped_bit_or_cut_names_file_and_record(tmp_path, indexed):
    records = [frame(example(id=n)) for n in range(1, 10)]
    content, size = b"".join(records), len(records[0])
    (tmp_path / "sound").write_bytes(content)
    index = write_index(tmp_path / "sound", tmp_path / "index") if indexed else None
    for byte in range(size):
        flipped, cut = tmp_path / f"flipped-{byte}", tmp_path / f"cut-{byte}"
        flipped.write_bytes(content)
        flip_bit(flipped, 3 * size + byte, byte % 8)
        cut.write_bytes(content[: 8 * size + max(byte, 1)])
        for path, record in ((flipped, 3), (cut, 8)):
            with pytest.raises(dt.DataError) as caught:
                list(dt.DataLoader(dt.TFRecordDataset(path, index, ID), 4, num_workers=0))
            assert str(path) in str(caught.value) and f"record {record}" in str(caught.value)


@pytest.mark.parametrize("padding", [0, 6000], ids=["mapped", "read"])
@pytest.mark.parametrize("noticed", [False, True], ids=["between checks", "at a check"])
@pytest.mark.parametrize("change", ["truncate", "replace", "delete"])
def test_a_file_that_changes_while_it_is_read(tmp_path, monkeypatch, padding, noticed, change):
    monkeypatch.setattr(local, "_RECHECK_SECONDS", 0 if noticed else 1e6)
    path = numbered(tmp_path / "a", 300, padding=padding)
    loader = dt.DataLoader(dt.TFRecordDataset(path, features=ID), 50, num_workers=0)
    assert labels(loader) == list(range(300))
    if change == "replace":
        numbered(tmp_path / "new", 300, 1000, padding).replace(path)
    else:
        os.truncate(path, 100) if change == "truncate" else path.unlink()
    if noticed or change == "truncate":
        with pytest.raises(dt.DataError) as caught:
            list(loader)
        assert caught.value.file == str(path)
    else:
        assert labels(loader) == list(range(300))  # The version that was opened.


@pytest.mark.parametrize("mapped", [True, False])
def test_thousands_of_files_under_a_low_descriptor_limit(tmp_path, monkeypatch, mapped):
    if not mapped:
        monkeypatch.setattr(local, "_SMALL_RECORD", 0)
    for number in range(2000):
        write_index(numbered(tmp_path / f"{number:04}.tfrecord", 1, number))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 128, limits[1]))
    try:
        loader = dt.DataLoader(dt.TFRecordDataset(tmp_path / "*.tfrecord", features=ID), 64, True, num_workers=2)
        assert sorted(labels(loader)) == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_several_processes_index_the_same_files_at_once(tmp_path):
    for number in range(6):
        path = numbered(tmp_path / str(number), 200, 200 * number)
        path.write_bytes(gzip.compress(path.read_bytes()) if number % 2 else path.read_bytes())
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def rank():
        barrier.wait()
        assert labels(dt.DataLoader(dt.TFRecordDataset(tmp_path / "*", features=ID), 64)) == list(range(1200))

    processes = [context.Process(target=rank, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(tmp_path.iterdir())) == 6


def flat(value):
    value = value.tolist() if torch.is_tensor(value) else value
    return [leaf for part in value for leaf in flat(part)] if isinstance(value, list) else [value]


def stored(features):
    kinds = [(feature, feature.WhichOneof("kind")) for feature in features]
    return [value for feature, kind in kinds if kind for value in getattr(feature, kind).value]


@pytest.mark.parametrize("name", ["taxi", "mnist", "sequence"])
def test_public_files_give_what_protobuf_gives(public_data, name):
    path = public_data / "records" / f"{name}.tfrecord.gz"
    payloads = map(bytes, tfrecord_iterator(str(path), compression_type="gzip"))
    messages = [example_pb2.SequenceExample.FromString(payload) for payload in payloads]
    data = dt.TFRecordDataset(path)
    assert len(data) == len(messages)
    for batch, info in dt.DataLoader(data, 100, True, seed=0).with_info():
        rows = [messages[sample] for sample in info.ids.tolist()]
        assert {*rows[0].context.feature, *rows[0].feature_lists.feature_list} <= set(batch)
        for key, feature in data.features.items():
            column = batch[key]
            while isinstance(column, dt.Ragged):
                column = column.values
            if feature.sequence:
                expected = [step for row in rows for step in row.feature_lists.feature_list[feature.key].feature]
            else:
                expected = [row.context.feature[feature.key] for row in rows]
            np.testing.assert_array_equal(flat(column), stored(expected))


def test_public_records_that_are_not_examples(public_data):
    path = public_data / "records" / "not-examples.tfrecord"
    assert one_batch(path, dt.Record()) == [bytes(payload) for payload in tfrecord_iterator(str(path))]
