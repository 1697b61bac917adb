"""Ops made of other ops, and how each sample reaches the one that it drew."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.op import Op, upload
from dali_torch.native.jit import I64
from dali_torch.order.draws import Draws


@dataclass(frozen=True)
class Routes:
    """The samples of a batch, grouped by what they chose: those that chose `n` are `rows[spans[n]]`."""

    rows: I64
    spans: dict[int, slice]

    @staticmethod
    def of(choices: I64, count: int) -> Routes:
        """A sample whose choice is `count` is in no group. No group is empty."""
        ends = np.cumsum(np.bincount(choices, minlength=count)[:count]).tolist()
        starts = [0, *ends]
        spans = {choice: slice(starts[choice], end) for choice, end in enumerate(ends) if end > starts[choice]}
        return Routes(np.argsort(choices, kind="stable")[: starts[-1]], spans)

    def apply(self, images: Tensor, change: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Replace each group with `change(choice, group)`, which has the group's shape."""
        if not self.spans:
            return images
        if len(self.spans) == 1 and len(self.rows) == len(images):
            return change(next(iter(self.spans)), images)
        images = images.contiguous()
        rows = upload(self.rows, images.device)
        chosen = images.index_select(0, rows)
        for choice, span in self.spans.items():
            changed = change(choice, chosen[span])
            if images.is_cpu:  # torch would copy value by value.
                images.view(torch.uint8).numpy()[self.rows[span]] = changed.contiguous().view(torch.uint8).numpy()
            else:
                images.index_copy_(0, rows[span], changed)
        return images


@dataclass(frozen=True)
class Chain:
    """Ops that keep the shape, one after another."""

    ops: tuple[Op, ...]

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> list[Any]:
        return [op.draw(draws.child(number), shape) for number, op in enumerate(self.ops)]

    def apply(self, images: Tensor, params: list[Any]) -> Tensor:
        for op, drawn in zip(self.ops, params, strict=True):
            images = op.apply(images, drawn)
        return images


@dataclass(frozen=True)
class Choice:
    """At most one of some ops that keep the shape. `bounds` are their cumulative probabilities."""

    ops: tuple[Op, ...]
    bounds: tuple[float, ...]

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> tuple[Routes, dict[int, Any]]:
        routes = Routes.of(np.searchsorted(self.bounds, draws.uniform(0), side="right"), len(self.ops))
        chosen = draws.child(1)[routes.rows]
        return routes, {choice: self.ops[choice].draw(chosen[span], shape) for choice, span in routes.spans.items()}

    def apply(self, images: Tensor, params: tuple[Routes, dict[int, Any]]) -> Tensor:
        routes, drawn = params
        return routes.apply(images, lambda choice, group: self.ops[choice].apply(group, drawn[choice]))
