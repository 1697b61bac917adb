import os
from importlib.util import find_spec

import pytest

from tests.frameworks.launch import OFFLINE
from tests.numbered import write_numbered

os.environ.update(OFFLINE)
if not all(map(find_spec, ["lightning", "accelerate", "torchdata", "transformers", "timm"])):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def records(tmp_path):
    return write_numbered(tmp_path / "data.tfrecord", 40)


@pytest.fixture(autouse=True)
def forgetful(monkeypatch, tmp_path):
    """The frameworks keep settings in the environment and in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(before)
