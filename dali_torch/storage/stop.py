"""Ending other threads' remote requests, even in the middle of a body that has stalled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

_local = threading.local()


class Stop(threading.Event):
    """Once it is set, requests raise `CancelledError` in every thread that has called `obey`."""

    def __init__(self) -> None:
        super().__init__()
        self._interrupts: set[Callable[[], None]] = set()

    def obey(self) -> None:
        _local.stop = self

    def set(self) -> None:
        super().set()
        for interrupt in list(self._interrupts):
            with suppress(OSError, RuntimeError, ValueError):  # The read has just ended.
                interrupt()

    def pause(self, seconds: float = 0) -> None:
        if self.wait(seconds):
            raise CancelledError

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """`interrupt` makes a read that is waiting inside the block fail. `set` calls it from its own thread."""
        self._interrupts.add(interrupt)
        try:
            self.pause()
            yield
        finally:
            self._interrupts.discard(interrupt)


def current_stop() -> Stop:
    """The one that this thread obeys, else one that is never set."""
    return getattr(_local, "stop", None) or Stop()
