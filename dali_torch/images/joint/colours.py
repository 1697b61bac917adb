"""`Distort` on packed pixels, in place. A strip at a time goes through the kernels, and so stays in the cache.

`Distort.apply` gives the same pixels, but takes a pass over the whole picture for each adjustment.
"""

from __future__ import annotations

import numpy as np

from dali_torch.images.ops import host
from dali_torch.images.ops.distort import ORDER
from dali_torch.native.jit import F32, F64, U8, U32, inline, kernel

_STRIP = 4096  # Pixels.
_BRIGHTNESS, _EARLY_CONTRAST, _SATURATION, _HUE, _LATE_CONTRAST = range(ORDER)


@inline
def _split(pixels: U32, red: U8, green: U8, blue: U8) -> None:
    for at in range(len(pixels)):
        pixel = pixels[at]
        red[at], green[at], blue[at] = pixel, pixel >> 8, pixel >> 16


@inline
def join_planes(red: U8, green: U8, blue: U8, pixels: U32) -> None:
    for at in range(len(red)):
        pixels[at] = red[at] | green[at] << 8 | blue[at] << 16


@kernel
def _sweep(pixels: U32, amounts: F32, first: int, stop: int, mean: F32, order: F64, pillow: bool, bias: float) -> int:
    """Make adjustments `first` to `stop`. Before a contrast, give the sum of the greys, and else order the channels."""
    scratch, black, total = np.empty(3 * _STRIP, np.uint8), np.zeros(1, np.float32), 0
    for start in range(0, len(pixels), _STRIP):
        strip = pixels[start : start + _STRIP]
        planes = scratch[: 3 * len(strip)].reshape(1, 3, len(strip))
        _split(strip, planes[0, 0], planes[0, 1], planes[0, 2])
        for step in range(first, stop):
            amount = amounts[step : step + 1]
            if np.isnan(amount[0]):
                continue
            if step == _SATURATION:
                host.saturate(planes, amount, pillow, bias)
            elif step == _HUE:
                host.turn_hue(planes, amount, pillow)
            else:
                host.blend_with_level(planes, black if step == _BRIGHTNESS else mean, amount, bias)
        if stop == ORDER:
            join_planes(planes[0, int(order[0])], planes[0, int(order[1])], planes[0, int(order[2])], strip)
            continue
        total += host.sum_of_greys(planes[0], pillow)
        if not np.isnan(amounts[:stop]).all():
            join_planes(planes[0, 0], planes[0, 1], planes[0, 2], strip)
    return total


@kernel
def distort(pixels: U32, params: F64, pillow: bool, bias: float) -> None:
    """`params` is one row of `Distort.draw`'s, for an RGB picture."""
    amounts, order, mean = params[:ORDER].astype(np.float32), params[ORDER:], np.zeros(1, np.float32)
    contrast = _EARLY_CONTRAST if np.isnan(amounts[_LATE_CONTRAST]) else _LATE_CONTRAST
    first = 0 if np.isnan(amounts[contrast]) else contrast
    if first:
        mean[0] = host.mean_of(_sweep(pixels, amounts, 0, first, mean, order, pillow, bias), len(pixels), pillow)
    if not (np.isnan(amounts).all() and order[0] < order[1] < order[2]):
        _sweep(pixels, amounts, first, ORDER, mean, order, pillow, bias)
