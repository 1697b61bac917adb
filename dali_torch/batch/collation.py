"""Collate functions for pictures of unequal size. Our loader writes the pixels straight into their batches."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from dali_torch.batch.columns import describe, map_columns, require_equal
from dali_torch.batch.per_sample import as_tensor
from dali_torch.errors import RowError

Empty = Callable[[tuple[int, ...], torch.dtype, type], Tensor]  # Uninitialised memory, as Tensor or a subclass.


@dataclass(frozen=True)
class Unwritten:
    """A picture or mask whose pixels `write` makes in the tensor that it is given. That may raise `BadRow`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: type
    write: Callable[[Tensor], Any]


def private_empty(shape: tuple[int, ...], dtype: torch.dtype, kind: type) -> Tensor:
    return torch.empty(shape, dtype=dtype).as_subclass(kind)


def written(value: Any, empty: Empty = private_empty) -> Any:
    if not isinstance(value, Unwritten):
        return value
    out = empty(value.shape, value.dtype, value.kind)
    value.write(out.as_subclass(Tensor))
    return out


def write_into(out: Tensor, value: Tensor | Unwritten) -> None:
    value.write(out) if isinstance(value, Unwritten) else out.copy_(value.detach())


def _finished(value: Any, empty: Empty) -> Any:
    return as_tensor(value) if isinstance(value, PIL.Image.Image) else written(value, empty)


