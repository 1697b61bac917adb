"""Sampling by weight."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from dali_torch.datasets.mix import Addable, Mix
from dali_torch.native.jit import F64
from dali_torch.sources.labels import as_rows
from dali_torch.sources.readable import common, members, reader_of
from dali_torch.sources.reader import Reader
from dali_torch.sources.weighted import WeightedReader

_SHARED = ("transform", "target_transform", "classes", "class_to_idx")  # With the dataset in it.


class Weighted(Addable, IterableDataset[Any]):
    """Samples from a dataset with replacement, anew in each epoch. The result is sharded and resumed like any dataset.

    Args:
        dataset: One of our datasets, or a `Subset` or `ConcatDataset` of them. Split it first, and weight the part.
        weights: A number for each sample, or "balanced" to draw every class equally often. That takes the classes from
            the dataset's `targets`, before any `target_transform`. Both are read again for each pass.
        epoch_size: The draws of an epoch, over all ranks. By default the dataset's length.
        shuffle: Draws come in random order whatever this is.
        seed, rank, world_size: As for `DataLoader`. By default the dataset's.
        on_error: "replace" replaces a bad sample with another draw, whatever the dataset's own setting.

    Example:
        >>> records = dt.TFRecordDataset("train.tfrecord", features=dt.Int64("label"))
        >>> weighted = dt.Weighted(records, [0] * 10 + [1, 3], epoch_size=100)
        >>> next(iter(dt.DataLoader(weighted, 100))).unique()
        tensor([10, 11])
    """

    def __init__(
        self,
        dataset: Any,
        weights: Any,
        epoch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        if not (ours := members(dataset)):
            raise TypeError("Weighted takes a dali_torch dataset, or a Subset of one. See dt.from_dataset.")
        given: dict[str, Any] = {"seed": seed, "rank": rank, "world_size": world_size}
        settings = {name: common(ours, name, "Weighted") if value is None else value for name, value in given.items()}
        super().__init__(shuffle=shuffle, **settings, on_error=on_error)
        self.dataset, self.weights = dataset, weights
        self.epoch_size = None if epoch_size is None else operator.index(epoch_size)
        if self._count() < 1:
            raise ValueError(f"An epoch of Weighted must have at least one draw, not {self._count()}.")
        self._open_reader(frozen=True)

    def __getattr__(self, name: str) -> Any:
        if name not in _SHARED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED and isinstance(self.dataset, (Subset, ConcatDataset)):
            raise AttributeError(f"A {type(self.dataset).__name__} has no {name}. Assign that of the dataset in it.")
        setattr(self.dataset, name, value) if name in _SHARED else super().__setattr__(name, value)

    def _summed(self) -> F64:
        weights, size = as_rows(self.weights), len(self.dataset)
        if isinstance(weights, str):
            if weights.lower() != "balanced":
                raise ValueError(f"weights must be a number for each sample, or 'balanced', not {weights!r}.")
            _, classes, counts = np.unique(_targets(self.dataset), return_inverse=True, return_counts=True)
            weights = 1 / counts[classes]
        weights = np.asarray(weights.detach().cpu().double() if torch.is_tensor(weights) else weights, np.float64)
        if weights.shape != (size,):
            raise ValueError(
                f"The dataset has {size} samples, and the weights have shape {weights.shape}. Give one for each sample,"
                " and not for each class: for those, pass class_weights[dataset.targets]."
            )
        for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))).tolist():
            raise ValueError(f"The weight of sample {index} is {weights[index]}. It must be finite and not negative.")
        if not weights.any():
            raise ValueError("All the weights are 0, so nothing can be drawn.")
        return (weights / weights.max()).cumsum()

    def _count(self) -> int:
        return len(self.dataset) if self.epoch_size is None else self.epoch_size

    def _parts(self) -> list[Any]:
        return [self.dataset]

    def _open_reader(self, frozen: bool) -> Reader:
        whole = reader_of(self.dataset, frozen)
        if frozen:
            self._totals = self._summed()
        reader = WeightedReader(whole, self._totals, self._count())
        reader.replaces |= self.on_error == "replace"
        return reader

    def __repr__(self) -> str:
        return f"Weighted({self._count()} draws from {self.dataset!r})"


def _targets(dataset: Any) -> np.ndarray:
    """The class of each index."""
    if isinstance(dataset, Subset):
        return _targets(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset) or (isinstance(dataset, Mix) and not dataset._weighted):
        return np.concatenate(list(map(_targets, dataset.datasets)))
    if isinstance(getattr(dataset, "dataset", None), (Subset, ConcatDataset)) and not isinstance(dataset, Weighted):
        return _targets(dataset.dataset)
    # A folder's labels come from `samples`, and users who edit that often leave `targets` as it was.
    rows = getattr(dataset, "samples", None) if hasattr(dataset, "class_to_idx") else None
    targets = np.asarray(as_rows(getattr(dataset, "targets", None)) if rows is None else [row[1] for row in rows])
    if targets.shape not in ((len(dataset),), (len(dataset), 1)) or (targets.dtype.kind == "f" and (targets % 1).any()):
        raise ValueError(
            f"weights='balanced' needs `targets` with one class for each sample, which this {type(dataset).__name__}"
            " lacks. Assign it, or pass a weight for each sample."
        )
    return targets.reshape(-1)
