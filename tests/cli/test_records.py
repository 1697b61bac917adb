"""inspect, index and verify."""

import gzip
from itertools import accumulate

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import dali_torch as dt
from dali_torch.cli.salvage import salvage
from dali_torch.images.decode import table_store
from tests.cli.conftest import picture
from tests.records import example, frame, sequence_example, write_index, write_records


def numbered(count):
    return [example(x=list(range(number % 7 + 1))) for number in range(count)]


def with_pictures(pictures):
    return [example(photo=each, label=number) for number, each in enumerate(pictures)]


def damaged(payloads, flips):
    """The framed records, with one byte flipped at each (record, offset)."""
    frames = [bytearray(frame(payload)) for payload in payloads]
    for record, offset in flips:
        frames[record][offset] ^= 0x55
    return b"".join(frames)


def test_inspect_describes_features_and_its_code_reads_them(tmp_path, cli):
    payloads = [example(photo=picture(0), x=[1.0, 2.0], **({"y": n} if n % 4 else {})) for n in range(8)]
    paths = [write_records(tmp_path / "a", payloads[:3]), write_records(tmp_path / "b", payloads[3:])]
    facts = cli("inspect", tmp_path, "--json")
    assert (facts["files"], facts["records"], facts["bytes"]) == (2, 8, sum(path.stat().st_size for path in paths))
    sizes = list(map(len, payloads))
    assert facts["record_bytes"] == {"min": min(sizes), "mean": sum(sizes) / 8, "max": max(sizes)}
    assert [(each["key"], each["kinds"], each["shape"], each["missing"]) for each in facts["features"]] == [
        ("photo", ["Bytes"], [], 0),
        ("x", ["Float32"], [2], 0),
        ("y", ["Int64"], [None], 0.25),
    ]
    assert facts["code"] in cli("inspect", tmp_path)
    dataset = eval(f"dt.TFRecordDataset(path, {facts['code']})", {"dt": dt, "path": tmp_path})
    assert next(iter(dt.DataLoader(dataset, 8, num_workers=0)))["photo"].shape == (8, 3, 96, 100)


def test_inspect_copes_with_empty_files_other_payloads_and_folders(tmp_path, photos, cli):
    assert "0 records" in cli("inspect", write_records(tmp_path / "empty", []))
    assert "dt.Record()" in cli("inspect", write_records(tmp_path / "other", [b"\xff\xff"] * 3))
    assert "(sequence)" in cli("inspect", write_records(tmp_path / "steps", [sequence_example(x=[1, 2])]))
    assert cli("inspect", photos, "--json")["classes"] == {"ant": 4, "bee": 4, "cat": 4}


def test_index_is_that_of_tfrecord2idx_and_replaces_a_stale_one(tmp_path, cli):
    paths = [write_records(tmp_path / "data" / f"{count}.tfrecord", numbered(count)) for count in (0, 1, 500)]
    (tmp_path / "data" / "500.tfrecord.idx").write_text("0 17\n")
    assert cli("index", tmp_path / "data", "--json")["records"] == 501
    cli("index", *paths, "--out", tmp_path / "elsewhere")
    for path in paths:
        expected = write_index(path, tmp_path / "oracle").read_bytes()
        assert path.with_name(f"{path.name}.idx").read_bytes() == expected
        assert (tmp_path / "elsewhere" / f"{path.name}.idx").read_bytes() == expected


def test_index_goes_on_past_a_bad_file_and_writes_nothing_for_it(tmp_path, cli):
    (tmp_path / "cut").write_bytes(damaged(numbered(5), [])[:-3])
    (tmp_path / "packed").write_bytes(gzip.compress(damaged(numbered(4), [])))
    write_records(tmp_path / "sound", numbered(3))
    facts = cli("index", tmp_path, "--json", code=1)
    assert [(each["file"], each["record"]) for each in facts["problems"]] == [(str(tmp_path / "cut"), 4)]
    assert facts["records"] == 7
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "packed", "sound", "sound.idx"]


