"""The passes of one loader over one of our datasets: how each is dealt, and the state that resumes it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from dali_torch.loader.samplers import innermost, sampler_schedules
from dali_torch.loader.shares import Sampled, Sharing, WholeBatches, draw_indexes, sampler_key
from dali_torch.order.cursor import Cursor, Pass
from dali_torch.order.draws import draw_seed
from dali_torch.order.peers import Notes, announce, require_company
from dali_torch.order.sampling import Deal, Epoch
from dali_torch.order.schedule import Ordered, RankSchedule, Schedule
from dali_torch.order.state import State
from dali_torch.sources.readable import Readable, counters, reader_of
from dali_torch.sources.reader import Reader


@dataclass(frozen=True)
class Dealing:
    """Who gets which samples. `batches`, a user's batch sampler, decides that if there is one."""

    seed: int | None
    generator: torch.Generator | None
    shuffle: bool
    batch_size: int
    last_batch: str
    rank: int
    world_size: int
    detected: bool  # Whether the ranks were found in the environment, and not given by the user.
    memory: int  # For read-ahead.
    batches: Iterable[Any] | None = None
    sharing: Sharing = field(default_factory=Sharing)

    def deal(self, size: int, start: int = 0) -> Deal:
        return Deal(size, start, self.batch_size, self.rank, self.world_size, self.last_batch)

    def schedule(self, data: Ordered, order: Epoch, size: int, start: int = 0) -> RankSchedule:
        deal = self.deal(size, max(start, self.deal(size).reached(self.sharing.skip)) if self.sharing.skip else start)
        joined = self.sharing.whole_batches and not self.shuffle and self.world_size > 1
        return RankSchedule(WholeBatches(data, deal) if joined else data, order, deal)

    def template(self, reader: Reader) -> Epoch:
        count = 1 if self.sharing.stored_order and not self.shuffle else self.world_size
        lanes = None if self.batches is not None else reader.lanes(self.shuffle, count, self.memory)
        return Epoch(0, 0, self.shuffle, lanes)

    def seed_cursor(self, cursor: Cursor, drawn: int | None = None) -> None:
        """Scripts often seed each rank differently, so on several ranks a drawn seed must not split the data."""
        if cursor.seed is None and self.seed is not None:
            cursor.seed = operator.index(self.seed)
        elif cursor.seed is None:
            drawn = draw_seed(self.generator) if drawn is None else drawn
            alone = self.world_size == 1 and self.sharing.seed is None
            cursor.seed, cursor.own_seed = (drawn, 0) if alone else (self.sharing.seed or 0, drawn)

    def agreement(self, current: Pass) -> str | None:
        """What other ranks must have in common with this one, if we are to check that they do."""
        split = self.sharing.sampler
        if not self.detected or self.world_size == 1 or (self.batches is not None and split is None):
            return None
        if split is not None and not getattr(split, "replacement", False):
            return _digest(current.data, sampler_key(split, current.order.seed, current.epoch), self.world_size)
        return _digest(current.data, self.shuffle and [current.order.seed], self.world_size)


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


