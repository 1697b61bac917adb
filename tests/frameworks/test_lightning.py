import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import dali_torch as dt
from dali_torch.integrations import lightning as integration
from dali_torch.integrations.frames import UnknownInternals
from tests.frameworks.models import Module, lightning_trainer
from tests.numbered import flat, ids, numbered


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("step", [4, 10, 14])
def test_resumes_when_configure_optimizers_has_counted_the_steps(records, tmp_path, step, sampled):
    def loader():
        order = {"sampler": torch.utils.data.RandomSampler(range(40))} if sampled else {"shuffle": True}
        return dt.DataLoader(numbered(records), 4, **order)

    whole, again = Module(loader, estimates=True), Module(loader, estimates=True)
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=step, save_top_k=-1)
    lightning_trainer(max_epochs=3, callbacks=[saver]).fit(whole)
    lightning_trainer(max_epochs=3).fit(again, ckpt_path=tmp_path / f"saved/step={step}.ckpt")
    assert again.trained == whole.trained[step:]


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("iterable", [False, True])
def test_overfit_batches_repeats_the_first_batches(records, hook, iterable):
    def loader():
        data = numbered(records, shuffle=True) if iterable else dt.from_dataset([{"id": n} for n in range(40)])
        return dt.DataLoader(data, 4, shuffle=True, num_workers=0)

    model = Module(loader)
    lightning_trainer(max_epochs=3, overfit_batches=2).fit(model, None if hook else loader())
    assert flat(model.trained) == list(range(8)) * 3


def test_one_device_reads_everything_whatever_the_variables_say(records, monkeypatch):
    trainer, fabric, model = lightning_trainer(), lightning.Fabric(accelerator="cpu", devices=1), Module()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = dt.DataLoader(numbered(records), 4)
    trainer.test(model, loader, verbose=False)
    assert len(loader) == 5
    assert flat(model.validated) == flat(ids(fabric.setup_dataloaders(loader))) == list(range(40))


def test_auto_is_the_frameworks_device(records, monkeypatch):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    monkeypatch.setattr(fabric.strategy, "_root_device", torch.device("meta"))
    batches = fabric.setup_dataloaders(dt.DataLoader(numbered(records), 4, device="auto"), move_to_device=False)
    assert next(iter(batches))["id"].is_meta


def test_a_moved_trainer_is_noticed(records, monkeypatch):
    monkeypatch.setattr(integration, "_TRAINERS", ("elsewhere",))
    with pytest.raises(UnknownInternals, match="Lightning"):
        lightning_trainer().fit(Module(), dt.DataLoader(numbered(records), 4))


def test_a_renamed_setting_is_noticed(records):
    trainer = lightning_trainer()
    connector = trainer._accelerator_connector
    trainer._data_connector._requires_distributed_sampler = lambda _: False
    del connector.use_distributed_sampler
    with pytest.raises(UnknownInternals, match="use_distributed_sampler"):
        trainer.fit(Module(), dt.DataLoader(numbered(records), 4))


def test_a_fabric_that_sets_loaders_up_differently_is_noticed(records, monkeypatch):
    monkeypatch.setattr("lightning.fabric.fabric._auto_add_worker_init_fn", lambda *_: None)
    batches = lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(dt.DataLoader(numbered(records), 4))
    with pytest.raises(UnknownInternals, match="Fabric"):
        next(iter(batches))
