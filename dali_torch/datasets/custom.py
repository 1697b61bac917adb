"""Data that we have no class for: a map-style dataset that exists already, or a `Source` that the user writes."""

from __future__ import annotations

import copy
import sys
from functools import partial
from typing import Any

import xxhash
from torch.utils.data import IterableDataset

from dali_torch.datasets.mix import Addable
from dali_torch.integrations import timm
from dali_torch.native.jit import I64
from dali_torch.sources.arrays import ArrayMemo, ArrayReader
from dali_torch.sources.labels import Memo
from dali_torch.sources.map_style import ItemReader
from dali_torch.sources.readable import reader_of
from dali_torch.sources.reader import Reader
from dali_torch.sources.tensors import TensorReader, is_plain_tensor_dataset
from dali_torch.sources.user import SourceReader


class Source(Addable):
    """Subclass it to read a format of your own. The loader shuffles, shards, resumes, decodes and transforms it.

    Define `__len__`, `fingerprint` and `read`. `read` is called in the training process for one sample when a pass
    starts, and then in worker processes.

    Args:
        shuffle, seed, rank, world_size, on_error: As for `ImageFolder`.

    Example:
        >>> class Squares(dt.Source):
        ...     def __len__(self):
        ...         return 5
        ...
        ...     def fingerprint(self):
        ...         return "squares"
        ...
        ...     def read(self, ids):
        ...         return {"n": ids, "square": ids**2}
        >>> next(iter(dt.DataLoader(Squares(), 4)))["square"]
        tensor([0, 1, 4, 9])
    """

    def __len__(self) -> int:
        """The number of samples."""
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def fingerprint(self) -> str:
        """A short text that changes when the samples or their order do, and not when the files are moved.

        The loader uses it to check that a saved state belongs to this data, and that all ranks have the same data.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fingerprint.")

    def read(self, ids: I64) -> Any:
        """Some samples, as a column or a tuple or dict of columns. It must draw no random numbers.

        A column has a row for each id, and is a tensor, an array, a list, a `Ragged` or `Pictures`. For a bad sample,
        raise `DataError(cause, record=its_id)`.

        Args:
            ids: An int64 array of numbers below `len(self)`, in any order and maybe repeated.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read.")

    def _open_reader(self, frozen: bool) -> Reader:
        return SourceReader(self, frozen)


class Adopted(Addable):
    """What `from_dataset` gives. It shares the attributes of `dataset`."""

    def __init__(self, dataset: Any, **settings: Any) -> None:
        super().__init__(**settings)
        vars(self).update(dataset=dataset, _memos={})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        theirs = not hasattr(Adopted, name) and name not in vars(self) and "dataset" in vars(self)
        setattr(self.dataset, name, value) if theirs else super().__setattr__(name, value)
        if name == "transform":
            timm.heed(self)

    def __copy__(self) -> Adopted:
        """Scripts copy a dataset to give the copy another transform."""
        clone = Adopted.__new__(type(self))
        vars(clone).update(vars(self), dataset=copy.copy(self.dataset), _memos={})
        return clone

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def _listens(self) -> bool:
        return hasattr(self.dataset, "set_epoch")

    def _count(self) -> int:
        return len(self.dataset)

    def _open_reader(self, frozen: bool) -> Reader:
        return reader_of(self.dataset, frozen, partial(self._foreign_reader, frozen=frozen))

    def _foreign_reader(self, dataset: Any, frozen: bool) -> Reader:
        replaces, name = self.on_error == "replace", type(dataset).__name__
        if _works_like(dataset, "DatasetFolder"):
            from dali_torch.sources.folders import folder_reader  # It imports torchvision, which takes seconds.

            return folder_reader(dataset, self._memos.setdefault((id(dataset), Memo), Memo()), replaces, frozen)
        if _works_like(dataset, "CIFAR10") and getattr(dataset.data, "dtype", None) == "uint8":
            memo = self._memos.setdefault((id(dataset), ArrayMemo), ArrayMemo())
            return ArrayReader(dataset, name, memo, replaces, frozen)
        own = getattr(dataset, "fingerprint", None)
        fingerprint = own if callable(own) else partial(xxhash.xxh3_64_hexdigest, name.encode())
        if is_plain_tensor_dataset(dataset):
            return TensorReader(dataset, fingerprint)
        return ItemReader(dataset, fingerprint, replaces, batched=callable(getattr(dataset, "__getitems__", None)))

    def __repr__(self) -> str:
        return f"from_dataset({type(self.dataset).__name__} of {len(self.dataset)} samples)"


def _works_like(dataset: Any, name: str) -> bool:
    """Whether its samples are made by the code of one of torchvision's classes."""
    model = getattr(sys.modules.get("torchvision.datasets"), name, None)
    methods = "__getitem__", "__getitems__", "__len__"
    return model is not None and all(
        getattr(type(dataset), each, None) is getattr(model, each, None) for each in methods
    )


def from_dataset(
    dataset: Any,
    *,
    shuffle: bool | None = None,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    on_error: str = "raise",
) -> Adopted:
    """Wrap a map-style dataset, to have it sharded and resumed in mid-epoch, with `with_info` and `stats`.

    torchvision's `ImageFolder`, `ImageNet`, `CIFAR10` and `CIFAR100`, and torch's `TensorDataset`, also in a `Subset`
    or `ConcatDataset`, are as fast as our own classes. Of any other, `__getitem__` is called for each sample.

    Args:
        dataset: It has `__len__` and `__getitem__`. If it has a `fingerprint()` method, states are tied to what that
            returns, and otherwise only to its class's name and its length.
        shuffle, seed, rank, world_size: As for `ImageFolder`.
        on_error: "replace" takes another sample where `__getitem__` raises an `OSError`, as Pillow does for a bad file.

    Example:
        >>> data = dt.from_dataset([(number, number / 2) for number in range(6)])
        >>> [numbers.tolist() for numbers, halves in dt.DataLoader(data, 2, rank=1, world_size=2)]
        [[1, 3], [5]]
    """
    foreign_iterable = isinstance(dataset, IterableDataset) and not isinstance(dataset, Addable)
    if foreign_iterable or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"from_dataset needs a map-style dataset, with __len__ and __getitem__, and not a {type(dataset).__name__}."
            " An iterable one can go into DataLoader as it is."
        )
    return Adopted(dataset, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
