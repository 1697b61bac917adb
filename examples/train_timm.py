"""Trains one of timm's models on an image folder, with timm's own RandAugment, erasing and Mixup.

torchrun --standalone --nproc_per_node=8 examples/train_timm.py /data/imagenet
"""

import argparse
from pathlib import Path

import timm
import torch
from common import Learner, evaluate, job, log

import dali_torch as dt


def main(options: argparse.Namespace, device: torch.device) -> None:
    augment = timm.data.create_transform(
        options.size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    pictures = dt.ImageFolder(options.root / "train", augment)
    held_out = dt.ImageFolder(options.root / "val", timm.data.create_transform(options.size, interpolation="bicubic"))
    classes = len(pictures.classes)
    mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=classes)
    # Mixup pairs the samples of a batch, so it needs an even number of them.
    train = dt.DataLoader(pictures, options.batch_size, True, drop_last=True, device=device, batch_transform=mixup)
    validation = dt.DataLoader(held_out, options.batch_size, device=device)
    log(repr(train))

    torch.manual_seed(0)
    model = timm.create_model(options.model, num_classes=classes)
    learner = Learner(model, device, options.learning_rate, options.epochs * len(train))
    for epoch in range(options.epochs):
        train.set_epoch(epoch)
        learner.train_epoch(train)
        log(f"epoch {epoch}: {evaluate(learner.model, validation, device)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds train/ and val/, each with a folder for each class")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    with job() as device:
        main(parser.parse_args(), device)