def _at_row(row: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """An error names the sample's row in this batch."""
    try:
        return function(*arguments)
    except RowError as error:
        error.row = row
        raise


def _lists(values: Sequence[Any], empty: Empty) -> list[Any]:
    return [_at_row(row, map_columns, partial(_finished, empty=empty), value) for row, value in enumerate(values)]


@dataclass(frozen=True)
class Collation:
    """Makes a batch with an entry for each entry of a sample, which is a tuple or a dict."""

    def __call__(self, samples: Sequence[Any], empty: Empty = private_empty) -> Any:
        first = samples[0]
        if not isinstance(first, Mapping | tuple | list):
            return self._columns([samples], empty)[0]
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        columns = self._columns([[sample[key] for sample in samples] for key in keys], empty)
        if isinstance(first, Mapping):
            return dict(zip(keys, columns, strict=True))
        return getattr(first, "_make", tuple)(columns)

    def _columns(self, columns: list[Sequence[Any]], empty: Empty) -> list[Any]:
        return [_lists(values, empty) for values in columns]


class _AsLists(Collation):
    """A `collate_fn` that gives `(images, targets)` as lists, as torchvision's detection models take them.

    A dict of features gives a dict of lists. PIL images become uint8 tensors.

    Args:
        samples: The samples of one batch.
        empty: Allocates the batch's tensors. The loader passes it, so leave it out.

    Example:
        >>> data = dt.CocoDetection("coco", "coco/instances.json", v2.Resize(24))
        >>> images, targets = next(iter(dt.DataLoader(data, 2, collate_fn=dt.as_lists)))
        >>> [tuple(image.shape) for image in images], sorted(targets[0])
        ([(3, 24, 32), (3, 24, 48)], ['boxes', 'labels'])
    """


as_lists = _AsLists()


class Padded(NamedTuple):
    """Pictures at the top left of one tensor, with the fields of torchvision's `ImageList`."""

    tensors: Tensor
    image_sizes: list[tuple[int, int]]


def _type_name(value: Any) -> str:
    """Tells torchvision's types apart without importing it."""
    return (value.kind if isinstance(value, Unwritten) else type(value)).__name__


def _is_picture(value: Any, first: bool) -> bool:
    if isinstance(value, PIL.Image.Image) or not isinstance(value, Tensor | Unwritten):
        return isinstance(value, PIL.Image.Image)
    return _type_name(value) in ("Image", "Video") or (first and _type_name(value) == "Tensor" and len(value.shape) > 2)


def _is_class_mask(value: Any, size: tuple[int, int] | None) -> bool:
    if not isinstance(value, Tensor | Unwritten) or len(value.shape) != 2:
        return False
    return _type_name(value) == "Mask" or (tuple(value.shape) == size and not value.dtype.is_floating_point)


def _holds(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype is torch.bool:
        return dtype.is_floating_point or value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


@dataclass(frozen=True)
class padded(Collation):
    """A `collate_fn` that pads pictures at the bottom and right to one tensor.

    In their place the batch has a pair `(tensors, image_sizes)`, with the true height and width of each. A mask of
    classes beside the picture is padded to `[B, H, W]`, and numbers are stacked. All else, such as a dict of targets,
    comes as a list, as with `as_lists`.

    Args:
        multiple: The height and width are rounded up to a multiple of it.
        fill: The value of a picture's padding, as the model sees it.
        mask_fill: The value of a mask's padding. The default is the class that losses usually ignore. Masks
            become int64 if their type cannot hold it.

    Example:
        >>> data = dt.CocoDetection("coco", "coco/instances.json", v2.Resize(24))
        >>> (images, sizes), targets = next(iter(dt.DataLoader(data, 2, collate_fn=dt.padded(32))))
        >>> images.shape, sizes
        (torch.Size([2, 3, 32, 64]), [(24, 32), (24, 48)])
    """

    multiple: int = 32
    fill: float = 0
    mask_fill: int = 255

    def __post_init__(self) -> None:
        if isinstance(self.multiple, list):
            raise TypeError("Pass collate_fn=dt.padded(), with the brackets.")
        if operator.index(self.multiple) < 1:
            raise ValueError(f"multiple must be 1 or more, not {self.multiple}.")
        if not isinstance(self.fill, numbers.Real) or not isinstance(self.mask_fill, numbers.Integral):
            raise TypeError(
                f"fill must be one number and mask_fill an integer, not {self.fill!r} and {self.mask_fill!r}."
            )

    def _columns(self, columns: list[Sequence[Any]], empty: Empty) -> list[Any]:
        made: dict[int, Any] = {}
        size = None
        for place, values in enumerate(columns):
            if _is_picture(values[0], first=not made):
                made[place] = self._pad(values, self.fill, empty)
                size = size or made[place].image_sizes[0]
        if not made:
            raise TypeError("dt.padded found no picture. A sample must be one, or a tuple or dict that holds one.")
        for place, values in enumerate(columns):
            if place in made:
                continue
            if _is_class_mask(values[0], size):
                made[place] = self._pad(values, self.mask_fill, empty, widens=True).tensors
            elif isinstance(values[0], numbers.Real | np.bool_) or getattr(values[0], "shape", None) == ():
                made[place] = torch.utils.data.default_collate(list(values))
            else:
                made[place] = _lists(values, empty)
        return [made[place] for place in range(len(columns))]

    def _pad(self, values: Sequence[Any], fill: float, empty: Empty, widens: bool = False) -> Padded:
        values = [value if isinstance(value, Unwritten) else as_tensor(value) for value in values]
        require_equal([describe(value.shape[:-2], value.dtype) + " before height and width" for value in values])
        sizes = [(value.shape[-2], value.shape[-1]) for value in values]
        size = (-(-max(sides) // self.multiple) * self.multiple for sides in zip(*sizes, strict=True))
        if not (holds := _holds(values[0].dtype, fill)) and not widens:
            raise ValueError(f"Pictures of {values[0].dtype} cannot hold fill={fill}. Convert them with v2.ToDtype.")
        out = empty((len(values), *values[0].shape[:-2], *size), values[0].dtype if holds else torch.int64, Tensor)
        for row, (height, width) in enumerate(sizes):
            _at_row(row, write_into, out[row, ..., :height, :width], values[row])
            out[row, ..., :height, width:].fill_(fill)
            out[row, ..., height:, :].fill_(fill)
        return Padded(out, sizes)
