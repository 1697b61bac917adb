"""decode="device" has to give the very pixels of decode="host", which are Pillow's."""

import io
import os
import random
import sys
from itertools import product

import numpy as np
import PIL.Image
import pytest
import simplejpeg
import torch
from torchvision import transforms as T

import dali_torch as dt
from benchmarks.pictures import pictures as public_pictures
from dali_torch.batch.memory import private
from dali_torch.images import gpu
from dali_torch.images.decode import Encoded
from dali_torch.images.gpu import decoder as on_device
from dali_torch.images.gpu import packing
from dali_torch.images.window import Filter, Window
from tests.formats.pictures import any_box, array, picture
from tests.gpu.photos import encode, odd_files, photo, sound_files
from tests.records import example, write_records

pytestmark = pytest.mark.gpu

CROP = T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.PILToTensor()])
NEAREST = T.InterpolationMode.NEAREST
FRAMES = {
    "train": CROP.transforms[:2],
    "validation": [T.Resize(30, T.InterpolationMode.BICUBIC), T.CenterCrop((16, 22))],
    "rows first": [T.RandomResizedCrop((6, 60), interpolation=T.InterpolationMode.BICUBIC)],
    "nearest": [T.Resize((40, 40), NEAREST), T.RandomCrop(9)],
    "no resize": [T.RandomCrop(40, padding=30, fill=90), T.RandomVerticalFlip()],
    "mirrored": [T.Resize((20, 30)), T.Pad(7, padding_mode="reflect")],
    "larger than the picture": [T.CenterCrop(50)],
}


def files_for(device):
    """The interpreter takes about 10 ms for each symbol of a picture's longest tile."""
    if device.type == "cuda":
        return sound_files() + odd_files()
    return [encode(photo(kind, 41, 37 + kind), quality=8, subsampling=kind) for kind in (0, 2)] + odd_files()[:2]


def photo_records(folder, files, transform, mode="RGB", **options):
    """Batches of it are (pictures, their numbers in `files`)."""
    payloads = (example(image=file, number=number) for number, file in enumerate(files))
    features = dt.Image("image", transform, mode), dt.Int64("number")
    return dt.TFRecordDataset(write_records(folder / "photos.tfrecord", payloads), features=features, **options)


def epoch(dataset, batch_size=3, num_workers=0, **options):
    options |= {"seed": 3, "persistent_workers": False}  # The interpreter must not run on into the next epoch.
    with dt.DataLoader(dataset, batch_size, True, num_workers=num_workers, **options) as loader:
        return [torch.cat(column).cpu() for column in zip(*loader, strict=True)]


def assert_same_as_host(dataset, device, **options):
    ours = epoch(dataset, decode="device", device=device, **options)
    torch.testing.assert_close(ours, epoch(dataset, decode="host"), rtol=0, atol=0)


def pack_crops(files, box=None):
    pictures = Encoded(list(map(array, files)), "RGB")
    window = Window.whole(pictures.sizes)
    window.crop(*((0, 1) if box is None else (box[:2], box[2:] - box[:2])))
    return packing.pack_crops(pictures, window, 0, private)


def routes(files):
    return ["device" if tiles else "host" for tiles in pack_crops(files).sizes[:, packing.TILES]]


def assert_decodes_as_pillow(file, box, device):
    column, (top, left, bottom, right) = pack_crops([file], box), box.tolist()
    ours = on_device.DeviceDecoder((3, bottom - top, right - left), 0, False)(column, device)[0].permute(1, 2, 0)
    assert column.sizes[0, packing.TILES]
    assert np.array_equal(ours.cpu(), np.array(PIL.Image.open(io.BytesIO(file)).convert("RGB"))[top:bottom, left:right])


@pytest.mark.parametrize(("sampling", "restart"), list(product(["Gray", "444", "422", "420", "440"], [0, 3])))
def test_any_box_of_any_jpeg_is_pillows(decoding, monkeypatch, sampling, restart):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 1 << 20)  # Optimising needs room for the whole file.
    rng, quick = random.Random(f"{sampling}{restart}"), decoding.type == "cpu"
    for number in range(2 if quick else 40):
        height, width = rng.randint(1, 40 if quick else 300), rng.randint(5, 70 if quick else 300)
        image, quality = picture(height, width, number), 4 if quick else rng.choice([1, 30, 75, 95, 100])
        if sampling == "440":  # Pillow cannot write it.
            file = simplejpeg.encode_jpeg(np.array(image), quality, colorsubsampling=sampling)
        else:
            options = {"restart_marker_blocks": restart, "optimize": number % 3 == 1}
            subsampling = {"422": 1, "420": 2}.get(sampling, 0)
            image = image.convert("L") if sampling == "Gray" else image
            file = encode(image, quality=quality, subsampling=subsampling, **options)
        box = any_box(rng, height, width) if number % 2 else np.array([0, 0, height, width])
        assert_decodes_as_pillow(file, box, decoding)


def test_long_codes_full_blocks_and_wide_quantisation_steps(decoding):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 2, (8, 8, 3), np.uint8) * 255)
    coarse = encode(picture(16, 16), quality=-1, qtables=[[300] * 64] * 2)
    for file in (encode(noise, quality=100, subsampling=0), coarse):
        assert_decodes_as_pillow(file, np.array([0, 0, 8, 8]), decoding)


