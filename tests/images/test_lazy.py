"""Whatever is done to a lazy picture gives what it gives with Pillow's own."""

import copy
import io
import pickle
import random
import tarfile

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from PIL.JpegImagePlugin import JpegImageFile
from torchvision.transforms import functional as F1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F2

import dali_torch as dt
from dali_torch.formats.jpeg import crop
from tests.gpu.photos import encode, odd_files, photo, sound_files

FILES = [
    *sound_files(),
    *odd_files(),
    encode(photo(11, 50, 60), icc_profile=b"profile", dpi=(72, 96), comment=b"hello"),
    encode(photo(12, 40, 50).convert("L"), progressive=True),
    encode(photo(13, 30, 40).convert("P"), "PNG", transparency=3),
    encode(photo(14, 900, 6)),
    encode(photo(15, 40, 40), "MPO", save_all=True, append_images=[photo(16, 40, 40)]),
]


def box(r, image, slack=0):
    left, top = r.randrange(-slack, max(image.width, 1)), r.randrange(-slack, max(image.height, 1))
    return left, top, r.randint(left + 1, image.width + slack + 1), r.randint(top + 1, image.height + slack + 1)


def size(r, image):
    return r.choice([image.width, r.randint(1, 150)]), r.choice([image.height, r.randint(1, 150)])


def in_place(change):
    def step(r, image):
        change(r, image)
        return image

    return step


def saved(image, format):
    image.save(file := io.BytesIO(), format)
    return PIL.Image.open(file)


def tv(r):
    return r.choice([F1, F2])


def mode(r):
    return r.choice([F1.InterpolationMode.NEAREST, F1.InterpolationMode.BILINEAR, F1.InterpolationMode.BICUBIC])


NOTED = [
    lambda r, im: im.crop(box(r, im)),
    lambda r, im: im.resize(size(r, im), r.choice([0, 2, 3])),
    lambda r, im: im.resize(size(r, im)),
    lambda r, im: im.transpose(r.choice([0, 1, 3])),
    lambda r, im: im.convert("RGB"),
    lambda r, im: r.choice([copy.copy, type(im).copy])(im),
    lambda r, im: tv(r).resized_crop(im, r.randint(0, 3), r.randint(0, 3), *size(r, im), [24, 31], mode(r)),
    lambda r, im: tv(r).resize(im, [r.randint(3, 20)], mode(r), 99),
    lambda r, im: tv(r).center_crop(im, [r.randint(1, 99)]),
    lambda r, im: r.choice([tv(r).hflip, tv(r).vflip, ImageOps.mirror, ImageOps.flip])(im),
    in_place(lambda r, im: im.info.update(note=r.random())),
    in_place(lambda r, im: np.array(im).fill(0)),
]
OTHERS = [
    lambda r, im: im.crop(box(r, im, 5)),
    lambda r, im: im.crop(
        r.choice([None, (0.4, 0.6, 3.5, 4.5), (3, 3, 1, 9), (2, 2, 2, 2), np.array([0, 0, 2, 2]).tolist()])
    ),
    lambda r, im: im.resize(size(r, im), r.choice([1, 4, 5, 77, "bilinear"])),
    lambda r, im: im.resize(size(r, im), box=r.choice([None, (0, 0, 1.5, 1)]), reducing_gap=r.choice([None, 0.5, 2])),
    lambda r, im: im.resize(r.choice([(0, 4), (-1, 3), (2.0, 2.0), 7, [5, 6], np.array([4, 5])])),
    lambda r, im: im.transpose(r.choice([2, 4, 5, 6, 9])),
    lambda r, im: im.convert(r.choice([None, "L", "RGBA", "HSV", "1", "F", "P", "nonsense"])),
    lambda r, im: im.rotate(r.choice([0, 90, 180, 17]), r.choice([0, 2, 3]), r.random() < 0.5),
    lambda r, im: im.filter(ImageFilter.GaussianBlur(1.3)),
    lambda r, im: im.point(lambda level: level // 2),
    lambda r, im: im.reduce(2),
    lambda r, im: im.split()[-1],
    lambda r, im: r.choice([ImageOps.exif_transpose, ImageOps.autocontrast, ImageOps.grayscale])(im),
    lambda r, im: r.choice([ImageOps.fit, ImageOps.pad, ImageOps.contain])(im, (20, 30)),
    lambda r, im: ImageChops.add(im, im.transpose(0)),
    lambda r, im: PIL.Image.blend(im.transpose(1), im, 0.3),
    lambda r, im: r.choice([ImageEnhance.Color, ImageEnhance.Sharpness])(im).enhance(1.4),
    lambda r, im: pickle.loads(pickle.dumps(im)),
    lambda r, im: copy.deepcopy(im),
    lambda r, im: saved(im, r.choice(["PNG", "JPEG"])),
    lambda r, im: tv(r).pad(im, [2, 3], padding_mode=r.choice(["constant", "edge"])),
    lambda r, im: v2.Pad(2, fill={PIL.Image.Image: 9, JpegImageFile: 99, "others": 0})(im),
    lambda r, im: tv(r).adjust_hue(im, 0.2),
    lambda r, im: tv(r).gaussian_blur(im, [3, 3]),
    lambda r, im: tv(r).five_crop(im, [3, 3])[r.randrange(5)],
    lambda r, im: F1.to_pil_image(r.choice([F1.to_tensor, F2.pil_to_tensor, F2.to_image])(im)),
    lambda r, im: PIL.Image.fromarray(np.asarray(im)),
    in_place(lambda r, im: im.thumbnail((r.randint(3, 60), 40))),
    in_place(lambda r, im: im.draft("L", (10, 10))),
    in_place(lambda r, im: im.paste(7, box(r, im))),
    in_place(lambda r, im: im.paste(im.transpose(0).crop(box(r, im)), (1, 1))),
    in_place(lambda r, im: im.putpixel((0, 0), 9)),
    in_place(lambda r, im: im.putalpha(99)),
    in_place(lambda r, im: im.load().__setitem__((0, 0), 5)),
    in_place(lambda r, im: ImageDraw.Draw(im).line(box(r, im), 200)),
    in_place(lambda r, im: im.getexif().__setitem__(0x0112, 3)),
    in_place(lambda r, im: ImageOps.exif_transpose(im, in_place=True)),
    in_place(lambda r, im: im.close()),
]
READINGS = [
    lambda im: (im.mode, im.size, im.format, im.info, im.getbands(), dict(im.getexif())),
    lambda im: ((array := np.asarray(im)).tobytes(), array.shape, array.dtype, array.strides, array.flags.writeable),
    lambda im: (im.tobytes(), im.getpalette(), im.readonly),
    lambda im: (im == im.copy(), im.copy() != im.copy(), type(pickle.loads(pickle.dumps(im)))),
    lambda im: (im.getpixel((0, 0)), im.getbbox(), ImageStat.Stat(im).sum, hasattr(im, "filename")),
]


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error)


