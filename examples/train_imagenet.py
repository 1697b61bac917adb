"""Trains a ResNet on ImageNet TFRecords, local or on S3, in mixed precision. Run it again to resume.

torchrun --standalone --nproc_per_node=8 examples/train_imagenet.py settings.root=s3://bucket/imagenet
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from common import distribute, evaluate, job, log, rank, read_config, world_size

from dali_torch.config import Config, build_loader


@dataclass
class Settings:
    root: str
    model: str
    classes: int
    size: int
    resize: int
    precision: str
    epochs: int
    warmup_epochs: float
    learning_rate: float
    checkpoint: Path
    checkpoint_every: int
    stop_after: int | None


def schedule(epochs_done: float, settings: Settings) -> float:
    """A linear warm-up, then a cosine. It counts epochs and not steps, so that a run can resume on other ranks."""
    warmup = epochs_done / settings.warmup_epochs if epochs_done < settings.warmup_epochs else 1
    return warmup * (1 + math.cos(math.pi * epochs_done / settings.epochs)) / 2


def save(parts: dict[str, Any], path: Path) -> None:
    """The loader's state is equal on all ranks, so one writes. The rename keeps a killed job's checkpoint whole."""
    if rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.partial")
        Path(f"{path}.partial").replace(path)


def main(config: Config, device: torch.device) -> None:
    settings = config.settings
    train, validation = build_loader(config, "train"), build_loader(config, "validation")

    torch.manual_seed(0)
    network = torchvision.models.get_model(settings.model, num_classes=settings.classes)
    model = distribute(network.to(memory_format=torch.channels_last), device)
    global_batch = config.data["train"]["loader"]["batch_size"] * world_size()
    peak_rate = settings.learning_rate * global_batch / 256
    optimizer = torch.optim.SGD(model.parameters(), peak_rate, momentum=0.9, weight_decay=1e-4)
    dtype = getattr(torch, settings.precision)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    parts = {"model": network, "optimizer": optimizer, "scaler": scaler, "loader": train}
    if settings.checkpoint.exists():
        saved = torch.load(settings.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        log("resuming in epoch {epoch}, after {position} samples".format(**saved["loader"]))

    steps = 0
    for epoch in range(train.state_dict()["epoch"], settings.epochs):
        train.set_epoch(epoch)
        model.train()
        samples = train.state_dict()["position"]
        for images, labels in train:
            optimizer.param_groups[0]["lr"] = peak_rate * schedule(epoch + samples / train.epoch_size(), settings)
            with autocast:
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

            steps, samples = steps + 1, samples + global_batch
            if steps % settings.checkpoint_every == 0 or steps == settings.stop_after:
                save(parts, settings.checkpoint)
                log(f"saved in epoch {epoch}, after {samples} samples, at loss {loss.item():.3f}")
            if steps == settings.stop_after:
                return
        with autocast:
            log(f"epoch {epoch}: {evaluate(model, validation, device)}")
        save(parts, settings.checkpoint)


if __name__ == "__main__":
    config = read_config("imagenet.yaml", Settings)
    with job() as device:
        main(config, device)
