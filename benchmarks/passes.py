"""What a pass costs before its first batch, and what a state costs.

    python -m benchmarks.passes [SECTION ...]

workers  Whole passes of one small batch a worker, with a lambda in the transform, so that workers start for each.
state    `state_dict()` on a folder whose `samples` list 1.3 million pictures.
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torchvision
from torchvision import transforms as T

import dali_torch as dt
from benchmarks import script


def milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return 1e3 * (time.perf_counter() - start)


def workers(smoke: bool) -> script.Table:
    root, rows = script.prepared("png-32", smoke).data.path / "folder", []
    transform = T.Compose([T.ToTensor(), T.Lambda(lambda picture: picture)])
    for count in (2, 8):
        loaders = []
        for module, loader in ((dt, dt.DataLoader), (torchvision.datasets, torch.utils.data.DataLoader)):
            data = module.ImageFolder(root, transform)
            del data.samples[count:]
            loaders.append(loader(data, 1, num_workers=count))
        turns = [[milliseconds(list, loader) for loader in loaders] for _ in range(2 if smoke else 22)]
        rows.append([str(count), *(f"{median(times[1:]):.0f}" for times in zip(*turns, strict=True))])
    return ["Workers", "Our ms a pass", "torch's loader"], rows


def state(smoke: bool) -> script.Table:
    data = dt.ImageFolder(script.prepared("png-32", smoke).data.path / "folder", T.ToTensor())
    count = 1000 if smoke else 1_300_000
    data.samples = [(data.samples[number % len(data)][0], number % 1000) for number in range(count)]
    loader = dt.DataLoader(data, 256, shuffle=True, num_workers=0)
    loader.state_dict()  # It hashes the names once after they have been replaced.
    between = median(milliseconds(loader.state_dict) for _ in range(21))
    batches = iter(loader)
    next(batches)
    inside = median(milliseconds(loader.state_dict) for _ in range(21))
    return ["Pictures", "ms between passes", "ms inside a pass"], [[f"{count:,}", f"{between:.2f}", f"{inside:.2f}"]]


if __name__ == "__main__":
    script.main(__doc__, workers, state)
