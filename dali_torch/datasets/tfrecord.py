"""TFRecord files, local or on S3."""

from __future__ import annotations

import os
import warnings
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dali_torch.batch.deferred import Target
from dali_torch.batch.features import Int64, Keyed, flatten
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.featured import Featured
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


class TFRecordDataset(Featured, IterableDataset[Any]):
    """The records of TFRecord files, plain or compressed, local or on S3.

    Args:
        path: A file, glob, folder, `name@N` or a list of these.
        index_path: A file, list, glob, folder or `{name}` pattern. Without it an index beside the data is used, else
            one is built and cached.
        features: A feature, or a tuple or dict of them, which a batch mirrors. By default they are inferred.
        transforms: A torchvision v2 transform of the whole sample, whose pictures, masks and boxes share each draw.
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
        self.records = Records(open_shards(path, index_path, split), cache)
        self._examples = Examples(self.records)
        self.features, self.transforms = resolve(features, self._examples.sample), transforms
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
        maker = BatchMaker(self._reader_for(Selection(Int64(packed.LABEL_KEY)), False), Target())
        pieces = np.split(np.arange(self.records.count), range(maker.grain, self.records.count, maker.grain))
        return [label for ids in pieces for label in maker.make(Request(ids), Draws.at(0, ids)).batch.tolist()]

    def _count(self) -> int:
        return self.records.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        return RecordReader(self._examples, selection, replaces)

    def __repr__(self) -> str:
        return f"TFRecordDataset({self.records.count} records in {self._name()})"


def _varies(feature: Keyed) -> bool:
    return None in getattr(feature, "shape", ()) or getattr(feature, "sequence", False)
