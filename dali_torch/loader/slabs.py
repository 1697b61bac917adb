"""Batch memory that workers write into and the caller reads without a copy.

A slab holds the large columns of one load. Each worker fills some rows, and finds its place without asking: all of
them allocate the same columns in the same order.
"""

from __future__ import annotations

import math
import threading
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dali_torch.batch.columns import describe, map_columns
from dali_torch.loader.forks import Heir, watch_forks
from dali_torch.native.jit import U8
from dali_torch.native.shared import SharedMemory

_PAGE = 4096
_WORTH_PLACING = 16 * _PAGE


@dataclass(frozen=True)
class Placed:
    """Stands for a whole column in a slab."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    kind: type = Tensor  # Or one of torchvision's subclasses that has no attributes.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tensor(self, data: U8) -> Tensor:
        flat = torch.from_numpy(data).view(self.dtype)
        if not self.channels_last:
            return flat.view(self.shape) if self.kind is Tensor else flat.view(self.shape).as_subclass(self.kind)
        rows, channels, height, width = self.shape
        return flat.view(rows, height, width, channels).permute(0, 3, 1, 2)

    def __str__(self) -> str:
        return describe(self.shape[1:], self.dtype)


class Allocator:
    """Gives a worker its rows, from `first` on, of columns that have `total` rows."""

    def __init__(self, memory: SharedMemory, first: int, total: int) -> None:
        self._memory, self._first, self._total = memory, first, total
        self._end = 0
        self._given: dict[int, tuple[Tensor, Placed]] = {}

    def __call__(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> Tensor:
        own = slice(self._first, self._first + rows)
        return self._place((self._total, *shape), dtype, channels_last, own, sparse)

    def _place(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, rows: slice, sparse: bool = False
    ) -> Tensor:
        placed = Placed(self._end, shape, dtype, channels_last)
        if not placed.size:
            return torch.empty(shape, dtype=dtype)[rows]
        self._end += -(-placed.size // _PAGE) * _PAGE
        tensor = placed.tensor(self._memory.view(placed.offset, placed.size))[rows]
        if not sparse:
            self._memory.populate(placed.offset + int(tensor.storage_offset()) * dtype.itemsize, tensor.nbytes)
        self._given[id(tensor)] = tensor, placed
        return tensor

    def reset(self) -> None:
        self._end = 0
        self._given.clear()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, kind: type = Tensor) -> Tensor:
        """A tensor of any shape, in the slab if it is large. Only for a worker that has the slab to itself."""
        if math.prod(shape) * dtype.itemsize < _WORTH_PLACING:
            return torch.empty(shape, dtype=dtype).as_subclass(kind)
        tensor, placed = self._given.pop(id(self._place(shape, dtype, False, slice(None))))
        tensor = tensor.as_subclass(kind)
        self._given[id(tensor)] = tensor, replace(placed, kind=kind)
        return tensor

    def adopt(self, leaf: Any) -> Any:
        """Move a large tensor into the slab, as `empty` places it."""
        plain = type(leaf) is Tensor and leaf.layout is torch.strided
        if not plain or leaf.nbytes < _WORTH_PLACING or id(leaf) in self._given:
            return leaf
        return self.empty(tuple(leaf.shape), leaf.dtype).copy_(leaf.detach())

    def refer(self, batch: Any) -> Any:
        """The batch with a `Placed` for each tensor in the slab."""
        if not self._given:
            return batch
        return map_columns(lambda leaf: self._given.get(id(leaf), (None, leaf))[1], batch)


@dataclass(eq=False)
class _Loan:
    """A slab whose tensors the caller has. Each tensor's storage, which all its views share, keeps an array alive."""

    slab: int
    arrays: list[weakref.ref[U8]] = field(default_factory=list)
    heirs: list[Heir] = field(default_factory=list)  # Processes that were forked while they were alive.

    @property
    def held(self) -> bool:
        return any(array() is not None for array in self.arrays)


class Slabs:
    """Enough slabs for `in_flight` loads, and `lendable` more for batches that the caller holds.

    A slab is used again once every tensor over it has gone, and every process that inherited one. A caller who keeps
    more batches than can be lent gets copies, so descriptors and shared memory stay bounded.
    """

    def __init__(self, in_flight: int, lendable: int) -> None:
        self.memories = [SharedMemory() for _ in range(in_flight + lendable)]
        self._free = list(range(len(self.memories)))
        self._loans: list[_Loan] = []
        self._lendable, self._lock = lendable, threading.Lock()
        watch_forks(self)

    def heirs_wanted(self) -> list[list[Heir]]:
        return [loan.heirs for loan in list(self._loans) if loan.held]

    def _reclaim(self) -> None:
        for loan in list(self._loans):
            loan.heirs[:] = [heir for heir in loan.heirs if heir.alive]
            if not loan.held and not loan.heirs:
                self._loans.remove(loan)
                self._free.append(loan.slab)

    @property
    def depleted(self) -> bool:
        """Whether other processes tie up so many slabs that new ones are cheaper than copies."""
        with self._lock:
            self._reclaim()
            return 2 * sum(not loan.held for loan in self._loans) >= self._lendable > 0

    def take(self) -> int:
        with self._lock:
            self._reclaim()
            return self._free.pop()  # The most recently used, whose pages exist already.

    def give_back(self, number: int) -> None:
        self._free.append(number)

    def lend(self, number: int, batch: Any) -> Any:
        """The batch with a tensor for each `Placed`. This gives the slab back in due course."""
        with self._lock:
            self._reclaim()
            loan, copies = _Loan(number), len(self._loans) >= self._lendable

        def tensor(leaf: Any) -> Any:
            if not isinstance(leaf, Placed):
                return leaf
            data = self.memories[number].view(leaf.offset, leaf.size)
            loan.arrays.append(weakref.ref(data))
            return leaf.tensor(data.copy() if copies else data)

        try:
            return map_columns(tensor, batch)
        finally:
            self._loans.append(loan)