def test_index_refuses_clashing_names_and_a_place_that_it_cannot_write(tmp_path, cli):
    paths = [write_records(tmp_path / folder / "same", numbered(1)) for folder in "ab"]
    assert "one name" in cli("index", *paths, "--out", tmp_path / "out", code=2)
    assert "cannot be written" in cli("index", paths[0], "--out", paths[1], code=2)


@pytest.mark.parametrize("as_records", [True, False])
def test_seek_stores_a_table_for_each_jpeg(as_records, tmp_path, photos, cli):
    pictures = [path.read_bytes() for path in sorted(photos.glob("*/*"))]
    source = write_records(tmp_path / "a", with_pictures(pictures)) if as_records else photos
    assert cli("index", source, "--seek", "--json")["seek_tables"] == 11
    assert [bool(table_store().get(xxhash.xxh3_128_digest(each))) for each in pictures] == [True] * 11 + [False]


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_verify_lists_every_kind_of_fault(encode, tmp_path, cli):
    pictures = [picture(number) for number in range(14)]
    pictures[3], pictures[9] = b"no picture", pictures[9][:2000]
    payloads = with_pictures(pictures)
    payloads[6], payloads[7], payloads[11] = b"\xff\xff", example(label=7), example(photo=picture(0), label=1.5)
    (tmp_path / "a").write_bytes(encode(damaged(payloads, [(0, 1), (2, 50), (4, 9), (5, -1)])[:-5]))
    write_records(tmp_path / "b", with_pictures([picture(0)]))
    facts = cli("verify", tmp_path, "--json", code=1)
    assert [each["record"] for each in facts["problems"]] == [0, 2, 3, 4, 5, 6, 7, 9, 11, 13]
    assert {each["file"] for each in facts["problems"]} == {str(tmp_path / "a")}
    assert facts["pictures"] == 5


def test_verify_checks_indexes_compressed_streams_and_named_keys(tmp_path, cli):
    path = write_records(tmp_path / "a", numbered(5))
    write_index(path)
    assert "5 records, 0 sound pictures: 0 problems" in cli("verify", path)
    assert "no picture under 'photo'" in cli("verify", path, "--image", "photo", code=1)
    write_records(path, numbered(5)[::-1])
    assert "another file's" in cli("verify", path, code=1)
    (tmp_path / "b").write_bytes(gzip.compress(path.read_bytes())[:-9])
    assert "compressed stream" in cli("verify", tmp_path / "b", code=1)


def test_verify_lists_the_bad_pictures_of_a_folder(photos, cli):
    (photos / "ant" / "00.jpg").write_bytes(b"")
    (photos / "bee" / "04.jpg").write_bytes(picture(4)[:2000])
    (photos / "cat" / "link.jpg").symlink_to("nowhere")
    facts = cli("verify", photos, "--json", code=1)
    assert [each["file"].rpartition("/")[2] for each in facts["problems"]] == ["00.jpg", "04.jpg", "link.jpg"]
    assert facts["pictures"] == 10


@given(st.lists(st.tuples(st.binary(max_size=40), st.none() | st.integers(0, 11)), max_size=12), st.integers(1, 90))
def test_salvage_finds_just_the_records_with_sound_headers(records, step):
    payloads = [payload for payload, _ in records]
    stream = damaged(payloads, [(number, flip) for number, (_, flip) in enumerate(records) if flip is not None])
    starts = accumulate((len(payload) + 16 for payload in payloads), initial=0)
    expected = [
        (start, frame(payload)) for start, (payload, flip) in zip(starts, records, strict=False) if flip is None
    ]
    assert expected == [
        (found.offset + start, found.buffer[start : start + size].tobytes())
        for found in salvage((stream[at : at + step] for at in range(0, len(stream), step)), 20)
        for start, size in zip(found.starts, found.sizes, strict=True)
    ]
