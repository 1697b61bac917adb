"""Parquet files, local or remote."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dali_torch.batch.features import Int64
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.featured import Featured
from dali_torch.errors import BadRow, without_queries
from dali_torch.extras import require
from dali_torch.sources.parquet.layout import find_parquet
from dali_torch.sources.reader import Reader, Request
from dali_torch.storage.paths import Finder, Paths

_LABELS_A_READ = 1 << 20


class ParquetDataset(Featured, IterableDataset[Any]):
    """The rows of Parquet files, local or remote. Only the wanted columns are read. It needs the extra `parquet`.

    Args:
        path: A file, glob, brace pattern or folder, or a list of these. A folder may be a dataset of the Hugging Face
            hub, as `hf://datasets/owner/name` is.
        features: A feature, or a tuple or dict of them, and a batch has the same structure. A key is a column, or
            `column.field` in a struct. By default there is one for each column.
        split: Picks the files of a folder that has several splits.
        name: Picks among the configs of a hub's dataset, as in `datasets.load_dataset`.
        transforms: A torchvision v2 transform of the whole sample. Its images, masks and boxes get the same random
            parameters.
        cache_dir: Keeps bytes fetched from a remote store on local disk.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> features = {"image": dt.Image("image", T.CenterCrop(16)), "label": dt.Int64("label")}
        >>> batch = next(iter(dt.DataLoader(dt.ParquetDataset("train.parquet", features), 3)))
        >>> batch["image"].shape, batch["label"]
        (torch.Size([3, 3, 16, 16]), tensor([0, 1, 2]))
    """

    def __init__(
        self,
        path: Paths,
        features: Any = None,
        *,
        split: str | None = None,
        name: str | None = None,
        transforms: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        require("pyarrow", "parquet", "ParquetDataset")
        from dali_torch.formats.parquet.schema import class_names
        from dali_torch.sources.parquet.table import Table

        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        files, classes = find_parquet(Finder(), path, split, name)
        self.table = Table(files, BlockCache(cache_dir, block_cache_limit()) if cache_dir else None)
        #: The names of the classes of each column that has them.
        self.class_names = class_names(self.table.described) | classes
        self.features, self.transforms = self.table.infer() if features is None else features, transforms
        self.table.columns(Selection(self.features).stored)

    def _label(self) -> str:
        keys = {getattr(feature, "key", None) for feature in Selection(self.features).stored}
        named = [key for key in self.class_names if key in keys] or list(self.class_names)
        if len(named) != 1:
            raise AttributeError(f"classes and targets need one column with class names, and there are {named}.")
        return named[0]

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names, if one column has them, or one among the features. `class_names` has every column's."""
        return self.class_names[self._label()]

    @cached_property
    def targets(self) -> list[int]:
        """The class of each row, from the column of `classes`. Without one, it can be assigned."""
        reader, targets = self._reader_for(Selection(Int64(self._label())), False), []
        for first in range(0, reader.size, _LABELS_A_READ):
            try:
                targets += reader.read(Request(np.arange(first, min(first + _LABELS_A_READ, reader.size)))).tolist()
            except BadRow as bad:
                raise reader.error(first + bad.row, bad.cause) from None
        return targets

    def fingerprint(self) -> str:
        """A hash of the files' footers."""
        return self.table.fingerprint

    def _count(self) -> int:
        return self.table.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        from dali_torch.sources.parquet.reader import TableReader

        return TableReader(self.table, selection, replaces)

    def __repr__(self) -> str:
        first, *others = self.table.files
        more = f" and {len(others)} more" if others else ""
        return f"ParquetDataset({self.table.count} rows in {without_queries(first.uri)}{more})"
