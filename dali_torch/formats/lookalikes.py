"""What a file seems to be, when it is not of the format that it was opened as."""

import re

_WEB_PAGE = rb"(?i)\s*<(!doctype|html|head|body|\?xml|error)"
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    rb"(\.\./)*\.git/annex/|/annex/objects/": "a git-annex pointer. Run `git annex get` to fetch the data",
    _WEB_PAGE: "an HTML or XML page from a failed download. Fetch it again",
    rb"(v1\.\d|\d+)[ \t]+\d+[ \t]*(\r|\n|\Z)": "an index. Pass it as index_path, and the data as path",
    rb'\s*[\[{]\s*[\[{"]': "JSON. Narrow the path to the record files",
    rb"PK\x03\x04": "a zip archive. Unpack it first",
    rb"(?s).{257}ustar": "a tar archive. If it is sound, WebDataset reads it",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18": "compressed, but not by GZIP or ZLIB. Decompress it first",
    rb"PAR1": "a Parquet file. Read it with ParquetDataset",
    rb"ARROW1": "an Arrow file. Convert it to Parquet first",
    rb"\x89HDF": "an HDF5 file. Convert it to TFRecords first",
    rb"\x93NUMPY": "a NumPy array. Convert it to TFRecords first",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "an ArrayRecord or Riegeli file. Convert it to TFRecords first",
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG": "a picture. Use ImageFolder for folders of pictures",
    rb"[\t\r\n -~]{12,}\Z": "text. Narrow the path to the record files",
}


def is_web_page(head: bytes) -> bool:
    return seems_to_be(head) == _LOOKALIKES[_WEB_PAGE]


def seems_to_be(head: bytes) -> str | None:
    """What a file that begins with these bytes is, and what to do with it."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next((what for pattern, what in _LOOKALIKES.items() if re.match(pattern, head)), None)
