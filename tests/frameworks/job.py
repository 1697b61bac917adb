"""One of two ranks that run each framework. It writes what it saw to `<folder>/first-<rank>.json`, and is killed."""

import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import lightning
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data as td

import dali_torch as dt
from dali_torch.integrations.transformers import Trainer
from dali_torch.order.sampling import Lanes
from dali_torch.sources.reader import Reader
from tests.frameworks.models import Module as Model
from tests.frameworks.models import hugging_face, lightning_trainer
from tests.frameworks.training import RUNS, SAVED
from tests.numbered import flat, ids, numbered

RANK = int(os.environ["RANK"])
trainer = partial(lightning_trainer, 2)
FOLDER = Path(sys.argv[1])


def mark(batch):
    return {"id": batch["id"] + 100}


def data(**options):
    return numbered(FOLDER / "data.tfrecord", **options)


def subset():
    return td.Subset(data(), range(1, len(data()), 2))


def foreign(size=12):
    return [{"id": number} for number in range(size)]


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


def drawn(dataset=None):
    return loader(dataset, sampler=td.SubsetRandomSampler(range(1, 25, 2)))


def weighted():
    return loader(sampler=td.WeightedRandomSampler([0, 1] * 12, 40))


class Own(td.Sampler):
    """A user's sampler. It shuffles with torch's generator."""

    def __init__(self, indexes):
        self.indexes = indexes

    def __len__(self):
        return len(self.indexes)

    def __iter__(self):
        return (self.indexes[place] for place in torch.randperm(len(self)))


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        self.pairs = [batch_indices[0], ids(predictions)]


def as_if_remote():
    return mock.patch.object(Reader, "lanes", lambda self, shuffle, world_size, memory: Lanes(world_size, 8))


def samplers(name, read):
    """`read` gives the batches of a loader under a framework."""
    torch.manual_seed(RANK)
    yield f"{name} drawn", read(drawn())
    yield f"{name} map-style drawn", read(drawn(dt.from_dataset(foreign(25))))
    yield f"{name} own", read(loader(sampler=Own(range(25))))
    yield f"{name} sampler", read(sampled())
    yield f"{name} explicit", read(loader(sampler=Own(range(RANK, 24, 2)), rank=RANK, world_size=2))
    yield f"{name} weighted", read(weighted())
    yield f"{name} unclear", refusal(lambda: read(loader(sampler=Own(range(RANK, 24, 2)))))


def trained(batches, **options):
    model = Model()
    trainer(max_epochs=1, **options).fit(model, batches)
    return model.trained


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
    yield "fit drawn", fit("drawn", drawn)
    yield from samplers("lightning", trained)
    yield "left open", [trained(loader()), trained(loader(shuffle=False))]
    orders = []
    for seed in (1, 1, 2):
        with mock.patch.dict(os.environ):
            lightning.seed_everything(seed, verbose=False)
            orders.append(trained(loader(shuffle=True)))
    yield "seed_everything", orders
    yield "unsharded", refusal(partial(trained, use_distributed_sampler=False), loader())
    yield "unsharded weighted", trained(weighted(), use_distributed_sampler=False)
    with as_if_remote():
        trainer(callbacks=[writer := Writer("epoch")]).predict(Model(), loader())
    yield "writer", writer.pairs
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
    yield from samplers("fabric", lambda batches: ids(fabric.setup_dataloaders(batches)))
    strategy = ModelParallelStrategy(lambda model, mesh: model, data_parallel_size=1, tensor_parallel_size=2)
    parallel = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    parallel.launch()
    yield "fabric partners", ids(parallel.setup_dataloaders(loader(shuffle=True)))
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
    yield from samplers("accelerate", lambda batches: ids(accelerator.prepare(batches)))
    prepared = accelerator.prepare(drawn())
    yield "accelerate redraws", [ids(prepared), ids(prepared)]
    yield "gather sampler", ids(map(accelerator.gather_for_metrics, accelerator.prepare(loader(sampler=range(25)))))
    with as_if_remote():
        yield "gather remote", ids(map(accelerator.gather_for_metrics, accelerator.prepare(loader())))
    with mock.patch.object(accelerator.state, "device_mesh", init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))):
        yield "accelerate partners", ids(accelerator.prepare(loader(shuffle=True)))
    yield (
        "accelerate foreign",
        [mark(batch)["id"].tolist() for batch in accelerator.prepare(dt.DataLoader(foreign(), 3))],
    )
    for dispatch, workers in [(True, 0), (False, 1)]:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        prepared = accelerator.prepare(td.DataLoader(data(shuffle=True), 4, num_workers=workers))
        yield f"gather torch {dispatch}", ids(accelerator.gather_for_metrics(mark(batch)) for batch in prepared)


def hugging_face_scenarios():
    for name, kind, dataset in [("ours", Trainer, data), ("stock", transformers.Trainer, partial(data, shuffle=True))]:
        whole = hugging_face(kind, FOLDER / name, dataset(), save_strategy="steps", save_steps=5)
        whole.train()
        whole.accelerator.wait_for_everyone()
        again = hugging_face(kind, FOLDER / "again", dataset())
        again.train(str(FOLDER / name / "checkpoint-5"))
        yield f"trainer {name}", {"trained": whole.model.trained, "resumed": again.model.trained}
    for size in (1, 4, 32):
        ours = hugging_face(Trainer, FOLDER / "again", None, per_device_eval_batch_size=size)
        loss = ours.evaluate(data())["eval_loss"]
        yield f"trainer predicts by {size}", [flat(ours.predict(data()).predictions.tolist()), loss]


class Interrupted(Exception):
    pass


def interrupt(step):
    if step > SAVED:
        raise Interrupted


def whole_runs():
    for run in RUNS:
        torch.manual_seed(RANK)
        yield f"whole {run.__name__}", run(FOLDER / "whole runs" / run.__name__, False, lambda step: None)
    for run in RUNS:
        torch.manual_seed(RANK)
        with suppress(Interrupted):
            run(FOLDER / run.__name__, False, interrupt)


if __name__ == "__main__":
    results = {}
    try:
        for scenarios in (
            trainer_scenarios,
            fabric_scenarios,
            accelerate_scenarios,
            hugging_face_scenarios,
            whole_runs,
        ):
            results.update(scenarios())
    except Exception:
        traceback.print_exc()
        os._exit(1)  # The other rank may be waiting in a collective.
    (FOLDER / f"first-{RANK}.json").write_text(json.dumps(results))
    with suppress(RuntimeError):  # The other rank may be dead by now.
        torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
