import io

import pytest
import torch
import torchvision
from PIL import Image
from timm.data import create_loader

import dali_torch as dt
from dali_torch.integrations.frames import UnknownInternals
from tests.records import example, write_records

STORED = list(range(16))
FEATURES = dt.Image("image"), dt.Int64("label")
DATASETS = {
    "folder": lambda **options: dt.ImageFolder("pictures", **options),
    "seeded folder": lambda **options: dt.ImageFolder("pictures", seed=1, **options),
    "list": lambda **options: dt.ImageList("pictures/*/*.png", STORED, **options),
    "adopted": lambda **options: dt.from_dataset(torchvision.datasets.ImageFolder("pictures"), seed=1, **options),
    "records": lambda **options: dt.TFRecordDataset("train.tfrecord", features=FEATURES, **options),
}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    Image.new("RGB", (20, 20)).save(file := io.BytesIO(), "PNG")
    for label in STORED:
        (tmp_path / f"pictures/{label:02}").mkdir(parents=True)
        (tmp_path / f"pictures/{label:02}/0.png").write_bytes(file.getvalue())
    write_records(tmp_path / "train.tfrecord", (example(image=file.getvalue(), label=label) for label in STORED))


def epochs(dataset, **options):
    loader = create_loader(dataset, 16, 4, device=torch.device("cpu"), **{"num_workers": 0, **options})
    return [[label for _, labels in loader for label in labels.tolist()] for _ in range(2)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "use_prefetcher": False}])
@pytest.mark.parametrize("name", DATASETS)
def test_training_is_shuffled_and_validation_is_not(name, options):
    dataset = DATASETS[name]()
    first, second = epochs(dataset, is_training=True, **options)
    assert sorted(first) == sorted(second) == STORED != first != second
    assert epochs(dataset, is_training=False, **options) == [STORED] * 2


def test_stored_order_can_be_asked_for():
    assert epochs(DATASETS["records"](shuffle=False), is_training=True) == [STORED] * 2


def test_a_renamed_argument_is_noticed(monkeypatch):
    names = tuple("training" if name == "is_training" else name for name in create_loader.__code__.co_varnames)
    monkeypatch.setattr(create_loader, "__code__", create_loader.__code__.replace(co_varnames=names))
    with pytest.raises(UnknownInternals, match="timm"):
        create_loader(DATASETS["records"](), 16, 4, True)
