"""`dt.TFDS` and `dt.RLDS`, with the loader's default settings."""

from collections.abc import Iterator
from typing import Any

from torchvision import transforms as T

from benchmarks.batches import Batch, Run
from benchmarks.contenders.compose import recipe
from benchmarks.contenders.ours import VERSION as VERSION
from benchmarks.contenders.ours import variants as variants
from benchmarks.jobs import Job
from benchmarks.suites.tfds import CAMERAS, HISTORY, HORIZON, StepsJob, folder
from dali_torch import RLDS, TFDS, DataLoader


def steps(job: Job, path: Any = None, split: str = "train") -> RLDS:
    resized = T.RandomResizedCrop(job.size, scale=(0.8, 1), ratio=(0.9, 1.1))
    crop = T.RandomCrop(job.size) if job.recipe == "crop" else resized
    return RLDS(path or folder(job.data), split, ["observation", "action"], crop, HISTORY, HORIZON)


class Columns:
    def __init__(self, loader: DataLoader) -> None:
        self._loader, self.close = loader, loader.close

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            if "image" in batch:
                yield batch["image"], batch["label"]
            else:
                yield *(batch["observation"][key] for key in (*CAMERAS, "state")), batch["action"]


def build(job: Job) -> Run:
    data = steps(job) if isinstance(job, StepsJob) else TFDS(folder(job.data), "train", transform=recipe(job))
    return Run(Columns(DataLoader(data, job.batch, shuffle=True)), fills_cache=True)
