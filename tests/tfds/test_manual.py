"""The page on TFDS and the example of RLDS run as they are written."""

import re

import numpy as np
import simplejpeg

from tests.test_examples import ROOT
from tests.test_examples import python as python
from tests.tfds.episodes import write_episodes
from tests.tfds.manual import write_manual_data


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manual_data()
    script = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/from-tfds.md").read_text(), re.DOTALL):
        exec(code, script)
    assert (script["images"].shape[1:], script["frames"].shape[1:]) == ((3, 224, 224), (2, 3, 224, 224))
    assert script["scaled"].shape[1:] == (8, 7) and script["mix"].counts == [750, 250]


def test_the_example_learns(python, tmp_path):
    def frame(number):  # As bright as the action is large.
        return simplejpeg.encode_jpeg(np.full((16, 16, 3), number, np.uint8))

    write_episodes(tmp_path / "arm", [20] * 10, frame)
    printed = python("train_rlds.py", "arm", "--size=16", "--batch-size=8", "--epochs=4", "--horizon=2")
    errors = re.findall(r"error ([\d.]+) over 20 steps", printed)
    assert len(errors) == 4 and float(errors[-1]) < 0.5  # Guessing the middle would give 1.
