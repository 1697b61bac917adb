"""The files of one split of a TensorFlow Datasets folder."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from dali_torch.errors import DataError
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder

INFO = "dataset_info.json"
MOST_SHARDS = 10**6
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_GLOB_INSTEAD = "Restore it, or name the split's files with a glob."


class Info(NamedTuple):
    """dataset_info.json. For each split, the names of its shards with their lengths, which old versions leave out."""

    file: File
    splits: dict[str, dict[str, int | None]]

    def shard(self, finder: Finder, name: str) -> File:
        uri = self.file.uri.removesuffix(INFO) + name
        if file := finder.get(uri):
            return file
        raise NotFound(f"{INFO} lists this shard, but it is missing. Copy the whole folder again.", uri)


def read_info(finder: Finder, folder: str) -> Info | None:
    """None if this is no TFDS folder."""
    source = finder.get(f"{folder.removesuffix('/')}/{INFO}")
    if source is None:
        return None
    try:
        info = json.loads(source.read())
        if not isinstance(info, dict) or not isinstance(info.get("splits"), list):
            return None  # Other libraries use the name too.
        if (stored := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DataError(f"the files are {stored}. Prepare the dataset with file_format='tfrecord'.", source.uri)
        return Info(source, {split["name"]: _shards(info["name"], split) for split in info["splits"]})
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"it is not as TFDS writes it ({error!r}). {_GLOB_INSTEAD}", source.uri) from error


def split_files(finder: Finder, folder: str, split: str | None) -> list[File] | None:
    """The files that the folder's dataset_info.json lists for a split. None if this is no TFDS folder."""
    if (info := read_info(finder, folder)) is None:
        return None
    if split is None and len(info.splits) == 1:
        (split,) = info.splits
    if split not in info.splits:
        problem = "choose a split" if split is None else f"there is no split {split!r}. Choose one"
        slices = " dt.TFDS reads parts of splits." * bool(split and re.search(r"[\[+]", split))
        raise DataError(f"{problem} with split=, from {list(info.splits)}.{slices}", info.file.uri)
    return [info.shard(finder, name) for name in info.splits[split]]


def _shards(dataset: str, split: dict[str, Any]) -> dict[str, int | None]:
    lengths: list[int | None] = list(map(int, split.get("shardLengths", ())))
    if (count := len(lengths) or int(split.get("numShards", 0))) > MOST_SHARDS:
        raise ValueError(f"a split has more than {MOST_SHARDS:,} shards")
    shards = {_shard_name(dataset, split, n, count): length for n, length in enumerate(lengths or [None] * count)}
    if len(shards) != count or min(filter(None, lengths), default=0) < 0:
        raise ValueError("its shards' names repeat, or a length is negative")
    return shards


def _shard_name(dataset: str, split: dict[str, Any], number: int, count: int) -> str:
    digits = max(5, len(str(count)))
    index, total = f"{number:0{digits}d}", f"{count:0{digits}d}"
    fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    return re.sub(r"\{(\w+)\}", lambda match: fields[match[1]], split.get("filepathTemplate", _TEMPLATE))
