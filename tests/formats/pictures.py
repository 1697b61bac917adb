"""Pictures for tests, and Pillow as the oracle."""

import io
import struct
import zlib
from functools import partial

import numpy as np
import PIL.Image

from dali_torch.formats import png
from dali_torch.formats.jpeg import crop, progressive
from dali_torch.formats.jpeg.header import SCANS


def picture(height, width, seed=0, mode="RGB"):
    """Smooth in places and noisy in others, so that short and long codes both occur."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (height // 9 + 2, width // 9 + 2, 4), np.uint8))
    smooth = np.array(coarse.resize((width, height), PIL.Image.Resampling.BILINEAR))
    pixels = np.where(smooth[..., 3:] > 140, rng.integers(0, 256, smooth.shape, np.uint8), smooth)
    return PIL.Image.fromarray(pixels).convert(mode)


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def array(data):
    """Alone in its buffer, so that a step past either end is out of bounds."""
    return np.frombuffer(bytearray(data), np.uint8)


def pillow(data, mode="RGB"):
    return np.array(PIL.Image.open(io.BytesIO(data)).convert(mode))


def cropped(data, header, table, box):
    """Our decoder's pixels, in a buffer that is no longer than it asks for. None if it refuses."""
    decode = partial(progressive.decode, data, header) if header[SCANS] else partial(crop.decode, data, header, table)
    needed = decode(box, np.empty(0, np.uint8))
    if needed == crop.UNFIT or decode(box, buffer := np.full(needed, 0xA5, np.uint8)) != needed:
        return None
    height, width = box[2:] - box[:2]
    return buffer[: 4 * height * width].reshape(height, width, 4)[..., :3]


def inside(pixels, box):
    return pixels[box[0] : box[2], box[1] : box[3]]


def any_box(rng, height, width):
    (top, bottom), (left, right) = (sorted(rng.sample(range(extent + 1), 2)) for extent in (height, width))
    return np.array([top, left, bottom, right])


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_parts(rng, height, width, colour):
    """The IHDR's body and the lines. Any bytes after a valid filter type are a valid line."""
    size = width * {0: 1, 2: 3, 4: 2, 6: 4}[colour]
    values = rng.choice([range(256), (0, 1, 2, 254, 255)])  # The second makes ties in the Paeth filter.
    lines = b"".join(bytes([rng.randrange(5), *rng.choices(values, k=size)]) for _ in range(height))
    return struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0), lines


def png_file(header, *chunks):
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + b"".join(chunks) + chunk(b"IEND")


def pngs_together(files, mode="RGB"):
    """Each file's pixels from one call for all, or None if they are left to be decoded one by one."""
    if not (found := png.decode_all(files, mode == "L", lambda size: np.empty(size, np.uint8))):
        return None
    channels = 0 if mode == "L" else slice(3)
    return [pixels[:height, :width, channels] for pixels, (height, width) in zip(*found, strict=True)]


def quick_png(data, mode="RGB"):
    """The pixels from the quick path, or None if it leaves the file to Pillow."""
    header = png.read_header(array(data))
    out = np.empty(header[0] * header[1], np.uint32)
    if not png.decode(array(data), header, mode == "L", out):
        return None
    pixels = out.view(np.uint8).reshape(*header[:2], 4)
    return pixels[..., 0] if mode == "L" else pixels[..., :3]
