"""Several datasets with one batch structure, joined end to end or mixed by weight."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset

from dali_torch.datasets.base import Dataset
from dali_torch.integrations.framework import order_is_open
from dali_torch.sources.mix import MixReader
from dali_torch.sources.readable import common, members, reader_of
from dali_torch.sources.reader import Reader


class Addable(Dataset):
    def __add__(self, other: Any) -> Any:
        """torch's `ConcatDataset` where that takes both, and otherwise a `Mix`."""
        iterable = isinstance(self, IterableDataset) or isinstance(other, IterableDataset)
        return Mix([self, other]) if iterable else ConcatDataset([self, other])


class Mix(Addable, IterableDataset[Any]):
    """Several datasets as one. Sample indices run through the datasets in order.

    Args:
        datasets: Our datasets, or `Subset`s of them, whose batches have one structure.
        weights: Each dataset's share of an epoch. One that has too few samples repeats them evenly, and one that has
            too many goes on in the next epoch from where it stopped. By default each sample comes once.
        epoch_size: The samples of an epoch. By default the datasets' total. This and `weights` may be changed
            between passes.
        shuffle, seed, rank, world_size: As for `DataLoader`. By default the datasets' own, which must then agree.
        on_error: "replace" replaces bad samples of all the datasets, whatever their own setting.

    Example:
        >>> folder = dt.ImageFolder("pictures", T.CenterCrop(16))
        >>> features = dt.Image("image", T.CenterCrop(16)), dt.Int64("label")
        >>> mix = dt.Mix([folder, dt.TFRecordDataset("train.tfrecord", features=features)], [3, 1], epoch_size=8)
        >>> mix.counts
        [6, 2]
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        self.datasets = list(datasets)
        if not self.datasets or not all(map(members, self.datasets)):
            raise TypeError("Mix takes a list of dali_torch datasets, or of Subsets of them. See dt.from_dataset.")
        ours = [member for dataset in self.datasets for member in members(dataset)]
        given: dict[str, Any] = {"shuffle": shuffle, "seed": seed, "rank": rank, "world_size": world_size}
        settings = {name: common(ours, name, "Mix") if value is None else value for name, value in given.items()}
        super().__init__(**settings, on_error=on_error)
        self._order_is_open = shuffle is None and all(map(order_is_open, ours))
        self.weights, self.epoch_size, self._lengths = weights, epoch_size, list(map(len, self.datasets))
        self._count()

    @property
    def counts(self) -> list[int]:
        """How many samples of an epoch each dataset gives."""
        if not self._weighted:
            return self._lengths
        total = sum(self._lengths) if self.epoch_size is None else operator.index(self.epoch_size)
        return _shares(list(self._lengths if self.weights is None else self.weights), self._lengths, total)

    @property
    def _weighted(self) -> bool:
        return self.weights is not None or self.epoch_size is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("transform", "target_transform") and not self._overrides("__getitem__"):
            raise AttributeError(f"A Mix has no {name} of its own. Assign that of each of its `datasets`.")
        super().__setattr__(name, value)

    def _count(self) -> int:
        return sum(self.counts)

    def _parts(self) -> list[Any]:
        return self.datasets

    def _open_reader(self, frozen: bool) -> Reader:
        readers = [reader_of(dataset, frozen) for dataset in self.datasets]
        if list(map(len, readers)) != self._lengths:
            raise ValueError("A dataset has changed its size since this Mix was made. Make the Mix again.")
        return MixReader(readers, list(self.counts) if self._weighted else None, self.on_error == "replace")

    def __repr__(self) -> str:
        parts = (f"{count} from {source!r}" for count, source in zip(self.counts, self.datasets, strict=True))
        return f"Mix({', '.join(parts)})"


def _shares(weights: Sequence[float], lengths: list[int], total: int) -> list[int]:
    if len(weights) != len(lengths) or not all(0 <= weight < math.inf for weight in weights) or not sum(weights) > 0:
        raise ValueError(f"Mix needs {len(lengths)} weights, none negative and not all 0, not {weights}.")
    if total < 1:
        raise ValueError(f"The epoch_size of a Mix must be positive, not {total}.")
    sums = [0.0, *accumulate(map(float, weights))]
    counts = [stop - start for start, stop in pairwise(round(total * (part / sums[-1])) for part in sums)]
    for number, (weight, count, length) in enumerate(zip(weights, counts, lengths, strict=True)):
        if weight and not (count and length):
            problem = f"gets none of the {total} samples of an epoch. Raise epoch_size" if length else "is empty"
            raise ValueError(f"Dataset {number} of the Mix has weight {weight} but {problem}.")
    return counts