def story(seed, opener):
    """Each step works on any of the pictures so far, so that changes in place must stay with their own."""
    r = random.Random(seed)
    images, told = [opener(r.choice(FILES), r.choice(["RGB", "RGB", "L", None]))], []
    for _ in range(r.randint(1, 7)):
        step = r.choice(NOTED if r.random() < 0.7 else OTHERS)
        result = attempt(step, r, r.choice([images[-1], images[-1], r.choice(images)]))
        (images if isinstance(result, PIL.Image.Image) else told).append(result)
    return told, [attempt(read, image) for image in images[::-1] for read in r.sample(READINGS, len(READINGS))]


def with_pillow(data, mode):
    image = PIL.Image.open(io.BytesIO(data))
    return image if mode is None else image.convert(mode)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_random_chains_give_what_pillow_gives(first):
    for seed in range(first, first + 500):
        assert story(seed, dt.open_image) == story(seed, with_pillow), seed


@pytest.mark.parametrize("method", [0, 2, 3])
def test_crops_of_imagenet_are_equal(public_data, method):
    r = random.Random(method)
    with tarfile.open(public_data / "imagenet-sample.tar") as tar:
        for data in [tar.extractfile(member).read() for member in tar if member.isfile()][method::4]:
            plain = with_pillow(data, "RGB")
            part = box(r, plain)
            ours, theirs = (each.crop(part).resize((224, 224), method) for each in (dt.open_image(data), plain))
            assert torch.equal(F1.pil_to_tensor(ours), F1.pil_to_tensor(theirs)) and ours.info == theirs.info


def test_every_kind_of_source(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])
    expected = with_pillow(FILES[0], "RGB")
    with path.open("rb") as file:
        file.read(9)
        sources = [path, str(path), FILES[0], bytearray(FILES[0]), io.BytesIO(FILES[0]), file]
        pictures = list(map(dt.open_image, sources))
    with dt.open_image(path, None) as opened:
        assert (opened.filename, opened.format) == (str(path), "JPEG")
        pictures.append(opened.convert("RGB"))
    path.write_bytes(b"changed since")
    assert pictures == [expected] * 7


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_fails_at_once_as_in_pillow(tmp_path):
    def outcome(opener, data):
        picture = attempt(opener, data, "RGB")
        return picture[0] if isinstance(picture, tuple) else (picture.tobytes(), picture.info)

    r = random.Random(0)
    for _ in range(1500):
        data = bytearray(r.choice(FILES))
        data[r.randrange(r.choice([60, 700, len(data)])) % len(data)] = r.choice([0, 255, r.randrange(256)])
        data = bytes(data[: r.choice([None, None, -1, -2, r.randrange(len(data))])])
        assert outcome(dt.open_image, data) == outcome(with_pillow, data)
    with pytest.raises(FileNotFoundError):
        dt.open_image(tmp_path / "absent.jpg")


def test_pillows_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PIL.Image.DecompressionBombError):
        dt.open_image(FILES[0])


def test_only_what_is_used_is_decoded_and_crops_share_it(monkeypatch):
    areas, decode = [], crop.decode

    def counting(data, header, table, box, buffer):
        areas.extend([(box[2] - box[0]) * (box[3] - box[1])] * (len(buffer) > 0))
        return decode(data, header, table, box, buffer)

    monkeypatch.setattr(crop, "decode", counting)
    data = encode(photo(0, 300, 400))
    for _ in range(2):
        areas.clear()
        np.asarray(dt.open_image(data).transpose(0).crop((10, 10, 60, 50)))
    assert areas == [2000]
    for _ in range(2):
        areas.clear()
        picture = dt.open_image(data)
        assert len({picture.crop((n, n, 200 + n, 200 + n)).resize((9, 9)).tobytes() for n in range(10)}) == 10
    assert areas == [300 * 400]
