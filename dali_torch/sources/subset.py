"""Some of another reader's samples, as torch's `Subset` chooses them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from dali_torch.native.jit import I64
from dali_torch.order.sampling import Epoch
from dali_torch.sources.reader import Reader

# What concerns ids, and not indexes, is as for the whole.
_DELEGATED = (
    *("size", "replaces", "grain", "block", "run", "turn_block", "remote_bytes", "inflation"),
    *("users_code", "takes_gil", "pinned", "read", "outlines", "locate", "column_names", "warm"),
    *("remote_sizes", "ranges", "error"),
)


class ChoosingReader(Reader):
    """Chooses among another reader's samples. Ids are those of the whole. Indexes, which samplers give, are its own."""

    def __init__(self, whole: Reader) -> None:
        if whole.renews:
            raise ValueError(
                "A Weighted, or a Mix with weights, has other samples in each epoch, so a Subset or a Weighted of it"
                " would repeat some and never reach others. Split or weight its datasets, and mix the results."
            )
        self._whole = whole
        for name in _DELEGATED:
            setattr(self, name, getattr(whole, name))

    def may_replace(self, sample: int) -> bool:
        return self.replaces or self._whole.may_replace(sample)


class SubsetReader(ChoosingReader):
    def __init__(self, whole: Reader, indices: Any, frozen: bool) -> None:
        super().__init__(whole)
        self._indices = np.array(np.asarray(indices), np.int64).reshape(len(indices)) if frozen else indices

    @cached_property
    def _ids(self) -> I64:
        return self._whole.ids_of(np.asarray(self._indices, np.int64))

    @cached_property
    def _sorted(self) -> I64:
        return np.sort(self._ids)

    def __len__(self) -> int:
        return len(self._indices)

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._whole.fingerprint().encode() + self._ids.tobytes())

    def key(self) -> object:
        return self._whole.key(), xxhash.xxh3_128_digest(self._ids.data)

    def stream(self, epoch: Epoch, places: I64, counts: I64 | None) -> I64:
        ids = self._sorted if epoch.lanes and epoch.shuffle else self._ids  # Sorted, neighbours on disk stay together.
        return ids[epoch.stream(places, len(ids), self.block)]

    def ids_of(self, indexes: I64) -> I64:
        rows, indices = super().ids_of(indexes), self._indices
        chosen = indices[rows] if isinstance(indices, (np.ndarray, Tensor)) else [indices[row] for row in rows.tolist()]
        return self._whole.ids_of(np.asarray(chosen, np.int64).reshape(len(rows)))

    def substitute(self, sample: int, fraction: float) -> int:
        return int(self._ids[int(fraction * len(self))])
