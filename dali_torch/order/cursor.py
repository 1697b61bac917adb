"""Which epoch comes next, and how far the current one has got."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dali_torch.order.sampling import Lanes


class Place(NamedTuple):
    epoch: int
    position: int = 0
    lanes: Lanes | None = None  # Those that the epoch began with. They hold until it ends.


@dataclass
class Pass:
    """One iteration over the loader."""

    start: Place
    position: int
    peek: int  # It does not count if it is dropped after this many steps.
    era: int
    steps: int = 0
    finished: bool = False


class Cursor:
    def __init__(self) -> None:
        self._start = Place(0)
        self._latest: Pass | None = None
        self._era = 0  # A pass that began before the last `move` no longer has a say.

    def upcoming(self) -> Place:
        """Where a new pass would start."""
        latest = self._latest
        if latest is None:
            return self._start
        return Place(latest.start.epoch + 1) if latest.finished or latest.steps > latest.peek else latest.start

    def delivered(self) -> Place:
        """Where to resume."""
        latest = self._latest
        return self.upcoming() if latest is None or latest.finished else latest.start._replace(position=latest.position)

    def begin(self, start: Place, world_size: int) -> Pass:
        # A look at one batch must not put ranks out of step, nor lose the rest of a restored epoch.
        return Pass(start, start.position, int(world_size > 1 or start.position > 0), self._era)

    def record(self, current: Pass) -> None:
        if current.era == self._era:
            self._latest = current

    def move(self, place: Place) -> None:
        self._start, self._latest, self._era = place, None, self._era + 1

    def set_epoch(self, epoch: int) -> None:
        if self.upcoming().epoch == epoch:
            return
        if self._latest and self._latest.start.epoch == epoch:
            self._start, self._latest = Place(epoch), None  # Should that pass go on, it still has its say.
        else:
            self.move(Place(epoch))
