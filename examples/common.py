"""What the examples share: the command line, joining a torchrun job, a small network, training and validation."""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import dali_torch as dt
from dali_torch.config import Config, ConfigError, load_config

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
Batches = Iterable[Sequence[Tensor]]  # The model's inputs, then the labels.


def read_config(default: str, settings: type) -> Config:
    """The config that the command line describes: `[--config FILE] [KEY=VALUE ...]`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", default=CONFIGS / default, help=f"a YAML file; by default configs/{default}")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.train.loader.batch_size=64")
    arguments = parser.parse_intermixed_args()
    try:
        return load_config(arguments.config, arguments.overrides, settings)
    except (ConfigError, OSError) as error:
        parser.error(str(error))


@contextmanager
def job() -> Iterator[torch.device]:
    """Gives this process's device. Under torchrun it also joins the process group."""
    device = dt.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        # NCCL refuses ranks that share a GPU.
        gpu_each = device.type == "cuda" and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if gpu_each else "gloo")
    try:
        yield device
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def log(message: str) -> None:
    if rank() == 0:
        print(message, flush=True)


def distribute(model: nn.Module, device: torch.device) -> nn.Module:
    model = model.to(device)
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def small_network(classes: int, width: int = 16) -> nn.Module:
    """Four convolutions, for pictures of about 32 pixels."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    body = [*block(3, width), *block(width, 2 * width), *block(2 * width, 4 * width), *block(4 * width, 4 * width)]
    network = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Learner:
    """Trains a classifier with AdamW, on a one-cycle schedule of `steps` steps."""

    def __init__(self, model: nn.Module, device: torch.device, learning_rate: float, steps: int) -> None:
        self.model, self.device = distribute(model, device), device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, learning_rate, total_steps=steps)

    def train_epoch(self, batches: Batches) -> None:
        self.model.train()
        for batch in batches:
            *inputs, labels = (part.to(self.device) for part in batch)  # For torch's loader: ours has moved them.
            loss = nn.functional.cross_entropy(self.model(*inputs), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.schedule.step()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Batches, device: torch.device) -> str:
    """The accuracy over all ranks, as a line to print. It is exact, because each sample is seen once."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in batches:
        *inputs, labels = (part.to(device) for part in batch)
        counts[0] += (model(*inputs).argmax(1) == labels).sum()
        counts[1] += len(labels)
    if dist.is_initialized():
        dist.all_reduce(counts)
    correct, seen = counts.tolist()
    return f"accuracy {correct / seen:.4f} ({correct} of {seen})"
