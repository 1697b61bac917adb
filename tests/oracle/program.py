"""The datasets and loader of a script, built with our classes or with torch's and torchvision's.

A picture's red is its number, and its green and blue are each pixel's row and column. So a batch shows which samples it
holds, and where each was cropped and flipped.
"""

import random
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np
import PIL.Image
import torch
import torchvision
from torch.utils.data import ConcatDataset, Dataset, DistributedSampler, Subset, default_collate, random_split
from torchvision import transforms as T

import dali_torch as dt
from tests.cifar import write_archive
from tests.oracle.script import JOINS

NUMBERS = {"main": range(100, 114), "other": range(200, 205)}
FEWEST = 4  # Samples: every rank needs one.
GLOBALS = {"value": 0}
ITERABLE = (dt.CIFAR100, dt.Mix)


def write_data(root):
    rows, columns = np.mgrid[:32, :32]
    for name, numbers in NUMBERS.items():
        pictures = np.array([np.dstack([np.full_like(rows, number), rows, columns]) for number in numbers], np.uint8)
        labels = [number % 3 for number in numbers]
        for number, picture, label in zip(numbers, pictures, labels, strict=True):
            (root / "folder" / name / str(label)).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(picture).save(root / "folder" / name / str(label) / f"{number}.png")
        write_archive(root / "cifar" / name, "CIFAR100", (pictures, labels), (pictures, labels), unpack=True).unlink()
    return root


class Sample(NamedTuple):
    """What must be the same as under torch."""

    number: int
    label: int
    side: int
    marks: tuple[int, int]  # What `Mark` wrote.


class Row(NamedTuple):
    sample: Sample
    crop: bytes  # The place of the crop, and the flips.
    noise: tuple[bytes, ...]  # What `Mark` drew from each global generator.


def rows_of(batch):
    pictures, labels = batch
    return [
        Row(
            Sample(int(picture[0, 0, 0]), label, picture.shape[-1], (int(picture[0, 0, 1]), int(picture[0, 1, 0]))),
            picture[1:, :2, :2].tobytes(),
            tuple(channel[2:4, :4].tobytes() for channel in picture),
        )
        for picture, label in zip(pictures.numpy(), labels.tolist(), strict=True)
    ]


class Mark:
    """A user's transform. It writes its attribute, a global and a draw of each global generator into the picture."""

    def __init__(self, value):
        self.value = value

    def __call__(self, picture):
        pixels = np.asarray(picture).copy()
        pixels[0, 0, 1], pixels[0, 1, 0] = self.value, GLOBALS["value"]
        draws = np.array([torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()])
        pixels[:, 2:4, :4] = draws.view(np.uint8).reshape(3, 2, 4)
        return torch.from_numpy(pixels)


def unchanged(picture):
    return picture


class Collate:
    def __init__(self, value):
        self.value = value

    def __call__(self, samples):
        pictures, labels = default_collate(samples)
        return pictures, labels + 1000 * self.value


class Relabelling:
    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        return picture, label + 10 * self.offsets[index]


class Shortened:
    def __len__(self):
        return super().__len__() - 1


class TorchvisionCifar(torchvision.datasets.CIFAR100):
    """Without the md5s of the official files."""

    train_list: ClassVar = [["train", None]]
    test_list: ClassVar = [["test", None]]
    meta: ClassVar = {**torchvision.datasets.CIFAR100.meta, "md5": None}


class RelabellingFolder(Relabelling, dt.ImageFolder): ...


class RelabellingCifar(Relabelling, dt.CIFAR100): ...


class ShortenedFolder(Shortened, dt.ImageFolder): ...


class ShortenedCifar(Shortened, dt.CIFAR100): ...


OUR_CLASSES = {
    "folder": {None: dt.ImageFolder, "__getitem__": RelabellingFolder, "__len__": ShortenedFolder},
    "cifar": {None: dt.CIFAR100, "__getitem__": RelabellingCifar, "__len__": ShortenedCifar},
}


@cache
def torchvision_class(data, subclass):
    base = torchvision.datasets.ImageFolder if data == "folder" else TorchvisionCifar
    return type("Subclass", (Relabelling if subclass == "__getitem__" else Shortened, base), {}) if subclass else base


class RelabellingSubset(Subset):
    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        return picture, label + 100

    def __getitems__(self, indexes):
        return [self[index] for index in indexes]


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def assign(owner, name, values, in_place):
    if in_place:
        getattr(owner, name)[:] = values
    else:
        setattr(owner, name, values)


