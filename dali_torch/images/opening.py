"""Opening a file as a lazy picture, for anyone's `__getitem__`."""

from __future__ import annotations

import io
import os
from functools import cache
from typing import IO, Any

import numpy as np
import PIL.Image
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Pictures
from dali_torch.batch.per_sample import call
from dali_torch.images import endings
from dali_torch.images.decode import opened
from dali_torch.images.lazy import EqualsItsBase, LazyImage, Plain
from dali_torch.images.tiles import Tiles
from dali_torch.native.jit import U8


class _EqualsJpegImageFile(EqualsItsBase, type(JpegImageFile)):  # type: ignore[misc]
    """Newer releases of Pillow give their files a metaclass too."""


class _LazyJpeg(JpegImageFile, metaclass=_EqualsJpegImageFile):  # type: ignore[metaclass]
    """Pillow's opened file, whose conversions, crops and resizes are lazy until it is drafted or loaded."""

    _lazy: LazyImage
    _used = False  # Pillow's own would have been loaded by now.

    def _picture(self) -> Plain:
        self._used, self._lazy.info = True, self.info
        return self._lazy.copy()

    def _plain(self) -> JpegImageFile:
        lazy = vars(self).pop("_lazy")
        self.__class__ = JpegImageFile  # type: ignore[assignment]
        if vars(self).pop("_used", False):
            self.im, self.tile, self.readonly, self.fp = lazy.plain().im, [], 0, None
        return self

    def convert(self, *args: Any, **kwargs: Any) -> Plain:
        return self._picture().convert(*args, **kwargs)

    def crop(self, box: Any = None) -> Plain:
        return self._picture().crop(box)

    def resize(self, *args: Any, **kwargs: Any) -> Plain:
        return self._picture().resize(*args, **kwargs)

    def transpose(self, method: Any) -> Plain:
        return self._picture().transpose(method)

    def load(self) -> Any:
        return self._plain().load()

    def draft(self, mode: Any, size: Any) -> Any:
        return self._plain().draft(mode, size)

    def close(self) -> None:
        self._used = False
        self._plain().close()

    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if type(other) is _LazyJpeg else other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def _contents(source: Any) -> U8:
    """A copy of the bytes, which kernels may take for writable."""
    if isinstance(source, (str, os.PathLike)):
        with open(source, "rb", buffering=0) as file:
            return _contents(file.read())
    if isinstance(source, (bytes, bytearray, memoryview, np.ndarray)):
        return np.frombuffer(source, np.uint8).copy()
    if getattr(source, "seekable", lambda: hasattr(source, "seek"))():
        source.seek(0)  # As Pillow does.
    return _contents(source.read())


def open_image(source: str | os.PathLike[str] | bytes | IO[bytes], mode: str | None = "RGB") -> Plain:
    """`PIL.Image.open(source).convert(mode)`, with the same pixels. Of a JPEG, it decodes only what is used.

    Crops, flips and resizes are put off until something reads the pixels. A damaged file raises here, as with Pillow.

    Args:
        source: A path, the bytes of a file, or a binary file.
        mode: Any mode of Pillow's. `None` leaves out the conversion.

    Example:
        >>> picture = dt.open_image("pictures/cat/0.jpg")
        >>> T.Compose([T.RandomResizedCrop(16), T.ToTensor()])(picture).shape
        torch.Size([3, 16, 16])
    """
    endings.shorten_in_worker()
    data, named = _contents(source), isinstance(source, (str, os.PathLike))
    if mode is not None and (lazy := LazyImage.of_file(data, mode)):
        return lazy
    tiles = Tiles.of(data, 3) if mode is None else None
    image = PIL.Image.open(source if named and not tiles else io.BytesIO(data.data))  # type: ignore[arg-type]
    if tiles and type(image) is JpegImageFile:
        image.__class__, image.filename = _LazyJpeg, os.fspath(source) if named else ""  # type: ignore[arg-type]
        vars(image)["_lazy"] = LazyImage.of_tiles(tiles, image.mode)
    if mode is None:
        return image
    with image:
        return image.convert(mode)


def lazy_items(column: Pictures) -> Items:
    """A plain column of files as `dataset[i]` gives it, for a worker in which the user's own dataset wraps ours."""
    endings.shorten_in_worker()
    lazy = [LazyImage.of_file(_contents(file), column.mode) for file in column.files]
    whole: Any = None if all(lazy) else opened(column.files, column.mode)
    transforms = [] if column.transform is None else [column.transform]
    return Items(call(transforms, picture or whole.image(row), row) for row, picture in enumerate(lazy))


@cache
def warm() -> None:
    """Compile a lazy picture's kernels, so that forked workers need not each do so."""
    np.asarray(open_image(simplejpeg.encode_jpeg(np.zeros((16, 16, 3), np.uint8))).resize((8, 8)))
    endings.warm()
