"""Seeded pictures that compress as photographs do."""

import io

import numpy as np
import PIL.Image


def photo(seed, height, width):
    """Brightness with detail at every scale, under colours that change slowly."""
    random = np.random.default_rng(seed)

    def layer(cell, *channels):
        coarse = random.integers(0, 256, (height // cell + 2, width // cell + 2, *channels), np.uint8)
        return np.atleast_3d(PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC)) - np.float32(128)

    levels = 128 + 0.5 * layer(96, 3) + 0.3 * layer(16) + 0.15 * layer(4) + 0.08 * layer(1)
    return PIL.Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def encode(picture, format="JPEG", quality=90, **options):
    stream = io.BytesIO()
    picture.save(stream, format, quality=quality, **options)
    return stream.getvalue()


def sound_files():
    """JPEGs of each kind that the device decodes."""
    rotated = PIL.Image.Exif()
    rotated[0x0112] = 6
    return [
        *(encode(photo(kind, 97 + 20 * kind, 131), subsampling=kind) for kind in range(3)),
        encode(photo(3, 120, 70).convert("L")),
        encode(photo(4, 90, 140), exif=rotated),
        encode(photo(5, 200, 160), restart_marker_blocks=3),
        encode(photo(6, 9, 5)),
    ]


def odd_files():
    """Pictures of each kind that the host has to decode."""
    return [
        encode(photo(7, 80, 110), "PNG"),
        encode(photo(8, 100, 90), progressive=True),
        encode(photo(9, 64, 64).convert("CMYK")),
        encode(photo(10, 70, 75), keep_rgb=True),
    ]


def write_folder(folder, files):
    """An image folder in which each file is a class, so that a label says which picture it came with."""
    for number, file in enumerate(files):
        (folder / f"{number:04}").mkdir(parents=True)
        (folder / f"{number:04}" / "picture.jpg").write_bytes(file)
    return folder
