"""Which sample goes where: the order of an epoch, and how it is dealt to ranks. Integers only.

An epoch is a row of positions. An order maps positions to sample ids, without regard to ranks, batches or workers. A
`Deal` then hands the positions out in turn, so what all ranks have received is always a prefix, and one integer
resumes it on any layout.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dali_torch.native.jit import I64, U64, kernel
from dali_torch.order.draws import Draws, hash_of, mix

LAST_BATCH = ("split", "drop", "pad", "uneven")
MAX_SAMPLES = 3_000_000_000  # So that the product of two counts fits in 63 bits.


@kernel
def _feistel(indexes: I64, size: int, side: np.uint64, key: np.uint64) -> I64:
    out = np.empty_like(indexes)
    for row in range(len(indexes)):
        value = np.uint64(indexes[row])
        while True:
            left, right = value // side, value % side
            for turn in range(6):
                left += (mix(key, right * np.uint64(8) + np.uint64(turn)) >> np.uint64(32)) * side >> np.uint64(32)
                left, right = right, min(left, left - side)
            value = left * side + right
            if np.int64(value) < size:
                break
        out[row] = value
    return out


def permute(indexes: I64, size: int, key: int | None) -> I64:
    """Where a random permutation of `range(size)` takes some indexes. A key of None leaves them in place.

    >>> sorted(permute(np.arange(5), 5, key=1).tolist())
    [0, 1, 2, 3, 4]
    """
    if key is None or size < 2:
        return indexes
    side = max(math.isqrt(size - 1) + 1, 8)  # Six rounds mix a smaller square unevenly.
    return _feistel(indexes, size, np.uint64(side), np.uint64(key))


def permute_blocks(indexes: I64, size: int, block: int, key: int | None) -> I64:
    """`permute` for runs of `block` indexes, each of which stays together."""
    if key is None or block == 1:
        return permute(indexes, size, key)
    whole, rest = divmod(size, block)
    rest_at = hash_of(key) % (whole + 1) * block
    in_rest = (rest_at <= indexes) & (indexes < rest_at + rest)
    blocks, within = np.divmod(np.where(in_rest, 0, indexes - rest * (indexes >= rest_at)), block)
    return np.where(in_rest, whole * block + indexes - rest_at, permute(blocks, whole, key) * block + within)


def permute_windows(indexes: I64, size: int, window: int, key: int) -> I64:
    """`permute` inside each run of `window` indexes, and among the whole runs. A shorter last run stays last."""
    runs, within = np.divmod(indexes, window)
    for run in np.unique(runs).tolist():
        rows = runs == run
        within[rows] = permute(within[rows], min(window, size - run * window), hash_of(key, run))
    whole = runs < size // window
    runs[whole] = permute(runs[whole], size // window, key)
    return runs * window + within


@dataclass(frozen=True)
class Lanes:
    """An order for data that must be fetched in long runs.

    The stream of samples is cut into `count` consecutive lanes, and each lane is shuffled inside windows of `window`
    samples. Positions visit the lanes in turn, so with one lane a rank, each rank reads a stretch of its own. The
    stream keeps `run` of a dataset's blocks together.
    """

    count: int
    window: int
    run: int = 1

    def places(self, positions: I64, size: int, key: int | None) -> I64:
        """The places in the stream of some positions."""
        step, lane = np.divmod(positions, self.count)
        length, longer = divmod(size, self.count)
        places = lane * length + np.minimum(lane, longer) + step
        if key is None:
            return places
        within = step % self.window
        starts = places - within
        for start, row in zip(*np.unique(starts, return_index=True), strict=True):
            rows = starts == start
            span = min(self.window, length + (lane[row] < longer) - (step[row] - within[row]))
            places[rows] = start + permute(within[rows], int(span), hash_of(key, int(start)))
        return places


@dataclass(frozen=True)
class Repeat:
    """How each rank varies its own share of the positions from `start` on, so that no two of its passes are alike.

    Rank `r` has made `counts[r]` passes over that share before, which reorders it, and mixes `salts[r]` into its draws
    unless that is 0. No sample changes ranks, so ranks that count differently still cover the data once.
    """

    start: int
    counts: tuple[int, ...]
    salts: tuple[int, ...]


@dataclass(frozen=True)
class Epoch:
    """All that an epoch's order and draws depend on, apart from the data."""

    seed: int
    number: int
    shuffle: bool
    lanes: Lanes | None = None
    repeats: tuple[Repeat, ...] = ()  # Each restored state may add one, which varies what the one before has left.

    @cached_property
    def _keys(self) -> list[int]:
        return [hash_of(self.seed, self.number, purpose) for purpose in range(4)]

    @cached_property
    def _varied(self) -> list[Repeat]:
        return [repeat for repeat in self.repeats if any(repeat.counts) or any(repeat.salts)]

    def resolve(self, positions: I64, size: int) -> tuple[I64, I64 | None, Draws]:
        """For positions of this pass: those of the epoch's own order, their ranks' counts of passes, and their draws.

        Positions from `size` on are padding, and start again from 0.
        """
        padding, counts = positions >= size, None
        if not self._varied:
            return positions % size if padding.any() else positions, None, self.draws(positions)
        own, salts = positions % size, np.zeros(len(positions), np.uint64)
        for repeat in reversed(self._varied):
            passes = self._undo(repeat, own, size, salts)
            counts = None if repeat.start else passes  # A pass over the rest of an epoch keeps that rest's samples.
        return own, counts, self.draws(np.where(padding, positions, own)).salted(salts)

    def _undo(self, repeat: Repeat, positions: I64, size: int, salts: U64) -> I64:
        """Changes `positions` and `salts` in place, and gives the count of each row's rank."""
        world_size, counts = len(repeat.counts), np.zeros_like(positions)
        numbers, ranks = np.divmod(positions - repeat.start, world_size)
        ranks[numbers < 0] = world_size
        present = np.bincount(ranks, minlength=world_size)[:world_size]
        for rank in np.flatnonzero(present).tolist():
            rows = slice(None) if present[rank] == len(ranks) else ranks == rank
            salts[rows] ^= np.uint64(repeat.salts[rank])
            counts[rows] = count = repeat.counts[rank]
            if count and self.shuffle:
                share = range(repeat.start + rank, size, world_size)
                key = hash_of(self._keys[3], share.start, count)
                if self.lanes:  # Samples that are fetched together stay together.
                    moved = permute_windows(numbers[rows], len(share), self.lanes.window, key)
                else:
                    moved = permute(numbers[rows], len(share), key)
                positions[rows] = share.start + world_size * moved
        return counts

    def places(self, positions: I64, size: int) -> I64:
        """Where some positions are in a dataset's stream: anywhere, or with lanes inside their windows."""
        return (self.lanes.places if self.lanes else permute)(positions, size, self._keys[1] if self.shuffle else None)

    def stream(self, places: I64, size: int, block: int) -> I64:
        """The ids at some places of a stream in which, with lanes, blocks of `block` ids stay together."""
        block = block * self.lanes.run if self.lanes else 1
        return permute_blocks(places, size, block, self._keys[0] if self.shuffle else None)

    def draws(self, positions: I64) -> Draws:
        return Draws.at(self._keys[2], positions)


