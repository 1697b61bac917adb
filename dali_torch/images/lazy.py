"""A PIL image that only notes crops, flips and resizes, and decodes what is left when its pixels are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from dali_torch.images.decode import Region, packed
from dali_torch.images.render import interleave, render
from dali_torch.images.tiles import Tiles
from dali_torch.images.window import (
    FILTER,
    FLIP,
    FULL,
    KEPT,
    OFFSET,
    PADDING,
    SIZE,
    SPAN,
    START,
    Filter,
    crop_axis,
    order_as_pillow,
    resize_axis,
    source_boxes,
)
from dali_torch.native.jit import I64, U8, U32

Plain = PIL.Image.Image
Axes = list[list[int]]  # A window's fields for one picture, as lists, which are quicker than an array at this size.

_FILTERS = {0: Filter.NEAREST, 2: Filter.BILINEAR, 3: Filter.BICUBIC, None: Filter.BICUBIC}
_FLIPS = {0: (0, 1), 1: (1, 0), 3: (1, 1)}  # Whether each of Pillow's transpositions flips the rows, and the columns.
_CORE = ("im", "_im")  # Where Pillow keeps the pixels, before release 11 and since.
_BLANK = {name: value for name, value in vars(Plain()).items() if name not in (*_CORE, "info")}
_THINNEST = 100  # Some releases of Pillow resize a picture in another order if it is this many times as high as wide.
_LARGEST = 1 << 26  # Pixels.


@dataclass(frozen=True)
class _Decoded:
    pixels: Region

    def region(self, box: I64) -> Region:
        return self.pixels


def whole_axes(height: int, width: int) -> Axes:
    return [[0, size, size, 0, size, 0, size, 0, 0, 0, 0] for size in (height, width)]


def _integers(values: Any, count: int) -> bool:
    return type(values) in (tuple, list) and len(values) == count and all(type(value) is int for value in values)


class EqualsItsBase(type):
    """Tables by type, such as v2's `fill={PIL.Image.Image: ...}`, take such a class for its base."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class LazyImage(Plain, metaclass=EqualsItsBase):
    """An RGB or L picture that stands for a window of `source`. `file` gives its `info`, and `fill` its padding.

    Whatever it does not note, Pillow does. As soon as Pillow asks for the pixels, it turns into a plain image.
    """

    source: Tiles | _Decoded
    axes: Axes
    fill: int
    file: Tiles | None

    def __init__(
        self, source: Tiles | _Decoded, mode: str, axes: Axes, fill: int = 0, file: Tiles | None = None
    ) -> None:
        size = axes[1][SIZE], axes[0][SIZE]
        vars(self).update(_BLANK, _mode=mode, _size=size, source=source, axes=axes, fill=fill, file=file)

    @staticmethod
    def of_file(data: U8, mode: str, window: I64 | None = None, fill: int = 0) -> LazyImage | None:
        """None unless `data`, which must not change, is a JPEG that we can give in this mode."""
        return LazyImage.of_tiles(Tiles.of(data, len(mode)) if mode in ("RGB", "L") else None, mode, window, fill)

    @staticmethod
    def of_tiles(tiles: Tiles | None, mode: str, window: I64 | None = None, fill: int = 0) -> LazyImage | None:
        if tiles is None:
            return None
        axes = whole_axes(tiles.height, tiles.width) if window is None else window.tolist()
        return LazyImage(tiles, mode, axes, fill, tiles)

    @staticmethod
    def of_image(image: Plain) -> LazyImage:
        """Any RGB or L image as a window."""
        if isinstance(image, LazyImage):
            return image
        return LazyImage.of_pixels(packed(image)[0], image.height, image.width, image.mode)

    @staticmethod
    def of_pixels(pixels: U8, height: int, width: int, mode: str) -> LazyImage:
        """`pixels` is flat and writable, with a byte for each channel or four for each pixel. It must not change."""
        layout = np.array((0, 0, height, width, len(pixels) // (height * width)))
        return LazyImage(_Decoded((pixels, layout)), mode, whole_axes(height, width))

    @property
    def window(self) -> I64:
        return np.array(self.axes)

    def pixels(self) -> U32:
        """Its packed pixels, which it keeps in place of its source. They must not be changed."""
        (width, height), window = self.size, self.window
        box = source_boxes(window[None])[0]
        data, layout = self.source.region(box)
        if all(map(_only_cropped, self.axes)) and layout.tolist() == [*box[:2].tolist(), height, width, 4]:
            pixels = data[: 4 * height * width].view(np.uint32)
        else:
            data = (pixels := render(data, layout, window, self.fill)).view(np.uint8)
        decoded = _Decoded((data, np.array((0, 0, height, width, 4))))
        vars(self).update(source=decoded, axes=whole_axes(height, width))
        return pixels

    def _derived(self, axes: Axes, mode: str | None = None) -> LazyImage:
        picture = LazyImage(self.source, mode or self.mode, axes, self.fill, self.file)
        if "info" in vars(self):
            picture.info = _copied(self.info)
        return picture

    def _copy_axes(self) -> Axes:
        return [self.axes[0].copy(), self.axes[1].copy()]

    def copy(self) -> Plain:
        return self._derived(self.axes)

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Plain:
        grey = self.source is self.file and self.source.components == 1 and not self.fill  # Its channels are all equal.
        noted = mode in (None, self.mode) or (mode == "RGB" and grey and "info" not in vars(self))
        if noted and not args and not kwargs:
            return self._derived(self.axes, mode)
        return self.plain().convert(mode, *args, **kwargs)

    def crop(self, box: Any = None) -> Plain:
        if not (_integers(box, 4) and 0 <= box[0] < box[2] <= self.width and 0 <= box[1] < box[3] <= self.height):
            return self.plain().crop(box)
        rows, columns = axes = self._copy_axes()
        crop_axis(rows, box[1], box[3] - box[1])
        crop_axis(columns, box[0], box[2] - box[0])
        return self._derived(axes)

    def transpose(self, method: Any) -> Plain:
        if not isinstance(method, int) or method not in _FLIPS:
            return self.plain().transpose(method)
        axes = self._copy_axes()
        for axis, flips in zip(axes, _FLIPS[method], strict=True):
            axis[FLIP] ^= flips
        return self._derived(axes)

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Plain:
        known = (resample is None or isinstance(resample, int)) and resample in _FILTERS
        sized = _integers(size, 2) and min(size) > 0 and size[0] * size[1] <= _LARGEST
        if not (known and sized and box is None and reducing_gap is None and self.height <= _THINNEST * self.width):
            return self.plain().resize(size, resample, box, reducing_gap)
        if tuple(size) == self.size:
            return self.copy()
        if not all(map(_only_cropped, self.axes)):
            self.pixels()
        axes = self._copy_axes()
        for axis, extent in zip(axes, size[::-1], strict=True):
            resize_axis(axis, extent, _FILTERS[resample])
        order_as_pillow(*axes)
        return self._derived(axes)

    def array(self) -> U8:
        """What `numpy.array` gives, with one copy fewer."""
        array = np.empty(self.size[::-1] if self.mode == "L" else (*self.size[::-1], 3), np.uint8)
        interleave(self.pixels(), len(self.mode), array.reshape(-1))
        return array

    @property
    def __array_interface__(self) -> dict[str, Any]:  # type: ignore[override]
        array = self.array()
        return {"version": 3, "data": array.reshape(-1).data.toreadonly(), "shape": array.shape, "typestr": "|u1"}

    def plain(self) -> Plain:
        """Turn into Pillow's own class."""
        if type(self) is LazyImage:
            grey = self.mode == "L"
            data = self.pixels().astype(np.uint8) if grey else self.pixels()
            self._become(vars(PIL.Image.frombytes(self.mode, self.size, data.data, "raw", "L" if grey else "RGBX")))
        return self

    def _become(self, plain: dict[str, Any]) -> None:
        own = vars(self)
        own.update({name: plain[name] for name in _CORE if name in plain}, info=self.info)
        object.__setattr__(self, "__class__", Plain)
        for name in ("source", "axes", "fill", "file"):
            own.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name == "info":
            return vars(self).setdefault(name, _copied(self.file.info) if self.file else {})
        if name not in _CORE:
            raise AttributeError(f"'Image' object has no attribute {name!r}")
        return getattr(self.plain(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CORE:  # Its pixels are being replaced, or closed.
            self._become(vars(Plain()))
        elif name in ("_size", "_mode", "source", "axes", "fill", "file", "window"):
            self.plain()
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return self.plain() == (other.plain() if isinstance(other, LazyImage) else other)

    def __repr__(self) -> str:
        return f"<PIL.Image.Image image mode={self.mode} size={self.width}x{self.height} at 0x{id(self):X}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)


def _only_cropped(axis: list[int]) -> bool:
    padded = axis[PADDING] or axis[KEPT] != axis[FULL] or not 0 <= axis[OFFSET] <= axis[FULL] - axis[SIZE]
    return not (padded or axis[FLIP] or axis[FILTER] or axis[SPAN] != axis[FULL] or axis[START])


def _copied(info: dict[Any, Any]) -> dict[Any, Any]:
    """As this release of Pillow hands `info` on to a new image."""
    carrier = PIL.Image.new("L", (0, 0))
    carrier.info = info
    return carrier.copy().info
