"""One transform over several readers, and a loader for each device, iterated as in DALI. Counts what each one gets.

python examples/synthetic.py out/data
python examples/several_readers.py 'settings.devices=[cuda:0, cuda:1]'
"""

from dataclasses import dataclass

import torch
from common import job, rank, read_config, world_size

import dali_torch as dt
from dali_torch.config import Config, build_dataset, build_loader


@dataclass
class Settings:
    root: str
    classes: int
    epochs: int
    devices: list[str]


def main(config: Config, own_device: torch.device) -> None:
    settings = config.settings
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if world_size() == 1 else []
    devices = settings.devices or gpus or [own_device]

    # Each loader is a rank to the data set, so together they read each sample of the mix once.
    mix, first, shards = build_dataset(config, "train"), rank() * len(devices), world_size() * len(devices)
    loaders = [
        build_loader(config, "train", dataset=mix, device=device, rank=shard, world_size=shards)
        for shard, device in enumerate(devices, first)
    ]
    iterator = dt.DALIGenericIterator(
        loaders, ["data", "label"], auto_reset=True, last_batch_policy=dt.LastBatchPolicy.PARTIAL
    )

    for epoch in range(settings.epochs):
        for loader in loaders:
            loader.set_epoch(epoch)
        counts = [torch.zeros(settings.classes, dtype=torch.int64, device=device) for device in devices]
        for step in iterator:
            for count, batch in zip(counts, step, strict=True):  # batch["data"] holds the pictures.
                labels = batch["label"].flatten()
                count.index_add_(0, labels, torch.ones_like(labels))
        for shard, count in enumerate(counts, first):
            print(f"epoch {epoch}, shard {shard} on {count.device}: samples by class {count.tolist()}\n", end="")


if __name__ == "__main__":
    config = read_config("readers.yaml", Settings)
    with job() as device:
        main(config, device)
