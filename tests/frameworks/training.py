"""Two epochs under each framework on two ranks. Each function saves at `SAVED`, and gives the final weights."""

import lightning
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import dali_torch as dt
from dali_torch.integrations.transformers import Trainer
from tests.frameworks.models import Module, Network, error, hugging_face, lightning_trainer

STEPS, SAVED = 4, 6  # Of an epoch, and in all.


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        return {"id": index, "noise": torch.rand(())}


def loader():
    return dt.DataLoader(dt.from_dataset(Augmented()), 4, shuffle=True, num_workers=0)


def weights(model):
    return [parameter.item() for parameter in model.parameters()]


def with_lightning(folder, resume, after_step):
    model = Module(loader, estimates=True)
    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED)
    watcher = LambdaCallback(on_train_batch_end=lambda trainer, *_: after_step(trainer.global_step))
    lightning_trainer(2, callbacks=[saver, watcher]).fit(model, ckpt_path=folder / "saved.ckpt" if resume else None)
    return weights(model)


def with_fabric(folder, resume, after_step):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model, ours = torch.nn.Linear(1, 1), loader()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    batches, state = fabric.setup_dataloaders(ours), {"model": model, "optimizer": optimizer, "loader": ours, "step": 0}
    if resume:
        fabric.load(folder / "saved", state)
    for _ in range(state["step"] // STEPS, 2):
        for batch in batches:
            optimizer.zero_grad()
            fabric.backward(error(model, **batch))
            optimizer.step()
            state["step"] += 1
            if state["step"] == SAVED:
                fabric.save(folder / "saved", state)
            after_step(state["step"])
    return weights(model)


def with_accelerate(folder, resume, after_step, stateful=False):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
    model = torch.nn.Linear(1, 1)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.5), loader())
    step = SAVED if resume else 0
    if resume:
        accelerator.load_state(folder)
    for _ in range(step // STEPS, 2):
        for batch in batches if stateful else accelerator.skip_first_batches(batches, step % STEPS):
            optimizer.zero_grad()
            accelerator.backward(error(model, **batch))
            optimizer.step()
            if (step := step + 1) == SAVED:
                accelerator.save_state(folder)
            after_step(step)
    return weights(model)


def with_stateful_accelerate(folder, resume, after_step):
    return with_accelerate(folder, resume, after_step, stateful=True)


def with_trainer(folder, resume, after_step):
    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    trainer = hugging_face(
        Trainer, folder, dt.from_dataset(Augmented()), Network(), save_strategy="steps", save_steps=SAVED
    )
    trainer.add_callback(Watcher())
    trainer.train(resume or None)
    return weights(trainer.model)


RUNS = [with_lightning, with_fabric, with_accelerate, with_stateful_accelerate, with_trainer]
