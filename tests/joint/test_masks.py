"""Masks keep their class numbers, and bad annotations name their record."""

import io
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.formats import png
from tests.formats.pictures import array, chunk, encode, picture, pillow, png_file, quick_png
from tests.joint.scenes import CORNERS, FEATURES, Scene, palette_png
from tests.records import example, write_records

CLASSES = np.random.default_rng(0).integers(0, 4, (9, 13), np.uint8)


def filtered_png(rng, depth, colour, *chunks):
    """Any bytes after a valid filter type are a valid line."""
    height, width = rng.randint(1, 12), rng.randint(1, 60)
    size, values = (
        -(-width * depth * {2: 3, 4: 2, 6: 4}.get(colour, 1) // 8),
        rng.choice([range(256), (0,) * 20 + (1, 255)]),
    )
    lines = b"".join(bytes([rng.randrange(5), *rng.choices(values, k=size)]) for _ in range(height))
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return png_file(header, *chunks, chunk(b"IDAT", zlib.compress(lines)))


def mask_of(tmp_path, data, **options):
    records = write_records(tmp_path / "a.tfrecord", [example(mask=data)])
    return next(iter(dt.DataLoader(dt.TFRecordDataset(records, features=dt.Mask("mask"), **options), num_workers=0)))[0]


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_palette_pngs_give_pillows_numbers_and_colours(depth):
    rng = random.Random(depth)
    for _ in range(40):
        data = filtered_png(rng, depth, png.PALETTE, chunk(b"PLTE", rng.randbytes(3 << depth)), chunk(b"tRNS", b"\xff"))
        numbers = png.stored_samples(array(data), png.read_header(array(data)))
        assert np.array_equal(numbers[..., 0], PIL.Image.open(io.BytesIO(data)))
        assert all(np.array_equal(quick_png(data, mode), pillow(data, mode)) for mode in ("RGB", "L"))


def test_large_palette_pngs_are_never_opened_by_pillow(tmp_path, monkeypatch):
    classes = np.kron(CLASSES, np.ones((250, 200), np.uint8))
    data = palette_png(classes, compress_level=1)
    records, colours = write_records(tmp_path / "b", [example(image=data)]), pillow(data)
    monkeypatch.delattr("PIL.Image.open")
    assert np.array_equal(mask_of(tmp_path, data), classes)
    (images,) = dt.DataLoader(dt.TFRecordDataset(records, features=dt.Image("image")), num_workers=0)
    assert np.array_equal(images[0].permute(1, 2, 0), colours)


def grey_png(classes, depth, *chunks):
    bits = np.unpackbits(classes[..., None], axis=2)[..., 8 - depth :].reshape(len(classes), -1)
    lines = np.pad(np.packbits(bits, axis=1), ((0, 0), (1, 0))).tobytes()
    header = struct.pack(">IIBBBBB", *classes.shape[::-1], depth, 0, 0, 0, 0)
    return png_file(header, *chunks, chunk(b"IDAT", zlib.compress(lines)))


DEEP = CLASSES.astype(np.uint16) * 20_000
STORED = {
    "palette": (palette_png(CLASSES, bits=2), CLASSES),
    "grey": (encode(PIL.Image.fromarray(CLASSES), "PNG"), CLASSES),
    "two bits": (grey_png(CLASSES, 2), CLASSES),
    "two bits, by Pillow": (grey_png(CLASSES, 2, chunk(b"prVt")), CLASSES),
    "one bit, by Pillow": (encode(PIL.Image.fromarray(CLASSES > 1), "BMP"), CLASSES > 1),
    "grey as RGB": (encode(PIL.Image.fromarray(CLASSES).convert("RGB"), "PNG"), CLASSES),
    "16 bits": (encode(PIL.Image.fromarray(DEEP), "PNG"), DEEP),
    "16-bit TIFF": (encode(PIL.Image.fromarray(DEEP), "TIFF"), DEEP),
}


@pytest.mark.parametrize("name", STORED)
def test_a_mask_has_the_numbers_that_are_stored(tmp_path, name):
    data, expected = STORED[name]
    mask = mask_of(tmp_path, data, transforms=v2.RandomHorizontalFlip(1))
    assert np.array_equal(mask, expected[:, ::-1]) and mask.dtype == (torch.int32 if "16" in name else torch.uint8)


def test_mode_none_keeps_16_bits_of_colour(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**16, (4, 5, 3), np.uint16)
    lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    data = png_file(struct.pack(">IIBBBBB", 5, 4, 16, 2, 0, 0, 0), chunk(b"IDAT", zlib.compress(lines)))
    records = write_records(tmp_path / "a", [example(image=data)])
    (images,) = dt.DataLoader(dt.TFRecordDataset(records, features=dt.Image("image", mode=None)), num_workers=0)
    assert np.array_equal(images[0].numpy().transpose(1, 2, 0), values)


GOOD, BAD = Scene.random(1, (40, 50)), Scene.random(2, (40, 50))
FAULTS = {
    "mask's size": ({"mask": palette_png(CLASSES)}, r"'mask' has size \(9, 13\), but 'image' has \(40, 50\)"),
    "object's size": ({"objects": [palette_png(BAD.classes), palette_png(CLASSES)]}, "'objects' has size"),
    "labels": ({"label": [1, 2, 3]}, "'boxes' has 2 entries, but 'label' has 3"),
    "masks": ({"objects": [palette_png(BAD.classes)]}, "'boxes' has 2 entries, but 'objects' has 1"),
    "keypoints": ({"points": np.zeros(6)}, "'boxes' has 2 entries, but 'points' has 1"),
    "coordinates": ({"boxes": np.zeros(7)}, "'boxes'"),
    "colours": ({"mask": encode(picture(40, 50), "PNG")}, "'mask' is a colour picture"),
    "cut short": ({"mask": palette_png(BAD.classes)[:-200]}, "'mask' cannot be read"),
    "picture": ({"image": BAD.image[:-300]}, "cannot be decoded"),
}


@pytest.mark.parametrize("collate", [None, dt.padded()], ids=["stacked", "padded"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_record_is_named_or_replaced(tmp_path, name, collate):
    changes, cause = FAULTS[name]
    path = write_records(tmp_path / "a.tfrecord", [GOOD.record()] * 3 + [BAD.record(**changes)])
    data = dt.TFRecordDataset(path, features=FEATURES, transforms=v2.RandomResizedCrop(8))
    with pytest.raises(dt.DataError, match=f"a.tfrecord, record 3: .*{cause}"):
        list(dt.DataLoader(data, 2, num_workers=0, collate_fn=collate))
    with pytest.raises(dt.DataError, match=f"record 3: .*{cause}"):
        data[3]
    data.on_error = "replace"
    with pytest.warns(UserWarning, match="Replaced"):
        infos = [info for _, info in dt.DataLoader(data, 2, num_workers=0, collate_fn=collate).with_info()]
    assert torch.cat([info.valid for info in infos]).tolist() == [True, True, True, False]


def test_lists_of_coordinates_must_be_equally_long(tmp_path):
    lists = dict.fromkeys(CORNERS, [0.5, 0.5])  # noqa: RUF024
    path = write_records(tmp_path / "a", [example(**lists), example(**lists | {"xmax": [0.5]})])
    with pytest.raises(dt.DataError, match="record 1: 'xmin' has 2 entries, but 'xmax' has 1"):
        list(dt.DataLoader(dt.TFRecordDataset(path, features=dt.Boxes(CORNERS)), 2, num_workers=0))


def test_mistakes_in_the_features_name_their_fix(tmp_path):
    path = write_records(tmp_path / "a", [GOOD.record()])
    for features, transforms, fix in [
        ((dt.Image("image", v2.RandomCrop(9)), dt.Mask("mask")), None, "as transforms="),
        ((dt.Image("image", v2.ToImage()), dt.Mask("mask")), v2.RandomCrop(9), "Put all steps in transforms="),
        ((dt.Image("image"), dt.Boxes("boxes", labels="label")), None, r"dt.Int64\('label', shape=\(None,\)\)"),
        ((dt.Boxes("boxes", labels="label"), dt.Int64("label")), None, r"shape=\(None,\)"),
        ((dt.Boxes("boxes", normalized=True),), None, "Add a dt.Image"),
        (FEATURES, v1.Compose([v1.ToTensor()]), "torchvision.transforms.v2"),
        (FEATURES, [v2.RandomCrop(9)], "v2.Compose"),
        ((dt.Image("image"), dt.Boxes("boxs")), None, "boxes"),
    ]:
        with pytest.raises((ValueError, TypeError, dt.DataError), match=fix):
            list(dt.DataLoader(dt.TFRecordDataset(path, features=features, transforms=transforms), num_workers=0))


def test_a_damaged_palette_png_is_left_to_pillow_or_gives_its_pixels():
    rng, accepted = random.Random(0), 0
    for _ in range(2000):
        palette = chunk(b"PLTE", rng.randbytes(rng.choice([0, 5, 6, 768, 768, 768, 771])))
        chunks = rng.sample(
            [palette, palette, chunk(b"tRNS", rng.randbytes(rng.choice([0, 3, 300])))], rng.randrange(3)
        )
        data = bytearray(filtered_png(rng, rng.choice([1, 2, 3, 4, 8, 16]), png.PALETTE, *chunks))
        data[rng.randrange(len(data))] ^= rng.choice([0, 1, 255])
        if (pixels := quick_png(bytes(data))) is not None:
            assert np.array_equal(pixels, pillow(bytes(data)))
            accepted += 1
    assert accepted > 50
