"""TurboLoader's fused path, which reads a tar of JPEGs and knows only the train recipe."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch  # noqa: F401  (its ring of buffers would import this with the clock running)
import turboloader

from benchmarks.batches import NO_CRC, Batch, Run
from benchmarks.jobs import Job

VERSION = f"turboloader {turboloader.__version__}"


class Labelled:
    """Its batches have indices in place of labels, and its order changes only with `set_epoch`."""

    def __init__(self, loader: Any, job: Job) -> None:
        self.loader, self.epoch = loader, 0
        in_tar_order = sorted(job.data.labelled_files, key=lambda pair: pair[0].rpartition("/")[2])
        self.labels = np.array([label for _, label in in_tar_order])

    def __iter__(self) -> Iterator[Batch]:
        self.loader.set_epoch(self.epoch)
        self.epoch += 1
        return ((images, self.labels[meta["indices"]]) for images, meta in self.loader)


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"recycle": False}, {"recycle": True}]


def build(job: Job, recycle: bool) -> Run:
    loader = turboloader.DataLoader(
        str(job.data.path / "pictures.tar"),
        batch_size=job.batch,
        image_size=job.size,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        shuffle=True,
        train_aug=True,
        antialias=True,
        pin_memory=recycle,
        prefetch_batches=1,  # the consumer never lags, and a short ring has the fewest pages to fault in
    )
    return Run(
        Labelled(loader, job), ["reads the same JPEGs from a tar", "decodes large ones at a reduced scale", NO_CRC]
    )
