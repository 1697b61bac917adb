"""What TFDS read from the folders here, and our samples in the same plain form."""

import gzip
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch

import dali_torch as dt
from dali_torch.batch.columns import samples

HERE = Path(__file__).parent
PETS, ROBOT = HERE / "pets/1.0.0", HERE / "robot/1.0.0"
RECORDED = json.loads(gzip.decompress((HERE / "recorded.json.gz").read_bytes()))
PICTURES = {"image", "grey", "rgba", "depth", "distance", "mask", "video", "wrist"}


def plain(value, key=""):
    if isinstance(value, dict):
        return {key: plain(part, key) for key, part in value.items()}
    if isinstance(value, PIL.Image.Image):
        return np.atleast_3d(value).tolist()
    if isinstance(value, torch.Tensor):
        return (value.movedim(-3, -1) if key in PICTURES else value).tolist()
    if isinstance(value, list | dt.Ragged):
        return [plain(part, key) for part in (value if isinstance(value, list) else samples(value))]
    return value.decode() if isinstance(value, bytes) else value


def all_samples(data, batch_size=4, **options):
    return [plain(sample) for batch in dt.DataLoader(data, batch_size, **options) for sample in rows(batch)]


def rows(batch):
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(rows, batch.values()), strict=True)]
    return batch if isinstance(batch, list) else samples(batch)


def assert_same(given, expected, key=""):
    if isinstance(expected, dict):
        assert given.keys() == expected.keys()
        for name, part in expected.items():
            assert_same(given[name], part, name)
    elif key == "image":  # TensorFlow decodes JPEGs with a coarser DCT than Pillow's.
        np.testing.assert_allclose(given, expected, atol=8, strict=True)
    else:
        assert given == expected, key
