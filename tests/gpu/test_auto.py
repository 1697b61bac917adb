"""decode="auto" uses the device where that works, and the host where it does not, for the same batches."""

import sys

import pytest
import torch
from torchvision import transforms as T

import dali_torch as dt
from dali_torch.images import gpu
from dali_torch.images.gpu import decoder as on_device
from dali_torch.images.gpu import packing
from tests.gpu.photos import encode, photo
from tests.gpu.test_decode import CROP, epoch, files_for, photo_records

pytestmark = pytest.mark.gpu


@pytest.fixture
def tiles(monkeypatch):
    """For each picture that the device has had, whether it decoded it."""
    seen, decode = [], on_device.DeviceDecoder.__call__

    def noting(self, column, device):
        seen.extend((column.sizes[:, packing.TILES] > 0).tolist())
        return decode(self, column, device)

    monkeypatch.setattr(on_device.DeviceDecoder, "__call__", noting)
    return seen


def assert_same_as_host(dataset, device, **options):
    torch.testing.assert_close(
        epoch(dataset, device=device, **options), epoch(dataset, decode="host"), rtol=0, atol=1e-5
    )


def half(picture):
    return picture.crop((0, 0, picture.width // 2 + 1, picture.height)).resize((12, 9)).transpose(0)


@pytest.mark.parametrize(
    ("steps", "on_device"),
    [
        (CROP.transforms, True),
        ([half, T.RandomInvert(), T.ToTensor()], True),
        ([T.Resize((20, 20)), T.Pad(3, fill=(1, 99, 200)), lambda x: x.crop((1, 1, 20, 24))], True),
        ([half, lambda x: x.rotate(30), T.PILToTensor()], False),
    ],
)
def test_the_device_decodes_by_default_whatever_is_still_a_window(decoding, tmp_path, tiles, steps, on_device):
    dataset = photo_records(tmp_path, files_for(decoding), T.Compose(steps))
    assert_same_as_host(dataset, decoding)
    assert len(tiles) == len(dataset) and any(tiles) == on_device
    assert f"Baseline JPEGs are decoded on {decoding}" in repr(dt.DataLoader(dataset, device=decoding))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_mix_of_different_transforms(decoding, tmp_path, tiles, workers):
    files, copies = files_for(decoding), 1 + 16 * (decoding.type == "cuda")
    other = T.Compose([T.Resize(30), T.CenterCrop(24), T.RandomInvert(), T.ToTensor()])
    first = photo_records(tmp_path / "a", files[::2] * copies, T.Compose([*CROP.transforms[:2], T.ToTensor()]))
    mix = first + photo_records(tmp_path / "b", files[1::2] * copies, other)
    assert_same_as_host(mix, decoding, batch_size=70, num_workers=workers)
    assert len(tiles) == len(mix) and any(tiles)


def test_sizes_that_differ_between_tasks_are_an_error(decoding, tmp_path):
    files = [encode(photo(0, *size), "PNG") for size in [(4, 6)] * 64 + [(6, 4)] * 64]
    with pytest.raises(dt.DataError, match=r"record 64: .*unequal size"):
        list(dt.DataLoader(photo_records(tmp_path, files, lambda x: x), 128, num_workers=2, device=decoding))


def without_triton(monkeypatch):
    monkeypatch.delattr(gpu, "kernels", raising=False)
    monkeypatch.setitem(sys.modules, "dali_torch.images.gpu.kernels", None)
    return "needs Triton"


def with_wrong_pixels(monkeypatch):
    monkeypatch.setattr(on_device.DeviceDecoder, "_decode", lambda self, group, space, out: out.fill_(7))
    return "pixels differ"


def with_memory_for_one_batch(monkeypatch):
    calls, decode = [], on_device.DeviceDecoder._decode

    def failing(*given):
        if calls:
            raise torch.OutOfMemoryError
        calls.append(decode(*given))

    monkeypatch.setattr(on_device.DeviceDecoder, "_decode", failing)
    return "too little free memory"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", [without_triton, with_wrong_pixels, with_memory_for_one_batch])
def test_the_host_takes_over_and_no_sample_is_lost(decoding, tmp_path, monkeypatch, fault, workers):
    dataset = photo_records(tmp_path, [encode(photo(number, 8, 9), quality=5) for number in range(70)], CROP)
    size, reason = 2 if fault is with_memory_for_one_batch else 35, fault(monkeypatch)
    monkeypatch.setattr("dali_torch.images.pipeline.Pipeline.grain", size)
    with dt.DataLoader(dataset, size, True, num_workers=workers, seed=3, device=decoding) as loader:
        with pytest.warns(UserWarning, match=reason) as warned:
            ours = [torch.cat(column).cpu() for column in zip(*loader, strict=True)]
            assert sum(len(numbers) for _, numbers in loader) == 70
        assert len([each for each in warned if reason in str(each.message)]) == 1 and reason in repr(loader)
    torch.testing.assert_close(ours, epoch(dataset, decode="host"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("steps", "options", "remark"),
    [
        (CROP.transforms, {"decode": "host"}, "That is decode='host'"),
        (CROP.transforms, {"collate_fn": list}, "A collate_fn needs the samples"),
        ([T.Resize(9)], {}, "sizes may differ"),
        ([T.ToTensor(), abs], {}, "comes after the conversion to a tensor"),
    ],
)
def test_the_repr_says_why_the_host_decodes(decoding, tmp_path, steps, options, remark):
    dataset = photo_records(tmp_path, files_for(decoding), T.Compose(steps))
    assert remark in repr(dt.DataLoader(dataset, device=decoding, **options))
