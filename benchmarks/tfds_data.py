"""Writes the data of `suites.tfds`. TFDS itself writes its folders, in its own environment."""

import gzip
import os
import pickle
import shutil
import subprocess
import sys
from itertools import cycle, islice
from typing import Any

import numpy as np

from benchmarks.environments import ROOT
from benchmarks.jobs import Data
from benchmarks.suites.tfds import CAMERAS, EPISODE_STEPS, TFDS, folder

_SIZE, _SHIFTS, _POOL = 256, 8, 2048


def make(data: Data) -> None:
    print(f"writing {data.path.name}", file=sys.stderr)
    shutil.rmtree(data.path, ignore_errors=True)
    data.path.mkdir(parents=True)
    if data.gzip:
        write_linked(data)
    else:
        command = [TFDS.python(), "-m", __name__]
        subprocess.run(command, input=pickle.dumps((data, pictures(data))), cwd=ROOT, check=True, capture_output=True)
    os.sync()
    data.complete.touch()


def write_linked(data: Data) -> None:
    """One compressed file under all the names: nobody caches by content."""
    from benchmarks.data import record
    from tests.records import frame

    random, (first, *others) = np.random.default_rng(0), data.records
    records = list(islice(cycle(frame(record(data.fields, random)) for _ in range(_POOL)), data.count // data.files))
    (data.path / "records").mkdir()
    with gzip.open(first, "wb", compresslevel=6) as file:
        file.writelines(records)
    for name in others:
        os.link(first, name)
    (data.path / "inflated-size").write_text(str(sum(map(len, records)) * data.files))


def pictures(data: Data) -> list[bytes]:
    """Frames are views of photographs, encoded as TFDS encodes arrays: at quality 95, with 4:2:0."""
    from benchmarks import pictures

    if data.pictures != "episodes":
        return list(pictures.pictures(data.pictures, data.count))
    count = len(CAMERAS) * data.count
    photos = (photo.resize((_SIZE + _SHIFTS,) * 2) for photo in pictures.decoded(pictures.IMAGENET))
    views = (photo.crop((at, at, at + _SIZE, at + _SIZE)) for photo in photos for at in range(_SHIFTS))
    pool = [pictures.encode(view, quality=95, subsampling="4:2:0") for view in islice(views, count)]
    return [pictures.distinct(pool[number % len(pool)], number // len(pool)) for number in range(count)]


def prepare(data: Data, files: list[bytes]) -> None:
    from benchmarks.contenders.offline_tfds import prepare, tfds

    kinds, random, frames = tfds.features, np.random.default_rng(0), iter(files)
    if data.pictures != "episodes":
        features = {"image": kinds.Image(encoding_format="jpeg"), "label": kinds.ClassLabel(num_classes=10)}
        prepare(
            folder(data), features, {"train": ({"image": f, "label": n % 10} for n, f in enumerate(files))}, data.files
        )
        return

    def step(number: int) -> Any:
        state, action = random.normal(size=(2, 7)).astype(np.float32)
        observation = {"state": state} | {camera: next(frames) for camera in CAMERAS}
        return {"observation": observation, "action": action, "is_first": number == 0, "instruction": "pick it up"}

    seven, picture = (
        kinds.Tensor(shape=(7,), dtype=np.float32),
        kinds.Image(shape=(_SIZE, _SIZE, 3), encoding_format="jpeg"),
    )
    observation = {"state": seven} | dict.fromkeys(CAMERAS, picture)
    steps = kinds.Dataset(
        {"observation": observation, "action": seven, "is_first": np.bool_, "instruction": kinds.Text()}
    )
    length = min(EPISODE_STEPS, data.count // 10)
    episodes = ({"steps": list(map(step, range(length)))} for _ in range(data.count // length))
    prepare(folder(data), {"steps": steps}, {"train": episodes}, data.files)


if __name__ == "__main__":
    prepare(*pickle.load(sys.stdin.buffer))
