import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from dali_torch.errors import BadRow
from dali_torch.images.decode import Encoded
from tests.formats.pictures import array, chunk, encode, picture, pillow, png_file, png_parts, pngs_together, quick_png

HEADER, LINES = png_parts(random.Random(0), 5, 7, 2)
STREAM = zlib.compress(LINES)
PIXELS = chunk(b"IDAT", STREAM)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("colour", [0, 2, 4, 6])
def test_every_filter_gives_pillows_pixels(colour, mode):
    rng, files = random.Random(colour), []
    for _ in range(60):
        header, lines = png_parts(rng, rng.randint(1, 20), rng.randint(1, 20), colour)
        stream, step = zlib.compress(lines), rng.choice([1, 50, 5000])
        data = png_file(header, *(chunk(b"IDAT", stream[at : at + step]) for at in range(0, len(stream), step)))
        assert np.array_equal(quick_png(data, mode), pillow(data, mode))
        files += [data, array(png_file(HEADER, PIXELS))]
    for data, pixels in zip(files, pngs_together(files, mode), strict=True):
        assert np.array_equal(pixels, pillow(data, mode))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "LA"])
def test_plain_pngs_are_never_opened_by_pillow(mode, monkeypatch):
    data = encode(picture(33, 47, mode=mode), "PNG", dpi=(72, 72)) + b"trailing"
    expected = pillow(data)
    monkeypatch.delattr("PIL.Image.open")
    assert np.array_equal(region_of(data), expected)


def region_of(data):
    pictures = Encoded([array(data)], "RGB")
    source, (_, _, height, width, _) = pictures.region(0, np.array([0, 0, *pictures.sizes[0]]))
    return source[: 4 * height * width].reshape(height, width, 4)[..., :3]


def damaged(data):
    return data[:-1] + bytes([data[-1] ^ 1])


ODD = {
    "transparent colour": png_file(HEADER, chunk(b"tRNS", bytes(6)), PIXELS),
    "text that Pillow takes as a setting": png_file(HEADER, chunk(b"tEXt", b"interlace\x001"), PIXELS),
    "short gamma": png_file(HEADER, chunk(b"gAMA", b"\0"), PIXELS),
    "wrong CRC before the pixels": png_file(HEADER, damaged(chunk(b"gAMA", bytes(4))), PIXELS),
    "interlaced": png_file(HEADER[:-1] + b"\1", PIXELS),
    "no end": png_file(HEADER, PIXELS)[:-12],
    "cut short": png_file(HEADER, PIXELS)[:60],
    "no pixels": png_file(HEADER),
    "chunks apart": png_file(HEADER, chunk(b"IDAT", STREAM[:20]), chunk(b"sRGB", b"\0"), chunk(b"IDAT", STREAM[20:])),
    "wrong Adler sum": png_file(HEADER, chunk(b"IDAT", damaged(STREAM))),
    "unknown filter": png_file(HEADER, chunk(b"IDAT", zlib.compress(b"\5" + LINES[1:]))),
    "too few bytes": png_file(HEADER, chunk(b"IDAT", zlib.compress(LINES[:-1]))),
    "too many bytes": png_file(HEADER, chunk(b"IDAT", zlib.compress(LINES + b"\0"))),
    "no width": png_file(bytes(4) + HEADER[4:], PIXELS),
    "enormous": png_file(struct.pack(">II", 2**32 - 1, 2**32 - 1) + HEADER[8:], PIXELS),
}


@pytest.mark.parametrize("name", ODD)
def test_pillow_judges_anything_odd(name):
    assert quick_png(ODD[name]) is None
    assert pngs_together([png_file(HEADER, PIXELS), ODD[name], png_file(HEADER, PIXELS)]) is None
    try:
        expected = pillow(ODD[name])
    except Exception:
        with pytest.raises(BadRow):
            region_of(ODD[name])
    else:
        assert np.array_equal(region_of(ODD[name]), expected)


def test_like_pillow_the_crc_of_the_pixels_is_not_checked():
    data = png_file(HEADER, damaged(PIXELS))
    assert np.array_equal(quick_png(data), pillow(data))


def test_inflation_stops_at_the_size_in_the_header():
    bomb = png_file(HEADER, chunk(b"IDAT", zlib.compress(bytes(20 << 20))))
    quick_png(png_file(HEADER, PIXELS))
    tracemalloc.start()
    result, peak = quick_png(bomb), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result is None and peak < 1 << 20
