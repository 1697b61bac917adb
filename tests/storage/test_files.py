import os
import pickle

import numpy as np
import pytest

from dali_torch.errors import DataError
from dali_torch.storage import files
from dali_torch.storage.paths import Finder

DATA = bytes(range(250)) * 4


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def store(request, tmp_path):
    """Stores bytes under one name, and gives the File."""
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None

    def store(data):
        if bucket:
            return Finder().get(bucket.put("in/a.bin", data))
        (tmp_path / "a.bin").write_bytes(data)
        return Finder().get(tmp_path / "a.bin")

    return store


def test_ranges(store):
    file = pickle.loads(pickle.dumps(store(DATA)))
    assert (file.name, file.size, file.remote) == ("a.bin", 1000, file.uri.startswith("s3://"))
    assert file.read() == DATA
    assert file.read(999) == DATA[999:]
    assert file.read(10, 20) == DATA[10:30]
    assert file.read(1000) == b""


def test_reads_into_any_contiguous_buffer(store):
    array = np.zeros((3, 5), np.uint32)
    store(DATA).read_into(7, memoryview(array))
    assert array.tobytes() == DATA[7:67]


def test_chunks(store, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 400)
    assert list(store(DATA).chunks()) == [DATA[:400], DATA[400:800], DATA[800:]]


def test_empty_file(store):
    file = store(b"")
    assert (file.read(), list(file.chunks())) == (b"", [])


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (0, -1), (999, 2), (1001, None), (0, 2**60)])
def test_range_outside_the_file(offset, size):
    with pytest.raises(DataError, match=r"/a: .*outside its 1000 bytes"):
        files.File("/a", 1000, "1").read(offset, size)


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:10], b"", DATA * 2], ids=["same size", "short", "empty", "long"])
def test_replaced_file(store, new):
    file = store(DATA)
    store(new)
    if not file.remote:
        os.utime(file.uri, ns=(0, 0))  # two writes can fall in one tick of the clock
    with pytest.raises(DataError, match=r"a\.bin: it was replaced"):
        file.read(500, 10)


def test_deleted_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="a: it was deleted") as caught:
        files.File(str(tmp_path / "a"), 1, "1").read()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, DataError)
    assert str(copy) == str(caught.value)
