"""The files that `dali-torch pack` writes beside its shards: the classes' names, and each record's label."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from dali_torch.errors import DataError
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder

LABEL_KEY = "image/class/label"
_VERSION = 1
_SHARD = re.compile(r"(.+)-\d+-of-\d+\.tfrecord")


def format_labels(shards: dict[str, tuple[int, list[int]]]) -> bytes:
    """From each shard's size in bytes and labels, by its name."""
    listed = {name: {"size": size, "labels": labels} for name, (size, labels) in shards.items()}
    return json.dumps({"version": _VERSION, "shards": listed}, separators=(",", ":")).encode()


def _beside(uris: list[str], ending: str) -> Iterator[File | None]:
    """For each set of shards, its side file."""
    finder = Finder()
    for stem in dict.fromkeys(match and match[1] for match in map(_SHARD.fullmatch, uris)):
        yield finder.get(f"{stem}-{ending}") if stem else None


def read_classes(uris: list[str]) -> list[str] | None:
    """None unless `pack` wrote all these shards, from the same classes."""
    found = [file and list(map(os.fsdecode, file.read().splitlines())) for file in _beside(uris, "classes.txt")]
    return found[0] if found[0] and all(each == found[0] for each in found) else None


def read_labels(uris: list[str], sizes: list[int]) -> list[int] | None:
    """The labels of all records. None unless they were noted for shards of these names and sizes."""
    noted: dict[tuple[str, int], list[int]] = {}
    for file in filter(None, _beside(uris, "labels.json")):
        try:
            saved = json.loads(file.read())
            shards = saved["shards"].items() if saved["version"] == _VERSION else ()
            noted |= {(f"{file.uri.rpartition('/')[0]}/{name}", each["size"]): each["labels"] for name, each in shards}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DataError("it is damaged. Delete it, and the labels are read from the records.", file.uri) from None
    labels = [noted.get(shard) for shard in zip(uris, sizes, strict=True)]
    return None if None in labels else [label for each in labels for label in each or ()]
