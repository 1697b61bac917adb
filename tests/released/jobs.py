"""The jobs whose output is on record. `write.py` runs them on the release, and `test_released.py` on today's code.

A sample's label is its number. The files are the same, byte for byte, with any version of any library, because a saved
state holds their fingerprint.
"""

import hashlib
import struct
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, Subset
from torchvision import transforms as T

import dali_torch as dt
from tests.cifar import write_archive
from tests.records import example, write_records

RECORDED = Path(__file__).with_name("recorded.json")
SIZE, BATCH_SIZE = 23, 4
READ_AHEAD = {"DALI_TORCH_READ_AHEAD_MB": "12"}  # So that the padded records on S3 make several blocks and windows.
LOCAL_KINDS = ["records", "folder", "cifar", "subset", "subclass", "mix", "weighted mix", "sampler"]
AUGMENT = T.Compose([T.RandomCrop(24, padding=2), T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.PILToTensor()])


def pixels(number):
    return np.frombuffer(hashlib.shake_128(bytes([number])).digest(32 * 32 * 3), np.uint8).reshape(32, 32, 3)


def png(picture):
    """A PNG that is not compressed, so that it does not depend on zlib's version."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.tobytes() for row in picture)
    stored = b"\x78\x01\x01" + struct.pack("<HH", len(rows), len(rows) ^ 0xFFFF) + rows
    header = struct.pack(">IIBBBBB", picture.shape[1], picture.shape[0], 8, 2, 0, 0, 0)
    data = stored + struct.pack(">I", zlib.adler32(rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def write_data(root):
    pictures = [pixels(number) for number in range(SIZE)]
    records = [example(id=number, image=png(picture)) for number, picture in enumerate(pictures)]
    write_records(root / "records" / "a.tfrecord", records[:7])
    write_records(root / "records" / "b.tfrecord", records[7:])
    padded = [example(id=number, image=png(picture), pad=bytes(300_000)) for number, picture in enumerate(pictures)]
    write_records(root / "remote" / "a.tfrecord", padded[:7])
    write_records(root / "remote" / "b.tfrecord", padded[7:])
    for number, picture in enumerate(pictures):
        (root / "folder" / f"{number:02}").mkdir(parents=True)
        (root / "folder" / f"{number:02}" / "picture.png").write_bytes(png(picture))
    write_archive(root / "cifar", "CIFAR100", (np.stack(pictures), list(range(SIZE))))
    return root


class Mirrored(dt.ImageFolder):
    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        return picture.flip(-1), label


def dataset(kind, root, **options):
    """For "s3", `root` is the URI of a copy of the folder "remote"."""

    def records(*names, **options):
        paths = [f"{root}{'' if kind == 's3' else '/records/'}{name}.tfrecord" for name in names]
        return dt.TFRecordDataset(paths, features=(dt.Image("image", AUGMENT), dt.Int64("id")), **options)

    match kind:
        case "records" | "s3" | "sampler":
            return records("a", "b", **options)
        case "folder":
            return dt.ImageFolder(root / "folder", AUGMENT, **options)
        case "cifar":
            return dt.CIFAR100(root / "cifar", transform=AUGMENT, download=False, verify=False, **options)
        case "subset":
            return Subset(dataset("folder", root), [number * 5 % SIZE for number in range(19)])
        case "subclass":
            return Mirrored(root / "folder", AUGMENT)
        case "mix":
            return dt.Mix([records("a"), records("b")])
        case "weighted mix":
            return dt.Mix([records("a"), records("b")], weights=[1, 1], epoch_size=20)


def loaders(kind, root, seed, world_size, batch_size=BATCH_SIZE):
    """One loader for each rank."""

    def loader(rank):
        data = dataset(kind, root)
        if kind != "sampler":
            order = {"shuffle": True}
        elif world_size == 1:
            order = {"sampler": RandomSampler(range(SIZE))}
        else:
            order = {"sampler": DistributedSampler(range(SIZE), world_size, rank)}
        return dt.DataLoader(data, batch_size, num_workers=0, seed=seed, rank=rank, world_size=world_size, **order)

    return [loader(rank) for rank in range(world_size)]


def one_pass(job, epoch=None):
    """The ids of each rank's steps, and a digest of all the pixels."""
    if epoch is not None:
        for loader in job:
            loader.set_epoch(epoch)
    steps = list(zip(*job, strict=True))
    content = b"".join(pictures.numpy().tobytes() for step in steps for pictures, _ in step)
    ids = [[step[rank][1].tolist() for step in steps] for rank in range(len(job))]
    return {"ids": ids, "pixels": hashlib.sha256(content).hexdigest()[:12]}


def orders(kind, root, seed, world_size):
    """Three passes: on one rank they count by themselves, and on several `set_epoch` chooses them."""
    torch.manual_seed(3)
    job = loaders(kind, root, seed, world_size)
    passes = [one_pass(job, epoch if world_size > 1 else None) for epoch in (0, 1, 4)]
    if seed is None and world_size > 1:  # The draws follow torch's generator here, which the release's did not.
        return [{"ids": each["ids"]} for each in passes]
    return passes


def saved(kind, root, seed, world_size, place):
    """Rank 0's state in the "middle" or at the "end" of epoch 1."""
    torch.manual_seed(3)
    job = loaders(kind, root, seed, world_size)
    one_pass(job, 0)
    job[0].set_epoch(1)
    batches = iter(job[0])
    list(islice(batches, 2 if place == "middle" else None))
    return job[0].state_dict()


def resumed(kind, root, seed, world_size, batch_size, state):
    """The rest of the state's epoch, and the epoch after it."""
    torch.manual_seed(4)
    job = loaders(kind, root, seed, world_size, batch_size)
    for loader in job:
        loader.load_state_dict(state)
    return [one_pass(job), one_pass(job, state["epoch"] + 1)]


def stateful_loader(kind, root, seed, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset(kind, root, shuffle=True, seed=seed), BATCH_SIZE, num_workers=workers)


def stateful_saved(kind, root, seed, workers, place):
    """The state of torchdata's loader in the "middle" or at the "end" of epoch 1."""
    torch.manual_seed(3)
    loader = stateful_loader(kind, root, seed, workers)
    list(loader)
    batches = iter(loader)
    list(islice(batches, 3 if place == "middle" else None))
    return loader.state_dict()


def stateful_resumed(kind, root, seed, workers, state):
    torch.manual_seed(4)
    loader = stateful_loader(kind, root, seed, workers)
    loader.load_state_dict(state)
    rest = one_pass([loader])
    loader.dataset.set_epoch(5)
    return [rest, one_pass([loader])]
