"""Transforms and datasets that are other people's code, unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks import environments
from benchmarks.jobs import IMAGENET, Contender, Job

SMALL_CROP = 96


class MultiCropJob(Job):
    def check(self, batch: Sequence[Any]) -> None:
        batches = import_module("benchmarks.batches")
        *crops, labels = (*batch[0], batch[1]) if len(batch) == 2 else batch
        for crop, size in zip(crops, [self.size] * 2 + [SMALL_CROP] * 8, strict=True):
            batches.check_pictures(batches.np.asarray(crop), len(labels), size)


folder = partial(Job, data=IMAGENET, peers="torch-own-code", source="folder", ours="ours-own-code")
PEERS = "torch-own-code dali-own-recipe"
GROUPS = {
    "anyones": [
        Job(
            "timm",
            IMAGENET,
            PEERS,
            "timm",
            source="folder",
            ours="ours-own-code",
            what="timm's transform: RandAugment, bicubic, erasing",
        ),
        MultiCropJob(
            "multi-crop",
            replace(IMAGENET, count=512),
            PEERS,
            "multi-crop",
            batch=64,
            source="folder",
            ours="ours-own-code",
            what="A callable class that makes 2 crops of 224 pixels and 8 of 96",
        ),
        folder("own-dataset", recipe="train", what="One's own Dataset, with `open_image` and `from_dataset`"),
        folder("torchvision-folder", recipe="train", what="torchvision's `ImageFolder` in our loader"),
        folder("albumentations", recipe="albumentations", what="RandomResizedCrop, flip, colour jitter, normalise"),
    ]
}
CONTENDERS = {
    "ours-own-code": Contender("own_code", settings={"ours": True}),
    "torch-own-code": Contender("own_code", settings={"ours": False}),
    "dali-own-recipe": Contender("dali_recipes", environments.DALI),
}
