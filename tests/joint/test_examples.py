"""The examples train for a few steps."""

import math
import re
import runpy

import pytest

from tests.test_examples import EXAMPLES
from tests.test_examples import python as python
from tests.test_examples import torchrun as torchrun

PICTURES, MASKS, ANNOTATIONS = (f"out/objects/{name}" for name in ("pictures", "masks", "instances.json"))


@pytest.fixture(autouse=True)
def objects(tmp_path):
    runpy.run_path(str(EXAMPLES / "synthetic_objects.py"))["write"](tmp_path / "out/objects", 8)


def steps(printed):
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert all(map(math.isfinite, losses))
    return len(losses)


def test_segmentation(torchrun):
    assert steps(torchrun("train_segmentation.py", PICTURES, MASKS, "--size=64", "--batch-size=2")) == 2


def test_detection(torchrun):
    assert steps(torchrun("train_detection.py", PICTURES, ANNOTATIONS, "--batch-size=2")) == 2


def test_instance_masks(python):
    pytest.importorskip("pycocotools")
    options = "--masks", "--size=32", "--regions=4", "--batch-size=8"
    assert steps(python("train_detection.py", PICTURES, ANNOTATIONS, *options)) == 1
