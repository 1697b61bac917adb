"""The last stretch of a batch's way, in the caller's thread and on the caller's stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dali_torch.batch.seeding import borrowed_generators
from dali_torch.loader.transfer import Transfer, map_tensors
from dali_torch.order.cursor import Cursor
from dali_torch.order.draws import hash_of


@dataclass(frozen=True)
class Delivery:
    transfer: Transfer
    batch_transform: Callable[[Any], Any] | None
    memory_format: torch.memory_format | None

    def last_touch(self, batch: Any, *key: int) -> Any:
        if self.batch_transform is not None:
            with borrowed_generators(self.transfer.device) as seed:
                seed(hash_of(*key))
                batch = self.batch_transform(batch)
        if (layout := self.memory_format) is not None:
            batch = map_tensors(lambda each: each.contiguous(memory_format=layout) if each.ndim == 4 else each, batch)
        return batch


class Delivered(Iterator[Any]):
    """Batches from torch's own iterator. On an accelerator, one is being copied while the one before is in use."""

    def __init__(self, batches: Any, delivery: Delivery, cursor: Cursor, seed: int, rank: int) -> None:
        self._batches, self._delivery, self._cursor, self._key = batches, delivery, cursor, (seed, rank)
        self._pass = cursor.begin(cursor.upcoming(), 1)
        self._ahead: list[Any] = []

    def __len__(self) -> int:
        return len(self._batches)

    def _fetch(self) -> Any:
        try:
            return self._delivery.transfer.send(next(self._batches))
        except Exception as error:  # The caller gets it in its turn, after the batch before.
            return error

    def __next__(self) -> Any:
        transfer, current = self._delivery.transfer, self._pass
        sent = self._ahead.pop() if self._ahead else self._fetch()
        current.finished = isinstance(sent, StopIteration)
        current.steps += 1
        self._cursor.record(current)
        if isinstance(sent, Exception):
            try:
                raise sent
            finally:
                del sent  # Its traceback holds this frame, and the cycle would keep torch's workers alive.
        if transfer.device.type != "cpu":
            self._ahead.append(self._fetch())
        return self._delivery.last_touch(transfer.receive(sent), *self._key, current.start.epoch, current.steps)
