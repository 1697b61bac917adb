"""Decoded pictures that are held in one array, as CIFAR's are."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from dali_torch.batch.deferred import ArrayRows, PilPictures
from dali_torch.native.jit import I64
from dali_torch.sources.labels import Labels, Memo, labels_of
from dali_torch.sources.reader import Reader, Request

_GLANCE = 64


class ArrayMemo:
    """What readers of one dataset need not work out again."""

    def __init__(self) -> None:
        self.labels: Memo[Labels] = Memo()
        self._hashed: tuple[object, str] = (None, "")

    def fingerprint(self, data: Any) -> str:
        """Hashing all pixels takes a good part of an epoch, so it is done again only if some rows have changed."""
        glance = len(data), xxhash.xxh3_64_digest(np.ascontiguousarray(data[:: max(len(data) // _GLANCE, 1)]).data)
        if self._hashed[0] != glance:
            self._hashed = glance, xxhash.xxh3_64_hexdigest(np.ascontiguousarray(data).data)
        return self._hashed[1]


class ArrayReader(Reader):
    """For a dataset with torchvision's `data`, `targets`, `transform` and `target_transform`. It copies no pixels."""

    def __init__(self, dataset: Any, name: str, memo: ArrayMemo, replaces: bool, frozen: bool) -> None:
        self._data, self._name, self._memo = np.require(dataset.data, requirements=["C", "W"]), name, memo
        if self._data.dtype != np.uint8 or self._data.shape[3:] != (3,) or len(dataset.targets) < len(self._data):
            raise ValueError(
                f"data must be uint8 [N, H, W, 3] with N targets, not {self._data.dtype} {self._data.shape} with"
                f" {len(dataset.targets)}."
            )
        self._labels = labels_of(dataset.targets, memo.labels, frozen)
        self._transform, self._relabel = dataset.transform, dataset.target_transform
        self.size, self.replaces, self.users_code = len(self._data), replaces, frozen and self._labels.mutable

    def _columns(self, ids: I64) -> Any:
        return PilPictures(ArrayRows(self._data, ids), self._transform), self._labels.column(ids, self._relabel)

    def read(self, request: Request) -> Any:
        return self._columns(request.ids)

    def outlines(self) -> list[Any]:
        return [self._columns(np.empty(0, np.int64))]

    def fingerprint(self) -> str:
        return self._memo.fingerprint(self._data)

    def key(self) -> object:
        return id(self._data), self._data.shape, self._labels.key, id(self._relabel), self.replaces

    def locate(self, sample: int) -> tuple[str, int | None]:
        return self._name, sample
