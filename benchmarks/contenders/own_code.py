"""One script with the user's own transform or Dataset, in torch's loader or in ours."""

import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import PIL.Image
import torch
import torchvision
from torchvision import transforms as T

import dali_torch as dt
from benchmarks.batches import Run
from benchmarks.contenders.compose import recipe
from benchmarks.jobs import MEAN, STD, Job
from benchmarks.suites.anyones import SMALL_CROP
from dali_torch import DataLoader, ImageFolder, from_dataset  # the package is lazy, and no clock may cover an import

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
VERSION = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "pillow", "timm", "albumentations"))
WORKERS = {"num_workers": 2, "persistent_workers": True}  # For both loaders, since an epoch here takes seconds.


class MultiCrop:
    """DINO's crops, without its changes of colour."""

    def __init__(self, size: int) -> None:
        rest = [T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
        self.large = T.Compose([T.RandomResizedCrop(size, (0.32, 1), interpolation=PIL.Image.BICUBIC), *rest])
        self.small = T.Compose([T.RandomResizedCrop(SMALL_CROP, (0.05, 0.32), interpolation=PIL.Image.BICUBIC), *rest])

    def __call__(self, image: PIL.Image.Image) -> list[torch.Tensor]:
        return [self.large(image) for _ in range(2)] + [self.small(image) for _ in range(8)]


class Pictures(torch.utils.data.Dataset):
    def __init__(self, job: Job, read: Callable[[str], Any], transform: Callable[[Any], Any]) -> None:
        self.files, self.read, self.transform = job.data.labelled_files, read, transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        return self.transform(self.read(path)), label


def with_albumentations(job: Job, ours: bool) -> Any:
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2

    crop = A.RandomResizedCrop((job.size, job.size))
    compose = A.Compose([crop, A.HorizontalFlip(), A.ColorJitter(), A.Normalize(MEAN, STD), ToTensorV2()])
    if ours:
        return ImageFolder(job.data.path / "folder", compose)
    cv2.setNumThreads(0)
    return Pictures(job, lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB), lambda x: compose(image=x)["image"])


def dataset(job: Job, ours: bool) -> Any:
    if job.recipe == "albumentations":
        return with_albumentations(job, ours)
    transform = MultiCrop(job.size) if job.recipe == "multi-crop" else recipe(job)
    if job.name == "own-dataset":
        if ours:
            return from_dataset(Pictures(job, dt.open_image, transform))
        return Pictures(job, lambda path: PIL.Image.open(path).convert("RGB"), transform)
    kind = ImageFolder if ours and job.name != "torchvision-folder" else torchvision.datasets.ImageFolder
    return kind(job.data.path / "folder", transform)


def variants(job: Job) -> list[dict[str, Any]]:
    return [{}]


def build(job: Job, ours: bool) -> Run:
    loader = (DataLoader if ours else torch.utils.data.DataLoader)(dataset(job, ours), job.batch, True, **WORKERS)
    return Run(loader, fills_cache=ours)
