"""Ending other threads' remote requests at once, however stalled they are."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

_local = threading.local()


class Stop(threading.Event):
    """Once it is set, requests raise `CancelledError` in every thread that has called `obey`."""

    def __init__(self) -> None:
        super().__init__()
        self._sockets: set[socket.socket] = set()

    def obey(self) -> None:
        _local.stop = self

    def set(self) -> None:
        super().set()
        for waiting in list(self._sockets):
            with suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_RDWR)  # TLS's own method is not thread-safe.

    def pause(self, seconds: float = 0) -> None:
        if self.wait(seconds):
            raise CancelledError

    @contextmanager
    def watching(self, waiting: socket.socket) -> Iterator[None]:
        self._sockets.add(waiting)
        try:
            self.pause()
            yield
        finally:
            self._sockets.discard(waiting)


def current_stop() -> Stop:
    """The one that this thread obeys, else one that is never set."""
    return getattr(_local, "stop", None) or Stop()
