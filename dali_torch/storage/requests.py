"""What requests to every remote store share: their limits, their faults, pausing between attempts, and bodies."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from http.client import HTTPResponse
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


def fill(view: memoryview, stream: Any, timeout: float) -> None:
    """With the next bytes of a urllib3 reply. A body that only trickles counts as stalled, as a silent one does."""
    deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS
    while view:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (count := _receive(view, stream)):
            raise ConnectionError("the body ended early")
        view, owed = view[count:], owed - count
        if owed <= 0:
            deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS


def skip(count: int, stream: Any, timeout: float) -> None:
    scrap = memoryview(bytearray(min(count, _PIECE)))
    for done in range(0, count, _PIECE):
        fill(scrap[: count - done], stream, timeout)


def _receive(view: memoryview, stream: Any) -> int:
    """What has arrived. urllib3 would copy it while holding the GIL, which doubles the cost of a fetch.

    So a body of known length comes straight from `http.client`'s socket, but for its last byte, after which urllib3
    gives the connection back.
    """
    body: Any = getattr(stream, "_fp", None)
    if (
        isinstance(body, HTTPResponse)
        and body.fp
        and (left := body.length or 0) > 1
        and left == stream.length_remaining
    ):
        count = body.fp.readinto1(view[: left - 1])
        body.length = stream.length_remaining = left - count
        return count
    piece = stream.read1(min(len(view), _PIECE), decode_content=False)
    view[: len(piece)] = piece
    return len(piece)
