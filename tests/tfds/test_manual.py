"""The example script for RLDS runs as it is written."""

import re

import numpy as np
import simplejpeg

from tests.test_examples import python as python
from tests.tfds.episodes import write_episodes


def test_the_example_learns(python, tmp_path):
    def frame(number):  # As bright as the action is large.
        return simplejpeg.encode_jpeg(np.full((16, 16, 3), number, np.uint8))

    write_episodes(tmp_path / "arm", [20] * 10, frame)
    printed = python("train_rlds.py", "arm", "--size=16", "--batch-size=8", "--epochs=4", "--horizon=2")
    errors = re.findall(r"error ([\d.]+) over 20 steps", printed)
    assert len(errors) == 4 and float(errors[-1]) < 0.5  # Guessing the middle would give 1.
