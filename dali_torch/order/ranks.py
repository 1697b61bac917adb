"""This process's place in a job: its rank, its device and its share of the cores."""

from __future__ import annotations

import math
import operator
import os
from pathlib import Path

import torch


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.removeprefix("-").isdecimal():
        raise ValueError(f"The environment variable {name} must be an integer, not {text!r}.")
    return int(text) if text and int(text) >= 0 else None  # Some launchers say "none" with -1.


def process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def placement(rank: int | None, world_size: int | None, inherited: tuple[int, int] | None = None) -> tuple[int, int]:
    """(rank, world size) from the arguments, else the process group, else torchrun's variables, else (0, 1)."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = process_group() or inherited or (_variable("RANK"), _variable("WORLD_SIZE"))
        rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    world_size = 1 if world_size is None else world_size
    if rank is None and world_size > 1:
        raise ValueError(f"The world size is {world_size} but the rank is unknown. Pass rank=, or use torchrun.")
    if not 0 <= (rank or 0) < world_size:
        raise ValueError(f"Rank {rank} does not exist in a world of size {world_size}. Check rank= and world_size=.")
    return operator.index(rank or 0), operator.index(world_size)  # NumPy's integers would not go into JSON.


def get_device(name: str | int | torch.device = "auto") -> torch.device:
    """This process's device. "auto" is the machine's accelerator, else the CPU.

    A name without an index, such as "cuda", gets LOCAL_RANK as its index, or without that the current device's.

    Args:
        name: "auto", or anything that `torch.device` takes.

    Example:
        >>> dt.get_device("cpu")
        device(type='cpu')
    """
    accelerator = torch.accelerator.current_accelerator(check_available=name not in ("cpu", "meta"))
    if name == "auto":
        name = accelerator or "cpu"
    device = torch.device("cuda" if name == "gpu" else name)
    if device.type in ("cpu", "meta"):
        return device
    if accelerator is None or accelerator.type != device.type:
        raise RuntimeError(f"This machine has no {device.type} device that torch can use. Pass 'auto' or 'cpu'.")
    count, index = torch.accelerator.device_count(), device.index
    if index is None:
        # A launcher that shows each rank only its own device still numbers the ranks.
        index = 0 if count == 1 else _variable("LOCAL_RANK")
    if index is None:
        index = torch.accelerator.current_device_index()
    if index >= count:
        raise RuntimeError(f"{device.type}:{index} does not exist: there are {count}. Start at most one rank a device.")
    return torch.device(device.type, index)


def _quota(root: Path) -> float:
    """Cores that the tightest cgroup, of version 2 or 1, allows."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    sources = [[root / folder / "cpu.max"] for folder in (own, *own.parents)]
    quota = math.inf
    for files in [*sources, [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]:
        try:
            allowed, period = map(int, " ".join(file.read_text() for file in files).split())
        except (OSError, ValueError):  # No such controller, or "max".
            continue
        quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def core_share(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The usable cores, divided among the ranks on this machine."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(usable, _quota(cgroups))) // (_variable("LOCAL_WORLD_SIZE") or 1), 1)
