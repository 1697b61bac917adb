"""TFRecord files, local or on S3."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dali_torch.batch.columns import map_columns
from dali_torch.batch.deferred import Target, Transform
from dali_torch.batch.features import Image, Int64, Keyed, flatten
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.mix import Addable
from dali_torch.errors import DataError
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.example.infer import Survey, resolve, survey
from dali_torch.loader.batches import BatchMaker
from dali_torch.order.draws import Draws
from dali_torch.sources.reader import Reader, Request
from dali_torch.sources.records import Records
from dali_torch.sources.tfrecord import packed
from dali_torch.sources.tfrecord.reader import GLANCE_RECORDS, SURVEY_RECORDS, Examples, RecordReader
from dali_torch.sources.tfrecord.shards import open_shards
from dali_torch.storage.paths import Paths


class TFRecordDataset(Addable, IterableDataset[Any]):
    """The records of TFRecord files, plain or compressed, local or on S3.

    Args:
        path: A file, glob, folder, `name@N` or a list of these.
        index_path: A file, list, glob, folder or `{name}` pattern. Without it an index beside the data is used, else
            one is built and cached.
        features: A feature, or a tuple or dict of them, which a batch mirrors. By default they are inferred.
        split: Picks the files of a TFDS folder.
        cache_dir: Keeps bytes fetched from S3 on local disk.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> features = {"image": dt.Image("image", T.CenterCrop(16)), "label": dt.Int64("label")}
        >>> batch = next(iter(dt.DataLoader(dt.TFRecordDataset("train.tfrecord", features=features), 3)))
        >>> batch["image"].shape, batch["label"]
        (torch.Size([3, 3, 16, 16]), tensor([0, 1, 2]))
    """

    _indexed: RecordReader | None = None  # Kept for indexing, so that its files stay open.

    def __init__(
        self,
        path: Paths,
        index_path: Paths | None = None,
        features: Any = None,
        *,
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
        self.records = Records(open_shards(path, index_path, split), cache)
        self._examples = Examples(self.records)
        self.features = resolve(features, self._examples.sample)
        flat = flatten(self.features)[0]
        if features is not None:
            self._check_keys([feature for feature in flat if isinstance(feature, Keyed) and _varies(feature)])

    def _check_keys(self, features: list[Keyed]) -> None:
        """A variable-length feature that a record lacks is an empty row, so reading never reveals a mistyped key."""
        for most in (GLANCE_RECORDS, SURVEY_RECORDS):
            if not features:
                return
            sample = survey(self._examples.sample(most))
            present = {(summary.key, summary.sequence) for summary in sample.summaries}
            features = [each for each in features if (each.key, getattr(each, "sequence", False)) not in present]
        keys = {key for key, _ in present}
        for feature in features if keys else ():  # Reading says best what is wrong with records that are no Examples.
            advice = list_keys(feature.key, keys)
            if feature.key in keys:
                stored = "a feature list: pass" if (feature.key, True) in present else "not a feature list: remove"
                advice = f"{feature.key!r} is {stored} sequence=True."
            if sample.records == self.records.count:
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
        """What a sample of the records holds."""
        return survey(self._examples.sample())

    def fingerprint(self) -> str:
        """A hash of where the records lie, and of eight of them."""
        return self._examples.fingerprint

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names, for records that `dali-torch pack` wrote."""
        if (classes := packed.read_classes(self.records.names)) is None:
            raise AttributeError("Only records that `dali-torch pack` wrote have classes and targets.")
        return classes

    @cached_property
    def targets(self) -> list[int]:
        """The class of each record, for records that `dali-torch pack` wrote. For others, it can be assigned."""
        if self.classes and (
            noted := packed.read_labels(self.records.names, [file.size for file in self.records.files])
        ):
            return noted
        maker = BatchMaker(RecordReader(self._examples, Int64(packed.LABEL_KEY), False), Target())
        pieces = np.split(np.arange(self.records.count), range(maker.grain, self.records.count, maker.grain))
        return [label for ids in pieces for label in maker.make(Request(ids), Draws.at(0, ids)).batch.tolist()]

    def _pictures(self) -> list[Image]:
        return [feature for feature in flatten(self.features)[0] if isinstance(feature, Image)]

    @property
    def transform(self) -> Transform | None:
        """That of the one `Image` among the features. It can be assigned, as on torchvision's datasets."""
        if "transform" in vars(self):
            return vars(self)["transform"]
        if len(pictures := self._pictures()) != 1:
            raise AttributeError(f"transform needs one dt.Image among the features, and there are {len(pictures)}.")
        return pictures[0].transform

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        if any(map(self._overrides, ("__getitem__", "__iter__"))) or not hasattr(self, "features"):
            vars(self)["transform"] = transform  # It is a subclass's own.
            return
        if len(pictures := self._pictures()) != 1:
            raise ValueError(
                f"transform needs one dt.Image among the features, and there are {len(pictures)}. Assign `features`,"
                " with dt.Image(key, transform) for each picture."
            )
        changed = replace(pictures[0], transform=transform)
        self.features = map_columns(lambda each: changed if each is pictures[0] else each, self.features)

    def _count(self) -> int:
        return self.records.count

    def _open_reader(self, frozen: bool) -> Reader:
        replaces = self.on_error == "replace"
        if not frozen and self._indexed is not None and self._indexed.reads(self.features, replaces):
            return self._indexed
        reader = RecordReader(self._examples, self.features, replaces)
        self._indexed = self._indexed if frozen else reader
        return reader

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_indexed": None}

    def __repr__(self) -> str:
        return f"TFRecordDataset({self.records.count} records in {self._name()})"


def _varies(feature: Keyed) -> bool:
    return None in getattr(feature, "shape", ()) or getattr(feature, "sequence", False)
