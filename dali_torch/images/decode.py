"""Sources of pixels: encoded pictures, of which only the wanted part is decoded, and arrays."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageFile
import simplejpeg
import torch
import xxhash

from dali_torch.batch.deferred import ArrayRows
from dali_torch.batch.memory import Recycled
from dali_torch.cache.root import cache_root
from dali_torch.cache.tables import TableStore
from dali_torch.environment import positive_number
from dali_torch.errors import BadRow
from dali_torch.formats import png
from dali_torch.formats.jpeg import crop, progressive
from dali_torch.formats.jpeg import header as jpeg
from dali_torch.formats.jpeg.seek import build_table
from dali_torch.formats.jpeg.several import Jpegs, Seekable
from dali_torch.images.crops import render_jpegs
from dali_torch.native.jit import F32, I64, U8, U64

MAX_PIXELS = 178_956_970  # Where Pillow too gives up.
SEEK_TABLES = "seek-v1"  # The folder in the cache. Its name is the format's version.
WORTH_STORING = 3000  # Bytes. A smaller JPEG's table is as quickly built as found.
_SETTINGS = "DALI_TORCH_SEEK_CACHE_GB", "DALI_TORCH_CACHE", "XDG_CACHE_HOME", "HOME"  # All that the store depends on.
_TRUSTED_PIXELS = 2048 * 2048  # Up to this size, it costs little to decode whatever a header declares.
_SCRATCH_BYTES = 16 << 20
_SPARE = 4096  # Lets the resize read whole vectors at the end of the last row.

Region = tuple[U8, I64]  # Decoded pixels, and their (top, left, height, width, bytes a pixel) in the picture.


class _Scratch(threading.local):
    """Each thread's buffer for decoded pixels: fresh pages cost more than decoding. Larger pictures get their own."""

    def __init__(self) -> None:
        self.bytes = np.empty(_SCRATCH_BYTES, np.uint8)


_scratch = _Scratch()


def _buffer(height: int, width: int) -> U8:
    size = 4 * height * width + _SPARE
    return _scratch.bytes if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)


@lru_cache(maxsize=1)
def _store(process: int, *settings: str | None) -> TableStore:
    """`process` is part of the key because a forked child must not share its parent's file offset."""
    return TableStore(cache_root() / SEEK_TABLES, int(positive_number(_SETTINGS[0], 16) * 2**30))


def table_store() -> TableStore:
    return _store(os.getpid(), *map(os.environ.get, _SETTINGS))


def seek_table(data: U8, header: I64, store: TableStore) -> U64:
    """A JPEG's seek table: from the store, or else built and stored. It is empty if the scan is not valid."""
    if len(data) <= WORTH_STORING:
        return build_table(data, header)
    key = xxhash.xxh3_128_digest(data.data)
    if (stored := store.get(key)) is not None:
        return np.frombuffer(bytearray(stored), np.uint64)
    table = build_table(data, header)
    store.put(key, table.tobytes())
    return table


def packed(image: PIL.Image.Image) -> Region:
    """An RGB or L image as a region. Its bytes are writable, as the kernels expect."""
    raw, pixel_bytes = ("RGBX", 4) if image.mode == "RGB" else ("L", 1)
    pixels = bytearray(image.tobytes("raw", raw))
    return np.frombuffer(pixels, np.uint8), np.array([0, 0, image.height, image.width, pixel_bytes])


