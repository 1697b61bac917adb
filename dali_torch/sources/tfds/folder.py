"""A folder that TFDS has prepared: its features, its classes' names, and the records of a split."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import NamedTuple

from dali_torch.errors import DataError
from dali_torch.formats.tfds.schema import Leaf, parse_features
from dali_torch.formats.tfds.splits import stretches
from dali_torch.sources.shards import Shard
from dali_torch.sources.tfrecord import tfds
from dali_torch.sources.tfrecord.shards import index_records
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder, PathLike, to_uri

_FEATURES = "features.json"
_VERSIONS = ("*", "*/*")  # Below a dataset's folder lie its versions, or its configs with theirs.


class Part(NamedTuple):
    """Records [start, stop) of a shard that should have `length`."""

    file: File
    start: int
    stop: int
    length: int

    def check(self, records: int) -> None:
        if records != self.length:
            cause = f"it has {records:,} records, but {tfds.INFO} says {self.length:,}."
            raise DataError(f"{cause} Copy the whole folder again, from one version of the dataset.", self.file.uri)


class Folder:
    """`parts` are what `split` chooses. No other shard is opened, or needs to be there."""

    def __init__(self, path: PathLike, split: str) -> None:
        finder = Finder()
        self.uri, info = _find(finder, to_uri(path).removesuffix("/"))
        lengths = {name: list(shards.values()) for name, shards in info.splits.items()}
        if any(None in each for each in lengths.values()):
            raise DataError("it has no shardLengths. Read the files with dt.TFRecordDataset.", info.file.uri)
        names = {name: list(shards) for name, shards in info.splits.items()}
        self.parts = [
            Part(info.shard(finder, names[name][shard]), start, stop, lengths[name][shard] or 0)
            for name, shard, start, stop in stretches(split, lengths)  # type: ignore[arg-type]
        ]
        if not (described := finder.get(f"{self.uri}/{_FEATURES}")):
            cause = "it is missing. Copy the whole folder again or, if TFDS 3 wrote it, use dt.TFRecordDataset."
            raise NotFound(cause, f"{self.uri}/{_FEATURES}")
        try:
            self.features = parse_features(json.loads(described.read()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"it is not as TFDS writes it ({error!r}). Restore it.", described.uri) from error

    def class_names(self, leaf: Leaf) -> list[str]:
        """As in TFDS, classes that have no names are called by their numbers."""
        if not (file := Finder().get(f"{self.uri}/{leaf.names_file}")):
            return list(map(str, range(leaf.classes)))
        names = [name for line in file.read().decode("utf-8-sig", "replace").split("\n") if (name := line.strip())]
        if leaf.classes not in (0, len(names)):
            raise DataError(f"it has {len(names)} names, but {_FEATURES} says {leaf.classes}. Restore it.", file.uri)
        return names

    def shards(self) -> list[Shard]:
        shards = index_records(Finder(), [part.file for part in self.parts])
        for part, shard in zip(self.parts, shards, strict=True):
            part.check(len(shard.offsets) - 1)
        if all(part.stop - part.start == part.length for part in self.parts):
            return shards
        return [
            replace(shard, offsets=shard.offsets[part.start : part.stop + 1], first=part.start)
            for part, shard in zip(self.parts, shards, strict=True)
        ]


def _find(finder: Finder, uri: str) -> tuple[str, tfds.Info]:
    if info := tfds.read_info(finder, uri):
        return uri, info
    for pattern in _VERSIONS:
        try:
            found = [file.uri.rpartition("/")[0] for file in finder.find(f"{uri}/{pattern}/{tfds.INFO}")]
        except NotFound:
            continue
        if len(found) > 1:
            raise ValueError(f"{uri} holds several datasets or versions. Pass one of {found}.")
        if info := tfds.read_info(finder, found[0]):
            return found[0], info
    raise NotFound(f"it is no TFDS folder, which holds {tfds.INFO} and {_FEATURES}. Check the path.", uri)
