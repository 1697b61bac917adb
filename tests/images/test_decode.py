"""Every kind of picture, good and bad, against torchvision's loader."""

import re
import struct
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

import dali_torch as dt
from dali_torch.cache.root import cache_root
from dali_torch.images.decode import SEEK_TABLES
from tests.formats.pictures import chunk, encode, picture, pillow, png_file
from tests.images.pictures import dataset_of, one_batch

pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")

IMAGE = picture(150, 200)
JPEG = encode(IMAGE, quality=95)
SMALL_PNG = encode(picture(16, 16), "PNG")
SIDEWAYS = PIL.Image.Exif()
SIDEWAYS[0x0112] = 6
KINDS = {
    "baseline.jpg": JPEG,
    "cmyk.jpg": encode(IMAGE.convert("CMYK")),
    "grey.jpg": encode(IMAGE.convert("L"), quality=95),
    "progressive.jpg": encode(IMAGE, progressive=True),
    "trailing.jpg": JPEG + b"trailing \xff\xd8 bytes",
    "padded marker.jpg": JPEG[:2] + b"\xff\xff" + JPEG[2:],
    "two frames.jpg": encode(IMAGE, "MPO", save_all=True, append_images=[picture(20, 20)]),
    "exif.jpg": encode(IMAGE, exif=SIDEWAYS, quality=95),
    "exif.png": encode(IMAGE, "PNG", exif=SIDEWAYS),
    "exif.webp": encode(IMAGE, "WEBP", exif=SIDEWAYS),
    "tiny.jpg": encode(picture(1, 3)),
    "tiny.png": encode(picture(5, 1), "PNG"),
    "png.jpg": encode(IMAGE, "PNG"),
    "large.png": encode(IMAGE.resize((600, 600)), "PNG", compress_level=1),
    **{f"{mode}.png": encode(picture(60, 70, mode=mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")},
    "transparent.png": encode(IMAGE.convert("P"), "PNG", transparency=3),
    "16 bits.png": encode(PIL.Image.fromarray(np.arange(4200, dtype=np.uint16).reshape(60, 70) // 17), "PNG"),
    "animated.png": encode(IMAGE, "PNG", save_all=True, append_images=[picture(150, 200, 1)]),
    "alpha.webp": encode(picture(60, 70, mode="RGBA"), "WEBP", lossless=True),
    **{f"{name}.jpg": encode(IMAGE, name) for name in ("WEBP", "BMP", "GIF", "TIFF", "PPM")},
}
CROPS = [T.CenterCrop(40), T.Compose([T.Resize(36), T.CenterCrop(32)])]


@pytest.mark.parametrize("crop", CROPS, ids=["crop", "resize"])
def test_every_kind_of_picture_is_as_torchvision_loads_it(tmp_path, crop):
    (tmp_path / "class").mkdir()
    for name, data in KINDS.items():
        (tmp_path / "class" / name).write_bytes(data)
    dataset = dt.ImageFolder(tmp_path, crop)
    assert len(dataset) == len(KINDS)
    for _ in ("empty cache", "full cache"):
        (images, _), _ = one_batch(dataset)
        for image, (path, _) in zip(images, dataset.samples, strict=True):
            expected = T.PILToTensor()(crop(pil_loader(path)))
            torch.testing.assert_close(image, expected, rtol=0, atol=int(crop is CROPS[1]), msg=path)
    assert (cache_root() / SEEK_TABLES / "values").stat().st_size > 0


def test_every_kind_of_picture_in_mode_l(tmp_path):
    (images,), _ = one_batch(dataset_of(tmp_path, KINDS.values(), CROPS[0], mode="L"))
    for image, (name, data) in zip(images, KINDS.items(), strict=True):
        assert np.array_equal(image[0], CROPS[0](PIL.Image.fromarray(pillow(data, "L")))), name


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_small_pngs_of_unequal_size_are_decoded_together(tmp_path, mode, monkeypatch):
    kinds = [(32, 32, "RGB"), (9, 40, "L"), (40, 7, "RGBA"), (20, 21, "LA"), (6, 6, "RGB")]
    files = [encode(picture(height, width, mode=stored), "PNG") for height, width, stored in kinds]
    views = [
        T.Resize((24, 24), T.InterpolationMode.BICUBIC),
        T.CenterCrop(30),
        T.Compose([T.Resize((12, 12)), T.Pad(5, padding_mode="reflect"), T.RandomHorizontalFlip(1)]),
    ]
    monkeypatch.delattr("dali_torch.images.decode.Encoded.region")
    columns, _ = one_batch(dataset_of(tmp_path, files, *views, mode=mode))
    for view, images in zip(views, columns, strict=True):
        for image, data in zip(images, files, strict=True):
            assert torch.equal(image, T.PILToTensor()(view(PIL.Image.fromarray(pillow(data, mode)))))


def test_exif_rotation_is_off(tmp_path):
    for transform in (None, lambda image: image):
        (images,), _ = one_batch(dataset_of(tmp_path, [KINDS["exif.jpg"], JPEG], transform))
        assert images.shape == (2, 3, 150, 200) and torch.equal(*images)


def test_fine_stripes_scaled_down_match_pillow(tmp_path):
    stripes = PIL.Image.fromarray(np.tile(np.array([0, 255], np.uint8), (400, 250))).convert("RGB")
    (images,), _ = one_batch(dataset_of(tmp_path, [encode(stripes, quality=95)], T.Resize((37, 37))))
    assert np.array_equal(
        images[0].permute(1, 2, 0), PIL.Image.fromarray(pillow(encode(stripes, quality=95))).resize((37, 37), 2)
    )
    assert (images.float() - 127.5).abs().max() < 8


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JPEG[:-2000], "truncated"),
        (KINDS["png.jpg"][:-2000], "truncated"),
        (SMALL_PNG[:-40] + bytes(24) + SMALL_PNG[-16:], "cannot be decoded"),
        (b"", "is empty"),
        (b"<html>", "not a picture.*<html>"),
    ],
    ids=["jpeg", "png", "small png", "empty", "html"],
)
def test_a_bad_picture_is_named_even_if_the_crop_misses_the_damage(tmp_path, data, cause):
    with pytest.raises(dt.DataError, match=rf"pictures.tfrecord, record 1: .*{cause}.*on_error"):
        one_batch(dataset_of(tmp_path, [SMALL_PNG, data], T.CenterCrop(8)))


@pytest.mark.filterwarnings("ignore:.*record 37")
def test_one_truncated_jpeg_in_a_hundred_leaves_the_ranks_in_step(tmp_path):
    files = [encode(picture(40, 40))] * 100
    files[37] = files[37][:-200]
    dataset, valid = dataset_of(tmp_path, files, T.CenterCrop(8), on_error="replace"), []
    for rank in (0, 1):
        loader = dt.DataLoader(dataset, batch_size=10, rank=rank, world_size=2, num_workers=0)
        infos = [info for _, info in loader.with_info()]
        assert len(infos) == 5
        valid += [sample for info in infos for sample in info.ids[info.valid].tolist()]
    assert sorted(valid) == [sample for sample in range(100) if sample != 37]


FRAME = JPEG.index(b"\xff\xc0")
VAST = [
    JPEG[: FRAME + 5] + struct.pack(">HH", 60_000, 60_000) + JPEG[FRAME + 9 :],
    png_file(struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0), chunk(b"IDAT")),
]


@pytest.mark.parametrize("pillows_limit", [PIL.Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("data", VAST, ids=["jpeg", "png"])
def test_a_picture_past_the_pixel_limit_is_refused_from_its_header(tmp_path, monkeypatch, data, pillows_limit):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", pillows_limit)
    monkeypatch.delattr("dali_torch.images.decode.Encoded.region")
    with pytest.raises(dt.DataError, match=r"record 0: .*limit of 178,?956,?970"):
        one_batch(dataset_of(tmp_path, [data], T.CenterCrop(8)))


def declaring(data, side):
    """A JPEG or PNG whose header says that it has `side` x `side` pixels."""
    if data.startswith(b"\x89PNG"):
        return data[:8] + chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29]) + data[33:]
    at = re.search(rb"\xff[\xc0\xc2]", data).start()
    return data[: at + 5] + struct.pack(">HH", side, side) + data[at + 9 :]


# The encodings that spend the fewest bytes on a flat picture.
DENSE = {
    "baseline": ("RGB", "JPEG", {"optimize": True}),
    "grey": ("L", "JPEG", {"optimize": True}),
    "cmyk": ("CMYK", "JPEG", {"optimize": True}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "grey progressive": ("L", "JPEG", {"progressive": True}),
    **{f"{mode} png": (mode, "PNG", {"compress_level": 9}) for mode in ("1", "P", "L", "RGBA")},
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", [*DENSE, "padded marker"])
def test_a_file_too_short_for_the_size_that_it_declares_is_refused_from_its_header(tmp_path, monkeypatch, name):
    mode, encoding, options = DENSE.get(name, DENSE["baseline"])
    data = declaring(encode(PIL.Image.new(mode, (64, 64)), encoding, **options), 13_000)
    data = data[:2] + b"\xff\xff" + data[2:] if name == "padded marker" else data
    for method in ("region", "image"):
        monkeypatch.delattr(f"dali_torch.images.decode.Encoded.{method}")
    with pytest.raises(dt.DataError, match=rf"record 1: .*declares 13000 x 13000 .* only {len(data)}\. .*on_error"):
        one_batch(dataset_of(tmp_path, [JPEG, data], T.CenterCrop(8)))


@pytest.mark.parametrize("name", DENSE)
def test_a_large_flat_picture_is_not_too_short(tmp_path, name):
    mode, encoding, options = DENSE[name]
    data = encode(PIL.Image.new(mode, (2112, 2048)), encoding, **options)
    (images,), _ = one_batch(dataset_of(tmp_path, [data], T.CenterCrop(8)))
    assert np.array_equal(images[0].permute(1, 2, 0), pillow(data)[:8, :8])


def test_a_short_file_is_filled_in_as_by_pillow_if_that_is_cheap_or_asked_for(tmp_path, monkeypatch):
    for side, asked in ((1000, False), (2112, True)):
        monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", asked)
        data = declaring(encode(picture(16, 16)), side)
        (images,), _ = one_batch(dataset_of(tmp_path / str(side), [data], None))
        assert np.array_equal(images[0].permute(1, 2, 0), pillow(data))


def test_a_huge_picture_costs_memory_only_while_it_is_decoded(tmp_path):
    huge, decoded = encode(PIL.Image.new("L", (6000, 6000), 90)), 4 * 6000 * 6000
    loader = dt.DataLoader(dataset_of(tmp_path, [huge, huge, JPEG, JPEG], T.Resize((32, 32))), 2, num_workers=0)
    one_batch(dataset_of(tmp_path / "warm", [JPEG], T.Resize((32, 32))))
    tracemalloc.start()
    batches = list(loader)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    loader.close()
    assert (batches[0][0] == 90).all()
    assert decoded < peak < 1.5 * decoded and kept < decoded / 3


class Wrapper(torch.utils.data.Dataset):
    """A user's own dataset around ours, with a transform of its own."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return T.PILToTensor()(CROPS[0](self.dataset[index][0]))


def test_a_wrapper_gets_pillows_pixels_in_a_worker_too(tmp_path):
    wrapper = Wrapper(dataset_of(tmp_path, KINDS.values(), None))
    loader = torch.utils.data.DataLoader(wrapper, None, num_workers=1)
    for image, (name, data) in zip(loader, KINDS.items(), strict=True):
        assert torch.equal(image, T.PILToTensor()(CROPS[0](PIL.Image.fromarray(pillow(data))))), name
