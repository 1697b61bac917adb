"""Transforms that have a batched form, and pictures to try them on. `CASES` holds (transform, sample_type) pairs."""

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.plan import op_for
from dali_torch.order.draws import Draws

BILINEAR = InterpolationMode.BILINEAR


def _transforms(T, sample_type):
    white = 1.0 if sample_type is SampleType.FLOAT else 255
    colour = (0.1, 0.5, 0.9) if sample_type is SampleType.FLOAT else (20, 128, 230)
    yield from (
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
        T.ColorJitter(contrast=(0.2, 1.1), hue=(0.1, 0.5)),
        T.Grayscale(),
        T.Grayscale(3),
        T.RandomGrayscale(0.3),
        T.GaussianBlur((9, 5), (0.3, 2.0)),
        T.RandomSolarize(white / 2, p=0.7),
        T.RandomInvert(0.3),
        T.RandomAutocontrast(0.7),
        T.RandomAdjustSharpness(2.5, p=0.7),
        T.RandomRotation((-10, 50)),
        T.RandomRotation(30, BILINEAR, center=(3, 8), fill=colour),
        T.RandomAffine((0, 20), (0.1, 0.3), (0.7, 1.1), (0, 25, -15, 0), fill=colour),
        T.RandomAffine(0, shear=20, interpolation=BILINEAR, center=(0, 4)),
        T.RandomApply([T.ColorJitter(0.5), T.RandomVerticalFlip(), T.RandomInvert()], p=0.7),
        T.RandomChoice(
            [T.Grayscale(3), T.Compose([T.RandomInvert(), T.RandomRotation(20)]), T.RandomHorizontalFlip(1)],
            p=[1, 5, 2],
        ),
    )
    if sample_type is SampleType.PIL:
        yield T.RandomAffine(25, shear=10, interpolation=InterpolationMode.BICUBIC, fill=colour)
    if T is v2 or sample_type is not SampleType.PIL:
        yield T.RandomErasing(0.8, value=colour)
        yield T.RandomErasing(1, scale=(0.3, 0.9), ratio=(0.8, 4), value="random")
    if T is v2 or sample_type is not SampleType.FLOAT:
        yield from (
            T.RandomPosterize(3, p=0.7),
            T.RandomEqualize(0.7),
            T.AutoAugment(AutoAugmentPolicy.CIFAR10),
            T.RandAugment(3, 20, interpolation=BILINEAR, fill=colour),
            T.TrivialAugmentWide(),
            T.AugMix(5, 2, alpha=0.7),
        )


CASES = [
    (transform, sample_type)
    for T in (v1, v2)
    for sample_type in SampleType
    for transform in _transforms(T, sample_type)
]


def op_of(transform, sample_type, channels=3):
    return op_for(transform, sample_type, channels, torch.float32 if sample_type is SampleType.FLOAT else torch.uint8)


def name_of(value):
    """A test id for a transform or a sample type."""
    if isinstance(value, SampleType):
        return value.name
    return f"{'v2' if isinstance(value, v2.Transform) else 'v1'}.{type(value).__name__}"


def pictures(sample_type, count, channels=3, height=21, width=30):
    """Seeded colour gradients with noise. They reach neither black nor white, so every adjustment shows."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, channels, 3, 3, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    levels = (10 + 170 * smooth + 60 * torch.rand(smooth.shape, generator=generator)).to(torch.uint8)
    return levels / 255 if sample_type is SampleType.FLOAT else levels


def draws_for(count, key=1):
    return Draws.at(key, np.arange(count))


def per_sample(function, image, sample_type):
    """What a function of torchvision's makes of one picture, given to it as the user's Compose would."""
    return (
        F.pil_to_tensor(function(F.to_pil_image(image))) if sample_type is SampleType.PIL else function(image.clone())
    )


def distance(ours, theirs, slack):
    """The Kolmogorov-Smirnov statistic, where values within `slack` count as equal."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    return max(
        (np.searchsorted(a, a, "right") / len(a) - np.searchsorted(b, a + slack, "right") / len(b)).max()
        for a, b in ((ours, theirs), (theirs, ours))
    )
