"""CIFAR and ImageFolder against torchvision's classes."""

import multiprocessing

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import Subset
from torchvision import transforms as T

import dali_torch as dt
from tests.cifar import trust, write_archive
from tests.sources import assert_same, cifar, jpeg, labels

NORMALISED = T.Compose([T.CenterCrop(24), T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])])


@pytest.fixture(params=["CIFAR10", "CIFAR100", "ImageFolder"])
def pair(request, tmp_path, monkeypatch):
    """Our dataset and torchvision's, of the same files."""
    if request.param == "ImageFolder":
        for number, name in enumerate(
            ["b/2.jpg", "b/10.JPEG", "a/deep/x.png", "a/y.jpg", "10/z.jpg", "9/z.jpg", "9/z.txt"]
        ):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(jpeg(number))
    else:
        trust(monkeypatch.setattr, write_archive(tmp_path, request.param, unpack=True))
    return [getattr(module, request.param)(tmp_path) for module in (dt, torchvision.datasets)]


def test_attributes_and_samples(pair):
    ours, theirs = pair
    for name in ("classes", "class_to_idx", "targets", "samples", "imgs", "data", "train", "extensions"):
        if hasattr(theirs, name):
            np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
    assert len(ours) == len(theirs)
    for index in (0, 3, -1):
        (picture, label), expected = ours[index], theirs[index]
        assert (picture.mode, picture.tobytes(), label) == (expected[0].mode, expected[0].tobytes(), expected[1])
        assert type(label) is int


def test_indexing_follows_torchs_generator(tmp_path):
    data, runs = cifar(tmp_path, 10), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([data[1][0], data[1][0]])
    assert_same(*runs)
    assert not torch.equal(*runs[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_follow_changes_between_epochs(pair, workers):
    ours, theirs = dt.DataLoader(pair[0], 4, num_workers=workers), torch.utils.data.DataLoader(pair[1], 4)

    def relabel(data):
        data.targets[0] = 7
        if hasattr(data, "samples"):
            data.samples[1] = data.samples[1][0], 9

    def shrink(data):
        for name in {"data", "targets", "samples"} & set(vars(data)):
            setattr(data, name, getattr(data, name)[:5])

    changes = [
        lambda data: setattr(data, "transform", T.Compose(list(NORMALISED.transforms))),
        relabel,
        lambda data: data.transform.transforms.append(T.CenterCrop(8)),
        lambda data: setattr(data, "target_transform", lambda label: label + 0.5),
        shrink,
    ]
    for change in changes:
        for data in pair:
            change(data)
        assert len(ours) == len(theirs)
        torch.testing.assert_close(list(ours), list(theirs))


def test_cifar_starts_no_process(tmp_path):
    recipe = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *NORMALISED.transforms[1:]])
    data, before = cifar(tmp_path, 90, recipe), set(multiprocessing.active_children())
    for workers in (None, 4):
        for _ in dt.DataLoader(data, 32, True, num_workers=workers):
            assert set(multiprocessing.active_children()) <= before


def test_cifar_in_threads_equals_cifar_in_the_callers_thread(tmp_path):
    data = cifar(tmp_path, 90, T.Compose([T.RandomCrop(32, padding=4), T.ToTensor()]))
    data.data, data.targets = np.tile(data.data, (15, 1, 1, 1)), data.targets * 15
    for batch in (100, 1200):
        assert_same(*(list(dt.DataLoader(data, batch, True, seed=0, num_workers=workers)) for workers in (3, 0)))


def test_workers_never_send_all_of_cifar_to_the_device(tmp_path, monkeypatch):
    data = cifar(tmp_path, 90, NORMALISED)
    data.target_transform = int
    monkeypatch.setattr("dali_torch.images.pipeline._Resident.__call__", lambda *_: pytest.fail("All were sent."))
    batches = list(dt.DataLoader(data, 45, num_workers=2, device="meta"))
    assert [(images.shape, images.dtype) for images, _ in batches] == [((45, 3, 24, 24), torch.float32)] * 2


def test_a_subset_of_data_that_has_shrunk_is_refused(tmp_path):
    data = cifar(tmp_path, 20)
    loader = dt.DataLoader(Subset(data, [1, 19]), 2)
    assert labels(loader) == [1, 19]
    data.data, data.targets = data.data[:5], data.targets[:5]
    with pytest.raises(IndexError, match="19 is out of range"):
        list(loader)


def test_a_folder_without_classes_is_named(tmp_path):
    for root in (tmp_path, tmp_path / "absent"):
        with pytest.raises(dt.DataError, match="subfolder") as caught:
            dt.ImageFolder(root)
        assert caught.value.file == str(root)
