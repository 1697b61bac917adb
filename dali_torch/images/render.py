"""A window of a picture, written into a batch on the CPU.

`Frame.apply` gives the same pixels with torch operations, for any device. These kernels stand beside it because they
take pictures of unequal size, and are many times faster on the CPU (see docs/architecture.md).

Between the steps a picture is packed: four bytes a pixel, channel 0 first, with the spare bytes undefined.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_torch.images import plain
from dali_torch.images.resize import SPARE, SPARE_ROWS, inside, reach, resize_across, resize_down
from dali_torch.images.window import EARLY, FLIP, SIZE, blends, pick, tap_count, taps
from dali_torch.native.background import meanwhile
from dali_torch.native.jit import F32, I64, U8, U32, borrowed, copy_bytes, inline, kernel, load_le32, prefetch
from dali_torch.native.vector import LANES, Array, Value, aligned, traced, where

# A decoded region is two arrays: `source`, its bytes, and `layout`, whose fields say which part of the picture it is.
TOP, LEFT, HEIGHT, WIDTH, PIXEL_BYTES = range(5)


@kernel
def _pack(source: U8, count: int, pixel_bytes: int, spare: int) -> U8:
    packed = np.zeros(4 * count + spare, np.uint8)
    for pixel in range(count):
        for channel in range(pixel_bytes):
            packed[4 * pixel + channel] = source[pixel * pixel_bytes + channel]
    return packed


@kernel
def _resize(source: U8, layout: I64, window: I64, rows: I64, columns: I64, pixels: U32) -> None:
    """One axis and then the other, each rounded, as in Pillow."""
    down = np.empty((len(rows), tap_count(window[0])), np.int32)
    across = np.empty((len(columns), tap_count(window[1])), np.int32)
    taps(window[0], rows, down)
    taps(window[1], columns, across)
    count = layout[HEIGHT] * layout[WIDTH]
    if layout[PIXEL_BYTES] != 4 or len(source) < 4 * count + SPARE:
        source = _pack(source, count, layout[PIXEL_BYTES], SPARE)
    top, height = reach(rows, down.shape[1], layout[TOP], layout[HEIGHT])
    left, width = reach(columns, across.shape[1], layout[LEFT], layout[WIDTH])
    out, stride, pitch = pixels.view(np.uint8), 4 * layout[WIDTH], 4 * len(columns)
    source, top, left = source[top * stride + 4 * left :], top + layout[TOP], left + layout[LEFT]
    if window[0, EARLY]:
        between = aligned(4 * width * len(rows) + SPARE, np.uint8)
        resize_down(source, stride, top, height, rows, down, between, 4 * width)
        resize_across(between, 4 * width, left, width, columns, across, len(rows), out)
    else:
        between = aligned((height + SPARE_ROWS) * pitch + SPARE, np.uint8)
        resize_across(source, stride, left, width, columns, across, height, between)
        resize_down(between, pitch, top, height, rows, down, out, pitch)


@traced
def _pack_rgb(pixels: Array, to: Value, source: Array, at: Value, reverse: Value) -> None:
    """Store `LANES` pixels of three bytes each as packed pixels."""
    packed = source.load(at, 3 * LANES)[3 * np.arange(LANES)[:, None] + [0, 1, 2, 2]].view(np.int32)
    pixels.store(to, where(reverse, packed[::-1], packed))


@kernel
def _copy(source: U8, layout: I64, window: I64, rows: I64, columns: I64, starts: I64, pixels: U32) -> None:
    """Render a window in which each output pixel is one source pixel: crops, flips, pads and nearest resizes."""
    pick(window[0], rows)
    pick(window[1], columns)
    count, pixel_bytes = layout[HEIGHT] * layout[WIDTH], layout[PIXEL_BYTES]
    if len(source) < (count - 1) * pixel_bytes + 4:
        source, pixel_bytes = _pack(source, count, pixel_bytes, 0), 4
    for pixel in range(len(columns)):
        starts[pixel] = inside(columns[pixel], layout[LEFT], layout[WIDTH]) * pixel_bytes
    # Pixels [first, last) are neighbours in the source, as all but the padding are in a crop. They go 16 at a time.
    width, out = len(starts), pixels.view(np.uint8)
    first = last = width // 2
    step = -pixel_bytes if window[1, FLIP] else pixel_bytes
    while first > 0 and columns[first - 1] >= 0 and starts[first] - starts[first - 1] == step:
        first -= 1
    while last < width and columns[last] >= 0 and starts[last] == starts[first] + (last - first) * step:
        last += 1
    if step not in (3, -3, 4) or last - first < LANES:
        first = last = 0
    before = after = False  # Whether there is anything but constant padding to either side.
    for pixel in range(width):
        before |= columns[pixel] >= 0 and pixel < first
        after |= columns[pixel] >= 0 and pixel >= last
    for row in range(len(rows)):
        line = inside(rows[row], layout[TOP], layout[HEIGHT]) * layout[WIDTH] * pixel_bytes
        for block in range(first, last, LANES):
            pixel = min(block, last - LANES)
            lowest = starts[np.uint64(pixel + LANES - 1 if step < 0 else pixel)]
            if step == 4:
                copy_bytes(out, 4 * (row * width + pixel), source, line + lowest, 4 * LANES)
            else:
                _pack_rgb(pixels, row * width + pixel, source, line + lowest, step < 0)
        for pixel in range(first if before else 0):
            pixels[np.uint64(row * width + pixel)] = load_le32(source, line + starts[pixel])
        for pixel in range(last, width if after else 0):
            pixels[np.uint64(row * width + pixel)] = load_le32(source, line + starts[np.uint64(pixel)])


@meanwhile(plain.render if plain.SAME_RESIZE else None)
@kernel
def render(source: U8, layout: I64, window: I64, fill: int) -> U32:
    """The packed pixels of one picture's window. `fill` is a packed pixel."""
    return _render(source, layout, window, fill, *_workspace(window))


