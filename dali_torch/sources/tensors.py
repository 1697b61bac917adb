"""torch's `TensorDataset`, read a batch at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from dali_torch.sources.reader import Reader, Request

_GRAIN_BYTES = 8 << 20


def is_plain_tensor_dataset(dataset: Any) -> bool:
    """Whether its samples are rows of ordinary tensors on the CPU, and no code of the user's makes them."""
    return type(dataset) is TensorDataset and all(
        type(each) is torch.Tensor
        and each.is_cpu
        and each.layout is torch.strided
        and not each.requires_grad
        and len(each) == len(dataset) > 0
        for each in dataset.tensors
    )


class TensorReader(Reader):
    replaces = False

    def __init__(self, dataset: TensorDataset, fingerprint: Callable[[], str]) -> None:
        self._tensors, self.size = tuple(dataset.tensors), len(dataset)
        row_bytes = sum(tensor.nbytes for tensor in self._tensors) // self.size
        self.grain = int(np.clip(_GRAIN_BYTES // max(row_bytes, 1), 1, self.grain))
        self.fingerprint = fingerprint  # type: ignore[method-assign]

    def read(self, request: Request) -> Any:
        ids = torch.from_numpy(request.ids)
        with request.timing("read"):
            return tuple(tensor[ids] for tensor in self._tensors)

    def outlines(self) -> list[Any]:
        return [tuple(tensor[:0] for tensor in self._tensors)]

    def key(self) -> object:
        return object()  # A forked worker would not see changes to the tensors.

    def locate(self, sample: int) -> tuple[str, int | None]:
        return "TensorDataset", sample
