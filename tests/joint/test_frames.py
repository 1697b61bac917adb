"""Lists of frames, and the modes that keep a file's own values."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dali_torch as dt
from tests.formats.pictures import encode, picture
from tests.records import example, write_records

CROP = v2.Compose([v2.RandomResizedCrop(12), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4), v2.PILToTensor()])


def own_crop(image):
    return v1.functional.pil_to_tensor(v1.RandomCrop(12)(image))


def pixels(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def dataset(tmp_path, rows, **image):
    rows = [np.array([], "S") if row == [] else row for row in rows]
    path = write_records(tmp_path / "a.tfrecord", [example(frames=row, n=n) for n, row in enumerate(rows)])
    return dt.TFRecordDataset(path, features=(dt.Image("frames", **image), dt.Int64("n")))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [CROP, own_crop], ids=["known", "unknown"])
def test_the_frames_of_a_sample_share_one_draw(tmp_path, transform, workers):
    data = dataset(tmp_path, [[encode(picture(40, 50))] * 3] * 70, transform=transform, shape=(3,))
    ((frames, _),) = dt.DataLoader(data, 70, num_workers=workers, memory_format=torch.channels_last)
    assert frames.shape == (70, 3, 3, 12, 12) and torch.equal(frames, frames[:, :1].expand_as(frames))
    assert len(frames[:, 0].flatten(1).unique(dim=0)) > 60
    first, second = data[0][0], data[0][0]
    assert torch.equal(first[0], first[2]) and not torch.equal(first, second)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lists_of_any_length_are_ragged(tmp_path, mode):
    images = [[picture(9, 11, 3 * row + n, mode=mode) for n in range(row % 3)] for row in range(7)]
    data = dataset(tmp_path, [[encode(each, "PNG") for each in row] for row in images], shape=(None,), mode=mode)
    expected = torch.stack([pixels(each) for row in images for each in row])
    ((frames, _),) = dt.DataLoader(dt.Mix([data]), 7, num_workers=0)
    assert frames.lengths.tolist() == [0, 1, 2, 0, 1, 2, 0] and torch.equal(frames.values, expected)
    assert [len(frames.values) for frames, _ in dt.DataLoader(data, 1, num_workers=0)] == [0, 1, 2, 0, 1, 2, 0]
    (samples,) = torch.utils.data.DataLoader(data, 7, collate_fn=list)
    assert torch.equal(torch.cat([frames for frames, _ in samples if len(frames)]), expected)
    assert torch.equal(data[2][0], expected[1:3])


def test_a_bad_frame_names_its_record(tmp_path):
    good = encode(picture(8, 8))
    data = dataset(tmp_path, [[good, good], [good, good], [good, bytes(192)]], shape=(2,))
    with pytest.raises(dt.DataError, match=r"record 2: .*dt\.Raw"):
        list(dt.DataLoader(data, 3, num_workers=0))
    with pytest.raises(ValueError, match="counts files"):
        dt.Image("frames", shape=(8, 8, 3))


@pytest.mark.parametrize("mode", ["P", "L", "LA", "RGB", "RGBA", "I;16"])
def test_mode_none_keeps_channels_and_depth(tmp_path, mode):
    depth = PIL.Image.fromarray(np.arange(99, dtype=np.uint16).reshape(9, 11) * 600)
    image = depth if mode == "I;16" else picture(9, 11, mode=mode)
    ((batch, _),) = dt.DataLoader(dataset(tmp_path, [encode(image, "PNG")] * 2, mode=None), 2, num_workers=0)
    assert batch.dtype == pixels(image).dtype and np.array_equal(batch[1], pixels(image))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_a_mode_that_would_clip_is_an_error(tmp_path, mode):
    depth = encode(PIL.Image.fromarray(np.full((4, 4), 1000, np.uint16)), "PNG")
    with pytest.raises(dt.DataError, match=r"record 0: .*up to 1000.*mode=None"):
        list(dt.DataLoader(dataset(tmp_path, [depth], mode=mode), num_workers=0))