@kernel
def _workspace(window: I64) -> tuple[I64, U32]:
    height, width = window[0, SIZE], window[1, SIZE]
    return np.empty(height + 2 * width, np.int64), np.empty((height + SPARE_ROWS) * width + SPARE // 4, np.uint32)


@kernel
def _render(source: U8, layout: I64, window: I64, fill: int, indexes: I64, pixels: U32) -> U32:
    height, width = window[0, SIZE], window[1, SIZE]
    rows, columns = indexes[:height], indexes[height : height + width]
    if blends(window[0]) or blends(window[1]):
        _resize(source, layout, window, rows, columns, pixels)
    else:
        _copy(source, layout, window, rows, columns, indexes[height + width :], pixels)
    for row in range(height):
        for pixel in range(width if rows[row] < 0 else 0):
            pixels[np.uint64(row * width + pixel)] = fill
    for pixel in range(width):
        for row in range(height if columns[pixel] < 0 else 0):
            pixels[np.uint64(row * width + pixel)] = fill
    return pixels[: height * width]


@kernel
def interleave(pixels: U32, channels: int, out: U8) -> None:
    """Write packed pixels with one or three bytes each, as NumPy sees a PIL image."""
    if channels == 1:
        for at in range(len(pixels)):
            out[at] = pixels[at]
        return
    for at in range(len(pixels)):
        pixel = pixels[at]
        out[np.uint64(3 * at)], out[np.uint64(3 * at + 1)], out[np.uint64(3 * at + 2)] = pixel, pixel >> 8, pixel >> 16


@inline
def _value(pixel: Any, channel: int, scale: Any, shift: Any) -> Any:
    return np.float32(np.int32(np.uint32(pixel >> np.uint32(8 * channel)) & np.uint32(0xFF))) * scale + shift


@traced
def stream_channel(out: Array, pixels: Array, at: Value, channel: Value, scale: Value, shift: Value) -> None:
    """Store `value * scale + shift` for one channel of `LANES` pixels, past the caches. It must start a cache line."""
    levels = pixels.load(at, LANES, np.int32) >> 8 * channel & 0xFF
    out.store(at, levels.astype(np.float32) * scale + shift, past_caches=True)


@traced
def _store_channel(out: Array, pixels: Array, at: Value, channel: Value) -> None:
    out.store(at, (pixels.load(at, LANES) >> 8 * channel).astype(np.uint8))


@meanwhile(plain.unpack)
@kernel
def unpack(pixels: U32, rescale: F32, channels_last: bool, out: NDArray[Any]) -> None:
    """Write packed pixels into a flat uint8 or float32 array, as `value * rescale[0, c] + rescale[1, c]`."""
    if channels_last and rescale.shape[1] == 3:
        red, green = (rescale[0, 0], rescale[1, 0]), (rescale[0, 1], rescale[1, 1])
        blue = rescale[0, 2], rescale[1, 2]
        for at in range(len(pixels)):
            pixel = pixels[at]
            out[np.uint64(3 * at)] = _value(pixel, 0, red[0], red[1])
            out[np.uint64(3 * at + 1)] = _value(pixel, 1, green[0], green[1])
            out[np.uint64(3 * at + 2)] = _value(pixel, 2, blue[0], blue[1])
        return
    for channel in range(rescale.shape[1]):
        plane, scale, shift = out[channel * len(pixels) :], rescale[0, channel], rescale[1, channel]
        # A float batch outgrows the CPU's caches, so it is written past them, which saves reading each line first.
        # Such stores need a memory fence, which taking the GIL back provides.
        streamed = 0
        if out.itemsize == 4 and len(pixels) >= 1024 and plane.ctypes.data % (4 * LANES) == 0:
            streamed = len(pixels) // LANES * LANES
            for at in range(0, streamed, LANES):
                stream_channel(plane, pixels, at, channel, scale, shift)
        elif out.itemsize == 1 and scale == 1 and shift == 0:
            streamed = len(pixels) // LANES * LANES
            for at in range(0, streamed, LANES):
                _store_channel(plane, pixels, at, channel)
        for at in range(streamed, len(pixels)):
            plane[np.uint64(at)] = _value(pixels[np.uint64(at)], channel, scale, shift)


def render_all(
    source: U8, layout: I64, ids: I64, windows: I64, fill: int, rescale: F32, channels_last: bool, out: NDArray[Any]
) -> None:
    """`render` and `unpack`, for pictures `ids` of an array of equal pictures, and windows of one size."""
    _render_all(source, layout, ids, windows, fill, rescale, channels_last, out, *_workspace(windows[0]))


@kernel
def _render_all(
    source: U8, layout: I64, ids: I64, windows: I64, fill: int, rescale: F32, channels_last: bool, out: NDArray[Any],
    indexes: I64, work: U32,
) -> None:  # fmt: skip
    # numba counts references with atomic instructions, which would stall until `unpack`'s stores reach memory.
    source, layout, windows, rescale = borrowed(source), borrowed(layout), borrowed(windows), borrowed(rescale)
    out, indexes, work = borrowed(out), borrowed(indexes), borrowed(work)
    picture_bytes = layout[HEIGHT] * layout[WIDTH] * layout[PIXEL_BYTES]
    for row in range(len(ids)):
        following = np.int64(source.ctypes.data) + ids[min(row + 1, len(ids) - 1)] * picture_bytes
        for line in range(following, following + min(picture_bytes, 4096), 64):
            prefetch(line)
        pixels = _render(source[ids[row] * picture_bytes :], layout, windows[row], fill, indexes, work)
        unpack(pixels, rescale, channels_last, out[row])
