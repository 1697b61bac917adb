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
from dali_torch.images.joint.colours import join_planes
from dali_torch.images.joint.memory import flat_view
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.rescale import UNCHANGED
from dali_torch.images.render import HEIGHT, LEFT, PIXEL_BYTES, TOP, WIDTH, render, stream_channel, unpack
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
from dali_torch.native.jit import F32, I64, U8, U32, Mask, inline, kernel
from dali_torch.native.vector import LANES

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
    """A change that keeps the size, for the pictures in `changes`. It takes `[1, C, H, W]`, and gives the result."""

    changes: dict[int, Callable[[Any], Any]]
    sizes: I64
    whole: Mask  # The pictures of which it needs all pixels.
    packed: bool  # Whether it changes packed pixels in place instead.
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
                if row in stage.changes and stage.packed:
                    pixels, planes = _exactly(_packed(region, planes), stage.box[row]), None
                    stage.changes[row](pixels[: _area(stage.box[row])])
                    region = pixels.view(np.uint8), _layout(stage.box[row])
                elif row in stage.changes:
                    if planes is None or (region[1][:4] != _layout(stage.box[row])[:4]).any():
                        planes = self._planes(_packed(region, planes), stage.box[row])
                    planes, region = stage.changes[row](planes), (region[0], _layout(stage.box[row]))
                continue
            region, planes = _packed(region, planes), None
            if shift := self._shifts[number][row]:
                region = region[0], np.add(region[1], shift)
            else:
                region = _render(region, stage.window.fields[row], stage.fill).view(np.uint8), _layout(stage.box[row])
        return _exactly(_packed(region, planes), self._last[row])[: _area(self._last[row])]

    def _planes(self, region: Region, box: I64) -> Tensor:
        planes = np.empty((1, self._channels, *(box[2:] - box[:2])), np.uint8)
        unpack(_exactly(region, box)[: _area(box)], UNCHANGED.table(self._channels), False, planes.reshape(-1))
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


def _area(box: I64) -> int:
    top, left, bottom, right = box.tolist()
    return (bottom - top) * (right - left)


def _exactly(region: Region, box: I64) -> U32:
    """The packed pixels of a box, and maybe spare ones after them."""
    source, layout = region
    wanted = _layout(box)
    if layout.tolist() == wanted.tolist():
        return source[: len(source) // 4 * 4].view(np.uint32)
    return _render((source, layout - (*box[:2], 0, 0, 0)), Window.whole(wanted[None, 2:4]).fields[0], 0)


def _render(region: Region, window: I64, fill: int) -> U32:
    """`render`, which would copy a crop or a pad pixel by pixel."""
    source, layout = region
    plain = all(axis[SPAN] == axis[FULL] and not axis[FLIP] and not axis[PADDING] for axis in window.tolist())
    if not plain or layout[PIXEL_BYTES] != 4:
        return render(source, layout, window, fill)
    return _copy_rows(source[: len(source) // 4 * 4].view(np.uint32), layout, window, np.uint32(fill))


@inline
def _real_span(axis: I64, origin: int, extent: int) -> tuple[int, int, int]:
    """The output pixels that show a region of `extent` pixels from `origin`, and what leads to their numbers in it."""
    shift = axis[START] + axis[OFFSET] - origin
    first = min(max(axis[KEPT_START] - axis[OFFSET], -shift, 0), axis[SIZE])
    return first, max(min(axis[KEPT_START] + axis[KEPT] - axis[OFFSET], extent - shift, axis[SIZE]), first), shift


@kernel
def _copy_rows(source: U32, layout: I64, window: I64, fill: np.uint32) -> U32:
    height, width = window[0, SIZE], window[1, SIZE]
    top, bottom, down = _real_span(window[0], layout[TOP], layout[HEIGHT])
    left, right, across = _real_span(window[1], layout[LEFT], layout[WIDTH])
    pixels = np.empty(height * width + _SPARE, np.uint32)
    pixels[: top * width] = pixels[bottom * width :] = fill
    for row in range(top, bottom):
        line = pixels[row * width : (row + 1) * width]
        line[:left] = line[right:] = fill
        inner, shown = line[left:right], source[(row + down) * layout[WIDTH] + left + across :]
        for at in range(len(inner)):
            inner[at] = shown[at]
    return pixels


@kernel
def _pack(planes: U8) -> U32:
    pixels = np.empty(planes.shape[1] + _SPARE, np.uint32)
    join_planes(planes[0], planes[len(planes) // 2], planes[-1], pixels)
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
                    stream_channel(line, source, at, channel, scale, shift)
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
