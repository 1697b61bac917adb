"""Pixels against torchvision's for the same parameters."""

from functools import partial

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.autoaugment import _apply_op
from torchvision.transforms.v2 import functional as F

from dali_torch.batch.op import run
from dali_torch.images.ops import filters, pixels
from dali_torch.images.ops.affine import Warp, inverse_maps
from dali_torch.images.ops.policies import OPERATIONS, Step
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.window import Filter
from tests.images.cases import BILINEAR, draws_for, op_of, per_sample, pictures

every_sample_type = pytest.mark.parametrize("sample_type", SampleType, ids=lambda sample_type: sample_type.name)
both_versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])


def errors(ours, images, functions, sample_type):
    """How many levels of 255 each value is from what each picture's own function gives."""
    theirs = torch.stack(
        [per_sample(function, image, sample_type) for function, image in zip(functions, images, strict=True)]
    )
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    return (ours.float() - theirs.float()).abs() * (255 / pixels.white(sample_type))


def rounding(sample_type):
    return 0.02 if sample_type is SampleType.FLOAT else 1


def awkward_pictures(sample_type, channels):
    """Ordinary pictures, then black, white, flat and full-range noise."""
    images = pictures(SampleType.UINT8, 8, channels)
    images[4], images[5], images[6] = 0, 255, 77
    images[7].random_(generator=torch.Generator().manual_seed(0))
    return images / 255 if sample_type is SampleType.FLOAT else images


@every_sample_type
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("adjustment", "functional"),
    [
        (pixels.brightness, F.adjust_brightness),
        (pixels.contrast, F.adjust_contrast),
        (pixels.saturation, F.adjust_saturation),
        (filters.sharpness, F.adjust_sharpness),
    ],
)
def test_blends(adjustment, functional, channels, sample_type):
    images, factors = awkward_pictures(sample_type, channels), torch.tensor([0, 0.37, 1, 1.9, 1.3, 0.6, 0.1, 1.5])
    ours = adjustment(images.clone(), factors.view(-1, 1, 1, 1), sample_type)
    functions = [lambda image, factor=factor: functional(image, factor) for factor in factors.tolist()]
    assert errors(ours, images, functions, sample_type).max() <= (
        0 if sample_type is SampleType.PIL else rounding(sample_type)
    )


@every_sample_type
@pytest.mark.parametrize("shift", [-0.5, -0.13, 0, 0.02, 0.5])
def test_hue(shift, sample_type):
    images = awkward_pictures(sample_type, 3)
    ours = pixels.hue(images.clone(), torch.full((8, 1, 1, 1), float(shift)), sample_type)
    error = errors(ours, images, [partial(F.adjust_hue, hue_factor=shift)] * 8, sample_type)
    if sample_type is SampleType.PIL:
        # A hue exactly between two of PIL's 255 steps may fall on either side.
        assert error.max() <= 7 and (error > 0).float().mean() < 0.005
    else:
        assert error.max() <= rounding(sample_type)


@every_sample_type
def test_colour_jitter_applies_each_samples_order(sample_type):
    functionals = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation]
    op, images = op_of(v2.ColorJitter(0.9, 0.9, 0.9), sample_type), pictures(sample_type, 12)
    steps = op.draw(draws_for(12), images.shape[1:])
    recipes = [[] for _ in images]
    for routes, amounts in steps:
        for choice, span in routes.spans.items():
            for row, amount in zip(routes.rows[span], amounts[span].tolist(), strict=True):
                recipes[row].append(lambda image, choice=choice, amount=amount: functionals[choice](image, amount))
    error = errors(op.apply(images.clone(), steps), images, map(v1.Compose, recipes), sample_type)
    assert error.max() <= 4 * rounding(sample_type) and error.mean() < 0.05


@both_versions
@every_sample_type
@pytest.mark.parametrize("channels", [1, 3])
def test_transforms_with_fixed_parameters(channels, sample_type, T):
    white = pixels.white(sample_type)
    exact = [T.RandomInvert(1), *(T.RandomSolarize(share * white, 1) for share in (0, 0.3, 77 / 255, 1))]
    if T is v2 or sample_type is not SampleType.FLOAT:
        exact += [T.RandomEqualize(1), *(T.RandomPosterize(bits, 1) for bits in (1, 5, 8))]
    rounded = [T.Grayscale(1), T.Grayscale(3), T.RandomGrayscale(1), T.RandomAutocontrast(1)]
    rounded += [T.RandomAdjustSharpness(3, 1), T.GaussianBlur(23, 2.0), T.GaussianBlur((1, 7), 0.1)]
    images = awkward_pictures(sample_type, channels)
    for transform in exact + rounded:
        ours = run(op_of(transform, sample_type, channels), images.clone(), draws_for(8))
        assert errors(ours, images, [transform] * 8, sample_type).max() <= (
            0 if transform in exact else rounding(sample_type)
        )


