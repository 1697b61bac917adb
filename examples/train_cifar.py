"""Trains a small network on CIFAR-10, which it downloads if need be.

python examples/train_cifar.py settings.epochs=5
torchrun --standalone --nproc_per_node=2 examples/train_cifar.py settings.torchvision=true
"""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from common import Learner, evaluate, job, log, rank, read_config, small_network, world_size
from torch.utils.data import DataLoader, DistributedSampler

from dali_torch.config import Config, build_dataset, build_loader


@dataclass
class Settings:
    root: str
    torchvision: bool
    seed: int
    width: int
    epochs: int
    learning_rate: float


def torchvision_loader(config: Config, name: str) -> DataLoader:
    """The same section of the config, with torchvision's dataset and torch's loader."""
    ours, options = build_dataset(config, name), config.data[name]["loader"]
    root = os.environ.get("CIFAR10_DATASET_PATH") or ours.root
    dataset = torchvision.datasets.CIFAR10(root, ours.train, ours.transform)
    # DistributedSampler repeats samples to even the ranks out, which would bias the test.
    share = range(rank(), len(dataset), world_size())
    sampler: Any = DistributedSampler(dataset, world_size(), rank(), seed=config.settings.seed) if ours.train else share
    return DataLoader(dataset, options["batch_size"], sampler=sampler, num_workers=options.get("num_workers") or 0)


def main(config: Config, device: torch.device) -> None:
    settings = config.settings
    build: Any = torchvision_loader if settings.torchvision else build_loader
    train, test = build(config, "train"), build(config, "test")

    torch.manual_seed(settings.seed + rank())
    network = small_network(len(train.dataset.classes), settings.width)
    learner = Learner(network, device, settings.learning_rate, settings.epochs * len(train))
    for epoch in range(settings.epochs):
        train.sampler.set_epoch(epoch)  # This works with both loaders.
        learner.train_epoch(train)
        log(f"epoch {epoch}: {evaluate(learner.model, test, device)}")


if __name__ == "__main__":
    config = read_config("cifar10.yaml", Settings)
    with job() as device:
        main(config, device)
