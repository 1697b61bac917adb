"""CIFAR-10 and CIFAR-100, held in memory."""

from __future__ import annotations

import os
from typing import Any, Literal

import numpy as np
import xxhash

from dali_torch.batch.deferred import Target
from dali_torch.batch.per_sample import Transform
from dali_torch.datasets.labelled import Labelled, LabelledReader
from dali_torch.images.decode import Decoded
from dali_torch.sources.cifar.files import load_cifar
from dali_torch.sources.reader import Reader, Request

_GRAIN_PIXELS = 2048 * 32 * 32


class CIFAR10(Labelled):
    """torchvision's class of this name. `download=None` fetches what is missing; `verify=False` skips the md5s.

    The CIFAR10_DATASET_PATH, STORE_CIFAR10 and CIFAR10_OFFLINE variables redirect a script without editing it.
    Also takes `shuffle`, `seed`, `rank`, `world_size` and `on_error`.
    """

    _name: Literal["CIFAR10", "CIFAR100"] = "CIFAR10"

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool | None = None,
        *,
        verify: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(transform, target_transform, **options)
        found = load_cifar(self._name, root, train, download, verify)
        self.root, self.train, self.source = root, train, found.source
        self.data, self.targets, self.classes = found.data, found.targets, found.classes
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self._fingerprint: tuple[object, str] = (None, "")

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.data)

    def fingerprint(self) -> str:
        if self._fingerprint[0] is not self.data:
            self._fingerprint = self.data, xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self.data).data)
        return self._fingerprint[1]

    def changeable(self) -> list[object]:
        return [*super().changeable(), self.data, self.targets]

    def reader(self, target: Target) -> Reader:
        return _ArrayReader(self, target)

    def __repr__(self) -> str:
        return f"{self._name}({self.size} {'training' if self.train else 'test'} pictures from {self.source})"


class CIFAR100(CIFAR10):
    """As `CIFAR10`, with the fine labels, and with CIFAR100 in the variables' names."""

    _name = "CIFAR100"


class _ArrayReader(LabelledReader):
    def __init__(self, dataset: CIFAR10, target: Target) -> None:
        self._data, self._source = np.require(dataset.data, requirements=["C", "W"]), dataset.source
        if self._data.dtype != np.uint8 or self._data.shape[3:] != (3,) or len(dataset.targets) != len(self._data):
            raise ValueError(
                f"data must be uint8 [N, H, W, 3] with N targets, not {self._data.dtype} {self._data.shape} with"
                f" {len(dataset.targets)}."
            )
        super().__init__(dataset, dataset.targets, self._data.shape[1:3], target)
        self.per_sample = self.views.users_code
        height, width = self.views.plans[0].form.size or self._data.shape[1:3]
        self.grain = 128 if self.per_sample else max(_GRAIN_PIXELS // (height * width), 32)

    def locate(self, sample: int) -> tuple[str, int | None]:
        return self._source, sample

    def pictures(self, request: Request) -> Any:
        with request.timing("transform"):
            return self.views.load(Decoded(self._data, request.ids), request.draws, request.allocate)[0]
