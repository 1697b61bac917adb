"""Samples with masks and boxes, and lists of frames, are the same wherever the picture is decoded and finished."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

import dali_torch as dt
from tests.gpu.photos import encode, photo
from tests.joint.scenes import FEATURES, Scene
from tests.records import example, write_records

pytestmark = pytest.mark.gpu

COLOURS = [
    v2.RandomApply([v2.RandomInvert(1)]),
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.RandomErasing(),
]
CROP = [v2.RandomResizedCrop(12), v2.RandomCrop(12, 2, fill={tv_tensors.Mask: 255, "others": 70})]
SMALL = [encode(photo(number, 16, 24), quality=20) for number in range(4)]


def assert_as_on_the_host(data, device, decodes):
    options = {"num_workers": 0, "seed": 3, "memory_format": torch.channels_last}
    loader = dt.DataLoader(data, 2, device=device, decode="device", **options)
    assert ("JPEGs are decoded on" in repr(loader)) == decodes
    expected = list(dt.DataLoader(data, 2, decode="host", **options))
    for ours, theirs in zip(tree_leaves(list(loader)), tree_leaves(expected), strict=True):
        assert ours.device.type == device.type
        torch.testing.assert_close(ours.cpu(), theirs)


@pytest.mark.filterwarnings("ignore:RandomErasing")
@pytest.mark.parametrize("first", [[], [v2.RandomZoomOut()]], ids=["one window", "two windows"])
def test_masks_and_boxes_follow_a_picture_that_the_device_makes(tmp_path, decoding, first):
    records = [Scene.random(number, (16, 24)).record(image=data) for number, data in enumerate(SMALL)]
    steps = v2.Compose([*first, *CROP, *COLOURS, v2.SanitizeBoundingBoxes()])
    data = dt.TFRecordDataset(write_records(tmp_path / "a", records), features=FEATURES, transforms=steps)
    assert_as_on_the_host(data, decoding, decodes=not first)


def test_frames_are_decoded_on_the_device(tmp_path, decoding):
    path = write_records(tmp_path / "a", [example(frames=SMALL[start : start + 2]) for start in range(3)])
    frames = dt.Image("frames", v2.Compose([CROP[0], *COLOURS]), shape=(2,))
    assert_as_on_the_host(dt.TFRecordDataset(path, features=(frames,)), decoding, decodes=True)
