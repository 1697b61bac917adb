"""What ranks learn of one another without a collective: they leave notes in the process group's store."""

from __future__ import annotations

import json
import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils.data import get_worker_info

from dali_torch.environment import positive_number
from dali_torch.order.cursor import Cursor, Pass, salt_of
from dali_torch.order.ranks import process_group
from dali_torch.order.sampling import Repeat
from dali_torch.order.state import State

_QUIET_SECONDS = 2  # A rank that is no later than this is not worth a message.


def _store() -> Any:
    if process_group() is None:
        return None
    store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    prefix = f"dali_torch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"  # The launcher's store outlives a restart.
    # A forked worker must not speak on its parent's connection.
    return torch.distributed.PrefixStore(prefix, store.clone() if get_worker_info() else store)


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.1))
    return met


def announce(data: str, rank: int) -> None:
    """Note that this rank has begun a pass. `data` stands for all that the ranks must agree on."""
    with suppress(torch.distributed.DistError):  # The store goes with its host, which may have finished.
        if (store := _store()) is not None:
            store.add(f"{data}/begun/{rank}", 1)


def require_company(data: str, rank: int, world_size: int) -> None:
    """Raise unless the next rank has begun on the same data. Each rank asks about one, so together they ask all."""
    other, patience = (rank + 1) % world_size, positive_number("DALI_TORCH_RANK_WAIT", 60)
    with suppress(torch.distributed.DistError):
        if (store := _store()) is None:
            return
        asked = store.add(f"{data}/asked/{rank}", 1)  # A pass that it made for an earlier loader does not count.

        def begun() -> bool:
            return store.add(f"{data}/begun/{other}", 0) >= asked

        if _wait_for(begun, min(_QUIET_SECONDS, patience)):
            return
        message = "Rank %d has read its share of a dataset, and waits up to %g s for rank %d to begin on the same data."
        logging.getLogger("dali_torch").warning(message, rank, patience, other)
        if not _wait_for(begun, patience - _QUIET_SECONDS):
            raise RuntimeError(
                f"Rank {rank} has read 1/{world_size} of a dataset, but rank {other} has not begun on the same data and"
                f" seed within {patience:g} s, so the rest would go unread. If this rank is to read all of it, as when"
                " one rank validates or each has its own files, pass world_size=1. Otherwise give all ranks the same"
                " files and seed=, and give random_split a generator with one seed for all. If that rank is only late,"
                " raise DALI_TORCH_RANK_WAIT."
            )


class _PassNote(NamedTuple):
    split: int
    start: int
    passes_before: int
    salt: int
    position: int
    steps: int
    running: bool
    complete: bool
    leading: bool  # Whether its own rank takes it for the training loop's.


class _Note(NamedTuple):
    generation: int  # How many loaders have written under this key.
    split: int
    passes_begun: int
    unfinished: int  # Of those, the ones that were broken off or interrupted.
    breaks: int
    seed: int
    passes: list[_PassNote]

    def counterpart(self, own: _PassNote) -> _PassNote | None:
        """This rank's pass that goes with another rank's, given that ranks train in step."""
        passes = [each for each in reversed(self.passes) if each[:2] == own[:2]]
        active = [each for each in passes[:1] if each.running]  # Its position is only noted when it stops or pauses.
        level = [each for each in passes if each.position == own.position and each not in active]
        level.sort(key=lambda each: not each.leading)
        ahead = [each for each in passes if each.passes_before == own.passes_before and each.position > own.position]
        # A pause after one step is an iterator that was kept, if another pass is active.
        return next(iter(active + level + ahead if own.steps == 1 else level + active + ahead), None)


def _noted(each: Pass, leading: bool = True) -> _PassNote:
    own = each.order.repeats[-1]
    return _PassNote(
        each.order.number,
        own.start,
        own.counts[0],
        own.salts[0],
        each.position,
        each.steps,
        each.running,
        each.complete,
        leading,
    )


class _Standing(NamedTuple):
    """What a state says of one rank. The last two are of the pass that is under way, if there is one."""

    passes_begun: int
    seed: int
    passes_before: int = 0
    salt: int = 0


