"""The loader's speed under each training framework, against a bare `for` loop.

    python -m benchmarks.frameworks

One process reads the `train` job, and takes a step of a one-weight model for each batch; the bare loop has no model.
The contenders take turns. Each turn times the epochs after its first, with what the framework does between them.
"""

import logging
import os
import tempfile
import time
import warnings
from statistics import median
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import accelerate
import lightning
import torch
import transformers

import dali_torch as dt
from benchmarks import script
from benchmarks.contenders import ours
from benchmarks.jobs import Job
from dali_torch.integrations.transformers import Trainer

TURNS, EPOCHS = 7, 5


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.times = torch.nn.Parameter(torch.ones(())), list[float]()

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.times.append(time.perf_counter())
        return {"loss": self.weight * images[0, 0, 0, 0]}

    def training_step(self, batch: Any) -> torch.Tensor:
        return self(*batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def loader(job: Job) -> dt.DataLoader:
    return dt.DataLoader(ours.dataset(job), job.batch, shuffle=True)


def loop(model: Any, optimizer: Any, batches: Any, backward: Any) -> None:
    for _ in range(EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            backward(model(*batch)["loss"])
            optimizer.step()


def bare(job: Job, model: Model) -> None:
    batches = loader(job)
    model.times += [time.perf_counter() for _ in range(EPOCHS) for _ in batches]


def with_lightning(job: Job, model: Model) -> None:
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **off).fit(model, loader(job))


def with_fabric(job: Job, model: Model) -> None:
    fabric = lightning.Fabric(accelerator="cpu")
    loop(*fabric.setup(model, model.configure_optimizers()), fabric.setup_dataloaders(loader(job)), fabric.backward)


def with_accelerate(job: Job, model: Model) -> None:
    accelerator = accelerate.Accelerator(cpu=True)
    loop(*accelerator.prepare(model, model.configure_optimizers(), loader(job)), accelerator.backward)


def with_trainer(job: Job, model: Model) -> None:
    off = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": job.batch, "num_train_epochs": EPOCHS}
        trainer = Trainer(model, transformers.TrainingArguments(folder, **sizes, **off), None, ours.dataset(job))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


CONTENDERS = {
    "Bare loop": bare,
    "Lightning": with_lightning,
    "Fabric": with_fabric,
    "Accelerate": with_accelerate,
    "`dali_torch.integrations.transformers.Trainer`": with_trainer,
}


def frameworks(smoke: bool) -> script.Table:
    job, speeds = script.prepared("train", smoke), {name: list[float]() for name in CONTENDERS}
    for _ in range(1 if smoke else TURNS):
        for name, run in CONTENDERS.items():
            run(job, model := Model())
            seconds = model.times[-1] - model.times[len(model.times) // EPOCHS - 1]
            speeds[name].append(job.data.count * (EPOCHS - 1) / seconds)
    whole = median(speeds["Bare loop"])
    return ["Under", "Samples a second, median", "Range", "Of the bare loop"], [
        [name, f"{median(each):,.0f}", f"{min(each):,.0f} to {max(each):,.0f}", f"{median(each) / whole:.0%}"]
        for name, each in speeds.items()
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    script.main(__doc__, frameworks)
