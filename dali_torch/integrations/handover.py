"""Handing torch's loader a finished batch, in place of samples for it to stack."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dali_torch.batch.memory import private
from dali_torch.integrations.outbox import Outbox
from dali_torch.integrations.torch_internals import default_collate_fn_map, shared_storage

# torch passes each tensor between processes as a file descriptor, over a new connection. Small ones are best copied.
_SMALL_BYTES = 1 << 19
_NUMPY_TYPES = (torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
_outbox = Outbox()


@dataclass(frozen=True)
class Whole:
    """The only sample of its batch. `default_collate` unwraps it."""

    batch: Any


default_collate_fn_map[Whole] = lambda samples, *, collate_fn_map=None: samples[0].batch


@dataclass(frozen=True)
class _ByValue:
    """Unpickles as the tensor."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.tensor.numpy(),)


def _recycles() -> bool:
    """Whether tensors go between processes as descriptors, and those can be opened anew."""
    return torch.multiprocessing.get_sharing_strategy() == "file_descriptor" and os.path.isdir("/proc/self/fd")


def _sendable(tensor: Tensor) -> Any:
    if tensor.nbytes <= _SMALL_BYTES and tensor.dtype in _NUMPY_TYPES:
        return _ByValue(tensor)
    if not _outbox.seal(tensor) and tensor.nbytes > _SMALL_BYTES and type(tensor) is Tensor and _recycles():
        tensor = _outbox(len(tensor), tuple(tensor.shape[1:]), tensor.dtype, False).copy_(tensor)
        _outbox.seal(tensor)
    return tensor


def as_collated(batch: Any, sent: bool, in_sequence: bool = False) -> Any:
    """With the containers that `default_collate` gives: lists for tuples, and in those, tuples of strings."""
    if isinstance(batch, Tensor):
        return _sendable(batch) if sent else batch
    if isinstance(batch, dict):
        return {key: as_collated(part, sent) for key, part in batch.items()}
    if not isinstance(batch, (tuple, list)) or not batch:
        return batch
    if isinstance(batch, list) and isinstance(batch[0], (bytes, str)):
        return tuple(batch) if in_sequence else batch
    parts = [as_collated(part, sent, in_sequence=isinstance(batch, tuple)) for part in batch]
    return getattr(batch, "_make", list)(parts)


def shared(rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False) -> Tensor:
    """Memory that torch passes to another process without a copy."""
    size = rows * math.prod(shape) * dtype.itemsize
    if size <= _SMALL_BYTES or channels_last:
        return private(rows, shape, dtype, channels_last)
    if _recycles():
        return _outbox(rows, shape, dtype, channels_last)
    return torch.empty(0, dtype=dtype).set_(shared_storage(size)).view(rows, *shape)
