"""torch's DataLoader and torchvision's v2 transforms, on pictures with masks and boxes."""

from typing import Any

import torch
import torchvision
from PIL import Image
from torchvision import tv_tensors
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from benchmarks.batches import Run
from benchmarks.contenders.annotated import coco_arguments, files, recipe
from benchmarks.contenders.pytorch import VERSION as VERSION
from benchmarks.jobs import MEAN, STD, Job
from benchmarks.suites.detection import LONGEST, MULTIPLE


class Masked(torch.utils.data.Dataset):
    def __init__(self, job: Job, transforms: Any) -> None:
        self.pictures, self.masks, self.transforms = files(job, "pictures"), files(job, "masks"), transforms

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Any:
        mask = tv_tensors.Mask(Image.open(self.masks[index]))
        image, mask = self.transforms(Image.open(self.pictures[index]).convert("RGB"), mask)
        return image, mask[0]


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"tensors": False}, {"tensors": True}]


def build(job: Job, tensors: bool) -> Run:
    batcher = GeneralizedRCNNTransform(job.size, LONGEST, MEAN, STD)

    def collate(samples: list[Any]) -> Any:
        images, targets = zip(*samples, strict=True)
        if job.recipe == "instances":
            return batcher.batch_images(list(images), MULTIPLE), targets
        # Each tensor costs a trip through shared memory, so the few numbers go as arrays.
        return torch.stack(images), [{key: value.numpy() for key, value in each.items()} for each in targets]

    if job.recipe == "segment":
        dataset: Any = Masked(job, recipe(job, tensors))
    else:
        paths, keys = coco_arguments(job)
        dataset = torchvision.datasets.CocoDetection(*paths, transforms=recipe(job, tensors))
        dataset = torchvision.datasets.wrap_dataset_for_transforms_v2(dataset, keys)
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": None if job.recipe == "segment" else collate}
    return Run(torch.utils.data.DataLoader(dataset, job.batch, shuffle=True, **options))
