import gzip
import io
import tarfile

import pytest

from dali_torch.errors import DataError
from dali_torch.formats.tar import read_members
from tests.cifar import pack

SOUND = pack({"./x/a": b"1" * 600, "x/b": b"22", "c": b"3"})


def read(content):
    return read_members(io.BytesIO(content), "f.tar.gz", {"a", "c", "absent"}, limit=1000)


@pytest.mark.parametrize("content", [SOUND, gzip.decompress(SOUND)], ids=["gzip", "plain"])
def test_members_are_found_by_base_name(content):
    assert read(content) == {"a": b"1" * 600, "c": b"3"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../a"}, "outside"),
        ({"name": "x/../../other"}, "outside"),
        ({"name": "/a"}, "outside"),
        ({"type": tarfile.SYMTYPE, "linkname": "b"}, "link"),
        ({"type": tarfile.LNKTYPE, "linkname": "b"}, "link"),
        ({"type": tarfile.FIFOTYPE}, "device"),
        ({"size": 1 << 40}, "claims 1,099,511,627,776 bytes"),
    ],
)
def test_unsafe_members(fields, message):
    member = tarfile.TarInfo("a")
    for field, value in fields.items():
        setattr(member, field, value)
    with pytest.raises(DataError, match=rf"^f\.tar\.gz: its member .*{message}"):
        read(member.tobuf() + bytes(1024))


def test_the_limit_is_on_all_members():
    with pytest.raises(DataError, match="may hold 1,000"):
        read(pack({"x": bytes(600), "y": bytes(600)}))


def test_two_files_of_one_name():
    with pytest.raises(DataError, match="two files named 'a'"):
        read(pack({"x/a": b"1", "y/a": b"2"}))


@pytest.mark.parametrize(
    "content",
    [b"", b"<html></html>", SOUND[: len(SOUND) // 2], SOUND[:-8] + bytes(4) + SOUND[-4:]],
    ids=["empty", "page", "cut", "crc"],
)
def test_damaged_archives(content):
    with pytest.raises(DataError, match="damaged, or is not a tar archive"):
        read(content)
