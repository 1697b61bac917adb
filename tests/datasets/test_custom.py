"""`from_dataset`, and sources that users write."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
import torchvision
from torch.utils import data as td

import dali_torch as dt
from tests.cifar import trust, write_archive
from tests.sources import AUGMENT, assert_same, image_folder, jpeg, labels, pictures


class Noisy(td.Dataset):
    broken = None

    def __len__(self):
        return 21

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("image file is truncated")
        return torch.rand(2), index


class Numbered(dt.Source):
    """The samples of `tests.sources.pictures`."""

    def __init__(self, bad=None, **options):
        super().__init__(**options)
        self.bad = bad

    def __len__(self):
        return 20

    def fingerprint(self):
        return "numbered"

    def read(self, ids):
        if self.bad in ids:
            raise dt.DataError("it is torn.", record=self.bad)
        return dt.Pictures(list(map(jpeg, ids.tolist())), AUGMENT), ids


@pytest.mark.parametrize("make", [lambda: dt.from_dataset(Noisy()), Numbered])
def test_they_are_dealt_and_resumed(make):
    ranks = [dt.DataLoader(make(), 4, True, num_workers=1, seed=1, rank=rank, world_size=2) for rank in range(2)]
    steps = zip(*ranks, strict=True)
    seen, state = labels(next(steps)), ranks[0].state_dict()
    resumed = dt.DataLoader(make(), 4, True, num_workers=0, rank=1, world_size=2)
    resumed.load_state_dict(state)
    rest = list(steps)
    assert_same(list(resumed), [step[1] for step in rest])
    assert sorted(seen + labels(batch for step in rest for batch in step)) == list(range(len(make())))


@pytest.mark.parametrize("name", ["ImageFolder", "CIFAR10"])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: td.Subset(data, [4, 0, 2])])
def test_torchvisions_classes_take_the_fast_path(tmp_path, monkeypatch, name, wrap):
    if name == "CIFAR10":
        trust(monkeypatch.setattr, write_archive(tmp_path, name, unpack=True))
    root = tmp_path if name == "CIFAR10" else image_folder(tmp_path, 9).root
    ours, theirs = (getattr(module, name)(root, transform=AUGMENT) for module in (dt, torchvision.datasets))
    loaders = [dt.DataLoader(data, 4, True, seed=0) for data in (wrap(ours), dt.from_dataset(wrap(theirs)))]
    assert "decoder: RandomResizedCrop" in repr(loaders[1])
    assert loaders[0].state_dict() == loaders[1].state_dict()
    assert_same(*map(list, loaders))


def test_attributes_are_the_wrapped_datasets(tmp_path):
    theirs = torchvision.datasets.ImageFolder(image_folder(tmp_path, 3).root)
    data = dt.from_dataset(theirs)
    data.transform = AUGMENT
    copy.copy(data).transform = None
    assert (data.classes, theirs.transform) == (theirs.classes, AUGMENT)
    assert next(iter(dt.DataLoader(data, 3)))[0].shape == (3, 3, 16, 16)
    with pytest.raises(TypeError, match="map-style"):
        dt.from_dataset(iter([]))


def test_a_source_gives_the_pixels_of_records_alone_and_in_a_mix(tmp_path):
    records = pictures(tmp_path, 20)
    for ours, expected in ((Numbered(), records), (Numbered() + records, records + records)):
        assert_same(*(list(dt.DataLoader(data, 6, True, seed=0, num_workers=2)) for data in (ours, expected)))
    assert "decoder: RandomResizedCrop" in repr(dt.DataLoader(Numbered()))
    assert labels(td.DataLoader(Numbered(), 6)) == [label for _, label in islice(Numbered(), 20)] == list(range(20))


def test_bad_samples_are_named_or_replaced():
    torn = Noisy()
    torn.broken = 0
    with pytest.raises(dt.DataError, match="Numbered, record 0: it is torn"):
        list(dt.DataLoader(Numbered(bad=0), 4))
    with pytest.raises(OSError, match="truncated"):
        list(dt.DataLoader(dt.from_dataset(torn), 4))
    for data in (Numbered(bad=0, on_error="replace"), dt.from_dataset(torn, on_error="replace")):
        with pytest.warns(UserWarning, match="record 0"):
            assert labels(batch[1][info.valid] for batch, info in dt.DataLoader(data, 4).with_info())[:2] == [1, 2]


@pytest.mark.parametrize(
    ("read", "message"), [(lambda ids: np.zeros(7), "another length"), (lambda ids: (ids, 3), "gave a int")]
)
def test_a_source_that_breaks_the_contract_is_told(read, message):
    source = Numbered()
    source.read = read
    with pytest.raises((TypeError, ValueError), match=message):
        list(dt.DataLoader(source, 4))


@pytest.mark.parametrize("collate_fn", [None, lambda samples: td.default_collate(samples[::-1])])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_tensor_dataset_gives_torchs_batches_also_after_a_change(workers, collate_fn):
    rows = td.TensorDataset(torch.arange(42.0).view(2, 21).T, torch.arange(21))
    listed = [(torch.ones(2), torch.tensor(7))] * 3
    for dataset in (rows, td.ConcatDataset([td.Subset(rows, [5, 1, 20]), listed, rows])):
        with dt.DataLoader(dt.from_dataset(dataset), 4, num_workers=workers, collate_fn=collate_fn) as loader:
            for _ in range(2):
                batches = list(loader)
                torch.testing.assert_close(batches, list(td.DataLoader(dataset, 4, collate_fn=collate_fn)))
                batches[0][0].zero_()
                assert rows.tensors[0][1].all()
                rows.tensors[1].add_(1)
