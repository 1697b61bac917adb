"""This suite needs pytest and nothing else from the dev extra, so that it runs on a GPU machine as it is."""

import os

import pytest
import torch

import dali_torch as dt
from dali_torch.batch.deferred import Target
from dali_torch.images.gpu import decoder as on_device
from dali_torch.loader.transfer import Transfer
from tests.cifar import random_split, write_archive
from tests.gpu.photos import encode, odd_files, photo, sound_files, write_folder


@pytest.fixture
def device(tmp_path, monkeypatch):
    """CUDA, unless DALI_TORCH_TEST_DEVICE names another device."""
    name = os.environ.get("DALI_TORCH_TEST_DEVICE")
    if not name and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or DALI_TORCH_TEST_DEVICE=cpu")
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path / "cache"))
    device = dt.get_device(name or "cuda")
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        yield device


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")
    return device


@pytest.fixture
def decoding(device, monkeypatch):
    """The device. The CPU is made to pass for a GPU, and the interpreter is given few and wide programs."""
    if device.type == "cpu":
        pytest.importorskip("triton")
        monkeypatch.setattr(Target, "decodes", property(lambda target: target.decode != "host"))
        monkeypatch.setattr(Target, "on_host", property(lambda target: not target.decodes))
        monkeypatch.setattr(Transfer, "needed", True)
        monkeypatch.setattr(on_device, "LANES", {"tiles": 512, "rows": 4096, "pixels": 4096})
    return device


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    files = sound_files() + odd_files() + [encode(photo(20 + n, 150 + n, 220 - n)) for n in range(53)]
    return write_folder(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """Makes a CIFAR10 with a given transform."""
    root = tmp_path_factory.mktemp("cifar")
    write_archive(root, "CIFAR10", random_split("CIFAR10", 200), unpack=True)
    return lambda transform: dt.CIFAR10(root, transform=transform, download=False, verify=False)
