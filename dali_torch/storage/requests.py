"""What requests to every remote store share: their limits, their faults, pausing between attempts, and bodies."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dali_torch.environment import positive_number
from dali_torch.errors import DataError
from dali_torch.storage.errors import Changed, StoreFault, changed
from dali_torch.storage.stop import current_stop

CONNECTIONS = 64
ATTEMPTS, ATTEMPTS_IF_NEVER_REACHED = 10, 3
TIMEOUT_SECONDS = 20
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 8.0
_LEAST_PROGRESS = 16 << 10  # bytes of a body that must arrive within each timeout
_PIECE = 1 << 20

_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs in forked processes


def most_attempts() -> float:
    return positive_number("DALI_TORCH_S3_ATTEMPTS", ATTEMPTS)


def stall_seconds() -> float:
    return positive_number("DALI_TORCH_S3_TIMEOUT", TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Fault:
    cause: str
    kind: type[DataError] = StoreFault
    transient: bool = False
    expired: bool = False
    unreachable: bool = False

    def error(self, uri: str, attempts: int) -> DataError:
        if self.kind is Changed:
            return changed(uri)
        return self.kind(f"after {attempts} attempts, {self.cause}" if self.transient else self.cause, uri)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def back_off(attempt: int) -> None:
    """Pause after a failed attempt."""
    if attempt > 1:  # the usual first fault is an idle connection that the server has closed
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt - 2, 16), LONGEST_PAUSE_SECONDS)
        current_stop().pause(pause * _jitter.uniform(0.5, 1))


def plain_etag(etag: str) -> str:
    """Stores quote an ETag in some replies and not in others."""
    return etag.removeprefix("W/").strip('"')


def pieces(stream: Any, count: int, timeout: float) -> Iterator[bytes]:
    """The next `count` bytes of a body. One that only trickles counts as stalled, as a silent one does."""
    deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS
    while count:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (piece := stream.read1(min(count, _PIECE), decode_content=False)):
            raise ConnectionError("the body ended early")
        yield piece
        count, owed = count - len(piece), owed - len(piece)
        if owed <= 0:
            deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS


def fill(view: memoryview, stream: Any, timeout: float) -> None:
    for piece in pieces(stream, len(view), timeout):
        view[: len(piece)], view = piece, view[len(piece) :]
