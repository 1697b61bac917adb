"""One of two ranks that run Lightning and Accelerate. It writes what each scenario saw to `<folder>/<rank>.json`."""

import json
import os
import sys
import traceback
from itertools import islice
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data as td

import dali_torch as dt
from tests.numbered import ids, numbered

FOLDER = Path(sys.argv[1])


def mark(batch):
    return {"id": batch["id"] + 100}


def data(**options):
    return numbered(FOLDER / "data.tfrecord", **options)


def subset():
    return td.Subset(data(), range(1, len(data()), 2))


def foreign():
    return [{"id": number} for number in range(12)]


def loader(dataset=None, **options):
    return dt.DataLoader(data() if dataset is None else dataset, 4, num_workers=0, batch_transform=mark, **options)


def sampled():
    return loader(sampler=td.DistributedSampler(range(24)))


def refusal(function, *args):
    try:
        function(*args)
    except (TypeError, ValueError) as error:
        return str(error)
    return "accepted"


class Model(lightning.LightningModule):
    def __init__(self, make=None):
        super().__init__()
        self.layer, self.make, self.trained, self.validated = torch.nn.Linear(1, 1), make, [], []

    def train_dataloader(self):
        return self.make()

    predict_dataloader = train_dataloader

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return self.layer(batch["id"][:, None] / 100).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["id"].tolist())

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **options)


def fit(name, make):
    saver = ModelCheckpoint(FOLDER / name, "{step}", every_n_train_steps=1, save_top_k=-1)
    model, resumed = Model(make), {}
    trainer(enable_checkpointing=True, callbacks=[saver]).fit(model, val_dataloaders=loader())
    steps = len(model.trained) // 2
    for step in (1, steps, steps + 1):
        again = Model(make)
        trainer().fit(again, val_dataloaders=loader(), ckpt_path=FOLDER / name / f"step={step}.ckpt")
        resumed[step] = again.trained
    return {"trained": model.trained, "validated": model.validated, "resumed": resumed}


def trainer_scenarios():
    yield "fit", fit("whole", lambda: loader(shuffle=True))
    yield "fit subset", fit("subset", lambda: loader(subset(), shuffle=True))
    yield "fit sampler", fit("sampler", sampled)
    model = Model()
    trainer().validate(model, loader(subset()), verbose=False)
    yield "validate subset", model.validated
    makers = {"": loader, " subset": lambda: loader(subset()), " sampler": sampled}
    for name, make in {
        **makers,
        " foreign": lambda: dt.DataLoader(foreign(), batch_size=4, drop_last=True, batch_transform=mark),
    }.items():
        yield f"predict{name}", ids(trainer().predict(Model(), make()))
        yield f"predict in a hook{name}", ids(trainer().predict(Model(make)))


def fabric_scenarios():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    yield "fabric subset", ids(fabric.setup_dataloaders(loader(subset())))
    yield "fabric foreign", ids(fabric.setup_dataloaders(loader(foreign())))
    first, second = loader(shuffle=True), loader(shuffle=True)
    wrapped = fabric.setup_dataloaders(first)
    yield "fabric", ids(wrapped)
    batches = iter(wrapped)
    next(batches)
    second.load_state_dict(first.state_dict())
    resumed = fabric.setup_dataloaders(second)
    yield "fabric resume", [[ids(resumed), ids(resumed)], [ids(batches), ids(wrapped)]]


def accelerate_scenarios():
    configuration = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=configuration)
    prepared = accelerator.prepare(loader(shuffle=True))
    yield "accelerate", ids(prepared)
    batches = iter(prepared)
    ids(islice(batches, 2))
    accelerator.save_state(FOLDER / "state")
    accelerator.wait_for_everyone()
    rest = [ids(batches), ids(prepared)]
    accelerator.load_state(FOLDER / "state")
    yield "accelerate resume", [[ids(prepared), ids(prepared)], rest]
    synchronised = []
    for _ in prepared:
        with accelerator.accumulate():
            synchronised.append(accelerator.sync_gradients)
    yield "accumulate", synchronised
    for policy in ("split", "pad"):
        prepared = accelerator.prepare(loader(last_batch=policy))
        yield f"gather {policy}", ids(map(accelerator.gather_for_metrics, prepared))
        yield f"gather objects {policy}", [accelerator.gather_for_metrics(batch["id"].tolist()) for batch in prepared]
    yield "accelerate subset", ids(accelerator.prepare(loader(subset())))
    yield "skip_first_batches", refusal(skip_first_batches, prepared, 1)
    yield "prepare foreign", refusal(accelerator.prepare, loader(foreign()))
    yield "prepare sampler", refusal(accelerator.prepare, loader(sampler=td.RandomSampler(range(5))))
    yield (
        "accelerate foreign",
        [mark(batch)["id"].tolist() for batch in accelerator.prepare(dt.DataLoader(foreign(), 3))],
    )
    for dispatch, workers in [(True, 0), (False, 1)]:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        prepared = accelerator.prepare(td.DataLoader(data(shuffle=True), 4, num_workers=workers))
        yield f"gather torch {dispatch}", ids(accelerator.gather_for_metrics(mark(batch)) for batch in prepared)


if __name__ == "__main__":
    results = {}
    try:
        for scenarios in (trainer_scenarios, fabric_scenarios, accelerate_scenarios):
            results.update(scenarios())
    except Exception:
        traceback.print_exc()
        os._exit(1)  # The other rank may be waiting in a collective.
    (FOLDER / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
