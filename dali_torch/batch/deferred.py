"""Columns on which work is still to be done: by the picture stage, or on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.columns import Items, map_columns
from dali_torch.batch.op import Op, run, upload
from dali_torch.native.jit import I64, U8, U64
from dali_torch.order.draws import Draws

Transform = Callable[[Any], Any]


class Output(Enum):
    BATCH = auto()  # Stacked, as `default_collate` would.
    SAMPLES = auto()  # One by one, for a `collate_fn`, so pictures may differ in size.
    ITEMS = auto()  # As `dataset[i]` gives them: the user's transform runs as it is, on the global generators.


@dataclass(frozen=True)
class Target:
    """Where and how batches are wanted."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    channels_last: bool = False
    decode: str = "host"
    output: Output = Output.BATCH
    unwritten: bool = False  # Whether samples go to a `Collation`, and so may hold pixels that are yet to be written.

    @property
    def on_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def decodes(self) -> bool:
        """Whether the device is to decode JPEGs. The host gives the same pixels."""
        return self.decode != "host" and self.device.type == "cuda"


@dataclass(frozen=True, eq=False)
class Pictures:
    """A column of encoded pictures, which the loader decodes and transforms. A `Source` returns it from `read`.

    Args:
        files: The bytes of each picture, in any format that Pillow opens. Columns that are given the same list share
            the decoding.
        transform: What torchvision would call with each PIL image.
        mode: "RGB", "L", "RGBA", or None for each file's own channels and depth.

    Example:
        >>> class Cats(dt.Source):
        ...     def __len__(self):
        ...         return 6
        ...
        ...     def fingerprint(self):
        ...         return "cats"
        ...
        ...     def read(self, ids):
        ...         return dt.Pictures([open(f"pictures/cat/{n}.jpg", "rb").read() for n in ids], T.CenterCrop(16))
        >>> next(iter(dt.DataLoader(Cats(), 4))).shape
        torch.Size([4, 3, 16, 16])
    """

    files: Any
    transform: Transform | None = None
    mode: Any = "RGB"


def is_plain(column: Pictures) -> bool:
    """Whether each sample is one RGB or grey picture. `images/routing.py` finds the pipelines of other columns."""
    return type(column) in (Pictures, PilPictures) and column.mode in ("RGB", "L")


class PilPictures(Pictures):
    """Pictures of a dataset that torchvision has too. One that is still a PIL image reaches a `collate_fn` as that."""


@dataclass(frozen=True, eq=False)
class ArrayRows:
    """In place of `Pictures.files`: rows `ids` of a contiguous uint8 array of `[N, H, W, 3]`."""

    data: U8
    ids: I64


@dataclass(frozen=True, eq=False)
class Values:
    """A column of any objects, or an array, which is collated after the user's `function` has had each row."""

    rows: Any
    function: Transform | None = None


@dataclass(frozen=True, eq=False)
class Parts:
    """In place of a batch whose rows come from several datasets: each one's number, rows and own batch."""

    parts: Sequence[tuple[int, I64, Any]]


class Unpack(Protocol):
    def __call__(self, column: Any, device: torch.device) -> Tensor:
        """The `[B, C, H, W]` pictures on the device that a whole load's column stands for."""


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    source: Unpack | None = None  # If the column is not yet pictures. `Transfer` runs it.

    def steps(self, draws: Draws) -> Iterator[tuple[Op, Draws]]:
        # Counted from the end, an op has the same draws whether or not the decoder took on the ones before it.
        return ((op, draws.child(len(self.ops) - place)) for place, op in enumerate(self.ops))

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        for op, own in self.steps(draws):
            images = run(op, images, own)
        return images


class Unfinished(NamedTuple):
    """Pictures whose batched transforms wait until they are on the device."""

    column: Any
    keys: U64
    program: Program
    own_ops: Items | None = None  # Each row's, in place of the program's, in a `Mix` of different transforms.

    def finish(self, images: Tensor) -> Tensor:
        """Run the ops on the pictures that `column` stands for."""
        if self.own_ops is None:
            return self.program(images, Draws(self.keys))
        numbers: dict[tuple[Op, ...], int] = {}
        # Hashing ops takes a while, and the rows of one task share theirs.
        by_id = {id(ops): ops for ops in self.own_ops}
        number_of = {key: numbers.setdefault(ops, len(numbers)) for key, ops in by_id.items()}
        groups = np.array([number_of[id(ops)] for ops in self.own_ops])
        parts = [np.flatnonzero(groups == number) for number in numbers.values()]
        done = [
            Program(ops)(images.index_select(0, upload(rows, images.device)), Draws(self.keys[rows]))
            for ops, rows in zip(numbers, parts, strict=True)
        ]
        return torch.cat(done).index_select(0, upload(np.concatenate(parts).argsort(), images.device))


def run_deferred(batch: Any, target: Target) -> Any:
    """Run what is left to do on a batch that is on its device."""

    def finished(leaf: Any) -> Any:
        if isinstance(leaf, Unfinished):
            images = leaf.finish(leaf.column)
            last = target.channels_last and images.ndim == 4
            return images.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
        return list(leaf) if isinstance(leaf, Items) else leaf

    return map_columns(finished, batch, stop=Unfinished)
