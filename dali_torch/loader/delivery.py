"""The last stretch of a batch's way, in the caller's thread and on the caller's stream."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from dali_torch.batch.seeding import Seeder
from dali_torch.loader.transfer import Transfer, map_tensors
from dali_torch.order.draws import hash_of


@dataclass(frozen=True)
class Info:
    """`ids` numbers the samples of a batch in their dataset. `valid` is False for padding and for substitutes."""

    ids: torch.Tensor
    valid: torch.Tensor


@dataclass(frozen=True)
class Delivery:
    transfer: Transfer
    batch_transform: Callable[..., Any] | None
    memory_format: torch.memory_format | None

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.batch_transform, device=self.transfer.device)

    @cached_property
    def _needs_columns(self) -> bool:
        """Whether the transform cannot be called with one argument."""
        try:
            signature = inspect.signature(getattr(self.batch_transform, "forward", self.batch_transform))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return False
        positional = [each for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return sum(each.default is each.empty for each in positional) > 1

    def last_touch(self, batch: Any, *key: int) -> Any:
        if self.batch_transform is not None:
            with self._seeder.borrowed() as seed:
                seed(hash_of(*key))
                spreads = self._needs_columns and isinstance(batch, (tuple, list))
                batch = self.batch_transform(*batch) if spreads else self.batch_transform(batch)
        if (layout := self.memory_format) is not None:
            batch = map_tensors(lambda each: each.contiguous(memory_format=layout) if each.ndim == 4 else each, batch)
        return batch
