"""CIFAR-10 and CIFAR-100, held in memory."""

from __future__ import annotations

import os
from typing import Any, Literal

from torch.utils.data import IterableDataset

from dali_torch.batch.deferred import Transform
from dali_torch.datasets.mix import Addable
from dali_torch.sources.arrays import ArrayMemo, ArrayReader
from dali_torch.sources.cifar.files import load_cifar
from dali_torch.sources.reader import Reader


class CIFAR10(Addable, IterableDataset[Any]):
    """torchvision's class of this name, with its attributes.

    The CIFAR10_DATASET_PATH, STORE_CIFAR10 and CIFAR10_OFFLINE variables redirect a script without editing it.

    Args:
        root: Where the data is kept. By default in the cache.
        train, transform, target_transform: As in torchvision.
        download: By default, what is missing is fetched.
        verify: False accepts files whose md5s are not the official ones.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise" or "replace".

    Example:
        >>> data = dt.CIFAR10("cifar", transform=T.ToTensor(), download=False, verify=False)
        >>> data[0][0].shape
        torch.Size([3, 32, 32])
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
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        self.transform, self.target_transform, self._memo = transform, target_transform, ArrayMemo()
        found = load_cifar(self._name, root, train, download, verify)
        self.root, self.train, self.source = root, train, found.source
        self.data, self.targets, self.classes = found.data, found.targets, found.classes
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}

    def _count(self) -> int:
        return len(self.data)

    def _open_reader(self, frozen: bool) -> Reader:
        return ArrayReader(self, self.source, self._memo, self.on_error == "replace", frozen)

    def fingerprint(self) -> str:
        """A hash of the pixels."""
        return self._memo.fingerprint(self.data)

    def __repr__(self) -> str:
        return f"{self._name}({len(self.data)} {'training' if self.train else 'test'} pictures from {self.source})"


class CIFAR100(CIFAR10):
    """As `CIFAR10`, with the fine labels, and with CIFAR100 in the variables' names.

    Args:
        root, train, transform, target_transform, download, verify, shuffle, seed, rank, world_size, on_error: As for
            `CIFAR10`.

    Example:
        >>> len(dt.CIFAR100("cifar", train=False, download=False, verify=False).classes)
        100
    """

    _name = "CIFAR100"
