"""The files of one split of a TensorFlow Datasets folder."""

from __future__ import annotations

import json
import re
from typing import Any

from dali_torch.errors import DataError
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder

INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_GLOB_INSTEAD = "Restore it, or name the split's files with a glob."


def split_files(finder: Finder, folder: str, split: str | None) -> list[File] | None:
    """The files that the folder's dataset_info.json lists for a split. None if this is no TFDS folder."""
    source = finder.get(f"{folder.removesuffix('/')}/{INFO}")
    if source is None:
        return None
    try:
        info = json.loads(source.read())
        if not isinstance(info, dict) or not isinstance(info.get("splits"), list):
            return None  # Other libraries use the name too.
        if (stored := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DataError(f"the files are {stored}. Prepare the dataset with file_format='tfrecord'.", source.uri)
        splits = {entry["name"]: entry for entry in info["splits"]}
        if split is None and len(splits) == 1:
            (split,) = splits
        if split not in splits:
            problem = "choose a split" if split is None else f"there is no split {split!r}. Choose one"
            raise DataError(f"{problem} with split=, from {list(splits)}.", source.uri)
        count = len(splits[split].get("shardLengths", ())) or int(splits[split].get("numShards", 0))
        names = (_shard_name(info["name"], splits[split], number, count) for number in range(count))
        return [_shard(finder, source, name) for name in names]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"it is not as TFDS writes it ({error!r}). {_GLOB_INSTEAD}", source.uri) from error


def _shard_name(dataset: str, split: dict[str, Any], number: int, count: int) -> str:
    digits = max(5, len(str(count)))
    index, total = f"{number:0{digits}d}", f"{count:0{digits}d}"
    fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    return re.sub(r"\{(\w+)\}", lambda match: fields[match[1]], split.get("filepathTemplate", _TEMPLATE))


def _shard(finder: Finder, source: File, name: str) -> File:
    uri = source.uri.removesuffix(INFO) + name
    if file := finder.get(uri):
        return file
    raise NotFound(f"{INFO} lists this shard, but it is missing. Copy the whole folder again.", uri)
