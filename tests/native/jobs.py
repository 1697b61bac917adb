"""Short jobs over many sources and transforms, run in a new process. It prints a digest of each one's batches.

python -m tests.native.jobs FOLDER [--stand-ins]
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
from numba.core import event
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.images.render import render
from dali_torch.native import background
from tests import kernels, sources
from tests.formats.pictures import encode, picture
from tests.joint.scenes import FEATURES, Scene, write_scenes
from tests.shards import data as shards
from tests.tfds.recorded import PETS, ROBOT

FLOATS = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.3] * 3)
AUGMENT = v2.Compose([v2.RandomResizedCrop(24), v2.TrivialAugmentWide(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), *FLOATS])
SSD = v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()


def own_code(image):
    return AUGMENT(image)


def files_of_each_kind(folder):
    folder.mkdir()
    kinds = [("JPEG", {}), ("JPEG", {"progressive": True}), ("JPEG", {"subsampling": 0}), ("PNG", {}), ("BMP", {})]
    for number, (kind, options) in enumerate(kinds):
        for mode in ("RGB", "L"):
            (folder / f"{number}{mode}.{kind}").write_bytes(encode(picture(150, 140, number, mode), kind, **options))
    (folder / "cmyk.jpg").write_bytes(encode(picture(40, 40).convert("CMYK")))
    return sorted(folder.iterdir())


def jobs(folder):
    files = files_of_each_kind(folder / "kinds")
    scenes = write_scenes(folder / "scenes.tfrecord", list(map(Scene.random, range(12))))
    crop = v2.Compose([v2.RandomCrop(30, 4, padding_mode="reflect"), v2.RandomHorizontalFlip(), *FLOATS])
    yield "tables", sources.numbers(folder, 9), {}
    yield "gzip", sources.compressed(folder, 9), {}
    yield "records", sources.pictures(folder, 30, transform=AUGMENT), {"memory_format": torch.channels_last}
    yield "files", dt.ImageList(files, range(len(files)), crop), {}
    yield "own code", dt.ImageList(files, range(len(files)), own_code), {}
    yield "cifar", sources.cifar(folder, 9, crop), {}
    for kind in ("tar", "parquet"):
        yield kind, shards.opened(folder / shards.write(kind, folder, 9)), {}
    yield "tfds", dt.TFDS(PETS, "train"), {"collate_fn": list}
    yield "rlds", dt.RLDS(ROBOT, "train", history=2), {}
    for collate in (dt.as_lists, dt.padded()):
        detection = dt.TFRecordDataset(scenes, features=FEATURES, transforms=v2.Compose([*SSD, *FLOATS]))
        yield f"detection {type(collate).__name__}", detection, {"collate_fn": collate}


def digest(batches):
    tensors = (leaf for leaf in tree_leaves(list(batches)) if torch.is_tensor(leaf))
    return hashlib.sha1(b"".join(tensor.contiguous().numpy().tobytes() for tensor in tensors)).hexdigest()


def main(folder, stand_ins=False):
    if stand_ins:
        background.compiling._look = lambda: True
    digests, notes = {}, Path(folder, "notes")
    with event.install_recorder("numba:compile") as compilations, kernels.noting(notes):
        for name, dataset, options in jobs(Path(folder)):
            digests[name] = digest(dt.DataLoader(dataset, 6, shuffle=True, seed=1, num_workers=0, **options))
    compiled = sorted({each.data["dispatcher"].__name__ for _, each in compilations.buffer})
    called = notes.read_text().splitlines()
    print(json.dumps({"digests": digests, "compiled": compiled, "called": called, "rendered": bool(render.signatures)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
