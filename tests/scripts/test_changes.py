"""A pass sees the program as it is when the pass starts. Most of these scripts also run on torch, which must agree."""

import shutil
import time
from functools import partial
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
import torchvision
from torch.utils.data import default_collate
from torchvision import transforms as T

import dali_torch as dt
from tests.scripts.data import SIZE, cifar, labels, needs_fork, numbers

LEVEL = 0


class Fill:
    def __init__(self, value):
        self.value = value

    def __call__(self, picture):
        return torch.full_like(picture, self.value)


class FillingCollate(Fill):
    def __call__(self, samples):
        pictures, targets = default_collate(samples)
        return super().__call__(pictures), targets


def fill_with_global(picture):
    return torch.full_like(picture, LEVEL)


def white(path):
    return PIL.Image.new("RGB", (32, 32), "white")


def describe(samples):
    return [(isinstance(picture, PIL.Image.Image), picture.getpixel((0, 0)), label) for picture, label in samples]


class PseudoLabels:
    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.pseudo[index]


class IndexAsLabel:
    def __getitem__(self, index):
        return super().__getitem__(index)[0], index


class FirstTen:
    def __len__(self):
        return 10


class OneClass:
    def find_classes(self, directory):
        return ["class2"], {"class2": 7}


class EveryOtherFile:
    @staticmethod
    def make_dataset(*arguments, **options):
        return torchvision.datasets.ImageFolder.make_dataset(*arguments, **options)[::2]


class OpensItself:
    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(self.loader(path)), label + 1


def our_subclass(mixin):
    """A class that workers can import by its name."""
    name = f"Our{mixin.__name__}"
    return globals().setdefault(name, type(name, (mixin, dt.ImageFolder), {"__module__": __name__}))


OUR_SUBCLASSES = {
    mixin: our_subclass(mixin)
    for mixin in (PseudoLabels, IndexAsLabel, FirstTen, OneClass, EveryOtherFile, OpensItself)
}


@pytest.fixture(params=["torch", "ours without workers", "ours with workers"])
def library(request, root):
    """Makes folders and loaders. A folder's `mixin` has the methods that a subclass overrides."""

    def folder(*steps, mixin=None, path=root / "folder", **options):
        if request.param == "torch":
            base = torchvision.datasets.ImageFolder
            kind = type("Subclass", (mixin, base), {}) if mixin else base
        else:
            kind = OUR_SUBCLASSES.get(mixin, dt.ImageFolder)
        return kind(path, T.Compose([T.PILToTensor(), *steps]), **options)

    loader = torch.utils.data.DataLoader if request.param == "torch" else dt.DataLoader
    workers = 2 if request.param == "ours with workers" else 0
    return SimpleNamespace(folder=folder, loader=partial(loader, batch_size=8, num_workers=workers))


@needs_fork
def test_an_attribute_of_a_transform_beside_a_lambda(library):
    fill = Fill(0)
    loader = library.loader(library.folder(T.Lambda(lambda picture: picture), fill))
    for fill.value in range(3):
        assert numbers(loader) == [fill.value] * SIZE


@needs_fork
def test_a_closures_variable(library):
    level = 0
    loader = library.loader(library.folder(lambda picture: torch.full_like(picture, level)))
    for level in range(3):
        assert numbers(loader) == [level] * SIZE


@needs_fork
def test_a_global_variable(library, monkeypatch):
    loader = library.loader(library.folder(fill_with_global))
    for level in range(3):
        monkeypatch.setitem(globals(), "LEVEL", level)
        assert numbers(loader) == [level] * SIZE


def test_a_subclasss_list_of_labels(library):
    dataset = library.folder(mixin=PseudoLabels)
    dataset.pseudo = [0] * SIZE
    loader = library.loader(dataset)
    assert labels(loader) == [0] * SIZE
    dataset.pseudo = [1] * SIZE
    assert labels(loader) == [1] * SIZE
    dataset.pseudo[:] = [2] * SIZE
    assert labels(loader) == [2] * SIZE


def test_an_attribute_of_collate_fn(library):
    collate = FillingCollate(0)
    loader = library.loader(library.folder(), collate_fn=collate)
    for collate.value in range(2):
        assert numbers(loader) == [collate.value] * SIZE


