"""A picture's way through windows and colour operations, of which each makes only what the next one reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_torch.images.decode import Encoded, Region
from dali_torch.images.joint.memory import flat_view
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.rescale import UNCHANGED
from dali_torch.images.render import render, unpack
from dali_torch.images.window import (
    FILTER,
    FLIP,
    FULL,
    KEPT,
    KEPT_START,
    OFFSET,
    PADDING,
    SIZE,
    SPAN,
    START,
    Window,
)
from dali_torch.native.jit import F32, I64, U8, U32, Mask, kernel
from dali_torch.native.vector import LANES, stream_channel

_SPARE = 256  # Pixels. They let a resize read whole vectors at the end of the last row.


@dataclass
class Pass:
    """Moves that one window expresses."""

    frame: Frame
    window: Window
    fill: int = 0
    box: I64 = field(init=False)  # For each picture, the (top, left, bottom, right) of the output that is made.


@dataclass
class Painting:
    """A change of `[1, C, H, W]` pixels that keeps their size, for the pictures in `changes`."""

    changes: dict[int, Callable[[Tensor], Tensor]]
    sizes: I64
    whole: Mask  # The pictures of which it needs all pixels.
    box: I64 = field(init=False)


def _whole_boxes(sizes: I64) -> I64:
    return np.hstack([np.zeros_like(sizes), sizes])


def _skip_fill(padded: Pass, following: Pass) -> None:
    """Where all taps of a resize fall in the padding before it, its output is that padding too."""
    before, fields = padded.window.fields, following.window.fields
    if not padded.frame.pads or following.frame.pads or before[..., PADDING].any():
        return
    low = before[..., KEPT_START] - before[..., OFFSET]
    low = np.where(before[..., FLIP], before[..., SIZE] - low - before[..., KEPT], low) - fields[..., START]
    zoom = fields[..., FULL] / fields[..., SPAN]
    reach = fields[..., FILTER] * np.maximum(zoom, 1) + 1
    first = np.clip(np.floor(low * zoom - reach), 0, fields[..., FULL] - 1)
    last = np.clip(np.ceil((low + before[..., KEPT]) * zoom + reach), first + 1, fields[..., FULL])
    fields[..., KEPT_START], fields[..., KEPT], following.fill = first, last - first, padded.fill


class PictureWay:
    """The stages of all pictures of a batch, whose outputs have `sizes`."""

    def __init__(self, stages: Sequence[Pass | Painting], sizes: I64, channels: int) -> None:
        self._stages, self._channels = stages, channels
        self._last = box = _whole_boxes(sizes)
        self._shifts: dict[int, list[list[int] | None]] = {}
        for number in range(len(stages) - 1, -1, -1):
            stage = stages[number]
            if isinstance(stage, Painting):
                stage.box = box = np.where(stage.whole[:, None], _whole_boxes(stage.sizes), box)
                continue
            if number and isinstance(earlier := stages[number - 1], Pass):
                _skip_fill(earlier, stage)
            stage.window.crop(box[:, :2], box[:, 2:] - box[:, :2])
            stage.box, box = box, stage.window.boxes()
            self._shifts[number] = _shifts(stage)
        self._first = box

    def pixels(self, pictures: Encoded, row: int) -> U32:
        """The packed output. It is valid until this thread decodes again."""
        region, planes = pictures.region(row, self._first[row]), None
        for number, stage in enumerate(self._stages):
            if isinstance(stage, Painting):
                if row in stage.changes:
                    if planes is None or (region[1][:4] != _layout(stage.box[row])[:4]).any():
                        planes = self._planes(_packed(region, planes), stage.box[row])
                    planes, region = stage.changes[row](planes), (region[0], _layout(stage.box[row]))
                continue
            region, planes = _packed(region, planes), None
            if shift := self._shifts[number][row]:
                region = region[0], np.add(region[1], shift)
            else:
                pixels = render(*region, stage.window.fields[row], stage.fill)
                region = pixels.view(np.uint8), _layout(stage.box[row])
        return _exactly(_packed(region, planes), self._last[row])

    def _planes(self, region: Region, box: I64) -> Tensor:
        planes = np.empty((1, self._channels, *(box[2:] - box[:2])), np.uint8)
        unpack(_exactly(region, box), UNCHANGED.table(self._channels), False, planes.reshape(-1))
        return torch.from_numpy(planes)


def _shifts(stage: Pass) -> list[list[int] | None]:
    """For each picture that is only cropped, what to add to a region's layout in place of copying its pixels."""
    fields = stage.window.fields
    inside = fields[..., OFFSET] - fields[..., KEPT_START]
    plain = (fields[..., SPAN] == fields[..., FULL]) & (fields[..., FLIP] == 0)
    cropped = (plain & (inside >= 0) & (inside + fields[..., SIZE] <= fields[..., KEPT])).all(1).tolist()
    shifts = (stage.box[:, :2] - fields[..., START] - fields[..., OFFSET]).tolist()
    return [[*shift, 0, 0, 0] if only else None for shift, only in zip(shifts, cropped, strict=True)]


def _layout(box: I64) -> I64:
    top, left, bottom, right = box.tolist()
    return np.array((top, left, bottom - top, right - left, 4))


def _packed(region: Region, planes: Tensor | None) -> Region:
    """The region, or `planes` in place of its pixels."""
    return region if planes is None else (_pack(planes[0].contiguous().flatten(1).numpy()).view(np.uint8), region[1])


def _exactly(region: Region, box: I64) -> U32:
    source, layout = region
    wanted = _layout(box)
    if layout.tolist() == wanted.tolist():
        return source[: 4 * layout[2] * layout[3]].view(np.uint32)
    window = Window.whole(wanted[None, 2:4]).fields[0]
    return render(source, layout - (*box[:2], 0, 0, 0), window, 0)


@kernel
def _pack(planes: U8) -> U32:
    red, green, blue = planes[0], planes[len(planes) // 2], planes[-1]
    pixels = np.empty(len(red) + _SPARE, np.uint32)
    for at in range(len(red)):
        pixels[at] = red[at] | green[at] << 8 | blue[at] << 16
    return pixels


@kernel
def _unpack_rows(pixels: U32, width: int, rescale: F32, out: NDArray[Any], plane: int, pitch: int) -> None:
    """`unpack`, into rows that are `pitch` apart and planes that are `plane` apart."""
    for row in range(len(pixels) // width):
        source = pixels[row * width : (row + 1) * width]
        for channel in range(rescale.shape[1]):
            line, scale, shift = out[channel * plane + row * pitch :], rescale[0, channel], rescale[1, channel]
            streamed = 0
            if out.itemsize == 4 and line.ctypes.data % (4 * LANES) == 0:
                streamed = width // LANES * LANES
                for at in range(0, streamed, LANES):
                    stream_channel(line, source, at, np.int32(channel), scale, shift)
            rest, values = line[streamed:], source[streamed:]
            for at in range(len(values)):
                rest[at] = np.float32(np.int32(values[at] >> np.uint32(8 * channel)) & 0xFF) * scale + shift


def write_picture(pixels: U32, rescale: F32, out: Tensor) -> None:
    """Into uint8 or float32 `[C, H, W]`, which is channels-last or has contiguous rows."""
    array = out.numpy()
    if array.flags.c_contiguous:
        unpack(pixels, rescale, False, array.reshape(-1))
    elif (last := array.transpose(1, 2, 0)).flags.c_contiguous:
        unpack(pixels, rescale, True, last.reshape(-1))
    else:
        _unpack_rows(pixels, out.shape[2], rescale, flat_view(array), out.stride(0), out.stride(1))
