"""Datasets of (picture, label) pairs with torchvision's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Target
from dali_torch.batch.per_sample import Transform, call, private, stack
from dali_torch.batch.seeding import borrowed_generators
from dali_torch.datasets.base import Dataset
from dali_torch.images.views import Views
from dali_torch.native.jit import I64
from dali_torch.sources.reader import Reader, Request


class Labelled(Dataset):
    def __init__(self, transform: Transform | None, target_transform: Transform | None, **options: Any) -> None:
        super().__init__(**options)
        self.transform, self.target_transform = transform, target_transform

    def changeable(self) -> list[object]:
        return [self.on_error, self.transform, self.target_transform]


class LabelledReader(Reader):
    def __init__(self, dataset: Labelled, labels: Sequence[Any], size: tuple[int, int] | None, target: Target) -> None:
        self.size, self.replaces, self._target = dataset.size, dataset.on_error == "replace", target
        if size and dataset.target_transform:
            # Users' code may put this reader in a worker process, which would send all the pictures with each batch.
            target = replace(target, alone=False)
        self.views = Views({0: dataset.transform}, "RGB", size, target)
        self._relabel = [dataset.target_transform] if dataset.target_transform else []
        # Users replace labels with soft ones, names and more. Plain integers are the case worth an array.
        whole = target.stacked and not self._relabel and set(map(type, labels)) <= {int, np.int64}
        self._labels = np.array(labels, np.int64) if whole else labels
        self._whole = whole
        self.users_code = self.views.users_code or bool(self._relabel)
        self.uniform = self.views.uniform and whole
        self.programs = self.views.programs
        self.summary = self.views.plans[0].summary

    def pictures(self, request: Request) -> Any:
        """The column of pictures."""
        raise NotImplementedError

    def warm(self) -> None:
        self.views.warm()

    def read(self, request: Request) -> Any:
        return self.pictures(request), self._label_column(request.ids, request)

    def _label_column(self, ids: I64, request: Request) -> Any:
        if self._whole:
            return torch.from_numpy(self._labels[ids])  # type: ignore[call-overload]
        labels = Items(self._labels[sample] for sample in ids.tolist())
        if self._relabel:
            with borrowed_generators() as seed:
                for row, key in enumerate(request.draws.child(1).keys.tolist()):
                    seed(key)
                    labels[row] = call(self._relabel, labels[row], row)
        return stack(labels, self._target, private)
