"""Stand-ins for the kernels of `render.py`, in Pillow and NumPy, which make the batches while those are compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from dali_torch.images.window import EARLY, FILTER, FLIP, FULL, KEPT, KEPT_START, OFFSET, PADDING, SIZE, SPAN, START
from dali_torch.native.jit import F32, I64, U8, U32

#: Pillow-SIMD, whose versions end like this, rounds its filters otherwise.
SAME_RESIZE = ".post" not in PIL.__version__

_FILTERS = PIL.Image.Resampling.NEAREST, PIL.Image.Resampling.BILINEAR, PIL.Image.Resampling.BICUBIC
_PADDINGS: Any = "constant", "edge", "reflect", "symmetric"


def _shown(axis: list[int]) -> I64:
    """The pixel of the resized axis that each output pixel shows, or -1 for constant padding."""
    first = axis[OFFSET] - axis[KEPT_START]
    margins = max(-first, 0), max(first + axis[SIZE] - axis[KEPT], 0)
    kept = np.arange(axis[KEPT]) + axis[KEPT_START]
    padded = np.pad(kept + 1, margins, _PADDINGS[axis[PADDING]]) - 1 if any(margins) else kept
    return padded[max(first, 0) :][: axis[SIZE]][:: -1 if axis[FLIP] else 1]


def render(source: U8, layout: I64, window: I64, fill: int) -> U32:
    top, left, height, width, pixel_bytes = layout.tolist()
    rows, columns = axes = window.tolist()
    pixels = source[: height * width * pixel_bytes].reshape(height, width, pixel_bytes)
    if pixel_bytes != 4:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 4 - pixel_bytes)))
    packed = pixels.view(np.uint32)[..., 0]
    for side, origin in enumerate((top, left)):  # What lies outside the region does not reach the output.
        packed = packed.take(np.arange(axes[side][SPAN]) + axes[side][START] - origin, side, mode="clip")
    image = PIL.Image.frombuffer("RGBX", packed.shape[::-1], packed, "raw", "RGBX", 0, 1)
    for side in (0, 1) if rows[EARLY] else (1, 0):
        size = (columns[FULL], image.height) if side else (image.width, rows[FULL])
        image = image.resize(size, _FILTERS[axes[side][FILTER]])
    down, across = _shown(rows), _shown(columns)
    packed = np.asarray(image).view(np.uint32)[..., 0].take(down, 0).take(across, 1)
    packed[down < 0] = packed[:, across < 0] = fill
    return packed.reshape(-1)


def unpack(pixels: U32, rescale: F32, channels_last: bool, out: NDArray[Any]) -> None:
    channels = rescale.shape[1]
    levels, room = pixels.view(np.uint8).reshape(-1, 4).T, out[: channels * len(pixels)]
    planes = room.reshape(-1, channels).T if channels_last else room.reshape(channels, -1)
    for channel, (scale, shift) in enumerate(rescale.T):
        planes[channel] = levels[channel].astype(np.float32) * scale + shift
