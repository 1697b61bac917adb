"""Loaders that put endless (pictures, labels) batches on a device, all from the same files and with one recipe."""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision
from torch import Tensor
from torchvision.transforms import v2

import dali_torch as dt
from benchmarks.contenders.compose import recipe
from benchmarks.environments import DALI, ROOT
from benchmarks.jobs import MEAN, STD, Job
from dali_torch.order.ranks import core_share

Batches = Iterator[tuple[Tensor, Tensor]]
Contender = Callable[[Job, torch.device], Batches]


def ours(job: Job, device: torch.device, decode: str = "auto") -> Batches:
    if job.source == "cifar":
        dataset = dt.CIFAR10(job.data.path, transform=recipe(job), download=False, verify=False)
    else:
        dataset = dt.ImageFolder(job.data.path / "folder", recipe(job))
    with dt.DataLoader(dataset, job.batch, shuffle=True, drop_last=True, device=device, decode=decode) as loader:
        while True:
            yield from loader


def _endless(dataset: Any, job: Job, **options: Any) -> torch.utils.data.DataLoader:
    """One long epoch: the data set is small, and torch's workers would stand idle at the end of each real one."""
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=len(dataset) * 10**6)
    return torch.utils.data.DataLoader(dataset, job.batch, sampler=sampler, **options)


def torch_loader(job: Job, device: torch.device) -> Batches:
    if job.source == "cifar":
        with mock.patch("torchvision.datasets.cifar.check_integrity"):  # the archive is a look-alike
            dataset = torchvision.datasets.CIFAR10(job.data.path, transform=recipe(job))
    else:
        dataset = torchvision.datasets.ImageFolder(job.data.path / "folder", recipe(job))
    for images, labels in _endless(dataset, job, num_workers=core_share(), pin_memory=device.type == "cuda"):
        yield images.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def torchvision_decoder(job: Job, device: torch.device) -> Batches:
    """Workers only read files. The batch is decoded in one call, and each picture is cropped with its own draw."""
    dataset = torchvision.datasets.ImageFolder(job.data.path / "folder", loader=lambda path: Path(path).read_bytes())
    crop = v2.Compose([v2.RandomResizedCrop(job.size), v2.RandomHorizontalFlip()])
    normalise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)])
    for files, labels in _endless(dataset, job, num_workers=min(core_share(), 4)):
        encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
        pictures = torchvision.io.decode_jpeg(encoded, torchvision.io.ImageReadMode.RGB, device)
        yield normalise(torch.stack([crop(picture) for picture in pictures])), labels.to(device, non_blocking=True)


def dali(job: Job, device: torch.device) -> Batches:
    """DALI from this environment, else from the one that `make bench` has installed it in. It does no erasing."""
    packages = f"lib/python{sysconfig.get_python_version()}/site-packages"
    sys.path.append(str(ROOT / ".peers" / DALI.name / packages))
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug import auto_augment, trivial_augment
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    from benchmarks.contenders.dali import NORMALISE, read
    from benchmarks.contenders.dali_recipes import like_timm

    on_gpu, size, augments = device.type == "cuda", (job.size, job.size), job.recipe.endswith("augment")
    # The GPU's own JPEG engines take this share of the pictures, and the cores help with the rest.
    share = 0.65 if core_share() > 8 else 1.0
    hints = {"hw_decoder_load": share, "preallocate_width_hint": 5980, "preallocate_height_hint": 6430}
    area = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3], "adjust_orientation": False}

    @pipeline_def(enable_conditionals=augments or job.recipe == "timm", prefetch_queue_depth=4)
    def graph() -> Any:
        if job.source == "cifar":
            images, labels = fn.external_source(_padded_cifar(job), num_outputs=2, layout=["HWC", ""])
            images = images.gpu() if on_gpu else images
            place = {name: fn.random.uniform(range=(0, 1)) for name in ("crop_pos_x", "crop_pos_y")}
            if augments:
                images, place = auto_augment.auto_augment(fn.crop(images, crop=size, **place), "reduced_cifar10"), {}
        else:
            (encoded, labels), place = read(job), {}
            images = fn.decoders.image_random_crop(encoded, **area, **({"device": "mixed"} | hints if on_gpu else {}))
            if job.recipe == "timm":
                images = like_timm(images, job.size)
            else:
                images = fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
            if augments:
                images = trivial_augment.trivial_augment_wide(images)
        images = fn.crop_mirror_normalize(images, crop=size, mirror=fn.random.coin_flip(), **place, **NORMALISE)
        return images, labels.gpu() if on_gpu else labels

    threads = min(core_share(), 4 if job.source == "cifar" else 16)
    pipeline = graph(batch_size=job.batch, num_threads=threads, device_id=device.index if on_gpu else None)
    for (batch,) in DALIGenericIterator(pipeline, ["images", "labels"]):
        yield batch["images"], batch["labels"].flatten()


def _padded_cifar(job: Job) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    arrays = np.load(job.data.path / "arrays.npz")
    padded, labels = np.pad(arrays["images"], [(0, 0), (4, 4), (4, 4), (0, 0)]), arrays["labels"]
    while True:
        for ids in np.random.permutation(len(labels))[len(labels) % job.batch :].reshape(-1, job.batch):
            yield padded.take(ids, axis=0), labels[ids]


CONTENDERS: dict[str, Contender] = {
    "ours": ours,
    "ours-host": partial(ours, decode="host"),
    "torch": torch_loader,
    "torchvision-decoder": torchvision_decoder,
    "dali": dali,
}
