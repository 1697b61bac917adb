"""Draws a small JPEG data set, writes it as TFRecords and trains on it. Needs no data, GPU or network.

torchrun --standalone --nproc_per_node=2 examples/demo.py
"""

import argparse
import random
import time
from pathlib import Path

import synthetic
import torch
import torch.distributed as dist
from common import Learner, evaluate, job, log, rank, small_network, world_size
from torchvision import transforms as T
from torchvision.utils import save_image

import dali_torch as dt

NORMALIZE = [T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)]
AUGMENT = T.Compose([T.RandomResizedCrop(32, scale=(0.4, 1)), T.RandomHorizontalFlip(), *NORMALIZE])
CENTRE = T.Compose([T.Resize(36), T.CenterCrop(32), *NORMALIZE])


def shapes(path: Path, transform: T.Compose) -> dt.TFRecordDataset:
    features = dt.Image("image/encoded", transform=transform), dt.Int64("image/class/label", offset=-1)
    return dt.TFRecordDataset(path, features=features)


def main(out: Path, pictures: int, epochs: int, device: torch.device) -> None:
    if rank() == 0:
        synthetic.write(out / "data", synthetic.pictures(random.Random(0)), pictures, pictures // 4)
    if dist.is_initialized():
        dist.barrier()

    train = dt.DataLoader(shapes(out / "data/train-*", AUGMENT), batch_size=32, shuffle=True, seed=0, device=device)
    validation = dt.DataLoader(shapes(out / "data/validation-*", CENTRE), batch_size=128, device=device)
    log(f"{train.epoch_size()} pictures on {world_size()} rank(s), through\n{train}")
    log("The first run on a machine compiles the loader's kernels, which takes a while.")

    if rank() == 0:
        images, _ = next(iter(train))
        save_image(images * 0.5 + 0.5, out / "batch.png", pad_value=1)

    torch.manual_seed(0)
    learner = Learner(small_network(len(synthetic.SHAPES)), device, 0.01, epochs * len(train))
    for epoch in range(epochs):
        train.set_epoch(epoch)
        start = time.perf_counter()
        learner.train_epoch(train)
        if device.type == "cuda":
            torch.cuda.synchronize()
        speed = train.epoch_size() / (time.perf_counter() - start)
        log(f"epoch {epoch}: {evaluate(learner.model, validation, device)}, trained on {speed:,.0f} samples/s")
    log(f"One augmented batch is in {out / 'batch.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    parser.add_argument("--pictures", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    with job() as device:
        main(arguments.out, arguments.pictures, arguments.epochs, device)
