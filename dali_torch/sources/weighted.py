"""Draws from another reader, with replacement. Each is a function of its position, so no list of an epoch is made."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xxhash

from dali_torch.native.jit import F64, I64
from dali_torch.order.draws import Draws, hash_of
from dali_torch.order.sampling import Epoch
from dali_torch.sources.reader import Reader
from dali_torch.sources.subset import ChoosingReader

_DRAW_TAG = 4  # An epoch's own keys have the numbers below it.


class WeightedReader(ChoosingReader):
    """`totals` is the running sum of the weights of the whole's indexes."""

    renews = True

    def __init__(self, whole: Reader, totals: F64, length: int) -> None:
        super().__init__(whole)
        self._totals, self._length = totals, length

    def __len__(self) -> int:
        return self._length

    def _at(self, fractions: F64) -> I64:
        total = self._totals[-1]
        indexes = np.searchsorted(self._totals, np.minimum(fractions * total, np.nextafter(total, 0)), "right")
        return self._whole.ids_of(indexes)

    def order(self, epoch: Epoch, positions: I64, counts: I64 | None) -> I64:
        if counts is not None:  # Draws cannot clash, so each rank's may follow its own seed too.
            salts = np.array(epoch.repeats[0].salts, np.uint64)
            counts = (salts[positions % len(salts)] >> np.uint64(32)).astype(np.int64)
        return super().order(replace(epoch, shuffle=True), positions, counts)  # Draws have no stored order.

    def stream(self, epoch: Epoch, places: I64, counts: I64 | None) -> I64:
        turns = places if counts is None else places + counts * self._length
        fractions = Draws.at(hash_of(epoch.seed, epoch.number, _DRAW_TAG), turns).uniform(0)
        if epoch.lanes and (block := self.block * epoch.lanes.run) > 1:
            # Each run of `block` places draws from one stretch of equal weight, whose records are fetched together.
            first = replace(epoch, shuffle=True).stream(places, self._length, self.block) // block * block
            fractions = (first + fractions * np.minimum(block, self._length - first)) / self._length
        return self._at(fractions)

    def ids_of(self, indexes: I64) -> I64:
        return self.stream(Epoch(0, 0, True), super().ids_of(indexes), None)

    def substitute(self, sample: int, fraction: float) -> int:
        return int(self._at(np.array([fraction]))[0])

    def fingerprint(self) -> str:
        """Without the weights, which scripts change as they train."""
        return xxhash.xxh3_64_hexdigest(f"weighted {self._whole.fingerprint()}".encode())

    def key(self) -> object:
        return self._whole.key(), xxhash.xxh3_128_digest(self._totals.data), self._length, self.replaces
