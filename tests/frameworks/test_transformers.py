import doctest

import psutil
import pytest
import torch
import transformers
from PIL import Image
from torchvision import transforms as T

import dali_torch as dt
from dali_torch.integrations.frames import UnknownInternals
from dali_torch.integrations.transformers import Trainer
from tests.frameworks.models import hugging_face
from tests.numbered import flat, numbered
from tests.records import example, write_records

STORED = list(range(40))


class WithOurLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return dt.DataLoader(self.train_dataset, 4, shuffle=True)

    def get_test_dataloader(self, dataset):
        return dt.DataLoader(dataset, 4, last_batch="pad")


class WithOurLoaderPrepared(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(dt.DataLoader(self.train_dataset, 4, shuffle=True))


def trained(kind, dataset, resume=None, **options):
    trainer = hugging_face(kind, "out", dataset, **options)
    trainer.train(resume)
    return trainer.model.trained


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        (transformers.Trainer, {}, {}),
        (transformers.Trainer, {}, {"dataloader_num_workers": 2}),
        (transformers.Trainer, {"shuffle": True}, {}),
        (WithOurLoader, {}, {}),
        (WithOurLoaderPrepared, {}, {}),
        (Trainer, {}, {}),
        (Trainer, {}, {"gradient_accumulation_steps": 3}),
        (Trainer, {}, {"collator": torch.utils.data.default_collate}),
    ],
)
def test_shuffles_and_resumes(records, kind, settings, options):
    whole = trained(kind, numbered(records, **settings), save_strategy="steps", save_steps=1, **options)
    first, second = flat(whole[:10]), flat(whole[10:])
    assert sorted(first) == sorted(second) == STORED != first != second
    places = {2: 6, 4: 10, 5: 13} if "gradient_accumulation_steps" in options else {4: 4, 10: 10, 14: 14}
    for step, place in places.items():
        assert trained(kind, numbered(records, **settings), f"out/checkpoint-{step}", **options) == whole[place:]


@pytest.mark.parametrize("kind", [transformers.Trainer, Trainer])
def test_order_follows_what_the_user_has_said(records, kind):
    assert flat(trained(kind, numbered(records, shuffle=False))) == STORED * 2
    assert flat(trained(kind, numbered(records), train_sampling_strategy="sequential")) == STORED * 2
    orders = [trained(kind, numbered(records), **seeds) for seeds in ({"seed": 1}, {"seed": 2}, {"data_seed": 1})]
    assert orders[0] == orders[2] != orders[1]
    mixed = flat(trained(kind, dt.Mix([numbered(records)])))
    assert sorted(mixed) == sorted(STORED * 2) and mixed[:40] != STORED


@pytest.mark.parametrize("kind", [transformers.Trainer, WithOurLoader, Trainer])
def test_the_training_data_is_predicted_in_stored_order(records, kind):
    data = numbered(records)
    trainer = hugging_face(kind, "out", data)
    trainer.train()
    assert flat(trainer.predict(data).predictions.tolist()) == STORED
    assert flat(trainer.predict(torch.utils.data.Subset(data, range(11))).predictions.tolist()) == STORED[:11]
    assert flat(batch["id"].tolist() for batch in torch.utils.data.DataLoader(data, 4)) == STORED


def test_a_look_at_the_loader_before_training_changes_nothing(records):
    def run(seed):
        torch.manual_seed(seed)
        next(iter(loader := dt.DataLoader(numbered(records), 4, shuffle=True)))
        trainer = hugging_face(transformers.Trainer, "out", loader.dataset)
        trainer.get_train_dataloader = lambda: loader
        trainer.train()
        return trainer.model.trained

    assert run(1) == run(2)


def test_evaluations_leave_no_workers_behind(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "0.png")
    data = dt.ImageList(["0.png"] * 8, [0] * 8, T.ToTensor())
    trainer = hugging_face(Trainer, "out", None, Classifier(), dataloader_num_workers=1, label_names=["labels"])
    trainer.evaluate(data)
    before = set(psutil.Process().children())
    trainer.evaluate(data)
    assert trainer.callback_handler.eval_dataloader.stats()["workers"].count("process")
    assert set(psutil.Process().children()) <= before


def test_a_sampler_of_a_subclass_is_used(records):
    class Reversed(Trainer):
        def _get_train_sampler(self):
            return STORED[::-1]

    assert flat(trained(Reversed, numbered(records))) == STORED[::-1] * 2


def test_a_wrapped_dataset_must_say_whether_to_shuffle(records):
    with pytest.raises(ValueError, match="shuffle=True"):
        trained(transformers.Trainer, torch.utils.data.ChainDataset([numbered(records)]))


class Classifier(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.trained = []

    def forward(self, pixels, labels):
        self.trained += labels.tolist()
        return {"loss": super().forward(pixels.mean()[None]).sum()}


def as_inputs(samples):
    return dict(zip(["pixels", "labels"], torch.utils.data.default_collate(samples), strict=True))


@pytest.mark.parametrize(
    ("kind", "collator"), [(transformers.Trainer, as_inputs), (Trainer, as_inputs), (Trainer, None)]
)
@pytest.mark.parametrize("listed", [False, True])
def test_folders_are_shuffled(tmp_path, kind, collator, listed):
    for label in range(12):
        (tmp_path / f"pictures/{label:02}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / f"pictures/{label:02}/0.png")
    data = dt.ImageFolder("pictures", T.ToTensor())
    data = dt.ImageList([path for path, _ in data.samples], data.targets, T.ToTensor()) if listed else data
    labels = trained(kind, data, model=Classifier(), collator=collator, num_train_epochs=1)
    assert sorted(labels) == list(range(12)) != labels


@pytest.mark.parametrize("remove", [False, True])
def test_whole_batches_are_what_the_default_collator_makes(records, remove):
    features = {"id": dt.Int64("id"), "label": dt.Int64("id"), "unused": dt.Int64("id")}
    data = dt.TFRecordDataset(records, features=features)
    ours, stock = (
        next(iter(hugging_face(kind, "out", data, remove_unused_columns=remove).get_test_dataloader(data)))
        for kind in (Trainer, transformers.Trainer)
    )
    torch.testing.assert_close(ours, stock)


def test_other_datasets_are_read_as_usual():
    data = [{"id": number} for number in STORED]
    assert trained(Trainer, data) == trained(transformers.Trainer, data)


def test_the_docstrings_example():
    write_records("train.tfrecord", (example(label=number, weight=number / 2) for number in range(12)))
    test = doctest.DocTestParser().get_doctest(Trainer.__doc__, {"dt": dt, "torch": torch}, "Trainer", None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


def test_a_renamed_hook_is_noticed(records, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(UnknownInternals, match="get_resumed_dataloader"):
        trained(Trainer, numbered(records))


def test_a_renamed_training_loop_is_noticed(records, monkeypatch):
    method = transformers.Trainer.get_batch_samples
    monkeypatch.setattr(method, "__code__", method.__code__.replace(co_name="fetch"))
    with pytest.raises(UnknownInternals, match="transformers"):
        trained(transformers.Trainer, numbered(records))
