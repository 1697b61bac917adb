"""The stand-ins that work while kernels are compiled give the kernels' results."""

import numpy as np
import pytest

from dali_torch.formats.jpeg import header as jpeg
from dali_torch.images import plain
from dali_torch.images.render import render, unpack
from dali_torch.images.window import EARLY, Filter, Padding, Window
from tests.formats.pictures import array, encode, picture

ROUND_SIZES = 16, 32, 64, 128, 256, 512  # Their filters have weights that lie halfway between two fixed-point values.


def any_window(rng, size):
    def sizes(most):
        return np.array([rng.choice([rng.integers(1, each + 1), min(rng.choice(ROUND_SIZES), each)]) for each in most])

    def crop():
        kept = sizes(window.sizes[0])
        window.crop(rng.integers(window.sizes[0] - kept + 1), kept)

    window = Window.whole(size[None])
    steps = (
        crop,
        lambda: window.resize(sizes((300, 300)), Filter(rng.integers(3))),
        crop,
        lambda: window.pad(*rng.integers(12, size=(2, 2)), Padding(rng.integers(4))),
        crop,
    )
    for step in steps:
        if rng.random() < 0.6:
            step()
    window.flip(0, rng.random(1) < 0.5)
    window.flip(1, rng.random(1) < 0.5)
    window.fields[0, 0, EARLY] = rng.integers(2)
    return window


@pytest.mark.skipif(not plain.SAME_RESIZE, reason="this Pillow is not used for it")
@pytest.mark.parametrize("pixel_bytes", [1, 3, 4])
def test_any_window_of_a_picture_or_of_the_region_that_it_needs(pixel_bytes, count=150):
    rng = np.random.default_rng(pixel_bytes)
    pixels = rng.integers(256, size=(520, 520, pixel_bytes), dtype=np.uint8)
    for _ in range(count):
        window = any_window(rng, size := rng.choice([3, 40, 512, 520], 2))
        top, left, bottom, right = window.boxes()[0] if rng.random() < 0.5 else (0, 0, *size)
        region = (
            pixels[top:bottom, left:right].flatten(),
            np.array([top, left, bottom - top, right - left, pixel_bytes]),
        )
        ours, twin = (each(*region, window.fields[0], 0x010203) for each in (render, plain.render))
        used = 0xFF if pixel_bytes == 1 else 0xFFFFFF
        assert np.array_equal(ours & used, twin & used), window


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_unpacking(dtype, channels, channels_last):
    rng = np.random.default_rng(0)
    pixels = rng.integers(2**32, size=2051, dtype=np.uint32)
    rescale = rng.normal(size=(2, channels)) if dtype is np.float32 else np.repeat([[1], [0]], channels, 1)
    outs = np.empty((2, channels * len(pixels)), dtype)
    for function, out in zip((unpack, plain.unpack), outs, strict=True):
        function(pixels, rescale.astype(np.float32), channels_last, out)
    assert outs[0].tobytes() == outs[1].tobytes()


def test_the_header_has_the_frame_or_nothing_and_never_a_scan():
    files = [encode(picture(20, 30, mode=mode), progressive=each) for mode in ("RGB", "L") for each in (False, True)]
    for data in map(array, files):
        assert jpeg._frame_alone(data)[: jpeg.SCAN + 1].tolist() == [*jpeg.read_header(data)[: jpeg.FRAME], 0, 0]
    others = b"", b"\xff\xd8", files[0][:100], encode(picture(4, 4), "PNG"), encode(picture(8, 8).convert("CMYK"))
    assert not any(jpeg._frame_alone(array(data)).any() for data in others)