@pytest.mark.parametrize(("frame", "mode"), [*product(FRAMES, ["RGB"]), ("train", "L"), ("no resize", "L")])
def test_every_kind_of_file_gives_the_hosts_pixels(decoding, tmp_path, frame, mode):
    transform = T.Compose([*FRAMES[frame], T.PILToTensor()])
    files = files_for(decoding) + [encode(photo(0, 20, 20).convert("L"), quality=8)] * (mode == "L")
    assert_same_as_host(photo_records(tmp_path, files, transform, mode), decoding)


def test_real_photographs(decoding, tmp_path):
    if not os.environ.get("DALI_TORCH_TEST_DATA"):
        pytest.skip("DALI_TORCH_TEST_DATA is not set")
    count, size = (1000, 224) if decoding.type == "cuda" else (1, 64)
    transform = T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), T.PILToTensor()])
    dataset = photo_records(tmp_path, list(public_pictures("imagenet", count)), transform)
    assert_same_as_host(dataset, decoding, batch_size=500, num_workers=2)


def test_a_twelve_megapixel_picture(cuda):
    file = encode(photo(0, 300, 400).resize((4000, 3000)), subsampling=2)
    assert_decodes_as_pillow(file, np.array([0, 0, 3000, 4000]), cuda)


def test_workers_small_groups_and_later_operations_change_nothing(decoding, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WORKSPACE_WORDS", 9000 if decoding.type == "cpu" else 40_000)
    files = files_for(decoding) * (1 if decoding.type == "cpu" else 20)
    dataset = photo_records(tmp_path, files, T.Compose([*CROP.transforms, T.RandomErasing(), T.RandomInvert()]))
    assert_same_as_host(dataset, decoding, batch_size=100, num_workers=2, memory_format=torch.channels_last)


def test_the_rows_of_several_tasks_are_joined(decoding, tmp_path):
    files = [encode(photo(number, 3, 3), "PNG") for number in range(66)]
    dataset = photo_records(tmp_path, files, T.Compose([T.CenterCrop(2), T.PILToTensor()]))
    assert_same_as_host(dataset, decoding, batch_size=66, num_workers=2)


def test_a_mix_is_decoded_on_the_device(decoding, tmp_path, monkeypatch):
    files, decoded, decode = files_for(decoding)[:2], [], on_device.DeviceDecoder.__call__
    mix = photo_records(tmp_path / "a", files[:1], CROP) + photo_records(tmp_path / "b", files[1:], CROP)
    monkeypatch.setattr(on_device.DeviceDecoder, "__call__", lambda *given: decoded.append(1) or decode(*given))
    assert_same_as_host(mix, decoding, batch_size=2, num_workers=0)
    assert decoded


def test_only_plain_sound_jpegs_go_to_the_device():
    thin = encode(photo(0, 20, 4), subsampling=2)
    quarter = simplejpeg.encode_jpeg(np.array(photo(0, 20, 40)), colorsubsampling="411")
    assert set(routes(sound_files())) == {"device"} and set(routes([*odd_files(), thin, quarter])) == {"host"}


def test_the_route_does_not_depend_on_the_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path / "file" / "cache"))
    assert set(routes(sound_files())) == {"device"}


@pytest.mark.parametrize("limit", ["WORKSPACE_WORDS", "_ROW_WORDS"])
def test_a_crop_that_is_too_large_is_rendered_on_the_host(monkeypatch, limit):
    monkeypatch.setattr(packing, limit, 9000)
    pictures = Encoded([array(encode(photo(0, side, side), quality=100)) for side in (40, 400)], "RGB")
    window = Window.whole(pictures.sizes)
    window.resize(8, Filter.BILINEAR)
    assert (packing.pack_crops(pictures, window, 0, private).sizes[:, packing.TILES] > 0).tolist() == [True, False]


def test_without_triton_the_error_says_what_to_do(decoding, tmp_path, monkeypatch):
    monkeypatch.delattr(gpu, "kernels", raising=False)
    monkeypatch.setitem(sys.modules, "dali_torch.images.gpu.kernels", None)
    with pytest.raises(RuntimeError, match=r"needs Triton.*decode='host'"):
        epoch(photo_records(tmp_path, sound_files(), CROP), decode="device", device=decoding)


@pytest.mark.parametrize("other", ["cpu", "meta"])
def test_for_other_devices_the_host_decodes(tmp_path, monkeypatch, other):
    monkeypatch.delattr(on_device.DeviceDecoder, "__call__")
    loader = dt.DataLoader(photo_records(tmp_path, sound_files(), CROP), 7, decode="device", device=other)
    assert [(images.device.type, images.shape) for images, _ in loader] == [(other, (7, 3, 24, 24))]


DAMAGE = {
    "truncated": lambda jpeg: jpeg[:-30],
    "no quantisation table": lambda jpeg: jpeg.replace(b"\xff\xdb", b"\xff\xfe"),
    "not a picture": lambda jpeg: b"<html>",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_picture_is_named_or_replaced(decoding, tmp_path, damage):
    files = files_for(decoding)
    files[0] = DAMAGE[damage](files[0])
    with pytest.raises(dt.DataError, match=r"photos\.tfrecord, record 0: "):
        epoch(photo_records(tmp_path, files, CROP), decode="device", device=decoding)
    with pytest.warns(UserWarning, match="record 0"):
        assert_same_as_host(photo_records(tmp_path, files, CROP, on_error="replace"), decoding)
