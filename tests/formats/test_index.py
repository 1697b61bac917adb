import numpy as np
import pytest

from dali_torch.cache.indexes import pack_index, unpack_index
from dali_torch.errors import DataError
from dali_torch.formats.tfrecord.framing import scan
from dali_torch.formats.tfrecord.index import format_index, read_index
from tests.records import write_index, write_records

TEXT = "0 20\n20 100\n120 16\n"
BOUNDS = [0, 20, 120, 136]


def read(text):
    return read_index(text if isinstance(text, bytes) else text.encode(), "a.idx", "a", 136).tolist()


@pytest.mark.parametrize("sizes", [[], [0], [83, 84, 0, 9000, 100_000, 1]])
def test_text_is_that_of_tfrecord2idx(tmp_path, sizes):
    path = write_records(tmp_path / "a", map(bytes, sizes))
    assert format_index(scan([path.read_bytes()], "a")) == write_index(path).read_bytes()


def test_offsets_beyond_32_bits():
    bounds = np.arange(6) * 2**31
    assert read_index(format_index(bounds), "a.idx", "a", bounds[-1]).tolist() == bounds.tolist()


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "  \n\n "),
        TEXT.replace(" ", "\t"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "120 16\n0 20\n020 100\n",
    ],
)
def test_spellings_of_one_index(text):
    assert read(text) == BOUNDS


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("line", ["20", "20 100 7", "20 -100", "20,100", "20 1e2", "offset size", "20 " + "9" * 30])
def test_junk_names_its_line(line, ending):
    with pytest.raises(DataError, match=f"a.idx: line 3 is '{line}'"):
        read(ending.join(["0 20", "", line, "120 16"]))


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "a: the index a.idx covers 0 of its 136 bytes"),
        ("0 20\n20 100\n", "a: the index a.idx covers 120 of its 136 bytes"),
        ("0 20\n120 16\n", "a, record 1: the index a.idx puts it at byte 120, not 20"),
        ("20 100\n120 16\n", "a, record 0: the index a.idx puts it at byte 20, not 0"),
        (TEXT + "0 20\n", "a, record 1: .* repeated"),
        (TEXT + "136 16\n", "a, record 3: .* cut short"),
        ("0 130\n130 6\n", "a, record 1: the index a.idx gives it 6 bytes"),
    ],
)
def test_an_index_must_tile_its_file(text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_the_cached_form_notices_any_change():
    data = pack_index(np.array(BOUNDS), {"a": 77}, b"key")
    assert data.startswith(b"DTINDEX3") and data[24:] == b'{"a":77}' + np.array(BOUNDS, "<i8").tobytes()
    bounds, notes = unpack_index(data, b"key")
    assert (bounds.tolist(), notes) == (BOUNDS, {"a": 77})
    assert unpack_index(data, b"other") is None
    assert unpack_index(b"DTINDEX2" + data[8:], b"key") is None
    for at in range(len(data)):
        assert unpack_index(data[:at], b"key") is None
        assert unpack_index(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], b"key") is None
