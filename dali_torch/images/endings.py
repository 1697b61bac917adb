"""The end of a `Compose` that other people's code calls: conversions and `Normalize`, in one pass over a lazy picture.

Those steps change each level alone, so their own code makes a table of all 256, and the result is theirs to the bit.
Only in a loader's worker process is `Compose` told of this. The training process's classes are left alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dali_torch.images.lazy import LazyImage
from dali_torch.native.jit import F32, U32, kernel

# The steps, and the attributes that decide what each does.
_STEPS = {
    **dict.fromkeys(("ToTensor", "PILToTensor", "ToImage", "ToPureTensor"), ()),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std"),
}
_MOST_TABLES = 64


class _Table(NamedTuple):
    """What some steps make of each level of each channel, and the layout and class of their result."""

    levels: F32
    channels_last: bool
    kind: type


_tables: dict[object, _Table | None] = {}


@kernel
def _look_up(pixels: U32, table: F32, channels_last: bool, out: F32) -> None:
    count, red, green, blue = len(pixels), table[0], table[1], table[2]
    step, plane = (3, 1) if channels_last else (1, count)
    for at in range(count):
        pixel, first = pixels[at], np.uint64(at * step)
        out[first], out[first + np.uint64(plane)] = red[np.uint8(pixel)], green[np.uint8(pixel >> 8)]
        out[first + np.uint64(2 * plane)] = blue[np.uint8(pixel >> 16)]


def _is_known(step: Any) -> bool:
    if type(step).__name__ not in _STEPS or not type(step).__module__.startswith("torchvision."):
        return False
    own = vars(step)  # A replaced method or a new hook changes one of these sizes.
    return _is_unaltered(step, len(own), len(own.get("_forward_hooks", ())), len(own.get("_forward_pre_hooks", ())))


@lru_cache(maxsize=_MOST_TABLES)
def _is_unaltered(step: Any, *sizes: int) -> bool:
    from dali_torch.images.torchvision import is_altered

    return not is_altered(step)


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    return (
        tuple(map(_hashable, value))
        if isinstance(value, (list, tuple))
        else repr(value)
        if type(value) is dict
        else value
    )


def _table(steps: Sequence[Any]) -> _Table | None:
    """None unless the steps give float32."""
    values = [getattr(step, name) for step in steps for name in _STEPS[type(step).__name__]]
    key = *map(type, steps), _hashable(values), torch.get_default_dtype()
    if key not in _tables and len(_tables) < _MOST_TABLES:
        made: Any = PIL.Image.frombytes("L", (16, 16), bytes(range(256))).convert("RGB")
        for step in steps:
            made = step(made)
        _tables[key] = None
        if isinstance(made, Tensor) and (made.dtype, made.shape) == (torch.float32, (3, 16, 16)):
            _tables[key] = _Table(made.detach().numpy().reshape(3, 256).copy(), not made.is_contiguous(), type(made))
    return _tables.get(key)


def _ending(steps: Sequence[Any], picture: Any) -> Any:
    if not (type(picture) is LazyImage and picture.mode == "RGB" and (table := _table(steps))):
        for step in steps:
            picture = step(picture)
        return picture
    width, height = picture.size
    out = np.empty((height, width, 3) if table.channels_last else (3, height, width), np.float32)
    _look_up(picture.pixels(), table.levels, table.channels_last, out.reshape(-1))
    made = torch.from_numpy(out.transpose(2, 0, 1) if table.channels_last else out)
    return made if table.kind is Tensor else made.as_subclass(table.kind)


def _shortened(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def shortened(compose: Any, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 1 or type(picture := inputs[0]) is not LazyImage:
            return call(compose, *inputs, **named)
        steps = list(compose.transforms)
        start = len(steps)
        while start and _is_known(steps[start - 1]):
            start -= 1
        for step in steps[:start]:
            picture = step(picture)
        return _ending(steps[start:], picture)

    return shortened


@cache
def _shorten() -> None:
    from torchvision.transforms import Compose, v2

    for kind, name in ((Compose, "__call__"), (v2.Compose, "forward")):
        if getattr(kind, name).__module__.startswith("torchvision."):  # Nobody else has replaced it.
            setattr(kind, name, _shortened(getattr(kind, name)))


def shorten_in_worker() -> None:
    if get_worker_info() is not None and "torchvision" in sys.modules:
        _shorten()


def warm() -> None:
    _look_up(np.zeros(1, np.uint32), np.zeros((3, 256), np.float32), False, np.empty(3, np.float32))
