"""Encoded pictures for the data sets, from the public samples in the folder that DALI_TORCH_TEST_DATA names."""

import io
import os
import struct
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torchvision.transforms.functional import resize

IMAGENET, CIFAR = "imagenet-sample.tar", "cifar10-jpeg.tar.gz"


def originals(archive: str) -> Iterator[bytes]:
    if not os.environ.get("DALI_TORCH_TEST_DATA"):
        raise SystemExit(f"set DALI_TORCH_TEST_DATA to the folder that holds {archive}")
    with tarfile.open(Path(os.environ["DALI_TORCH_TEST_DATA"]) / archive) as tar:
        yield from (tar.extractfile(member).read() for member in tar if member.isfile())


def decoded(archive: str) -> Iterator[Image.Image]:
    return (Image.open(io.BytesIO(data)).convert("RGB") for data in originals(archive))


def encode(picture: Image.Image, format: str = "JPEG", **options: Any) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, format, **options)
    return stream.getvalue()


def mosaics() -> Iterator[bytes]:
    """4,000 x 3,000 pictures of 64 photographs each: enlarging one would give a file with too little detail."""
    tiles = [picture.resize((500, 375)) for picture in decoded(IMAGENET)]
    for first in range(0, len(tiles) - 64, 12):
        mosaic = Image.new("RGB", (4000, 3000))
        for at, tile in enumerate(tiles[first : first + 64]):
            mosaic.paste(tile, (at % 8 * 500, at // 8 * 375))
        yield encode(mosaic, quality=90)


SOURCES: dict[str, Callable[[], Iterator[bytes]]] = {
    "imagenet": partial(originals, IMAGENET),
    "png": lambda: (encode(picture, "PNG") for picture in decoded(CIFAR)),
    "160-pixel": lambda: (encode(resize(picture, 160), quality=90) for picture in decoded(IMAGENET)),
    "256-pixel": lambda: (encode(ImageOps.fit(picture, (256, 256)), quality=95) for picture in decoded(IMAGENET)),
    "12-megapixel": mosaics,
    "progressive": lambda: (encode(picture, quality=90, progressive=True) for picture in decoded(IMAGENET)),
    "4:2:0": lambda: (encode(picture, quality=75, subsampling="4:2:0") for picture in decoded(IMAGENET)),
}


def distinct(jpeg: bytes, copy: int) -> bytes:
    """The same pixels in other bytes. A comment of a length of its own moves every offset in the file too."""
    assert jpeg.startswith(b"\xff\xd8")
    comment = f"copy {copy} ".encode() + b"." * copy
    return jpeg[:2] + b"\xff\xfe" + struct.pack(">H", len(comment) + 2) + comment + jpeg[2:]


def pictures(source: str, count: int) -> Iterator[bytes]:
    """`count` files, no two of them equal."""
    pool = list(islice(SOURCES[source](), count))
    for number in range(count):
        copy, at = divmod(number, len(pool))
        yield distinct(pool[at], copy) if copy else pool[at]
