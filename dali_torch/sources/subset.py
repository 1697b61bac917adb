"""torch's `Subset` of one of our datasets, as one of ours."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from torch import Tensor
from torch.utils.data import Subset

from dali_torch.batch.deferred import Target
from dali_torch.datasets.base import Dataset
from dali_torch.native.jit import I64
from dali_torch.order.sampling import Epoch
from dali_torch.sources.reader import Reader
from dali_torch.storage.readahead import ByteRange


def as_ours(dataset: object) -> Dataset | None:
    """None for other people's datasets. A subclass that makes its own samples is one of those."""
    if type(dataset) is Subset:
        inner = as_ours(dataset.dataset)
        return None if inner is None else _Part(inner, dataset)
    if isinstance(dataset, Dataset) and not dataset.customised():
        return dataset
    return None


class _Part(Dataset):
    """Ids are those of the whole. Indexes, which samplers give, count the part's samples."""

    def __init__(self, whole: Dataset, subset: Subset[Any]) -> None:
        options = {name: getattr(whole, name) for name in ("shuffle", "seed", "rank", "world_size", "on_error")}
        super().__init__(**options)
        self._whole, self._subset, self.remote_bytes = whole, subset, whole.remote_bytes
        self._resolved = np.empty(0, np.int64)
        self._resolve()

    def _resolve(self) -> None:
        self._indices, self._whole_size = self._subset.indices, len(self._whole)
        ids = self._whole.ids_of(np.asarray(self._indices, np.int64))
        if not np.array_equal(ids, self._resolved):  # Indexing keeps its reader for as long as the array is the same.
            self._resolved = ids
            self.__dict__.pop("_sorted", None)

    @property
    def _ids(self) -> I64:
        """Users replace or extend `indices` between epochs, as in active learning.

        Finding a change in place takes a pass over them, which is left to `fingerprint` and `reader`.
        """
        indices = self._subset.indices
        if indices is not self._indices or (len(indices), len(self._whole)) != (len(self._resolved), self._whole_size):
            self._resolve()
        return self._resolved

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._whole.size

    def epoch_size(self) -> int:
        return len(self._ids)

    @cached_property
    def _sorted(self) -> I64:
        return np.sort(self._ids)

    def stream(self, epoch: Epoch, places: I64) -> I64:
        ids = self._sorted if epoch.lanes and epoch.shuffle else self._ids  # Sorted, neighbours on disk stay together.
        return ids[epoch.stream(places, len(ids), self._whole.block)]

    def ids_of(self, indexes: I64) -> I64:
        rows, indices = super().ids_of(indexes), self._subset.indices  # A sampler's first ids precede the reader.
        chosen = indices[rows] if isinstance(indices, (np.ndarray, Tensor)) else [indices[row] for row in rows.tolist()]
        return self._whole.ids_of(np.asarray(chosen, np.int64))

    def fingerprint(self) -> str:
        self._resolve()
        return xxhash.xxh3_64_hexdigest(self._whole.fingerprint().encode() + self._ids.tobytes())

    def changeable(self) -> list[object]:
        return [*self._whole.changeable(), self._ids, self._subset]

    def remote_sizes(self, ids: I64) -> I64:
        return self._whole.remote_sizes(ids)

    def ranges(self, ids: I64) -> list[ByteRange]:
        return self._whole.ranges(ids)

    def reader(self, target: Target) -> Reader:
        self._resolve()
        reader = self._whole.reader(target)
        reader.candidates = self._ids
        return reader

    def __repr__(self) -> str:
        return f"{len(self._ids)} samples of {self._whole!r}"
