"""The recipes as torchvision transforms, which torch's loader and ours are both given."""

from collections.abc import Callable
from typing import Any

from torchvision import transforms as T

from benchmarks.jobs import MEAN, STD, Job


def recipe(job: Job) -> Callable[[Any], Any]:
    if job.recipe == "timm":
        from timm.data import create_transform

        policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
        return create_transform(job.size, is_training=True, re_prob=0.25, re_mode="pixel", **policy)
    crop = [T.RandomResizedCrop(job.size), T.RandomHorizontalFlip()]
    shift = [T.RandomCrop(job.size, padding=4), T.RandomHorizontalFlip()]
    normalise = [T.ToTensor(), T.Normalize(MEAN, STD)]
    trivial = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    distort = [
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        T.RandomGrayscale(p=0.2),
        T.RandomApply([T.GaussianBlur(23, (0.1, 2.0))], p=0.5),
    ]
    recipes = {
        "train": [*crop, *normalise],
        "validation": [T.Resize(job.short_side), T.CenterCrop(job.size), *normalise],
        "trivial-augment": [*crop, trivial, *normalise, T.RandomErasing(p=0.1)],
        "simclr": [*crop, *distort, *normalise],
        "cifar": [*shift, *normalise],
        "auto-augment": [*shift, T.AutoAugment(T.AutoAugmentPolicy.CIFAR10), *normalise],
    }
    return T.Compose(recipes[job.recipe])
