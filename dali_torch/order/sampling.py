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

from dali_torch.native.jit import I64, U64, inline, kernel
from dali_torch.order.draws import Draws, hash_of, mix

LAST_BATCH = ("split", "drop", "pad", "uneven")
MAX_SAMPLES = 3_000_000_000  # So that the product of two counts fits in 63 bits.
FEWEST_TURNS = 64  # Blocks in a window. With fewer, a plain shuffle gives most batches a sample of each.


@inline
def _permuted(index: int, size: int, key: np.uint64) -> np.uint64:
    """A Feistel network on a square that holds `size`, repeated until it gives a number below that."""
    side = np.uint64(max(int(math.sqrt(size - 1)) + 1, 8))  # Six rounds mix a smaller square unevenly.
    value = np.uint64(index)
    while True:
        left, right = value // side, value % side
        for turn in range(6):
            left += (mix(key, right * np.uint64(8) + np.uint64(turn)) >> np.uint64(32)) * side >> np.uint64(32)
            left, right = right, min(left, left - side)
        value = left * side + right
        if np.int64(value) < size:
            return value


@kernel
def _feistel(indexes: I64, size: int, key: np.uint64) -> I64:
    out = np.empty_like(indexes)
    for row in range(len(indexes)):
        out[row] = _permuted(indexes[row], size, key)
    return out


@kernel
def _members(numbers: I64, firsts: I64, ends: I64, key: np.uint64) -> I64:
    """For each row, item `numbers[row]` of a random order of `range(firsts[row], ends[row])`."""
    out = np.empty_like(numbers)
    for row in range(len(numbers)):
        own = mix(key, np.uint64(firsts[row]))
        out[row] = firsts[row] + np.int64(_permuted(numbers[row], ends[row] - firsts[row], own))
    return out


def permute(indexes: I64, size: int, key: int | None) -> I64:
    """Where a random permutation of `range(size)` takes some indexes. A key of None leaves them in place.

    >>> sorted(permute(np.arange(5), 5, key=1).tolist())
    [0, 1, 2, 3, 4]
    """
    if key is None or size < 2:
        return indexes
    return _feistel(indexes, size, np.uint64(key))


def take_turns(indexes: I64, size: int, parts: int, key: int) -> I64:
    """`permute`, such that any `parts` neighbouring indexes go to as many different parts of `range(size)`.

    The parts are consecutive and equal, give or take one. They take turns in one random order, round after round, and
    each gives a random one of its numbers.

    >>> (take_turns(np.arange(9), 9, 3, key=1) // 3).tolist()
    [1, 0, 2, 1, 0, 2, 1, 0, 2]
    """
    rounds, turns = np.divmod(indexes, parts)
    whole_rounds, longer = divmod(size, parts)
    chosen = permute(turns, parts, key)
    if (last := rounds == whole_rounds).any():  # Only the longer parts have a number left for this round.
        chosen[last] = ((permute(turns[last], longer, key) + 1) * parts - 1) // longer
    return _members(rounds, chosen * size // parts, (chosen + 1) * size // parts, np.uint64(hash_of(key, parts)))


def _short_block(size: int, block: int, key: int) -> tuple[int, int]:
    """Where `permute_blocks` puts the indexes that are left over after the whole blocks, and how many they are."""
    return hash_of(key) % (size // block + 1) * block, size % block


def permute_blocks(indexes: I64, size: int, block: int, key: int | None, parts: int = 0) -> I64:
    """`permute` for runs of `block` indexes, each of which stays together. With `parts`, it is `take_turns`."""
    if key is None or block == 1:
        return permute(indexes, size, key)
    whole, (rest_at, rest) = size // block, _short_block(size, block, key)
    in_rest = (rest_at <= indexes) & (indexes < rest_at + rest)
    blocks, within = np.divmod(np.where(in_rest, 0, indexes - rest * (indexes >= rest_at)), block)
    blocks = take_turns(blocks, whole, parts, key) if 0 < parts < whole else permute(blocks, whole, key)
    return np.where(in_rest, whole * block + indexes - rest_at, blocks * block + within)


@dataclass(frozen=True)
class Lanes:
    """An order for data that must be fetched in long runs.

    The stream of samples is cut into `count` consecutive lanes, and each lane is shuffled inside windows of `window`
    samples. Positions visit the lanes in turn, so with one lane a rank, each rank reads a stretch of its own. The
    stream keeps `run` of a dataset's blocks together.

    A window has far fewer blocks than samples, so a plain shuffle would put several samples of one block in a batch.
    If `block`, the samples in a block, is above 1, a window therefore takes its blocks from all parts of the data, one
    from each, and those give a sample each in turn.
    """

    count: int
    window: int
    run: int = 1
    block: int = 1

    @property
    def turns(self) -> int:
        """The blocks that take turns in a window, or 0 if it is shuffled plainly."""
        return self.window // self.block if self.block > 1 else 0

    def places(self, positions: I64, size: int, key: int | None, stream_key: int) -> I64:
        """The places in the stream of some positions. `stream_key` is the one that permutes the stream's blocks."""
        step, lane = np.divmod(positions, self.count)
        length, longer = divmod(size, self.count)
        places = lane * length + np.minimum(lane, longer) + step
        if key is None:
            return places
        within = step % self.window
        starts, (short_at, short) = places - within, _short_block(size, self.block, stream_key)
        for start, row in zip(*np.unique(starts, return_index=True), strict=True):
            rows, own = starts == start, hash_of(key, int(start))
            span = int(min(self.window, length + (lane[row] < longer) - (step[row] - within[row])))
            if self.turns and span >= FEWEST_TURNS * self.block:
                # A window may begin inside a block. That shares its turn with the one that the window's end cuts.
                begun = (start - short * (start > short_at)) % self.block
                places[rows] = start + (take_turns(within[rows], span, span // self.block, own) - begun) % span
            else:
                places[rows] = start + permute(within[rows], span, own)
        return places

    def reorder(self, steps: I64, length: int, key: int) -> I64:
        """`permute` for a lane's steps, inside each window and among the whole ones. Blocks keep taking turns."""
        windows, within = np.divmod(steps, self.window)
        for window in np.unique(windows).tolist():
            rows, span, own = windows == window, min(self.window, length - window * self.window), hash_of(key, window)
            if self.turns and span == self.window:
                turns, rounds = np.divmod(take_turns(within[rows], span, self.turns, own), self.block)
                within[rows] = rounds * self.turns + turns
            else:
                within[rows] = permute(within[rows], span, own)
        whole = windows < length // self.window
        windows[whole] = permute(windows[whole], length // self.window, key)
        return windows * self.window + within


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
                    moved = self.lanes.reorder(numbers[rows], len(share), key)
                else:
                    moved = permute(numbers[rows], len(share), key)
                positions[rows] = share.start + world_size * moved
        return counts

    def places(self, positions: I64, size: int) -> I64:
        """Where some positions are in a dataset's stream: anywhere, or with lanes inside their windows."""
        key = self._keys[1] if self.shuffle else None
        return self.lanes.places(positions, size, key, self._keys[0]) if self.lanes else permute(positions, size, key)

    def stream(self, places: I64, size: int, block: int) -> I64:
        """The ids at some places of a stream in which, with lanes, blocks of `block` ids stay together."""
        block, parts = (block * self.lanes.run, self.lanes.turns) if self.lanes else (1, 0)
        return permute_blocks(places, size, block, self._keys[0] if self.shuffle else None, parts)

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
