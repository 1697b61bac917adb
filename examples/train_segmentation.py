"""Trains LR-ASPP for some steps, on pictures and palette masks of the same names, as PASCAL VOC has them.

torchrun --standalone --nproc_per_node=2 examples/train_segmentation.py out/objects/pictures out/objects/masks
"""

import argparse
from pathlib import Path

import torch
import torchvision
from common import distribute, job, log
from torchvision import tv_tensors
from torchvision.transforms import v2

import dali_torch as dt

IGNORED = 255


def main(options: argparse.Namespace, device: torch.device) -> None:
    transforms = v2.Compose(
        [
            v2.RandomResize(options.size // 2, options.size * 2),
            v2.RandomCrop(options.size, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    masks = sorted(options.masks.glob("*.png"))
    dataset = dt.ImageList([options.pictures / f"{mask.stem}.jpg" for mask in masks], masks, transforms=transforms)
    loader = dt.DataLoader(dataset, options.batch_size, shuffle=True, device=device)

    network = torchvision.models.get_model(
        "lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=options.classes
    )
    model = distribute(network, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        for step, (images, classes) in enumerate(loader):
            loss = torch.nn.functional.cross_entropy(model(images)["out"], classes, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("masks", type=Path)
    for name, default in {"classes": 21, "size": 256, "batch-size": 8, "epochs": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with job() as device:
        main(parser.parse_args(), device)
