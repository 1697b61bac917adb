"""WebDataset's tar shards, local or remote."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dali_torch.batch.features import Keyed, is_optional
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.featured import Featured
from dali_torch.errors import BadRow, DataError, without_queries
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.webdataset.members import key_of, members_of
from dali_torch.formats.webdataset.parser import AS_TAR_WRITES, KEY, Parser, endings_of, infer
from dali_torch.sources.reader import Reader
from dali_torch.sources.records import Records
from dali_torch.sources.tfrecord.reader import GLANCE_RECORDS, SURVEY_RECORDS, Examples, RecordReader
from dali_torch.sources.webdataset.shards import open_shards
from dali_torch.storage.paths import Paths


class _SampleReader(RecordReader):
    @cached_property
    def _parser(self) -> Any:
        return Parser(self._selection.stored)

    def error(self, sample: int, cause: object) -> DataError:
        with suppress(DataError, BadRow):
            for payload in self._records.payloads(np.array([sample])):
                cause = f"{cause} Its {KEY} is {key_of(payload)!r}."
        return super().error(sample, cause)


class WebDataset(Featured, IterableDataset[Any]):
    """The samples of tar shards, plain or gzipped, local or remote. Nothing is unpacked or unpickled.

    Args:
        path: A file, glob, folder, brace pattern such as `train-{000..146}.tar`, or a list of these.
        features: A feature, or a tuple or dict of them, and a batch has the same structure. A key is the extension of
            a file in the tar, several as in `"jpg;png"`, or `"__key__"`. By default there is one for each extension.
        index_path: Indexes of DALI's `wds2idx`: a file, list, glob, folder or `{name}` pattern. Without it an index
            beside the data is used, else one is built and cached.
        transforms: A torchvision v2 transform of the whole sample. Its images, masks and boxes get the same random
            parameters.
        cache_dir: Keeps bytes fetched from a remote store on local disk.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> features = dt.Image("jpg;png", T.CenterCrop(16)), dt.Int64("cls"), dt.Text("txt")
        >>> images, labels, captions = next(iter(dt.DataLoader(dt.WebDataset("train-{0..1}.tar", features), 2)))
        >>> images.shape, labels, captions
        (torch.Size([2, 3, 16, 16]), tensor([0, 1]), ['picture 0', 'picture 1'])
    """

    def __init__(
        self,
        path: Paths,
        features: Any = None,
        *,
        index_path: Paths | None = None,
        transforms: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        cache = BlockCache(cache_dir, block_cache_limit()) if cache_dir else None
        self.records = Records(open_shards(path, index_path), cache)
        self._examples = Examples(self.records)
        self.features, self.transforms = self._inferred() if features is None else features, transforms
        stored = Selection(self.features).stored
        Parser(stored)  # It refuses what a tar cannot hold.
        if features is not None:
            self._check_endings([each.key for each in stored if isinstance(each, Keyed) and is_optional(each)])

    def _inferred(self) -> Any:
        samples = self.survey()
        features = infer(samples)
        members = [each for key, each in features.items() if key != KEY]
        if len(members) > 1 and all(map(is_optional, members)) and sum(map(len, samples)) < 1.5 * len(samples):
            cause = "most of its samples have one member, of varying kinds, so their members may lie apart."
            warnings.warn(f"{self._name()}: {cause} {AS_TAR_WRITES}", stacklevel=3)
        return features

    def _check_endings(self, keys: list[str]) -> None:
        """A member that may be absent raises no error when it is, so reading never reveals a mistyped key."""
        for most in (GLANCE_RECORDS, SURVEY_RECORDS):
            if not keys:
                return
            samples = self.survey(most)
            present = {ending for sample in samples for ending in sample}
            keys = [key for key in keys if key != KEY and present.isdisjoint(endings_of(key))]
        for key in keys if samples else ():
            cause = f"has a member that ends in {key!r}. {list_keys(key, present)}"
            if len(samples) == self.records.count:
                raise DataError(f"no sample {cause}", self._name())
            warnings.warn(f"{self._name()}: none of the {len(samples)} samples looked at {cause}", stacklevel=3)

    def survey(self, most: int = SURVEY_RECORDS) -> list[dict[str, bytes]]:
        """The files of some samples from all over the data, by their extensions.

        Args:
            most: How many samples, as far as they fit in 32 MiB.
        """
        return list(map(members_of, self._examples.sample(most)))

    def fingerprint(self) -> str:
        """A hash of where the samples lie, and of eight of them."""
        return self._examples.fingerprint

    def _name(self) -> str:
        names = self.records.names
        return f"{without_queries(names[0])}{f' and {len(names) - 1} more' * (len(names) > 1)}"

    def _count(self) -> int:
        return self.records.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        return _SampleReader(self._examples, selection, replaces)

    def __repr__(self) -> str:
        return f"WebDataset({self.records.count} samples in {self._name()})"