def test_a_folders_files(library, root, tmp_path):
    dataset = library.folder(path=shutil.copytree(root / "folder", tmp_path / "folder"))
    loader = library.loader(dataset)
    assert numbers(loader) == list(range(SIZE))
    for path, _ in dataset.samples:
        white(path).save(path)
    assert numbers(loader) == [255] * SIZE


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("name", "read"), [("data", numbers), ("targets", labels)])
def test_cifar_edited_in_place(root, name, read, workers):
    dataset = cifar(root)
    loader = dt.DataLoader(dataset, 8, shuffle=True, num_workers=workers)
    for value in (50, 60, 70):
        assert len(list(loader)) == 5
        time.sleep(0.1)  # Workers that read the next pass early have time to.
        getattr(dataset, name)[:] = value if name == "data" else [value] * SIZE
        assert read(loader) == [value] * SIZE


@pytest.mark.parametrize("mixin", [None, OpensItself])
def test_samples_edited_after_a_look_at_one(library, mixin):
    dataset, added = library.folder(mixin=mixin), int(mixin is OpensItself)
    assert dataset[0][1] == added
    dataset.samples[:] = [(path, 9) for path, _ in dataset.samples]
    assert dataset[0][1] == 9 + added
    assert labels(library.loader(dataset)) == [9 + added] * SIZE


def test_cifars_targets_edited_after_a_look_at_one(root):
    dataset = cifar(root)
    assert dataset[0][1] == 0
    dataset.targets[0] = 7
    assert dataset[0][1] == 7


def test_a_subclass_whose_samples_grow(library):
    dataset = library.folder(mixin=IndexAsLabel)
    everything, dataset.samples = dataset.samples, dataset.samples[:16]
    loader = library.loader(dataset)
    assert (len(loader), labels(loader)) == (2, list(range(16)))
    dataset.samples = everything
    assert (len(loader), labels(loader)) == (5, list(range(SIZE)))


def test_a_subclass_that_overrides_len(library):
    loader = library.loader(library.folder(mixin=FirstTen), shuffle=True)
    assert (len(loader), sorted(numbers(loader))) == (2, list(range(10)))


def test_assigning_collate_fn(library):
    loader = library.loader(library.folder())
    assert numbers(loader) == list(range(SIZE))
    loader.collate_fn = FillingCollate(7)
    assert numbers(loader) == [7] * SIZE


def test_assigning_the_batch_size(library):
    loader = library.loader(library.folder())
    assert len(list(loader)) == 5
    loader.batch_sampler.batch_size = 16
    assert len(loader) == 3
    assert [len(targets) for _, targets in loader] == [16, 16, 8]


def test_assigning_a_folders_loader(library):
    dataset = library.folder()
    loader = library.loader(dataset)
    assert numbers(loader) == list(range(SIZE))
    dataset.loader = white
    assert numbers(loader) == [255] * SIZE


@pytest.mark.parametrize("workers", [0, 2])
def test_assigning_the_transform_of_records(root, workers):
    dataset = dt.TFRecordDataset(root / "all.tfrecord", features=(dt.Image("image", T.PILToTensor()), dt.Int64("id")))
    loader = dt.DataLoader(dataset, 8, num_workers=workers)
    assert {pictures.shape for pictures, _ in loader} == {(8, 3, 40, 48)}
    dataset.transform = T.Compose([T.CenterCrop(6), T.PILToTensor()])
    assert {pictures.shape for pictures, _ in loader} == {(8, 3, 6, 6)}


def test_assigning_one_transform_for_several_pictures_raises(root):
    dataset = dt.TFRecordDataset(root / "all.tfrecord", features=(dt.Image("image"), dt.Image("other")))
    with pytest.raises((AttributeError, TypeError, ValueError), match="transform"):
        dataset.transform = T.PILToTensor()


def test_a_folder_with_a_loader_argument(library):
    assert numbers(library.loader(library.folder(loader=white))) == [255] * SIZE


def test_a_subclass_that_overrides_find_classes(library):
    dataset = library.folder(mixin=OneClass)
    batches = list(library.loader(dataset))
    assert (dataset.classes, numbers(batches), labels(batches)) == (["class2"], list(range(20, 30)), [7] * 10)


def test_a_subclass_that_overrides_make_dataset(library):
    assert numbers(library.loader(library.folder(mixin=EveryOtherFile))) == list(range(0, SIZE, 2))


def test_a_subclass_that_calls_its_loader(library):
    batches = list(library.loader(library.folder(mixin=OpensItself)))
    assert numbers(batches) == list(range(SIZE))
    assert labels(batches) == [number // 10 + 1 for number in range(SIZE)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["folder", "cifar"])
def test_collate_fn_gets_pil_images_where_there_is_no_transform(root, kind, workers):
    ours = dt.ImageFolder(root / "folder") if kind == "folder" else cifar(root, None)
    theirs = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(root / "folder"), 8, collate_fn=describe)
    assert list(dt.DataLoader(ours, 8, num_workers=workers, collate_fn=describe)) == list(theirs)
