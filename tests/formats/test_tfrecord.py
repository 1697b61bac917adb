import gzip
import io
import random
import struct
import tarfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tfrecord.writer import TFRecordWriter

from dali_torch.errors import BadRow, DataError
from dali_torch.formats import compression
from dali_torch.formats.tfrecord import framing as tfrecord
from tests.records import frame, pack

RECORDS = [frame(b"first"), frame(b""), frame(b"the third record")]
STREAM = b"".join(RECORDS)
OWNERS = [record for record, data in enumerate(RECORDS) for _ in data]


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def bounds_of(data, chunk=1000):
    chunks = pieces(data, chunk)
    if tfrecord.is_compressed(data[: tfrecord.SNIFF_SIZE], "data"):
        chunks = compression.inflate(chunks, "data")
    return tfrecord.scan(chunks, "data")


def flipped(data, bit):
    return (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")


def test_tensorflows_own_bytes():
    data = bytes.fromhex("0000000000000000 29039807 d8ea82a2 0300000000000000 b099490e 616263 6e57f121")
    assert bounds_of(data).tolist() == [0, 16, 35]
    tfrecord.verify(pack([data])[0], np.array([16, 0]), np.array([19, 16]))


@given(
    st.lists(st.binary(max_size=60), max_size=8),
    st.integers(1, 100),
    st.sampled_from([bytes, gzip.compress, zlib.compress]),
)
def test_boundaries_do_not_depend_on_chunks(payloads, chunk, compress):
    data = compress(b"".join(map(frame, payloads)))
    assert np.diff(bounds_of(data, chunk)).tolist() == [len(payload) + 16 for payload in payloads]


def test_any_flipped_bit_names_its_record():
    _, starts, sizes = pack(RECORDS)
    for bit in range(8 * len(STREAM)):
        data, record = flipped(STREAM, bit), OWNERS[bit // 8]
        with pytest.raises(BadRow, match="checksum") as caught:
            tfrecord.verify(pack([data])[0], starts, sizes)
        assert caught.value.row == record
        if bit // 8 - starts[record] < tfrecord.HEADER:
            with pytest.raises(DataError, match=f"data, record {record}: .*checksum"):
                bounds_of(data)


def test_any_cut_names_its_record():
    for size in range(1, len(STREAM)):
        if OWNERS[size] == OWNERS[size - 1]:
            with pytest.raises(DataError, match=f"data, record {OWNERS[size]}: the file ends"):
                bounds_of(STREAM[:size], 7)


@pytest.mark.parametrize("start, size", [(0, 20), (0, 22), (0, 5), (-1, 21), (60, 21), (0, 2**63 - 1)])
def test_a_wrong_place_or_size_is_refused(start, size):
    with pytest.raises(BadRow, match="index"):
        tfrecord.verify(pack(RECORDS)[0], np.array([start]), np.array([size]))


@pytest.mark.parametrize("size", [35_615, 559_903, 40_056])
def test_plain_files_that_begin_with_compression_magic(size):
    data = frame(bytes(size))
    assert bounds_of(data, 1 << 20).tolist() == [0, size + 16]
    with pytest.raises(DataError, match="data, record 0"):
        bounds_of(flipped(data, 70))


def test_gzip_members_and_padding():
    data = gzip.compress(STREAM[:30]) + gzip.compress(b"") + gzip.compress(STREAM[30:]) + bytes(100)
    assert b"".join(compression.inflate(pieces(data, 9), "data")) == STREAM


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_damaged_compressed_streams(compress):
    data = compress(b"".join(frame(random.Random(seed).randbytes(1000)) for seed in range(10)))
    with pytest.raises(DataError, match=r"data, record 4: .*cut short"):
        bounds_of(data[:4500])
    for damaged in (data[:-1], flipped(data, 8 * 5000), data + b"junk"):
        with pytest.raises(DataError, match=r"data, record \d+: the compressed stream is damaged"):
            bounds_of(damaged)


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return file.getvalue()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "what, data",
    [
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"),
        ("HTML", b"\n<!DOCTYPE html><html></html>"),
        ("an index", b"0 1234\n1234 99\n"),
        ("JSON", b'\xef\xbb\xbf{\n "name": "mnist"}'),
        ("zip", b"PK\x03\x04" + bytes(30)),
        ("Parquet", b"PAR1" + bytes(30)),
        ("tar", tar()),
        ("text", b"name,label\ncat,1\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(what, data, compress):
    with pytest.raises(DataError, match=f"data: this is not a TFRecord file. It seems to be .*{what}"):
        bounds_of(compress(data))


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("length", [2**31 + 1, 2**64 - 1])
def test_a_record_above_the_limit(length, before):
    header = struct.pack("<Q", length)
    with pytest.raises(DataError, match=f"record {before}: .*limit of 2 GiB"):
        bounds_of(frame(b"") * before + header + TFRecordWriter.masked_crc(header))


def test_a_bomb_is_refused_early(monkeypatch):
    monkeypatch.setattr(compression, "INFLATION_ALLOWANCE", 1 << 20)
    member = gzip.compress(frame(bytes(1 << 20)))
    assert len(bounds_of(member)) == 2
    chunks = iter([member] * 1000)
    with pytest.raises(DataError, match="inflates past the limit"):
        tfrecord.scan(compression.inflate(chunks, "data"), "data")
    assert len(list(chunks)) > 990