def _standing(note: _Note, own: _Note, under_way: _PassNote | None) -> _Standing:
    """Where the rank that wrote `note` is to resume, when this rank is at `own` and inside the pass `under_way`."""
    theirs = under_way if note is own else under_way and note.counterpart(under_way)
    if note.generation < own.generation and not theirs:  # An earlier loader wrote it.
        note, theirs = own, under_way
    same_split = note.split == own.split
    begun = note.passes_begun if same_split else 0
    if under_way and not theirs:  # That rank has yet to begin this pass.
        if under_way.start:  # The rest of a restored epoch does not count as a pass.
            return _Standing(begun, note.seed)
        return _Standing(begun + 1, note.seed, begun, salt_of(note.seed, under_way.split, begun))
    if not theirs or theirs.complete:
        # Between passes, that rank may be one ahead or behind. It will have finished as many as this one.
        level = own.passes_begun + (note.unfinished - own.unfinished if same_split else 0)
        is_ahead = bool(note.passes) and note.passes[-1].running
        begun = max(level, begun - is_ahead)
    return _Standing(begun, note.seed, theirs.passes_before, theirs.salt) if theirs else _Standing(begun, note.seed)


class Notes:
    """Tells the same loader on the other ranks which passes this one has made, so that any rank's state holds them all.

    Loaders for several ranks in one process, which have no store, find one another here.
    """

    _local: ClassVar[weakref.WeakValueDictionary[str, Notes]] = weakref.WeakValueDictionary()
    _generations: ClassVar[Counter[str]] = Counter()

    def __init__(self, loader: str, rank: int, world_size: int) -> None:
        self.identity = loader, rank, world_size
        self._slot, self._process = 0, os.getpid()
        self._note: _Note | None = None
        self._generation = 0

    def _key(self, rank: int) -> str:
        return f"{self.identity[0]}/{self._slot}/{rank}"

    def claim(self) -> None:
        """Before a pass. Equal loaders that run at once, as in a `zip`, take a slot each."""
        for self._slot in count():
            holder = self._local.get(key := self._key(self.identity[1]))
            if holder is self:
                return
            if holder is None or holder._note is None or not any(each.running for each in holder._note.passes):
                self._generations[key] += 1
                self._local[key], self._generation = self, self._generations[key]
                return

    def write(self, cursor: Cursor) -> None:
        self._note, key = self._own(cursor), self._key(self.identity[1])
        if self._local.get(key) is self and self._process == os.getpid():
            with suppress(torch.distributed.DistError):
                if (store := _store()) is not None:
                    store.set(key, json.dumps(self._note))

    def _own(self, cursor: Cursor) -> _Note:
        leading = cursor.leading()[0]
        unfinished = cursor.count - cursor.completed - bool(leading and not leading.closed and not leading.start)
        passes = [_noted(each, each is leading) for each in cursor.passes]
        return _Note(
            self._generation, cursor.split, cursor.count, unfinished, cursor.upcoming()[1], cursor.own_seed, passes
        )

    def _read(self) -> list[_Note | None]:
        keys = [self._key(rank) for rank in range(self.identity[2])]
        notes = {key: holder._note for key in keys if (holder := self._local.get(key))}
        with suppress(torch.distributed.DistError):
            if (store := _store()) is not None and (wanted := [key for key in keys if key not in notes]):
                wanted = wanted if store.check(wanted) else [key for key in wanted if store.check([key])]
                for key, text in zip(wanted, store.multi_get(wanted) if wanted else [], strict=True):
                    *fields, passes = json.loads(text)
                    notes[key] = _Note._make([*fields, [_PassNote(*each) for each in passes]])
        return list(map(notes.get, keys))

    def alone(self, current: Pass) -> bool:
        """Whether some rank of the process group has had no part in a pass, which was then not the training loop's."""

        def joined() -> bool:
            return all(note and note.counterpart(_noted(current)) for note in self._read())

        return _store() is not None and not _wait_for(joined, _QUIET_SECONDS)

    def merged(self, state: State, cursor: Cursor, current: Pass | None) -> State:
        """`state` with each rank's own counts and seeds. A rank that has left no note is taken to be as this one."""
        own, under_way = self._own(cursor), _noted(current) if current else None
        notes = [own if rank == self.identity[1] else note or own for rank, note in enumerate(self._read())]
        ranks = [_standing(note, own, under_way) for note in notes]
        order, breaks = state.order, current.breaks if current else own.breaks
        if under_way:
            earlier, salts = tuple(rank.passes_before for rank in ranks), tuple(rank.salt for rank in ranks)
            order = replace(order, repeats=(*order.repeats[:-1], Repeat(under_way.start, earlier, salts)))
        # A pass that only some ranks broke off was no epoch.
        epoch = state.epoch - max(breaks - min(note.breaks for note in notes), 0)
        counts, seeds = tuple(rank.passes_begun for rank in ranks), tuple(rank.seed for rank in ranks)
        return replace(state, epoch=epoch, order=order, counts=counts, seeds=seeds)
