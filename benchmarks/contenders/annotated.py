"""dali_torch on pictures with masks and boxes, with its default settings."""

from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import dali_torch as dt
from benchmarks.batches import Run
from benchmarks.contenders.ours import VERSION as VERSION
from benchmarks.contenders.ours import variants as variants
from benchmarks.jobs import MEAN, STD, Job
from benchmarks.suites.detection import LONGEST, MULTIPLE

GROUND = 123, 117, 104


def recipe(job: Job, tensors: bool = False) -> v2.Compose:
    """With `tensors`, the picture is a tensor from the start, and otherwise a PIL image."""
    fill = {PIL.Image.Image: GROUND, tv_tensors.Image: GROUND, "others": 0}
    steps = {
        "segment": [v2.RandomResizedCrop(job.size)],
        "ssd": [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill),
            v2.RandomIoUCrop(),
            v2.Resize((job.size, job.size)),
            v2.SanitizeBoundingBoxes(),
        ],
        "instances": [v2.Resize(job.size, max_size=LONGEST)],
    }[job.recipe]
    ending = [v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([v2.ToImage()] * tensors + steps + ending)


def files(job: Job, folder: str) -> list[Path]:
    return sorted((job.data.path / folder).iterdir())


def coco_arguments(job: Job) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """The dataset's first arguments, and its target keys."""
    keys = ("boxes", "labels", "masks") if job.recipe == "instances" else ("boxes", "labels")
    return (job.data.path / "pictures", job.data.path / "instances.json"), keys


def build(job: Job) -> Run:
    if job.recipe == "segment":
        dataset = dt.ImageList(files(job, "pictures"), files(job, "masks"), transforms=recipe(job))
    else:
        paths, keys = coco_arguments(job)
        dataset = dt.CocoDetection(*paths, recipe(job), target_keys=keys)
    collate = {"ssd": dt.as_lists, "instances": dt.padded(MULTIPLE)}.get(job.recipe)
    return Run(dt.DataLoader(dataset, job.batch, shuffle=True, collate_fn=collate), fills_cache=True)