class Encoded:
    """Pictures in any format that Pillow opens, found by content. Methods raise `BadRow` for a bad one.

    `mode` is Pillow's, or None for each file's own. Only "RGB" and "L" have regions.
    """

    def __init__(self, pictures: list[U8], mode: Any) -> None:
        self.mode, self._pictures, self._store = mode, pictures, table_store()
        self._headers = list(map(jpeg.read_header, pictures))
        fields = np.array(self._headers)
        # Python's own integers, which are quicker to work with one at a time.
        self._frames = fields[:, [jpeg.HEIGHT, jpeg.WIDTH, jpeg.COMPONENTS, jpeg.SCAN]].tolist()
        self._pngs: dict[int, png.Header] = {}
        self.sizes = np.array(
            [
                (height, width) if height and width else self._size_of_other(row)
                for row, (height, width, _, _) in enumerate(self._frames)
            ]
        )
        self._layouts = np.full((len(pictures), 5), (0, 0, 0, 0, 4))  # Of whole pictures.
        self._layouts[:, 2:4] = self.sizes
        for row in np.flatnonzero(self.sizes.prod(1) > _TRUSTED_PIXELS).tolist():
            self._check_size(row)

    def _check_size(self, row: int) -> None:
        """Refuse a vast picture before memory is spent on it. Pillow would fill in the pixels that a file lacks."""
        (height, width), data = self.sizes[row].tolist(), self._pictures[row]
        if height * width > MAX_PIXELS:
            raise BadRow(
                row, f"the picture has {height} x {width} pixels, over the limit of {MAX_PIXELS:,}. Shrink it."
            )
        fewest = max(jpeg.fewest_bytes(data, height, width), png.fewest_bytes(data, height, width))
        if len(data) < fewest and not PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
            raise BadRow(
                row,
                f"the picture declares {height} x {width} pixels, which need at least {fewest:,} bytes, but it has"
                f" only {len(data):,}. {_ADVICE}",
            )

    def _size_of_other(self, row: int) -> tuple[int, int]:
        header = png.read_header(self._pictures[row])
        if png.has_pixels(header):
            self._pngs[row] = header
            return header[:2]
        with self._opened(row) as image:
            return image.height, image.width

    @contextmanager
    def _opened(self, row: int) -> Iterator[PIL.Image.Image]:
        try:
            yield PIL.Image.open(io.BytesIO(self._pictures[row].data))
        except PIL.UnidentifiedImageError:
            if not (start := self._pictures[row][:16].tobytes()):
                raise BadRow(row, f"the picture is empty. {_ADVICE}") from None
            raise BadRow(
                row,
                f"it is not a picture in a known format (it starts with {start!r}). A feature that holds bare pixels is"
                f" read with dt.Raw(key, dtype, shape). If it is damaged: {_ADVICE}",
            ) from None
        except (MemoryError, BadRow):
            raise
        except Exception as error:  # Pillow's plugins raise all sorts for damaged files.
            raise BadRow(row, f"the picture cannot be decoded ({error}). {_ADVICE}") from None

    def image(self, row: int) -> PIL.Image.Image:
        """The whole picture, as torchvision's loader gives it."""
        with self._opened(row) as image:
            if self.mode and image.mode.startswith("I") and (top := np.asarray(image).max()) > 255:
                raise BadRow(
                    row,
                    f"the picture has values up to {top}, which mode {self.mode!r} would clip at 255. Read it with"
                    " mode=None (in an ImageFolder, loader=PIL.Image.open), or with dt.Mask if they are class numbers.",
                )
            converted = image.convert(self.mode) if self.mode else image.copy()
            if converted.size[::-1] != tuple(self.sizes[row]):
                raise ValueError("its headers disagree on its size")
            return converted

    def own(self, row: int) -> Any:
        """`image`, or a uint16 tensor for a 16-bit PNG in colour, of which Pillow would keep only the high bytes."""
        data = self._pictures[row]
        if self.mode or png.stored_depth(data) != 16:
            return self.image(row)
        values = png.stored_samples(data, png.read_header(data))
        if png.is_grey(data):  # Older releases of Pillow would widen it to 32 bits.
            return self.image(row) if values is None else PIL.Image.fromarray(values[..., 0])
        if values is None:
            raise BadRow(
                row, "it is a 16-bit colour PNG that is damaged, interlaced or has unusual chunks. Save it again."
            )
        return torch.from_numpy(values).permute(2, 0, 1)

    def seekable(self, row: int) -> Seekable | None:
        """The bytes, header and seek table of a JPEG of the kind that we decode ourselves."""
        data, header, (_, _, components, plain) = self._pictures[row], self._headers[row], self._frames[row]
        if not plain or components not in (1, len(self.mode)):
            return None
        return data, header, seek_table(data, header, self._store)

    def render_plain(
        self, boxes: I64, windows: I64, fill: int, rescale: F32, channels_last: bool, out: np.ndarray
    ) -> list[int]:
        """`region`, `render` and `unpack` for the JPEGs that have a seek table. Gives the other rows."""
        seekables = list(map(self.seekable, range(len(boxes))))
        if not any(seekables):
            return list(range(len(boxes)))
        left = render_jpegs(*Jpegs.of(seekables), boxes, windows, fill, rescale, channels_last, _scratch.bytes, out)
        return np.flatnonzero(left).tolist()

    def region(self, row: int, box: I64) -> Region:
        """Decode at least the box (top, left, bottom, right). The result is valid until this thread decodes again."""
        if header := self._pngs.get(row):
            buffer = _buffer(*header[:2])
            if png.decode(self._pictures[row], header, self.mode == "L", buffer.view(np.uint32)):
                return buffer, self._layouts[row]
        elif region := self._crop(row, box) or self._whole_jpeg(row):
            return region
        return packed(self.image(row))

    def _crop(self, row: int, box: I64) -> Region | None:
        if seekable := self.seekable(row):
            decode = partial(crop.decode, *seekable, box)
        elif self._headers[row][jpeg.SCANS] and self._frames[row][2] in (1, len(self.mode)):
            decode = partial(progressive.decode, self._pictures[row], self._headers[row], box)
        else:
            return None
        needed = decode(buffer := _scratch.bytes)
        if needed > len(buffer):
            needed = decode(buffer := np.empty(needed, np.uint8))
        top, left, bottom, right = box.tolist()
        return None if needed == crop.UNFIT else (buffer, np.array((top, left, bottom - top, right - left, 4)))

    def _whole_jpeg(self, row: int) -> Region | None:
        height, width, components, _ = self._frames[row]
        if not height * width or components not in (1, len(self.mode)):
            return None
        buffer = _buffer(height, width)
        try:
            simplejpeg.decode_jpeg(self._pictures[row], "RGBX", fastdct=False, fastupsample=False, buffer=buffer)
        except ValueError:
            return None  # Pillow accepts more oddities, and so decides what is damaged.
        return buffer, self._layouts[row]


