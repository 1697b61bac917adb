"""Trains SSDlite, or with --masks Mask R-CNN, for some steps on data in COCO's format.

torchrun --standalone --nproc_per_node=2 examples/train_detection.py out/objects/pictures out/objects/instances.json
"""

import argparse

import torch
from common import distribute, job, log
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.transforms import v2

import dali_torch as dt


def recipe(options: argparse.Namespace) -> v2.Compose:
    """The models normalise the pictures themselves."""
    ssd = [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0}),
        v2.RandomIoUCrop(),
        v2.Resize((320, 320)),
    ]
    ending = [v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([v2.ToImage(), *([v2.Resize(options.size, max_size=1333)] if options.masks else ssd), *ending])


def main(options: argparse.Namespace, device: torch.device) -> None:
    keys = ("boxes", "labels", "masks") if options.masks else ("boxes", "labels")
    dataset = dt.CocoDetection(options.pictures, options.annotations, recipe(options), target_keys=keys)
    # SSDlite's batch normalisation needs two pictures in every batch.
    loader = dt.DataLoader(
        dataset, options.batch_size, shuffle=True, drop_last=True, collate_fn=dt.as_lists, device=device
    )

    settings = {"weights_backbone": None, "num_classes": max(dataset.categories) + 1}
    if options.masks:
        network = detection.maskrcnn_resnet50_fpn(
            min_size=options.size, box_batch_size_per_image=options.regions, **settings
        )
    else:
        network = detection.ssdlite320_mobilenet_v3_large(**settings)
    model = distribute(network, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        for step, (images, targets) in enumerate(loader):
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures")
    parser.add_argument("annotations")
    parser.add_argument("--masks", action="store_true", help="train Mask R-CNN")
    parser.add_argument("--size", type=int, default=800, help="Mask R-CNN's shorter side")
    parser.add_argument("--regions", type=int, default=512, help="that Mask R-CNN trains on in each picture")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    with job() as device:
        main(parser.parse_args(), device)