def interleave(places: I64, counts: list[int]) -> tuple[I64, I64]:
    """Merge streams of `counts` items so that any stretch holds them in proportion. Gives (stream, item) of places.

    >>> [part.tolist() for part in interleave(np.arange(6), [2, 4])]
    [[1, 1, 0, 1, 1, 0], [0, 1, 0, 2, 3, 1]]
    """
    streams, items = np.empty_like(places), np.empty_like(places)
    rows, total = np.arange(len(places)), sum(counts)
    for stream, count in enumerate(counts):
        if count:
            before = places * count // total
            mine = (places + 1) * count // total > before
            streams[rows[mine]], items[rows[mine]] = stream, before[mine]
            rows, places, total = rows[~mine], (places - before)[~mine], total - count
    return streams, items


@dataclass(frozen=True)
class Deal:
    """One rank's share of positions [start, size): every `world_size`-th, in steps of `batch_size`.

    >>> deal = Deal(size=5, start=0, batch_size=2, rank=0, world_size=2, last_batch="split")
    >>> [deal.positions(np.arange(deal.bound(step), deal.bound(step + 1))).tolist() for step in range(deal.steps)]
    [[0], [2, 4]]
    """

    size: int
    start: int
    batch_size: int
    rank: int
    world_size: int
    last_batch: str

    def __post_init__(self) -> None:
        if self._spreads and (self.batch_size == 1 or self._left < self.world_size):
            samples, resumed = f"{self._left} samples", ""
            if self.start:
                samples = f"The {self._left} samples that are left of the restored epoch"
                resumed = " Or skip the rest of this epoch: after load_state_dict, call set_epoch(state['epoch'] + 1)."
            raise ValueError(
                f"{samples} cannot be split over {self.world_size} ranks in batches of {self.batch_size} so that each"
                " rank takes as many steps and no batch is empty. Pass last_batch='pad' to repeat samples, 'drop' to"
                f" leave the last ones out, or 'uneven' to let ranks differ by a step.{resumed}"
            )

    @property
    def _left(self) -> int:
        return self.size - self.start

    @property
    def _spreads(self) -> bool:
        """Whether the last global batch would leave a rank empty, so that the step before must give it samples."""
        return self.last_batch == "split" and 0 < self._left % (self.batch_size * self.world_size) < self.world_size

    @cached_property
    def share(self) -> int:
        """Samples on this rank."""
        whole, rest = divmod(self._left, self.batch_size * self.world_size)
        if self.last_batch in ("drop", "pad"):
            return (whole + (rest > 0 and self.last_batch == "pad")) * self.batch_size
        return len(range(self.rank, self._left, self.world_size))

    @cached_property
    def steps(self) -> int:
        return (
            -(-self.share // self.batch_size)
            if not self._spreads
            else self._left // self.world_size // self.batch_size + 1
        )

    def bound(self, steps: int) -> int:
        """Samples in this rank's first `steps` steps."""
        if steps >= self.steps:
            return self.share
        return steps * self.batch_size - (self.batch_size // 2 if steps == self.steps - 1 and self._spreads else 0)

    def positions(self, numbers: I64) -> I64:
        """Of some samples of this rank's share. Those from `size` on are padding."""
        return self.start + self.rank + self.world_size * numbers

    def reached(self, steps: int) -> int:
        """The first position that no rank has received, once each has taken `steps` steps."""
        if steps >= self.steps and (
            self.last_batch != "uneven" or steps * self.batch_size * self.world_size >= self._left
        ):
            return self.size
        return self.start + self.world_size * (self.bound(steps) if steps < self.steps else steps * self.batch_size)
