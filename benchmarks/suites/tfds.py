"""Folders that TFDS has written, and compressed records that do not fit the cap on inflated copies."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any

from benchmarks.environments import Environment
from benchmarks.jobs import CRITEO, LABEL, Contender, Data, Field, Job

TFDS = Environment("tfds", ("tensorflow-cpu", "tensorflow-datasets", "pillow", "importlib_resources"))
HISTORY, HORIZON, CAMERAS, EPISODE_STEPS, SHUFFLE_STEPS = 2, 8, ("image", "wrist_image"), 32, 10_000
WRITER = "benchmarks.tfds_data"


def folder(data: Data) -> Any:
    return data.path / "set" / "1.0.0"


class StepsJob(Job):
    def check(self, batch: Sequence[Any]) -> None:
        *cameras, states, actions = map(import_module("numpy").asarray, batch)
        for frames in cameras:
            shapes = [
                (len(actions), HISTORY, *shape) for shape in ((3, self.size, self.size), (self.size, self.size, 3))
            ]
            assert frames.shape in shapes and frames.dtype == "uint8" and frames.std() > 10, frames.shape
        assert len(cameras) == 2 and states.shape[1:] == (HISTORY, 7) and actions.shape[1:] == (HORIZON, 7)


class CappedJob(Job):
    def serving(self) -> Any:
        size = int((self.data.path / "inflated-size").read_text())
        return nullcontext(({"DALI_TORCH_INFLATED_CACHE_GB": str(size / 10 / 1e9)}, dict))


EPISODES = Data("episodes", 400 * EPISODE_STEPS, pictures="episodes", writer=WRITER)
PICTURES = Data("tfds-imagenet", 2048, pictures="imagenet", writer=WRITER)
GZIP_TABLES = replace(CRITEO, name="gzip-linked", count=2**23, files=16, gzip=True, writer=WRITER)
GZIP_ARRAYS = Data("gzip-arrays", 2**15, (Field("array", "float", 12288), LABEL), files=16, gzip=True, writer=WRITER)

GROUPS = {
    "tfds": [
        StepsJob("rlds", EPISODES, "tfds", "crop", ours="ours-tfds", what="RLDS, RandomCrop(224)"),
        StepsJob("rlds-resized", EPISODES, "tfds", "resize", ours="ours-tfds", what="RLDS, RandomResizedCrop(224)"),
        Job("tfds-train", PICTURES, "tfds", "train", ours="ours-tfds", what="A TFDS picture set, train recipe"),
        CappedJob("gzip-capped", GZIP_TABLES, "tf.data", batch=4096, what="`tabular` as gzip, ten times the cap"),
        CappedJob("gzip-capped-arrays", GZIP_ARRAYS, "tf.data", what="48 kB of floats as gzip, ten times the cap"),
    ]
}
CONTENDERS = {"ours-tfds": Contender("ours_tfds"), "tfds": Contender("tfds_load", TFDS)}