_ADVICE = "Repair or remove it, or give the dataset on_error='replace'."


@dataclass(frozen=True)
class Decoded:
    """Pictures `ids` of a contiguous `[N, H, W, 3]` array. For rendering alone, pixels may have four bytes."""

    data: U8
    ids: I64
    mode: str = "RGB"
    own_sizes: I64 | None = None  # If pictures fill only the top left of their places.

    @property
    def sizes(self) -> I64:
        return np.tile(self.data.shape[1:3], (len(self.ids), 1)) if self.own_sizes is None else self.own_sizes

    @property
    def layout(self) -> I64:
        return np.array([0, 0, *self.data.shape[1:]])

    def image(self, row: int) -> PIL.Image.Image:
        return PIL.Image.fromarray(self.data[self.ids[row]])

    own = image

    def region(self, row: int, box: I64) -> Region:
        return self.data[self.ids[row] :].reshape(-1), self.layout


def opened(files: Any, mode: str | None) -> Encoded | Decoded:
    """The `files` of a `Pictures` column."""
    if isinstance(files, ArrayRows):
        return Decoded(files.data, files.ids)
    return Encoded(list(map(as_bytes, files)), mode)


def decoded_together(files: Any, mode: str, memory: Recycled) -> Decoded | None:
    """The `files` of a `Pictures` column, ready for rendering, if they are all small PNGs of the usual kinds."""
    found = None if isinstance(files, ArrayRows) else png.decode_all(files, mode == "L", memory.take)
    return found and Decoded(found[0], np.arange(len(files)), mode, found[1])


def as_bytes(file: Any) -> U8:
    """The kernels expect writable arrays."""
    return file if isinstance(file, np.ndarray) else np.frombuffer(bytearray(file), np.uint8)


def decoder_settings() -> object:
    """What a forked worker keeps, and the pixels or errors depend on."""
    return PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS, os.environ.get("DALI_TORCH_CACHE")
