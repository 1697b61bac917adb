"""Counting the passes over a dataset whose copies are iterated in torch's worker processes."""

from __future__ import annotations

import mmap
import time
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from dali_torch.order.draws import hash_of

# The cells must stay under 32 KiB. torch copies more with OpenMP, which hangs in a forked process.
_MAX_WORKERS = 400
_RECENT = 8
_SPLIT, _COUNT, _CALL, _CHECKED = range(4)


class Turn(NamedTuple):
    """The epoch that the user chose, the passes begun since, and the time of that `set_epoch` call, or 0."""

    split: int
    passes: int
    call: int


class PassCounter:
    """Gives all workers of one epoch of torch's loader the same `Turn`, though each has its own copy of the dataset.

    The first worker to begin writes the turn down for the others, in shared memory. So workers of other epochs, late or
    killed, cannot put them out of step.
    """

    def __init__(self) -> None:
        # Row 0 has the next turn. Each other row is a recent epoch of a loader: its turn, key and stamp, and the stamp
        # that each worker last took from it.
        self.__setstate__({"_cells": torch.zeros(1 + _RECENT, 5 + _MAX_WORKERS, dtype=torch.int64, device="cpu")})

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        self._cells, self._begun = state["_cells"], 0
        if not self._cells.is_shared():  # torch shares them with a spawned worker. An anonymous mapping needs no file.
            mapped = torch.frombuffer(mmap.mmap(-1, self._cells.nbytes), dtype=torch.int64)
            self._cells = mapped.view(self._cells.shape).copy_(self._cells)

    @property
    def upcoming(self) -> Turn:
        return Turn(*self._cells.numpy()[0, :3].tolist())

    def set_epoch(self, epoch: int) -> None:
        self._cells.numpy()[0, :3] = epoch, 0, time.time_ns()

    def begin(self) -> Turn:
        """The turn of a new epoch of torch's loader. It counts at once in workers, which begin without being asked."""
        info, cells = get_worker_info(), self._cells.numpy()
        if info is None:
            return self.upcoming
        if info.num_workers > _MAX_WORKERS:
            raise ValueError(f"{info.num_workers} workers are over the limit of {_MAX_WORKERS}.")
        self._begun += 1
        key = (hash_of(info.seed - info.id, info.num_workers) >> 2) + self._begun
        row, turn = cells[1 + key % _RECENT], self.upcoming
        if row[3] != key or row[5 + info.id] == row[4]:  # A script that seeds torch each epoch repeats a key.
            row[:3], row[4] = turn, hash_of(key, *turn) >> 1
            row[3] = key
            self.follow_with(turn._replace(passes=turn.passes + 1))
        row[5 + info.id] = row[4]
        return Turn(*row[:3].tolist())

    def follow_with(self, turn: Turn) -> None:
        """Unless `set_epoch` has been called since."""
        cells = self._cells.numpy()
        if cells[0, _CALL] == turn.call:
            cells[0, _SPLIT], cells[0, _COUNT] = turn.split, turn.passes

    def first_time(self, data: int) -> bool:
        """Whether the last call, in any process, was for other `data`."""
        cells = self._cells.numpy()
        before, cells[0, _CHECKED] = int(cells[0, _CHECKED]), data
        return before != data
