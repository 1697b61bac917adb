"""This process's place in a job: its rank, its device and its share of the cores."""

from __future__ import annotations

import math
import operator
import os
import re
from pathlib import Path

import torch

# The ranks on this machine, as torchrun, DeepSpeed, Open MPI and MPICH count them.
_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.removeprefix("-").isdecimal():
        raise ValueError(f"The environment variable {name} must be an integer, not {text!r}.")
    return int(text) if text and int(text) >= 0 else None  # Some launchers say "none" with -1.


def process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def placement(rank: int | None, world_size: int | None, known: tuple[int, int] | None = None) -> tuple[int, int]:
    """(rank, world size) from the arguments, else `known`, the process group or torchrun's variables, else (0, 1)."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = known or process_group() or (_variable("RANK"), _variable("WORLD_SIZE"))
        rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    world_size = 1 if world_size is None else world_size
    if rank is None and world_size > 1:
        raise ValueError(f"The world size is {world_size} but the rank is unknown. Pass rank=, or use torchrun.")
    if not 0 <= (rank or 0) < world_size:
        raise ValueError(f"Rank {rank} does not exist in a world of size {world_size}. Check rank= and world_size=.")
    return operator.index(rank or 0), operator.index(world_size)  # NumPy's integers would not go into JSON.


def get_device(name: str | int | torch.device = "auto") -> torch.device:
    """This process's device. "auto" is the machine's accelerator, else the CPU.

    A name without an index, such as "cuda", is the current device if one other than 0 has been set. Otherwise its
    index is LOCAL_RANK.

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
        index = 0 if count == 1 else torch.accelerator.current_device_index() or _variable("LOCAL_RANK") or 0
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


def _slurm_tasks() -> int:
    """The tasks that `srun` has started on this node. It lists them as in "8(x2),4"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[min(_variable("SLURM_NODEID") or 0, len(counts) - 1)] if counts else 1


def _local_ranks() -> int:
    """The ranks on this machine. Lightning's launcher and `mp.spawn` do not say, and then it is an estimate."""
    if count := next(filter(None, map(_variable, _LOCAL_COUNTS)), None):
        return count
    if (tasks := _slurm_tasks()) > 1:
        return tasks
    ranks = group[1] if (group := process_group()) else _variable("WORLD_SIZE") or 1
    host = os.environ.get("MASTER_ADDR", "")
    if ranks == 1 or host in ("localhost", "::1") or host.startswith("127."):
        return ranks
    return min(ranks, torch.accelerator.device_count() or (1 if host else ranks))


def _affinity(process: int) -> set[int]:
    try:
        return set(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # Only Linux has it.
        return set(range(os.cpu_count() or 1))


def core_share(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The usable cores, divided among the ranks on this machine that share them."""
    own, ranks, machine = _affinity(0), _local_ranks(), os.cpu_count() or 1
    # Cores that a rank has inherited from its launcher are all the ranks'. If it is bound to others, they have more.
    bound = own != _affinity(os.getppid()) or len(own) * ranks == machine
    shared = max(len(own), _variable("SLURM_CPUS_ON_NODE") or machine) if bound else len(own)
    return max(min(len(own), math.ceil(min(shared, _quota(cgroups))) // ranks), 1)