@every_sample_type
def test_blur_has_a_sigma_for_each_sample(sample_type):
    images, sigmas = awkward_pictures(sample_type, 3), np.array([0.1, 0.5, 0.9, 1.4, 2, 3, 5, 1.1])
    ours = op_of(v2.GaussianBlur((11, 5)), sample_type).apply(images.clone(), sigmas)
    functions = [partial(F.gaussian_blur, kernel_size=[11, 5], sigma=sigma) for sigma in sigmas.tolist()]
    error = errors(ours, images, functions, sample_type)
    assert error.max() <= rounding(sample_type) and error.mean() < 0.03


def test_filters_on_tiny_pictures():
    images = pictures(SampleType.UINT8, 2, height=2, width=9)
    assert torch.equal(filters.sharpness(images.clone(), torch.full((2, 1, 1, 1), 3.0), SampleType.UINT8), images)
    with pytest.raises(ValueError, match="kernel of 5 x 5 is too large"):
        run(op_of(v2.GaussianBlur(5), SampleType.UINT8), images, draws_for(2))


@every_sample_type
@pytest.mark.parametrize("method", Filter)
@pytest.mark.parametrize("fill", [None, (0.0,), (10.0, 99.6, 250.0)])
@pytest.mark.parametrize("centre", [None, (4, 17)])
def test_warps(centre, fill, method, sample_type):
    method = method if sample_type is SampleType.PIL else min(method, Filter.BILINEAR)
    random = np.random.default_rng(0)
    angles, scales = random.uniform(-180, 180, 8), random.uniform(0.6, 1.5, 8)
    shifts, shears = random.integers(-5, 6, (2, 8)), random.uniform(-30, 30, (2, 8))
    fill = fill and tuple(level * pixels.white(sample_type) / 255 for level in fill)
    images = pictures(sample_type, 8)
    maps = inverse_maps(np.radians(angles), shifts, scales, np.radians(shears), centre or (15, 10.5))
    mode = InterpolationMode[method.name]
    functions = [
        partial(F.affine, angle=a, translate=t, scale=s, shear=h, interpolation=mode, fill=fill, center=centre)
        for a, t, s, h in zip(angles.tolist(), shifts.T.tolist(), scales.tolist(), shears.T.tolist(), strict=True)
    ]
    error = errors(Warp(method, fill, sample_type).apply(images.clone(), maps), images, functions, sample_type)
    if method:
        assert error.max() <= rounding(sample_type) and error.mean() < 0.05
    else:
        assert (error > 0).float().mean() <= (0 if sample_type is SampleType.PIL else 0.001)


@both_versions
@every_sample_type
@pytest.mark.parametrize("angle", [0, 33, -90, 180])
def test_rotation_direction_and_centre(angle, sample_type, T):
    images = pictures(sample_type, 2, height=20, width=30)
    for transform in (T.RandomRotation((angle, angle), center=(7, 4)), T.RandomAffine((angle, angle))):
        ours = run(op_of(transform, sample_type), images.clone(), draws_for(2))
        assert (errors(ours, images, [transform] * 2, sample_type) > 0).float().mean() < 0.002


@pytest.mark.parametrize("name", ["AutoAugment", "RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize(
    ("T", "sample_type"),
    [(v1, SampleType.PIL), (v1, SampleType.UINT8), *((v2, sample_type) for sample_type in SampleType)],
)
def test_every_operation_of_a_policy_in_one_batch(T, sample_type, name):
    source = getattr(T, name)(interpolation=BILINEAR, fill=1)
    policy = op_of(source, sample_type)
    picks, functions = [], []
    for operation, (magnitudes, signed) in policy.steps.space(21, 30).items():
        for level, sign in ((0, 0), (4, 1), (7, 0), (policy.steps.bins - 1, 1)):
            magnitude = 0.0 if not magnitudes else float(magnitudes[level]) * (-1 if signed and sign else 1)
            apply, fill = (_apply_op, [1]) if T is v1 else (source._apply_image_or_video_transform, {"others": [1]})
            picks.append((OPERATIONS.index(operation), level, sign))
            functions.append(
                lambda image, apply=apply, rest=(operation, magnitude, BILINEAR, fill): apply(image, *rest)
            )
    operations, levels, signs = np.transpose(picks)
    step = Step.of(operations, policy.steps.amounts(21, 30)[operations, levels, signs], 21, 30)
    images = pictures(sample_type, len(picks))
    assert errors(policy.apply(images.clone(), [step]), images, functions, sample_type).max() <= rounding(sample_type)


@every_sample_type
@pytest.mark.parametrize("value", [0, (1, 20.7, 200)])
def test_erasing(value, sample_type):
    op, images = op_of(v2.RandomErasing(1, value=value), sample_type).ops[0], pictures(sample_type, 8)
    boxes = op.draw(draws_for(8), images.shape[1:])
    colour = torch.tensor(value, dtype=torch.float32).view(-1, 1, 1)
    functions = [
        partial(F.erase, i=top, j=left, h=bottom - top, w=right - left, v=colour)
        for top, left, bottom, right in boxes[:, :4].tolist()
    ]
    assert errors(op.apply(images.clone(), boxes), images, functions, sample_type).max() == 0
