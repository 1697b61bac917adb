"""What sets one pass over a dataset apart from the next: its epoch, and its seed if the user gave none."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch.utils.data import get_worker_info

from dali_torch.order.draws import hash_of

# The cells must stay under 32 KiB. torch copies more with OpenMP, which hangs in a forked process.
_MAX_WORKERS = 400
_PASSES = 8


def draw_seed(generator: torch.Generator | None = None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class PassCounter:
    """Gives all workers of one pass over a dataset the same epoch, though each has its own copy of the dataset.

    The first worker to begin a pass writes its epoch down for the others, in shared memory. Worker 0 writes down the
    epoch of the pass after. Workers of other passes, late or killed, cannot put them out of step.
    """

    def __init__(self) -> None:
        # Row 0: the next epoch, and the number of `set_epoch` calls. Each other row is a recent pass: its key, epoch
        # and stamp, and the stamp that each worker last took from it.
        self.__setstate__({"_cells": torch.zeros(1 + _PASSES, 3 + _MAX_WORKERS, dtype=torch.int64, device="cpu")})

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        self._cells, self._begun = state["_cells"], 0  # A deep copy's cells are private.
        with suppress(RuntimeError):  # Only torch's workers need /dev/shm.
            self._cells.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._cells[0, 0] = epoch
        self._cells[0, 1] += 1

    def begin(self) -> tuple[int, int]:
        """The epoch of a new pass, and a ticket for `follow_with`."""
        info, cells = get_worker_info(), self._cells.numpy()
        if info is None:
            return int(cells[0, 0]), int(cells[0, 1])
        if info.num_workers > _MAX_WORKERS:
            raise ValueError(f"{info.num_workers} workers are over the limit of {_MAX_WORKERS}.")
        if not self._cells.is_shared():
            raise RuntimeError("torch's workers need room in /dev/shm. Enlarge it, or use dali_torch's DataLoader.")
        self._begun += 1
        key = (hash_of(info.seed - info.id, info.num_workers) >> 2) + self._begun
        row = cells[1 + key % _PASSES]
        if row[0] != key or row[3 + info.id] == row[2]:  # A script that seeds torch each epoch repeats a key.
            epoch, calls = cells[0, :2].tolist()
            row[1:3] = epoch, hash_of(key, epoch, calls) >> 1
            row[0] = key
        row[3 + info.id] = row[2]
        return int(row[1]), int(cells[0, 1])

    def follow_with(self, epoch: int, ticket: int) -> None:
        if self._cells[0, 1] == ticket:
            self._cells[0, 0] = epoch
