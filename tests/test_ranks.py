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
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert core_share(tmp_path) == cores


SLURM = "SLURM_STEP_TASKS_PER_NODE=8(x2),4 WORLD_SIZE=20"


@pytest.mark.parametrize(
    ("variables", "group", "gpus", "own", "launchers", "cores"),
    [
        ("", None, 8, 112, 112, 112),
        ("", None, 8, 10, 112, 10),  # taskset
        ("LOCAL_WORLD_SIZE=8", 8, 8, 112, 112, 14),
        ("LOCAL_WORLD_SIZE=8", 8, 8, 14, 112, 14),  # Each is bound to its own cores,
        ("LOCAL_WORLD_SIZE=8", 8, 8, 14, 14, 14),  # also through a script,
        ("LOCAL_WORLD_SIZE=8", 8, 8, 12, 112, 12),
        ("LOCAL_WORLD_SIZE=8", 8, 8, 56, 112, 14),  # or four to a socket.
        ("LOCAL_WORLD_SIZE=8", 8, 8, 32, 32, 4),  # The whole job is confined.
        ("LOCAL_SIZE=4", 8, 4, 112, 112, 28),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", None, 0, 112, 112, 28),
        (f"{SLURM} SLURM_NODEID=1", None, 1, 112, 112, 14),
        (f"{SLURM} SLURM_NODEID=2", None, 1, 112, 112, 28),
        (f"{SLURM} SLURM_CPUS_ON_NODE=48", 20, 8, 48, 112, 6),
        (f"{SLURM} SLURM_CPUS_ON_NODE=48", 20, 8, 6, 112, 6),
        ("SLURM_TASKS_PER_NODE=8", None, 8, 112, 112, 112),  # A batch script without srun.
        ("WORLD_SIZE=8 MASTER_ADDR=127.0.0.1", None, 0, 112, 112, 14),  # Lightning's launcher,
        ("WORLD_SIZE=16 MASTER_ADDR=node0", 16, 8, 112, 112, 14),  # and on two nodes.
        ("", 8, 0, 112, 112, 14),  # mp.spawn
        ("WORLD_SIZE=16 MASTER_ADDR=node0", 16, 0, 112, 112, 112),
    ],
)
def test_a_fair_share_of_112_cores(tmp_path, monkeypatch, variables, group, gpus, own, launchers, cores):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_", "OMPI_", "LOCAL_"))]:
        monkeypatch.delenv(name)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(launchers if process else own), raising=False)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    monkeypatch.setattr("dali_torch.order.ranks.process_group", lambda: group and (0, group))
    assert core_share(tmp_path) == cores


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert get_device() == torch.device("cpu")
    with pytest.raises(RuntimeError, match="no cuda device"):
        get_device("cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_device().index == 3
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [get_device(name).index for name in ("auto", "cuda", "cuda:1")] == [3, 3, 1]
    with pytest.raises(RuntimeError, match="cuda:4 does not exist"):
        get_device("cuda:4")
