"""Batched transforms that wait for their batch to reach the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dali_torch.batch.columns import map_columns
from dali_torch.batch.features import Items
from dali_torch.batch.op import Op, run
from dali_torch.native.jit import U64
from dali_torch.order.draws import Draws

FRAME_TAG = 1 << 16


@dataclass(frozen=True)
class Target:
    """Where and how batches are wanted."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    channels_last: bool = False
    decode: str = "host"
    stacked: bool = True  # If not, pictures are wanted one by one, and may differ in size.
    plain: bool = False  # Whether the user's transform runs just as it is, as in torchvision.
    alone: bool = True  # If not, the rows will be merged with those of other datasets.

    @property
    def on_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def decodes(self) -> bool:
        """Whether the device is to decode JPEGs. The host gives the same pixels."""
        return self.decode == "device" and self.device.type == "cuda" and self.stacked and self.alone


class Source(Protocol):
    def __call__(self, column: Any, device: torch.device) -> Tensor:
        """The `[B, C, H, W]` pictures on the device that a whole load's column stands for."""


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    source: Source | None = None  # If the column is not yet pictures. `Transfer` runs it.

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        # Counted from the end, an op has the same draws whether or not the decoder took on the ones before it.
        for tag, op in zip(range(len(self.ops), 0, -1), self.ops, strict=True):
            images = run(op, images, draws.child(tag))
        return images


class Unfinished(NamedTuple):
    column: Any
    keys: U64
    program: Program


def finish(batch: Any, target: Target) -> Any:
    """Run what is left to do on a batch that is on its device."""

    def finished(leaf: Any) -> Any:
        if isinstance(leaf, Unfinished):
            images = leaf.program(leaf.column, Draws(leaf.keys))
            return images.contiguous(
                memory_format=torch.channels_last if target.channels_last else torch.contiguous_format
            )
        return list(leaf) if isinstance(leaf, Items) else leaf

    return map_columns(finished, batch, stop=Unfinished)
