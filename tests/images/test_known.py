"""What holds for every batched transform, and which transforms have no batched form."""

import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from dali_torch.batch.op import run
from dali_torch.images.ops.sample_type import SampleType
from tests.images.cases import CASES, distance, draws_for, name_of, op_of, per_sample, pictures

every_case = pytest.mark.parametrize(("transform", "sample_type"), CASES, ids=name_of)
# The two versions build the same ops.
every_op = pytest.mark.parametrize(
    ("transform", "sample_type"), [case for case in CASES if isinstance(case[0], v2.Transform)], ids=name_of
)


@every_op
def test_a_sample_does_not_depend_on_its_batch(transform, sample_type):
    op, images, draws = op_of(transform, sample_type), pictures(sample_type, 24, height=19, width=37), draws_for(24)
    whole = run(op, images.clone(), draws)
    for rows in (*np.arange(0, 24, 4)[:, None], np.array([20, 3, 11]), np.arange(23, 6, -1)):
        assert torch.equal(run(op, images[rows], draws[rows]), whole[rows])


@every_op
def test_strides_autocast_and_pickling_change_nothing(transform, sample_type):
    op, images, draws = op_of(transform, sample_type), pictures(sample_type, 24), draws_for(24)
    expected = run(op, images.clone(), draws)
    assert torch.equal(run(op, images.contiguous(memory_format=torch.channels_last), draws), expected)
    assert torch.equal(run(op, images.repeat_interleave(2, dim=3)[..., ::2], draws), expected)
    assert torch.equal(run(pickle.loads(pickle.dumps(op)), images.clone(), draws), expected)
    with torch.autocast("cpu"):
        assert torch.equal(run(op, images.clone(), draws), expected)


@every_op
def test_runs_without_reading_the_device(transform, sample_type):
    images = pictures(sample_type, 48).to("meta")
    result = run(op_of(transform, sample_type), images, draws_for(48))
    assert result.is_meta and result.dtype == images.dtype
    assert result.shape == (48, getattr(transform, "num_output_channels", 3), 21, 30)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "transform", [transform for transform, sample_type in CASES if sample_type is SampleType.FLOAT], ids=name_of
)
def test_half_precision_follows_float32(transform, dtype):
    op, images, draws = op_of(transform, SampleType.FLOAT), pictures(SampleType.FLOAT, 24).to(dtype), draws_for(24)
    expected = run(op, images.float(), draws)
    with torch.autocast("cpu"):
        result = run(op, images, draws)
    assert result.dtype == dtype
    assert (result - expected).abs().mean() < 0.005


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@every_op
def test_temporary_memory_is_a_few_float_batches(transform, sample_type):
    op, images = op_of(transform, sample_type), pictures(sample_type, 16, height=64, width=64)
    with PeakMemory() as memory:
        run(op, images, draws_for(16))
    assert 0 < memory.peak <= 6 * 4 * images.numel()


def summaries(images):
    """For each result: its channels' means, the spread, the roughness, and where its brightness lies."""
    values = images.float() * (255 if images.is_floating_point() else 1)
    halves = [half.mean((1, 2, 3)) for dim in (2, 3) for half in values.chunk(2, dim)]
    roughness = [values.diff(dim=dim).abs().mean((1, 2, 3)) for dim in (2, 3)]
    return torch.stack([*values.mean((2, 3)).T, values.std((1, 2, 3)), *halves, *roughness]).numpy()


@every_case
def test_results_are_distributed_as_torchvisions(transform, sample_type):
    torch.manual_seed(0)
    random.seed(0)
    image = pictures(sample_type, 1, height=16, width=22)
    theirs = torch.stack([per_sample(transform, image[0], sample_type) for _ in range(200)])
    ours = run(op_of(transform, sample_type), image.repeat(800, 1, 1, 1), draws_for(800))
    assert ours.shape[1:] == theirs.shape[1:]
    for a, b in zip(summaries(ours), summaries(theirs), strict=True):
        assert distance(a, b, slack=0.1) < 0.17


@every_case
def test_grey_pictures_are_batched_unless_torchvision_refuses(transform, sample_type):
    op, images = op_of(transform, sample_type, channels=1), pictures(sample_type, 48, channels=1)
    torch.manual_seed(0)
    random.seed(0)
    try:
        shapes = {per_sample(transform, image, sample_type).shape for image in images}
    except (ValueError, RuntimeError):
        shapes = set()
    if len(shapes) == 1:
        assert {run(op, images, draws_for(48)).shape[1:]} == shapes
    else:
        assert op is None


class Subclass(v2.RandomInvert):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        Subclass(),
        abs,
        v2.ElasticTransform(),
        v1.RandomRotation(10, expand=True),
        v2.RandomRotation(10, InterpolationMode.LANCZOS),
        v2.RandomAffine(10, fill={"others": 3}),
        v1.RandomAffine(10, fill=300),
        v2.RandomApply([v2.RandomInvert(), Subclass()]),
        v2.RandomApply([v2.Grayscale()]),
        v1.RandomApply([v1.CenterCrop(8)]),
        v1.RandomChoice([v1.RandomInvert(), v1.Compose([v1.Resize((8, 8))])]),
    ],
    ids=name_of,
)
def test_unsupported_transforms_are_left_alone(transform):
    assert op_of(transform, SampleType.PIL) is None


@pytest.mark.parametrize(
    ("transform", "sample_type"),
    [
        (v1.RandomErasing(1), SampleType.PIL),
        (v2.RandomErasing(1, value=(1, 2)), SampleType.FLOAT),
        (v1.RandomEqualize(1), SampleType.FLOAT),
        (v1.RandomPosterize(4, 1), SampleType.FLOAT),
        (v2.RandomPosterize(9, 1), SampleType.UINT8),
        (v2.RandomSolarize(128, 1), SampleType.FLOAT),
        (v2.RandomAdjustSharpness(-1, 1), SampleType.UINT8),
        (v2.Grayscale(2), SampleType.PIL),
        (v1.RandomRotation((20, 10)), SampleType.PIL),
        (v1.RandomRotation(10, "bilinear"), SampleType.PIL),
        (v1.RandomAffine(10, fill=(1, 2)), SampleType.UINT8),
        (v1.RandAugment(50), SampleType.FLOAT),
        (v2.RandAugment(50, magnitude=31), SampleType.PIL),
        (v1.RandomChoice([v1.RandomInvert()], p=[1, 2]), SampleType.PIL),
        (v1.RandomChoice([]), SampleType.PIL),
    ],
    ids=name_of,
)
def test_torchvision_keeps_its_own_errors(transform, sample_type):
    torch.manual_seed(0)
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError, AttributeError)):
        per_sample(transform, pictures(sample_type, 1)[0], sample_type)
    assert op_of(transform, sample_type) is None


@pytest.mark.parametrize(
    "transform",
    [v1.ColorJitter(), v1.RandomApply([]), v2.RandAugment(0), v2.RandomInvert(0), v2.RandomErasing(1, (1, 1), (1, 1))],
    ids=name_of,
)
def test_transforms_with_nothing_to_do(transform):
    images = pictures(SampleType.UINT8, 4)
    assert torch.equal(run(op_of(transform, SampleType.UINT8), images.clone(), draws_for(4)), images)
