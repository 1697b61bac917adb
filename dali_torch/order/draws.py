"""Randomness as a pure function of integers. Golden tests pin the hash: saved state depends on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from dali_torch.native.jit import F64, I64, U64, Mask, inline, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def mix(key: np.uint64, value: np.uint64) -> np.uint64:
    """Output number `value` of the SplitMix64 generator that starts at `key`."""
    word = key + (value + np.uint64(1)) * _GOLDEN
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _mix_all(keys: U64, values: U64) -> U64:
    mixed = np.empty((len(keys), len(values)), np.uint64)
    for row in range(len(keys)):
        for column in range(len(values)):
            mixed[row, column] = mix(keys[row], values[column])
    return mixed


def hash_of(*parts: int) -> int:
    """A 64-bit hash of some integers."""
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = _mix_all(key, np.array([part % 2**64], np.uint64))[0]
    return int(key[0])


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from a generator, by default torch's global one."""
    device = generator.device if generator else "cpu"
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


@dataclass(frozen=True)
class Draws:
    """One key for each sample of a batch.

    A draw depends on the sample's key and on `tag` alone, never on the other samples or on earlier calls.
    Use another tag for each draw of an operation, and `child` for each operation.
    """

    keys: U64

    @staticmethod
    def at(key: int, positions: I64) -> Draws:
        """The draws of the samples at some positions of the epoch whose key is `key`."""
        return Draws(_mix_all(np.array([key], np.uint64), positions.astype(np.uint64))[0])

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | I64 | Mask) -> Draws:
        return Draws(np.ascontiguousarray(self.keys[rows]))

    def child(self, tag: int) -> Draws:
        """Independent draws for the same samples."""
        return Draws(_mix_all(self.keys, np.array([tag], np.uint64)).ravel())

    def salted(self, salts: U64) -> Draws:
        """Other draws for each sample whose salt, itself a hash, is not 0."""
        return Draws(self.keys ^ salts)

    def table(self, tag: int, count: int) -> F64:
        """`[samples, count]` numbers, uniform in [0, 1)."""
        words = _mix_all(self.child(tag).keys, np.arange(count, dtype=np.uint64))
        return (words >> np.uint64(11)).view(np.int64) * np.float64(2.0**-53)

    def uniform(self, tag: int, low: float = 0.0, high: float = 1.0) -> F64:
        """A number in [low, high) for each sample."""
        return low + (high - low) * self.table(tag, 1)[:, 0]

    def below(self, tag: int, stop: ArrayLike) -> I64:
        """An integer in [0, stop) for each sample. `stop` may differ from sample to sample."""
        return (self.uniform(tag) * np.asarray(stop)).astype(np.int64)

    def chance(self, tag: int, probability: float) -> Mask:
        return self.uniform(tag) < probability
