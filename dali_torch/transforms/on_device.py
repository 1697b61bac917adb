"""decode="device": workers cut each crop out of its JPEG, and the device decodes and resizes the cuts.

Only a worker can name a bad record or replace it, so the device gets nothing that has not been proved sound there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
import torchvision
from torch import Tensor

from dali_torch.draws import Draws
from dali_torch.features import Items
from dali_torch.formats.jpeg.cut import cut
from dali_torch.formats.jpeg.header import SCAN, read_header
from dali_torch.formats.jpeg.seek import build_table
from dali_torch.jit import I64, U8
from dali_torch.transforms.decode import Encoded, seek_table, table_store
from dali_torch.transforms.finish import FRAME_TAG, Program, Unfinished
from dali_torch.transforms.geometry import Frame
from dali_torch.transforms.op import upload
from dali_torch.transforms.plan import Plan
from dali_torch.transforms.render import render
from dali_torch.transforms.window import FILTER, FULL, SPAN, START, Filter, Window

LARGEST_CUT = 1 << 22  # Pixels. The host takes larger crops, since the device's allocator would keep their memory.
GROUP_PIXELS = 1 << 23  # Pictures are decoded and resized in groups, which bounds the device's working memory.

# nvJPEG and libjpeg agree on what these mean.
_PLAIN = {("Gray", "Gray"), ("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420")}

Decode = Callable[[list[Tensor]], list[Tensor]]


class Cuts(NamedTuple):
    """A column of pictures that have yet to be decoded and resized."""

    pictures: Items  # The bytes of a JPEG, or a `[C, H, W]` array that the host has rendered.
    sizes: I64
    windows: I64  # `Window.fields`, measured from the corner of each of `pictures`.


def for_device(pictures: Encoded, plan: Plan, draws: Draws) -> Unfinished:
    """One view's column, for a plan that has a fixed size and no per-sample part. Raises `BadRow`."""
    window = plan.frame.place(pictures.sizes, draws.child(FRAME_TAG))
    cuts = Cuts(Items(), window.sizes.copy(), Window.whole(window.sizes).fields)
    for row, (fields, box) in enumerate(zip(window.fields, window.boxes(), strict=True)):
        part = _sound_cut(pictures, row, box) if _fits(fields, box) else None
        if part is None:
            cuts.pictures.append(_rendered(pictures, row, box, fields, plan.frame))
            continue
        data, corner = part
        cuts.pictures.append(data.tobytes().rstrip(b"\0"))  # The padding after the end marker is for libjpeg.
        cuts.sizes[row], cuts.windows[row] = read_header(data)[:2], fields
        cuts.windows[row, :, START] -= corner
    return Unfinished(cuts, draws.keys, Program(plan.ops, source=DeviceDecoder(plan.frame, pictures.mode)))


def _fits(fields: I64, box: I64) -> bool:
    for axis, start in zip(fields.tolist(), box.tolist(), strict=False):
        if axis[FILTER] == Filter.NEAREST and axis[SPAN] != axis[FULL] and axis[START] < start:
            return False  # `pick` cannot resize a span that starts before the cut.
    return bool((box[2] - box[0]) * (box[3] - box[1]) <= LARGEST_CUT)


def _sound_cut(pictures: Encoded, row: int, box: I64) -> tuple[U8, tuple[int, int]] | None:
    """A JPEG that holds the box, and its corner in the picture. None if the host has to decode the picture.

    Even a whole picture is cut, which drops its EXIF data: torchcodec would rotate by that.
    """
    whole = pictures.jpeg(row, np.array([0, 0, *pictures.sizes[row]]))
    if whole is None or not (header := read_header(whole[0]))[SCAN]:
        return None
    data = whole[0]
    table = seek_table(table_store(), data, header)
    if table is None:  # The two decoders' pixels differ, so the choice between them must not depend on the cache.
        table = build_table(data, header)
    part, top, left = cut(data, header, table, box)
    if not len(part):
        return None
    # The table vouches for the scan. Decoding one block vouches for the other segments.
    block = cut(data, header, table, np.array([0, 0, 1, 1]))[0]
    try:
        plain = simplejpeg.decode_jpeg_header(block)[2:] in _PLAIN
        simplejpeg.decode_jpeg(block)
    except (ValueError, KeyError):
        return None
    return (part, (top, left)) if plain else None


def _rendered(pictures: Encoded, row: int, box: I64, fields: I64, frame: Frame) -> U8:
    fill = int.from_bytes(np.resize(np.clip(frame.fill, 0, 255), 3).astype(np.uint8).tobytes(), "little")
    pixels = render(*pictures.region(row, box), fields, fill).view(np.uint8)
    return pixels.reshape(*Window(fields).sizes, 4).transpose(2, 0, 1)[: len(pictures.mode)].copy()


