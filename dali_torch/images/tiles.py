"""One JPEG, of which any box can be had. The boxes that are asked of it share what has been decoded."""

from __future__ import annotations

import io
import re
import threading
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import simplejpeg

from dali_torch.batch.memory import Recycled
from dali_torch.formats.jpeg import crop
from dali_torch.formats.jpeg import header as jpeg
from dali_torch.images.decode import Region, packed, seek_table, table_store
from dali_torch.native.jit import I64, U8, U64

_NOTHING = np.empty(0, np.uint8)
_SPARE = 4096  # Lets the resize read whole vectors at the end of the last row.
_LARGEST = 1 << 26  # Pixels. Pillow has checks and warnings for more, and may as well have the rest of the work.
# A header that has no metadata but JFIF's own, and so nothing that Pillow could object to.
_BARE = re.compile(rb"\xff\xd8\xff\xe0\x00\x10JFIF\x00.{9}(?!.*\xff[\xe0-\xef])", re.DOTALL)
_memory = Recycled()


class _Habit(threading.local):
    """A transform whose boxes added up to the last picture will want all of the next. Only speed depends on it."""

    wants_all = False


_habit = _Habit()


class Tiles:
    """Make one with `of`. Once that has succeeded, no box can fail."""

    def __init__(self, data: U8, header: I64, table: U64) -> None:
        self.seekable = data, header, table
        self.height, self.width, self.components = header[: jpeg.COMPONENTS + 1].tolist()
        self._whole: Region | None = None
        self._asked = 0  # Pixels, over all boxes.

    @staticmethod
    def of(data: U8, channels: int) -> Tiles | None:
        """None unless `data`, which must not change, is a sound JPEG that is grey or has `channels`."""
        header = jpeg.read_header(data)
        height, width, components, _, plain = header[: jpeg.SCAN + 1].tolist()
        if components not in (1, channels) or not 0 < height * width <= min(
            PIL.Image.MAX_IMAGE_PIXELS or _LARGEST, _LARGEST
        ):
            return None
        tiles = Tiles(data, header, seek_table(data, header, table_store()) if plain else np.empty(0, np.uint64))
        if not plain or not _BARE.match(data[:plain].data):
            try:
                _ = tiles.info
            except Exception:  # Pillow refuses some metadata, and is to say so.
                return None
        if not len(tiles.seekable[2]):
            tiles._whole = None if plain or len(data) < height * width // 512 else tiles._by_libjpeg()
            return tiles if tiles._whole else None
        return tiles

    @property
    def untouched(self) -> bool:
        """Whether its boxes have yet to be decoded, which a GPU could then do."""
        return self._whole is None

    def opened(self) -> PIL.Image.Image:
        return PIL.Image.open(io.BytesIO(self.seekable[0].data))

    @cached_property
    def info(self) -> dict[Any, Any]:
        return self.opened().info

    def region(self, box: I64) -> Region:
        """At least the box (top, left, bottom, right). Boxes are decoded alone until they add up to the picture."""
        top, left, bottom, right = box.tolist()
        first, area = not self._asked, self.height * self.width
        self._asked += (bottom - top) * (right - left)
        expected, _habit.wants_all = first and _habit.wants_all, self._asked > area
        if self._whole is None and (expected or self._asked > area):
            self._whole = self._box(np.array([0, 0, self.height, self.width]))
        return self._whole or self._box(box)

    def _box(self, box: I64) -> Region:
        top, left, bottom, right = box.tolist()
        needed = crop.decode(*self.seekable, box, _NOTHING)
        if needed != crop.UNFIT and crop.decode(*self.seekable, box, buffer := _memory.take(needed)) != crop.UNFIT:
            return buffer, np.array((top, left, bottom - top, right - left, 4))
        self._whole = self._by_libjpeg() or packed(self.opened().convert("RGB"))
        return self._whole

    def _by_libjpeg(self) -> Region | None:
        buffer = _memory.take(4 * self.height * self.width + _SPARE)
        try:
            simplejpeg.decode_jpeg(self.seekable[0], "RGBX", fastdct=False, fastupsample=False, buffer=buffer)
        except ValueError:
            return None
        return buffer, np.array((0, 0, self.height, self.width, 4))
