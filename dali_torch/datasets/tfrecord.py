"""TFRecord files, local or remote."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dali_torch.batch.deferred import Target
from dali_torch.batch.features import Int64, Keyed
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.featured import Featured
from dali_torch.errors import DataError
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.example.infer import Survey, are_examples, pictures_in, resolve, summarise, survey
from dali_torch.loader.batches import BatchMaker
from dali_torch.order.draws import Draws
from dali_torch.sources.reader import Reader, Request
from dali_torch.sources.records import Records
from dali_torch.sources.tfrecord import packed
from dali_torch.sources.tfrecord.reader import GLANCE_RECORDS, SURVEY_RECORDS, Examples, RecordReader
from dali_torch.sources.tfrecord.shards import open_shards
from dali_torch.storage.paths import Paths


class TFRecordDataset(Featured, IterableDataset[Any]):
    """The records of TFRecord files, plain or compressed, local or on S3.

    Args:
        path: A file, glob, folder, `name@N` or a list of these.
        index_path: A file, list, glob, folder or `{name}` pattern. Without it an index beside the data is used, else
            one is built and cached.
        features: A feature, or a tuple or dict of them. A batch has the same structure. By default they are inferred.
        transforms: A torchvision v2 transform of the whole sample. Its images, masks and boxes get the same random
            parameters.
        split: Picks the files of a TFDS folder.
        cache_dir: A local folder that keeps the bytes fetched from a remote store.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> features = {"image": dt.Image("image", T.CenterCrop(16)), "label": dt.Int64("label")}
        >>> batch = next(iter(dt.DataLoader(dt.TFRecordDataset("train.tfrecord", features=features), 3)))
        >>> batch["image"].shape, batch["label"]
        (torch.Size([3, 3, 16, 16]), tensor([0, 1, 2]))
    """

    def __init__(
        self,
        path: Paths,
        index_path: Paths | None = None,
        features: Any = None,
        *,
        transforms: Any = None,
        split: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        cache = BlockCache(cache_dir, block_cache_limit()) if cache_dir else None
        shards = open_shards(path, index_path, split)
        self.records = Records(shards, cache)
        self._examples = Examples(self.records)
        self._censuses = [shard.findings for shard in shards]
        look = functools.cache(self._look)
        self.features, self.transforms = resolve(features, look), transforms
        if features is not None:
            stored = Selection(self.features, transforms).stored
            self._check_keys([each for each in stored if isinstance(each, Keyed) and _varies(each)], look)
        elif on_error == "raise":
            self._check_kinds(look())

    def _look(self, most: int = SURVEY_RECORDS) -> Survey:
        """At every record, if the files were scanned when they were indexed, and otherwise at a sample."""
        if all(self._censuses):
            return summarise(self._censuses, whole=True)
        sample = self._examples.sample(most)
        return survey(sample, whole=len(sample) == self.records.count)

    def _check_kinds(self, found: Survey) -> None:
        for name, census in zip(self.records.names, self._censuses, strict=True):
            if found.summaries and census and not are_examples(census):
                raise DataError(
                    "its records are not Examples, as the other files' are. Leave it out of the path.", name
                )
        if mixed := [summary for summary in found.summaries if len(summary.kinds) > 1]:
            kinds = " in some records and as ".join(kind.__name__ for kind in mixed[0].kinds)
            rest = replace(found, summaries=tuple(each for each in found.summaries if each not in mixed))
            raise DataError(
                f"{mixed[0].key!r} is stored as {kinds} in others, so no feature reads it from them all. Pass"
                f" on_error='replace' if the odd ones are few, or else features={rest.features()}",
                self._name(),
            )

    def _check_keys(self, features: list[Keyed], look: Callable[[int], Survey]) -> None:
        """A variable-length feature that a record lacks is an empty row, so reading never reveals a mistyped key."""
        for most in (GLANCE_RECORDS, SURVEY_RECORDS):
            if not features:
                return
            sample = look(most)
            present = {(summary.key, summary.sequence) for summary in sample.summaries}
            features = [each for each in features if (each.key, getattr(each, "sequence", False)) not in present]
        keys = {key for key, _ in present}
        for feature in features if sample.records else ():
            advice = list_keys(feature.key, keys) if keys else "If they are not Examples, use features=dt.Record()."
            if feature.key in keys:
                stored = "a feature list: pass" if (feature.key, True) in present else "not a feature list: remove"
                advice = f"{feature.key!r} is {stored} sequence=True."
            if sample.whole:
                raise DataError(f"no record has {feature}. {advice}", self._name())
            warnings.warn(
                f"{self._name()}: none of the {sample.records} records sampled has {feature}, and those without it"
                f" give empty rows. {advice}",
                stacklevel=3,
            )

    def _name(self) -> str:
        names = self.records.names
        return f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}"

    def survey(self) -> Survey:
        """The keys, types and lengths that the records hold.

        It covers every record, or a sample of them if the files came with indexes.
        """
        sample = self._examples.sample()
        return summarise(self._censuses, True, pictures_in(sample)) if all(self._censuses) else survey(sample)

    def fingerprint(self) -> str:
        """A hash of where the records lie, and of eight of them."""
        return self._examples.fingerprint

    @functools.cached_property
    def classes(self) -> list[str]:
        """The classes' names, for records that `dali-torch pack` wrote."""
        if (classes := packed.read_classes(self.records.names)) is None:
            raise AttributeError("Only records that `dali-torch pack` wrote have classes and targets.")
        return classes

    @functools.cached_property
    def targets(self) -> list[int]:
        """The class of each record, for records that `dali-torch pack` wrote. For others, it can be assigned."""
        if self.classes and (
            noted := packed.read_labels(self.records.names, [file.size for file in self.records.files])
        ):
            return noted
        return read_all(self._reader_for(Selection(Int64(packed.LABEL_KEY)), False))

    def _count(self) -> int:
        return self.records.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        return RecordReader(self._examples, selection, replaces)

    def __repr__(self) -> str:
        return f"TFRecordDataset({self.records.count} records in {self._name()})"


def read_all(reader: Reader) -> list[Any]:
    """The values of a reader that gives one tensor."""
    maker = BatchMaker(reader, Target())
    pieces = np.split(np.arange(reader.size), range(maker.grain, reader.size, maker.grain))
    return [value for ids in pieces for value in maker.make(Request(ids), Draws.at(0, ids)).batch.tolist()]


def _varies(feature: Keyed) -> bool:
    return None in getattr(feature, "shape", ()) or getattr(feature, "sequence", False)