@dataclass(frozen=True)
class DeviceDecoder:
    """The `Source` of `Cuts`. It waits for the current stream, so on CUDA `Transfer` calls it on the copy stream."""

    frame: Frame
    mode: str

    def __call__(self, column: Cuts, device: torch.device) -> Tensor:
        pictures, sizes, windows = column
        channels, size = len(self.mode), Window(windows).sizes[0].tolist()
        out = torch.empty((len(pictures), channels, *size), dtype=torch.uint8, device=device)
        for rows in _groups(np.maximum(sizes, size)):
            # What lies beyond a picture on its canvas has no weight in the resize.
            canvas = out.new_empty((len(rows), channels, *sizes[rows].max(0).tolist()))
            images = _decoded([pictures[row] for row in rows], self.mode, device)
            for place, image, (height, width) in zip(canvas, images, sizes[rows].tolist(), strict=True):
                place[:, :height, :width].copy_(image)
            out.index_copy_(0, upload(rows, device), self.frame.apply(canvas, Window(windows[rows])))
        return out


def _groups(sizes: I64) -> Iterator[I64]:
    """Rows of like size, as many at a time as fit on a canvas of `GROUP_PIXELS`."""
    rows = np.argsort(sizes.max(1), kind="stable")
    while len(rows):
        canvases = np.maximum.accumulate(sizes[rows]).prod(1) * np.arange(1, len(rows) + 1)
        count = max(int(np.searchsorted(canvases, GROUP_PIXELS, "right")), 1)
        yield rows[:count]
        rows = rows[count:]


def _decoded(pictures: list[bytes | U8], mode: str, device: torch.device) -> list[Tensor]:
    jpegs = [picture for picture in pictures if isinstance(picture, bytes)]
    decode = decoder(device if device.type == "cuda" else torch.device("cpu"), mode)
    images = iter(_each_decoded(jpegs, decode, mode, device) if jpegs else [])
    return [next(images) if isinstance(picture, bytes) else upload(picture, device) for picture in pictures]


def _each_decoded(jpegs: list[bytes], decode: Decode, mode: str, device: torch.device) -> list[Tensor]:
    """One file that the decoder refuses fails its whole call. Halving finds that file, and the host decodes it."""
    try:
        return _fenced(decode, jpegs, device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError:
        if len(jpegs) == 1:
            pixels = simplejpeg.decode_jpeg(jpegs[0], _COLOURS[mode], fastdct=False, fastupsample=False)
            return [upload(pixels.transpose(2, 0, 1), device)]
    halves = jpegs[: len(jpegs) // 2], jpegs[len(jpegs) // 2 :]
    return [image for half in halves for image in _each_decoded(half, decode, mode, device)]


def _fenced(decode: Decode, jpegs: list[bytes], device: torch.device) -> list[Tensor]:
    """nvJPEG may write from a stream of its own, to memory that the current stream has freed but has yet to read.

    It may also read its input after the call returns. So the current stream is drained before and after.
    """
    encoded = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
    if device.type != "cuda":
        return decode(encoded)
    stream = torch.cuda.current_stream(device)
    stream.synchronize()
    try:
        images = decode(encoded)
    except RuntimeError:
        torch.cuda.synchronize(device)  # Its own stream may still be writing to the outputs that it has dropped.
        raise
    stream.synchronize()
    return images


_COLOURS = {"RGB": "RGB", "L": "GRAY"}


def _torchcodec(device: torch.device, mode: str) -> Decode:
    from torchcodec.decoders import decode_jpeg

    return partial(decode_jpeg, mode=_COLOURS[mode], device=device)  # type: ignore[arg-type, return-value]


def _torchvision(device: torch.device, mode: str) -> Decode:
    return partial(torchvision.io.decode_jpeg, mode=torchvision.io.ImageReadMode[_COLOURS[mode]], device=device)


LIBRARIES = {"torchcodec": _torchcodec, "torchvision": _torchvision}


@cache
def decoder(device: torch.device, mode: str) -> Decode:
    """The first library that does decode on this device. Either may have been built without nvJPEG."""
    sample, failures = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8)), []
    for name, library in LIBRARIES.items():
        try:
            decode = library(device, mode)
            _fenced(decode, [sample], device)
            return decode
        except (ImportError, AttributeError, OSError, RuntimeError) as error:
            failures.append(f"{name}: {error}")
    raise RuntimeError(
        f"decode='device' found no JPEG decoder for {device} ({'; '.join(failures)}). Install a build of torchcodec"
        " for this device, or pass decode='host'."
    )
