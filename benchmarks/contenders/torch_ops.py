"""The CIFAR recipe as a loop of batched torch operations, as people write it to train fast."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.batches import Batch, Run
from benchmarks.jobs import MEAN, STD, Job

VERSION = f"torch {torch.__version__}"


class Loop:
    def __init__(self, job: Job) -> None:
        arrays = np.load(job.data.path / "arrays.npz")
        padded = torch.nn.functional.pad(torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2).contiguous(), [4] * 4)
        self.windows = padded.unfold(2, job.size, 1).unfold(3, job.size, 1)
        self.labels, self.batch = torch.from_numpy(arrays["labels"]), job.batch

    def __iter__(self) -> Iterator[Batch]:
        mean, std = torch.tensor([MEAN, STD]).view(2, 3, 1, 1)
        scale, shift = 1 / (255 * std), -mean / std
        for ids in torch.randperm(len(self.labels)).split(self.batch):
            top, left = torch.randint(9, (2, len(ids)))
            crops = self.windows[ids, :, top, left]
            flipped = int((torch.rand(len(ids)) < 0.5).sum())  # the order is random, so the first ones will do
            crops[:flipped] = crops[:flipped].flip(-1)
            yield crops.float().mul_(scale).add_(shift), self.labels[ids]


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"threads": 1}, {"threads": 2}]


def build(job: Job, threads: int) -> Run:
    torch.set_num_threads(threads)
    return Run(Loop(job), ["pads once, in memory"])
