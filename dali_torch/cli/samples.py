"""Tar shards and Parquet for `inspect`, `verify` and `index --seek`, which read them through their datasets."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from dali_torch.batch.features import Bytes, Feature, Image
from dali_torch.batch.selection import Selection
from dali_torch.cli.sources import Tables, Tars
from dali_torch.datasets.parquet import ParquetDataset
from dali_torch.datasets.webdataset import WebDataset
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.webdataset.parser import KEY, is_picture
from dali_torch.native.jit import I64
from dali_torch.sources.reader import Reader, Request

_SURVEYED = 64


class Contents(NamedTuple):
    """What a dataset's samples hold. `pictures` has the keys of those, and whether every sample must have one."""

    dataset: WebDataset | ParquetDataset
    features: dict[str, Feature]
    pictures: dict[str, bool]
    rows: list[dict[str, Any]]  # For each member or column: its key, its kind and the share that lack it, if known.


def contents_of(source: Tars | Tables, index_path: str | list[str] | None = None) -> Contents:
    uris = [file.uri for file in source.files]
    return (
        _of_tars(WebDataset(uris, index_path=index_path))
        if isinstance(source, Tars)
        else _of_table(ParquetDataset(uris))
    )


def _of_tars(dataset: WebDataset) -> Contents:
    samples, features = dataset.survey(), dataset.features
    counts = Counter(ending for sample in samples for ending in sample)
    rows = [
        {"key": ending, "kind": "picture" if is_picture(ending) else "bytes", "missing": 1 - count / len(samples)}
        for ending, count in sorted(counts.items())
    ]
    pictures = {each.key: isinstance(each, Image) for each in features.values() if is_picture(each.key.split(";")[0])}
    usual = {key for key in pictures if 2 * counts[key] > len(samples)}
    return Contents(dataset, features, {key: always or key in usual for key, always in pictures.items()}, rows)


def _of_table(dataset: ParquetDataset) -> Contents:
    from dali_torch.formats.parquet.schema import is_hub_image  # It imports pyarrow, which tars do without.

    features, table, pictures = dict(dataset.features), dataset.table, {}
    rows: list[dict[str, Any]] = [
        # For a list, a footer gives only one count of null rows, empty rows and null items.
        {"key": leaf.key, "kind": "list of " * len(leaf.lengths) + leaf.kind}
        | {"missing": None if leaf.lengths and nulls else nulls / max(table.count, 1)}
        for leaf, nulls in table.leaves()
    ]
    for key, feature in features.items():
        if type(feature) in (Bytes, Image) and not getattr(feature, "sequence", False):
            reader = dataset._reader_for(Selection(Bytes(key, (None,))), False)
            found = [row for _, column in passing(reader, np.arange(min(table.count, _SURVEYED))) for row in column]
            files = [value for row in found for value in row]
            declared = is_hub_image(table.described.get(key))
            if declared or 2 * sum(map(_opens, files)) > len(files):
                pictures[key] = declared or 2 * sum(map(bool, found)) > len(found)
                features[key] = Image(key) if feature.shape == () else feature
    for row in rows:
        if row["kind"] == "bytes" and {row["key"], row["key"].removesuffix(".bytes")} & pictures.keys():
            row["kind"] = "picture"
    return Contents(dataset, features, pictures, rows)


def _opens(file: bytes) -> bool:
    with suppress(Exception):  # Pillow's readers raise many kinds.
        return bool(PIL.Image.open(io.BytesIO(file)))
    return False


def passing(
    reader: Reader, ids: I64, report: Callable[[DataError], None] = lambda _: None
) -> Iterator[tuple[I64, Any]]:
    """Runs of ids that can be read, with their columns. The others are reported."""
    runs = np.split(ids, range(reader.grain, len(ids), reader.grain))[::-1]
    while runs:
        if len(run := runs.pop()):
            try:
                yield run, reader.read(Request(run))
            except BadRow as bad:
                report(reader.error(run[bad.row], bad.cause))
                runs += [run[bad.row + 1 :], run[: bad.row]]


def checking_reader(contents: Contents, keys: list[str] | None) -> tuple[Reader, dict[str, bool]]:
    """A reader of everything in the samples, and the keys of pictures, under which it gives lists of files."""
    pictures = dict.fromkeys(keys or (), True) or contents.pictures
    features = {name: each for name, each in contents.features.items() if name != KEY}
    if isinstance(contents.dataset, WebDataset):  # A sample may lack any member.
        features = {name: Bytes(each.key, (None,)) for name, each in features.items()}  # type: ignore[attr-defined]
    stored = {name: Bytes(name, (None,)) if isinstance(each, Image) else each for name, each in features.items()}
    selection = Selection(stored | {key: Bytes(key, (None,)) for key in pictures} or Bytes(KEY))
    return contents.dataset._reader_for(selection, False), pictures
