"""Which pass comes next, and which of the passes so far is the training loop's.

A pass is one iteration over a loader. How the samples are split among ranks depends only on what the user has said:
the seed, `set_epoch` and a restored state. A rank's own count of passes only reorders its share and redraws. With one
rank there is no split to keep, so there each pass has the order of the next epoch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Epoch, Repeat
from dali_torch.order.state import State


def salt_of(own_seed: int, split: int, count: int) -> int:
    """What sets a rank's draws apart from those of the epoch's first pass under the common seed."""
    return hash_of(own_seed, split, count) if own_seed or count else 0


@dataclass(eq=False)
class Pass:
    epoch: int  # The training loop's.
    order: Epoch  # Its last repeat is this pass's own, and shows this rank's values for all ranks.
    position: int
    breaks: int  # How many of the epochs before it were broken off.
    chosen: bool  # Whether the user had called `set_epoch`.
    data: tuple[int, str] | None = None  # The size and fingerprint of the data when it began, if those were taken.
    looped: bool = False  # Whether a `for` statement drives it.
    steps: int = 0
    complete: bool = False  # Whether its last batch has been delivered.
    closed: bool = False  # Whether its iterator has ended or gone.
    interruptions: int = 0  # Passes of several steps that have run since its latest step.
    superseded: bool = False  # Whether the user has since chosen another epoch, or restored a state.

    @property
    def start(self) -> int:
        return self.order.repeats[-1].start

    @property
    def running(self) -> bool:
        return not (self.complete or self.closed)


class Cursor:
    def __init__(self, split: int = 0, count: int = 0) -> None:
        self.seed: int | None = None
        self.own_seed = 0  # For the draws of this rank alone.
        self.split, self.count = split, count  # The epoch that deals the samples, and the passes begun over it.
        self.completed = 0  # Of those passes.
        self.chosen: tuple[int, bool] | None = None  # The last `set_epoch`, and whether passes had used it before.
        self._every_epoch = False  # Whether `set_epoch` has been called for two epochs in a row.
        self.passes: list[Pass] = []  # Those that are running and the latest other one, by their latest steps.
        self._epoch = split  # The training loop's, until a pass has been made.
        self._restored: State | None = None
        self._restored_count = 0
        self._announced = False  # Whether `set_epoch` has been called since the state was restored.
        self._attempts: list[Pass] = []  # At the rest of the restored epoch.
        self._open: list[Pass] = []

    def set_epoch(self, epoch: int) -> None:
        state, upcoming = self._restored, self.upcoming()[0]
        if state and not state.position:
            upcoming = max(upcoming, state.order.number)
        self._every_epoch |= self.chosen is not None and self.chosen[0] + 1 == epoch
        resumes = state is not None and state.position > 0 and state.epoch == epoch
        if resumes and (not self._announced or not any(attempt.complete for attempt in self._attempts)):
            self.count = self._restored_count
        else:
            self._restored, self.split, self.count = None, epoch, 0
        self.chosen = epoch, self.chosen is not None and self.chosen[0] < epoch < upcoming
        self._announced = True
        self._start_at(epoch, keep=epoch)

    def restore(self, state: State, rank: int, world_size: int) -> None:
        own = rank if len(state.counts) == world_size else state.counts.index(max(state.counts))
        self.seed, self.own_seed = state.order.seed, state.seeds[rank % len(state.seeds)]
        self.split, self.count, self.chosen = state.order.number, state.counts[own], state.chosen
        self._restored, self._restored_count, self._announced = state, self.count, False
        self._start_at(state.epoch, keep=None)

    def _start_at(self, epoch: int, keep: int | None) -> None:
        """An open pass of epoch `keep` is the training loop's again if it goes on."""
        for each in self._open:
            each.superseded |= each.epoch != keep
        self._epoch, self.passes, self._attempts, self.completed = epoch, [], [], 0

    def upcoming(self) -> tuple[int, int]:
        """The training loop's epoch for a new pass, and how many of the epochs before it were broken off."""
        latest = self.leading()[0]
        if latest is None:
            return self._epoch, 0
        # A loop that leaves its epochs early, and does not call `set_epoch`, has no other way to count them.
        broken = latest.closed and not latest.complete and latest.steps > 1 and self.chosen is None
        return latest.epoch + (latest.complete or broken), latest.breaks + broken

    def leading(self) -> tuple[Pass | None, bool]:
        """The training loop's pass, and whether that is sure. It is the latest, unless that interrupts another."""
        if not self.passes:
            return None, True
        *earlier, latest = self.passes
        if latest.running and latest.steps > 1:  # It has become a loop itself.
            return latest, True
        # An iterator that was asked for one batch by `next`, and kept, is no loop. But it outranks one that has gone.
        was_a_look = latest.closed and latest.steps == 1
        loops = [each for each in earlier if each.looped or each.steps > 1 or was_a_look]
        if not loops:
            return latest, True
        interrupted = loops[-1]
        # A `for` statement outranks a single step. A loop that two whole passes have overtaken may have been abandoned.
        goes_on = interrupted.looped if latest.running else interrupted.interruptions < 2
        return (interrupted, True) if goes_on else (latest, False)

    def _resumes(self, world_size: int, size: int) -> bool:
        """Whether the rest of the restored epoch is still due.

        Other ranks may not have begun it, so leaving it early does not use it up, unless there are none.
        """
        state, attempts = self._restored, self._attempts
        if state is None or not state.position or any(attempt.complete for attempt in attempts):
            return False
        if world_size == 1 and any(attempt.steps > 1 for attempt in attempts):
            return False
        return not attempts or sum(attempt.position - state.position for attempt in attempts) < size - state.position

    def begin(self, template: Epoch, world_size: int, size: int) -> Pass:
        """A new pass over `size` samples. `template` has the `shuffle` and `lanes` of a whole one."""
        epoch, breaks = self.upcoming()
        if self._resumes(world_size, size):
            state = self._restored
            assert state
            order, start, count = state.order, state.position, len(self._attempts)
            own = Repeat(start, (count,) * world_size, (count and hash_of(start, count),) * world_size)
            order = replace(order, repeats=(*order.repeats, own))
            current = Pass(state.epoch, order, start, breaks, state.chosen is not None)
            self._attempts.append(current)
        else:
            extra = self.chosen is not None and (self.chosen[1] or self.split + self.count != epoch)
            order = self._order(template, world_size, self.split, self.count, extra)
            current = Pass(epoch, order, 0, breaks, self.chosen is not None)
            self.count, self._restored, self._attempts = self.count + 1, None, []
        self._open.append(current)
        return current

    def forecast(self, template: Epoch, world_size: int, current: Pass) -> Epoch:
        """The likely order of the pass after `current`."""
        split, count = (self.split, self.count) if self.chosen is None else (current.epoch + 1, 0)
        return self._order(template, world_size, split, count, False)

    def _order(self, template: Epoch, world_size: int, split: int, count: int, extra: bool) -> Epoch:
        """On one rank, an `extra` pass has the order of an epoch that `set_epoch` may choose too, but other draws."""
        assert self.seed is not None
        salt = salt_of(self.own_seed, split, count)
        if world_size == 1:
            salt = hash_of(self.own_seed, split, count) if extra else salt_of(self.own_seed, split + count, 0)
            split, count = split + count, 0
        own = Repeat(0, (count,) * world_size, (salt,) * world_size)
        return replace(template, seed=self.seed, number=split, repeats=(own,))

    def lead(self, current: Pass) -> bool:
        """Note that `current` goes on. Tells whether that is news, since the latest step was another pass's."""
        if current.superseded or (self.passes and self.passes[-1] is current):
            return False
        current.interruptions = 0
        self.passes = [each for each in self.passes if each.running and each is not current] + [current]
        if not current.start:  # `set_epoch` may have announced it again.
            self.count = max(self.count, current.order.number + current.order.repeats[0].counts[0] + 1 - self.split)
        return True

    def close(self, current: Pass) -> None:
        current.closed = True
        self._open.remove(current)
        if current in self.passes:
            self.completed += current.complete and not current.start
            for each in self.passes:
                each.interruptions += current.steps > 1
            self.passes = [each for each in self.passes[:-1] if each.running] + self.passes[-1:]

    def under_way(self) -> Pass | None:
        """The pass to resume in. One whose last batch is out is under way until its loop has ended."""
        current, sure = self.leading()
        if not sure:
            raise RuntimeError(
                "Several iterators of this loader have been used, and it cannot tell which one is training. Delete the"
                " one that you no longer need, or give the other passes a loader of their own."
            )
        if current is None or not current.position or (current.complete and current.closed):
            return None
        # A look at one batch after the chosen epoch has ended is not the start of the next.
        look = current.closed and current.steps == 1 and not current.looped and not current.start
        return None if look and self.chosen and self.chosen[0] != current.epoch else current

    def state(self, current: Pass | None, shuffle: bool, world_size: int) -> State:
        """Where to resume if all ranks are as this one: inside `current`, or else before the next pass."""
        assert self.seed is not None
        if current is None and self._restored and not any(attempt.complete for attempt in self._attempts):
            return self._restored
        epoch, seeds = self.upcoming()[0], (self.own_seed,)
        matters = self.chosen and (self.own_seed or self.chosen[1] or epoch > self.chosen[0] + 1)
        chosen = self.chosen if matters and (current is None or current.chosen) else None
        if current:
            count = self.split + self.count - current.order.number
            return State(current.epoch, current.order, current.position, (count,), seeds, chosen)
        if self.chosen and (self._every_epoch or epoch == self.chosen[0] + 2):
            epoch = min(
                epoch, self.chosen[0] + 1
            )  # The passes after the first were for something else, such as a test.
        split, count = (self.split + self.count, 0) if world_size == 1 else (self.split, self.count)
        return State(epoch, Epoch(self.seed, split, shuffle), 0, (count,), seeds, chosen)

    def __getstate__(self) -> dict[str, object]:
        """A copy has no iterators."""
        current = self.leading()[0]
        return {**self.__dict__, "_open": [], "passes": [replace(current, closed=True)] if current else []}
