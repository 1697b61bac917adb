"""decode="device", with the CPU as the device, where it has to give the very pixels of decode="host"."""

import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as T

import dali_torch as dt
from benchmarks.pictures import pictures as public_pictures
from dali_torch.transforms import on_device
from dali_torch.transforms.decode import Encoded
from dali_torch.transforms.plan import plan
from tests.gpu.photos import encode, odd_files, photo, sound_files
from tests.records import example, write_records
from tests.transforms.cases import draws_for

CROP = T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.PILToTensor()])
NEAREST = T.InterpolationMode.NEAREST
FRAMES = {
    "train": CROP.transforms[:2],
    "validation": [T.Resize(30, T.InterpolationMode.BICUBIC), T.CenterCrop((16, 22))],
    "rows first": [T.RandomResizedCrop((12, 60), interpolation=T.InterpolationMode.BICUBIC)],
    "nearest": [T.Resize((40, 40), NEAREST), T.RandomCrop(9)],
    "nearest crop": [T.RandomResizedCrop(20, interpolation=NEAREST)],
    "no resize": [T.RandomCrop(40, padding=30, fill=90), T.RandomVerticalFlip()],
    "mirrored": [T.Resize((20, 30)), T.Pad(7, padding_mode="reflect")],
    "larger than the picture": [T.CenterCrop(150)],
}


@pytest.fixture(autouse=True)
def fresh_decoder():
    forget = on_device.decoder.cache_clear
    forget()
    yield
    forget()


def photo_records(folder, files, transform, mode="RGB", **options):
    """Batches of it are (pictures, their numbers in `files`)."""
    payloads = (example(image=file, number=number) for number, file in enumerate(files))
    features = dt.Image("image", transform, mode), dt.Int64("number")
    return dt.TFRecordDataset(write_records(folder / "photos.tfrecord", payloads), features=features, **options)


def epoch(dataset, decode, batch_size=7, num_workers=0, **options):
    with dt.DataLoader(dataset, batch_size, True, num_workers=num_workers, seed=3, decode=decode, **options) as loader:
        return [torch.cat(column) for column in zip(*loader, strict=True)]


def assert_same_as_host(dataset, **options):
    torch.testing.assert_close(epoch(dataset, "device", **options), epoch(dataset, "host"), rtol=0, atol=0)


def column_of(files):
    pictures = Encoded([np.frombuffer(bytearray(file), np.uint8) for file in files], "RGB")
    return on_device.for_device(pictures, plan(CROP, 3, None, on_host=False), draws_for(len(files)))


def routes(files):
    return ["device" if isinstance(each, bytes) else "host" for each in column_of(files).column.pictures]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("frame", FRAMES)
def test_every_kind_of_file_gives_the_hosts_pixels(tmp_path, frame, mode):
    transform = T.Compose([*FRAMES[frame], T.PILToTensor()])
    assert_same_as_host(photo_records(tmp_path, sound_files() + odd_files(), transform, mode))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("library", on_device.LIBRARIES)
def test_either_library_will_do_and_neither_rotates(tmp_path, monkeypatch, library):
    pytest.importorskip(library)
    monkeypatch.setattr(on_device, "LIBRARIES", {library: on_device.LIBRARIES[library]})
    whole = T.Compose([T.Resize((20, 30)), T.PILToTensor()])
    assert_same_as_host(photo_records(tmp_path, sound_files(), whole))


def test_real_photographs(tmp_path, public_data):
    assert_same_as_host(photo_records(tmp_path, list(public_pictures("imagenet", 60)), CROP), batch_size=32)


def test_workers_small_groups_and_later_operations_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(on_device, "GROUP_PIXELS", 9000)
    transform = T.Compose([*CROP.transforms, T.RandomErasing(), T.RandomInvert()])
    dataset = photo_records(tmp_path, (sound_files() + odd_files()) * 3, transform)
    assert_same_as_host(dataset, batch_size=20, num_workers=2, memory_format=torch.channels_last)


def test_only_plain_sound_jpegs_go_to_the_device():
    assert set(routes(sound_files())) == {"device"} and set(routes(odd_files())) == {"host"}


def test_the_route_does_not_depend_on_the_cache(monkeypatch):
    monkeypatch.setattr(on_device, "seek_table", lambda *_: None)
    assert set(routes(sound_files())) == {"device"}


def test_a_huge_crop_is_resized_on_the_host(monkeypatch):
    monkeypatch.setattr(on_device, "LARGEST_CUT", 40 * 40)
    files = [encode(photo(0, 40, 40)), encode(photo(1, 400, 400))]
    assert routes(files) == ["device", "host"] and column_of(files).column.pictures[1].shape == (3, 24, 24)


def test_programs_of_different_tasks_are_equal():
    assert pickle.loads(pickle.dumps(column_of(sound_files()).program)) == column_of(odd_files()).program


def test_a_file_that_the_device_refuses_is_decoded_on_the_host_in_its_place(tmp_path, monkeypatch):
    refused, real = [], on_device.decoder(torch.device("cpu"), "RGB")

    def no_grey(encoded):
        if any(PIL.Image.open(io.BytesIO(each.numpy())).mode == "L" for each in encoded):
            refused.append(len(encoded))
            raise RuntimeError("nvjpegDecode failed")
        return real(encoded)

    monkeypatch.setattr(on_device, "decoder", lambda *_: no_grey)
    assert_same_as_host(photo_records(tmp_path, sound_files(), CROP))
    assert refused.count(1) == 1


def test_without_a_decoder_the_error_says_what_to_do(tmp_path, monkeypatch):
    def missing(device, mode):
        raise ImportError("not installed")

    monkeypatch.setattr(on_device, "LIBRARIES", {"torchcodec": missing})
    with pytest.raises(RuntimeError, match=r"torchcodec: not installed.*decode='host'"):
        epoch(photo_records(tmp_path, sound_files(), CROP), "device")


DAMAGE = {
    "truncated": lambda jpeg: jpeg[: len(jpeg) // 2],
    "no quantisation table": lambda jpeg: jpeg.replace(b"\xff\xdb", b"\xff\xfe"),
    "not a picture": lambda jpeg: b"<html>",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_picture_is_named_or_replaced(tmp_path, damage):
    files = sound_files()
    files[2] = DAMAGE[damage](files[2])
    with pytest.raises(dt.DataError, match=r"photos\.tfrecord, record 2: "):
        epoch(photo_records(tmp_path, files, CROP), "device")
    with pytest.warns(UserWarning, match="record 2"):
        assert_same_as_host(photo_records(tmp_path, files, CROP, on_error="replace"))


def test_nothing_reads_back_from_the_device(tmp_path):
    dataset = photo_records(tmp_path, sound_files() + odd_files(), CROP)
    images, _ = epoch(dataset, "device", device="meta")
    assert images.is_meta and images.shape == (len(dataset), 3, 24, 24)
