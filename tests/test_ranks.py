import os

import numpy as np
import pytest
import torch

from dali_torch.order.ranks import core_share, get_device, placement


def test_arguments_beat_the_launchers_variables(monkeypatch):
    assert placement(None, None) == (0, 1)
    assert list(map(type, placement(*np.array([1, 2])))) == [int, int]
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert [placement(*given) for given in ((None, None), (1, None), (1, 2), (None, 1))] == [
        (2, 4),
        (1, 4),
        (1, 2),
        (0, 1),
    ]


def test_impossible_places_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="rank is unknown"):
        placement(None, 2)
    with pytest.raises(ValueError, match="Rank 2 does not exist"):
        placement(2, 2)
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match="RANK must be an integer"):
        placement(None, None)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "600000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_two_ranks_share_what_affinity_and_quota_allow(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert core_share(tmp_path) == cores


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert get_device() == torch.device("cpu")
    with pytest.raises(RuntimeError, match="no cuda device"):
        get_device("cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [get_device(name).index for name in ("auto", "cuda", "cuda:1")] == [3, 3, 1]
    with pytest.raises(RuntimeError, match="cuda:4 does not exist"):
        get_device("cuda:4")
