"""Datasets that make each sample in a `__getitem__` of the user's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_torch.batch.deferred import Values
from dali_torch.errors import BadRow, DataError
from dali_torch.sources.loaders import LazyLoading
from dali_torch.sources.reader import Reader, Request


@dataclass(frozen=True)
class Forgiving:
    """A function that reads a file. One that it cannot read counts as a bad sample, which may be replaced."""

    function: Callable[[Any], Any]

    def __call__(self, source: Any) -> Any:
        try:
            return self.function(source)
        except (OSError, DataError) as error:  # Pillow's errors for damaged files are OSErrors.
            raise BadRow(0, f"it cannot be read ({error}).") from None


@dataclass(frozen=True)
class _First:
    get_items: Callable[[list[int]], list[Any]]

    def __call__(self, index: int) -> Any:
        return self.get_items([index])[0]


@dataclass(frozen=True)
class GetItem:
    """A dataset's sample, with lazy pictures where it would use torchvision's default `loader`."""

    loading: LazyLoading
    get: Callable[[int], Any]

    def __call__(self, index: int) -> Any:
        with self.loading:
            return self.get(index)


class ItemReader(Reader):
    """Its ids are the dataset's indexes. With `batched`, it asks `__getitems__`, as torch would."""

    users_code, takes_gil, grain = True, True, 64

    def __init__(self, dataset: Any, fingerprint: Callable[[], str], replaces: bool, batched: bool = False) -> None:
        self._dataset, self.size, self.replaces = dataset, len(dataset), replaces
        get = _First(dataset.__getitems__) if batched else dataset.__getitem__
        self._lazily = LazyLoading(dataset)
        get = GetItem(self._lazily, get)
        self._get = Forgiving(get) if replaces else get
        self.fingerprint = fingerprint  # type: ignore[method-assign]

    def read(self, request: Request) -> Values:
        return Values(request.ids, self._get)

    def outlines(self) -> list[Any]:
        return [Values(np.empty(0, np.int64), self._get)]

    def warm(self) -> None:
        self._lazily.warm()

    def key(self) -> object:
        return id(self._dataset), self.size, self.replaces

    def locate(self, sample: int) -> tuple[str, int | None]:
        return type(self._dataset).__name__, sample