class Program:
    """What one process of a script holds."""

    def __init__(self, root, script, layout, rank):
        self.root, self.setup, self.seed = root, script.setup, script.seed
        self.side, self.mark, self.sources, self.subsets = 4, 0, [], []
        self.transform = self.new_transform()
        self.dataset = self.source("main")
        for wrap in self.setup.wraps:
            self.dataset = self.joined(wrap) if wrap in JOINS else self.subset(wrap)
        options = {"collate_fn": Collate(0)} if self.setup.collate else {}
        if self.setup.wrapper:
            self.dataset = Wrapper(self.dataset)
            sampler = DistributedSampler(self.dataset, layout.ranks, rank, self.setup.shuffle)
            options |= {"sampler": sampler, "drop_last": self.setup.drop_last}
        self.loader = self.new_loader(layout, rank, options)

    def new_transform(self):
        steps = self.steps()
        self.crop = steps[0]
        first = [unchanged] if self.setup.own_step == "first" else []
        last = [Mark(self.mark)] if self.setup.own_step else []
        return T.Compose([*first, *steps, *last])

    def source(self, name):
        dataset = self.open(self.root / self.setup.data / name)
        if self.setup.subclass == "__getitem__":
            dataset.offsets = [0] * 32
        self.sources.append(dataset)
        return dataset

    def subset(self, wrap):
        size = len(self.dataset)
        if wrap == "random_split":
            subset = random_split(self.dataset, [size - 2, 2], torch.Generator().manual_seed(self.seed))[0]
        else:
            indices = random.Random(self.seed).sample(range(size), size - 3)
            subset = (Subset if wrap == "Subset" else RelabellingSubset)(self.dataset, indices)
        self.subsets.append(subset)
        return subset

    def joined(self, wrap):
        parts = [self.dataset, self.source("other")]
        if wrap == "Mix":
            return self.Mix(parts)
        if wrap == "ConcatDataset" or isinstance(self.dataset, Subset | ConcatDataset):
            # torch refuses to concatenate iterable datasets, but takes Subsets of them.
            parts = [Subset(part, range(len(part))) if isinstance(part, ITERABLE) else part for part in parts]
        return parts[0] + parts[1] if wrap == "+" else ConcatDataset(parts)

    def change(self, change):
        in_place, value, main = change.in_place, change.value, self.sources[0]
        match change.what:
            case "labels":
                self.edit_samples(in_place, labels=lambda labels: [(label + value) % 10 for label in labels])
            case "samples":
                self.edit_samples(in_place, order=lambda size: [(index + value) % size for index in range(size)])
            case "length":
                self.edit_samples(in_place, order=lambda size: [index % size for index in range(5 + 3 * value)])
            case "indices":
                subset = self.subsets[0]
                indices = [(index + value) % len(subset.dataset) for index in subset.indices]
                assign(subset, "indices", indices, in_place)
            case "fewer indices":
                assign(
                    self.dataset, "indices", self.dataset.indices[: max(len(self.dataset) - value, FEWEST)], in_place
                )
            case "crop size":
                self.side = 4 + value % 2 if self.side == 6 else 6
                if in_place:
                    self.crop.size = (self.side, self.side)
                else:
                    self.replace_transform()
            case "step's attribute":
                self.mark += value
                if in_place:
                    self.transform.transforms[-1].value = self.mark
                else:
                    self.replace_transform()
            case "global":
                GLOBALS["value"] = value
            case "subclass's attribute":
                assign(main, "offsets", [(index + value) % 7 for index in range(32)], in_place)
            case "collate_fn" if in_place and isinstance(self.loader.collate_fn, Collate):
                self.loader.collate_fn.value = value
            case "collate_fn":
                self.loader.collate_fn = Collate(value)
            case "batch size":
                self.loader.batch_sampler.batch_size = 1 + value

    def replace_transform(self):
        self.transform = self.new_transform()
        for source in self.sources:
            source.transform = self.transform

    def edit_samples(self, in_place, labels=list, order=range):
        main = self.sources[0]
        if self.setup.data == "folder":
            paths, targets = zip(*(main.samples[index] for index in order(len(main.samples))), strict=True)
            assign(main, "samples", list(zip(paths, labels(targets), strict=True)), in_place)
            return
        indexes = list(order(len(main.data)))
        assign(main, "targets", labels(main.targets[index] for index in indexes), in_place)
        if order is not range:  # An array cannot change its length in place.
            assign(main, "data", main.data[indexes], in_place and len(indexes) == len(main.data))


class OurProgram(Program):
    Mix = dt.Mix

    def steps(self):
        return [T.RandomCrop(self.side), T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.PILToTensor()]

    def open(self, path):
        options = {"download": False, "verify": False} if self.setup.data == "cifar" else {}
        return OUR_CLASSES[self.setup.data][self.setup.subclass](path, transform=self.transform, **options)

    def new_loader(self, layout, rank, options):
        setup = self.setup
        if not setup.wrapper:
            options |= {"shuffle": setup.shuffle, "drop_last": setup.drop_last}
            options |= {"rank": rank, "world_size": layout.ranks}
        if setup.seeding == "seed":
            options["seed"] = self.seed
        elif setup.seeding == "generator":  # As when every rank calls `torch.manual_seed` with one number.
            options["generator"] = torch.Generator().manual_seed(self.seed)
        return dt.DataLoader(self.dataset, layout.batch_size, num_workers=layout.workers, **options)

    def set_epoch(self, epoch, on):
        (self.dataset if on == "dataset" and hasattr(self.dataset, "set_epoch") else self.loader).set_epoch(epoch)


class Corner:
    """Stands in for the crop, the flips and `PILToTensor`, at a fraction of their cost. Draws are not compared."""

    def __init__(self, side):
        self.size = side, side

    def __call__(self, picture):
        return np.asarray(picture)[: self.size[0], : self.size[1]].transpose(2, 0, 1).copy()


@cache
def opened(path):
    return PIL.Image.open(path).convert("RGB")


class TorchProgram(Program):
    """Without a sampler, its loader gives all the samples in order."""

    Mix = ConcatDataset

    def steps(self):
        return [Corner(self.side)]

    def open(self, path):
        options = {"loader": opened} if self.setup.data == "folder" else {}
        return torchvision_class(self.setup.data, self.setup.subclass)(path, transform=self.transform, **options)

    def new_loader(self, layout, rank, options):
        return torch.utils.data.DataLoader(self.dataset, layout.batch_size, **options)

    def set_epoch(self, epoch, on):
        if self.setup.wrapper:
            self.loader.sampler.set_epoch(epoch)
