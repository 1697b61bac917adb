"""The files that the manual's examples of parsed features, TFDS and RLDS assume."""

import json
import shutil

import numpy as np

from tests.records import example, write_records
from tests.test_parsed import saved
from tests.tfds.recorded import PETS, ROBOT


def write_manual_data():
    """Into the working folder."""
    notes = (example(note=json.dumps({"number": n}), array=saved(np.array([n, n + 1]))) for n in range(12))
    write_records("notes.tfrecord", notes)
    shutil.copytree(PETS, "pets/1.0.0")
    shutil.copytree(ROBOT, "robot/1.0.0")
