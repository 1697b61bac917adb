"""Every batched operation on the device against the same on the CPU, with the same draws and no host sync."""

import pytest
import torch
from torchvision.transforms import InterpolationMode, v2

from dali_torch.batch.op import run
from dali_torch.images.ops.sample_type import SampleType
from tests.gpu.probes import no_host_sync
from tests.images.cases import CASES, draws_for, name_of, op_of, pictures

pytestmark = pytest.mark.gpu

COUNT = 48
FRAMES = [
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.CenterCrop((25, 12)),
    v2.Pad(3, padding_mode="reflect"),
    v2.RandomCrop(20, padding=4, fill=1),
    v2.Resize(9),
    v2.Resize((40, 33), InterpolationMode.BICUBIC),
    v2.RandomResizedCrop(16),
]
RESCALES = [
    (v2.ToDtype(torch.float32, scale=True), SampleType.UINT8),
    (v2.ToDtype(torch.float16, scale=True), SampleType.UINT8),
    (v2.ToDtype(torch.bfloat16, scale=True), SampleType.UINT8),
    (v2.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.25)), SampleType.FLOAT),
]


def both(op, sample_type, device):
    """(result on the device, result on the CPU), for each memory format."""
    for layout in (torch.contiguous_format, torch.channels_last):
        images = pictures(sample_type, COUNT).contiguous(memory_format=layout)
        there = images.to(device, copy=True)
        with no_host_sync(device):
            there = run(op, there, draws_for(COUNT))
        assert there.device == device
        yield there.cpu(), run(op, images, draws_for(COUNT))


@pytest.mark.parametrize(("transform", "sample_type"), CASES, ids=name_of)
def test_augmentations(device, transform, sample_type):
    assert_close_on_both(device, transform, sample_type)


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "3a", "augmix-m5"])
def test_timm(device, policy):
    data = pytest.importorskip("timm.data")
    steps = data.create_transform(24, True, auto_augment=policy, re_prob=0.5, re_mode="rand", re_count=2).transforms
    assert_close_on_both(device, steps[2], SampleType.PIL)
    assert_close_on_both(device, steps[-1], SampleType.FLOAT)


def assert_close_on_both(device, transform, sample_type):
    for ours, expected in both(op_of(transform, sample_type, 3), sample_type, device):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        close = (ours.float() - expected.float()).abs() <= (2 / 255 if sample_type is SampleType.FLOAT else 2)
        # A rounding that goes the other way can pick another pixel, or cross a threshold.
        assert close.float().mean() > 0.995 and close.float().mean((1, 2, 3)).min() > 0.9


@pytest.mark.parametrize("sample_type", SampleType, ids=name_of)
@pytest.mark.parametrize("transform", FRAMES, ids=name_of)
def test_frames(device, transform, sample_type):
    for ours, expected in both(op_of(transform, sample_type), sample_type, device):
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(("transform", "sample_type"), RESCALES, ids=name_of)
def test_rescales(device, transform, sample_type):
    for ours, expected in both(op_of(transform, sample_type), sample_type, device):
        torch.testing.assert_close(ours, expected)