class Epochs:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.cursor = dataset, Cursor()
        self._heard = 0  # The time of the latest `dataset.set_epoch` that has been obeyed.
        self._checked: str | None = None
        self._notes: Notes | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_notes": None}

    def _heed_dataset(self, obey: bool = True) -> None:
        turn = max((counter.upcoming for counter in counters(self._dataset)), key=lambda turn: turn.call)
        if turn.call > self._heard and obey:
            self.cursor.set_epoch(turn.split)
        self._heard = turn.call

    def set_epoch(self, epoch: int) -> None:
        self._heed_dataset(obey=False)
        self.cursor.set_epoch(epoch)

    def begin(self, reader: Reader, dealing: Dealing) -> Pass:
        self._heed_dataset()
        dealing.seed_cursor(self.cursor)
        data = None if reader.constant and dealing.world_size == 1 else (len(reader), reader.fingerprint())
        sampled = operator.length_hint(innermost(dealing.batches))
        current = self.cursor.begin(dealing.template(reader), dealing.world_size, max(len(reader), sampled))
        current.data = data
        if agreement := dealing.agreement(current):
            announce(agreement, dealing.rank)
        if dealing.world_size == 1:
            self._notes = None
            return current
        batching = dealing.shuffle, dealing.batch_size, dealing.last_batch, dealing.batches is None, dealing.world_size
        identity = _digest(data, dealing.shuffle and [self.cursor.seed], batching), dealing.rank, dealing.world_size
        if self._notes is None or self._notes.identity != identity:
            self._notes = Notes(*identity)
        self._notes.claim()
        return current

    def schedules(self, reader: Reader, dealing: Dealing, current: Pass) -> Iterable[Schedule]:
        if (split := dealing.sharing.sampler) is not None:
            ids = reader.ids_of(draw_indexes(split, sampler_key(split, current.order.seed, current.epoch)))
            return [dealing.schedule(Sampled(ids), current.order, len(ids), current.start)]
        if dealing.batches is not None:
            return sampler_schedules(dealing.batches, reader, current, dealing.rank, dealing.sharing.skip)
        return [dealing.schedule(reader, current.order, len(reader), current.start)]

    def forecast(self, reader: Reader, dealing: Dealing, current: Pass) -> Schedule | None:
        """The schedule that the next pass is likely to have."""
        with suppress(ValueError):  # The rest of a restored epoch may split where a whole one cannot.
            if dealing.batches is None and not dealing.sharing.skip:
                order = self.cursor.forecast(dealing.template(reader), dealing.world_size, current)
                return dealing.schedule(reader, order, len(reader))
        return None

    def lead(self, current: Pass) -> None:
        if self.cursor.lead(current) and self._notes:
            self._notes.write(self.cursor)

    def check_company(self, dealing: Dealing, current: Pass) -> None:
        """Before a pass's last batch. Once is enough for the same data."""
        if (agreement := dealing.agreement(current)) and agreement != self._checked:
            require_company(agreement, dealing.rank, dealing.world_size)
            self._checked = agreement

    def close(self, current: Pass) -> None:
        self.cursor.close(current)
        if self._notes:
            self._notes.write(self.cursor)

    def state_dict(self, dealing: Dealing) -> dict[str, Any]:
        self._heed_dataset()
        dealing.seed_cursor(cursor := self.cursor)
        current, notes, sampled = cursor.under_way(), self._notes, dealing.batches is not None
        if current and sampled and current.complete:  # Frameworks announce the next epoch to the sampler, not to us.
            current = None
        left = current and current.closed and dealing.agreement(current)
        alone = current if current and left and notes and notes.alone(current) else None
        current = None if alone else current
        state = cursor.state(current, dealing.shuffle, dealing.world_size)
        if notes and (current or not state.position) and notes.identity[1:] == (dealing.rank, dealing.world_size):
            state = notes.merged(state, cursor, current)
        if alone:
            state = replace(state, epoch=alone.epoch)
        if current and current.data:
            data = current.data
        else:
            own = self._dataset if isinstance(self._dataset, Readable) else None
            quick = own is not None and not own._overrides("__len__")
            data = len(self._dataset), (own if quick else reader_of(self._dataset)).fingerprint()  # type: ignore[union-attr]
        return {**state.to_dict(*data), "sampler_ranks": dealing.world_size if sampled else None}

    def load_state_dict(self, saved: Mapping[str, Any], dealing: Dealing) -> None:
        reader = reader_of(self._dataset)
        state = State.from_dict(saved, len(reader), reader.fingerprint(), dealing.shuffle)
        if state.position and saved.get("sampler_ranks") != (None if dealing.batches is None else dealing.world_size):
            raise ValueError(
                "A sampler decides what each rank gets, so an epoch that was begun with one must be ended with it, on"
                " as many ranks. Resume from the end of an epoch, or use shuffle=True and no sampler throughout."
            )
        self._heed_dataset(obey=False)
        self.cursor.restore(state, dealing.rank, dealing.world_size)
        self._notes = None
