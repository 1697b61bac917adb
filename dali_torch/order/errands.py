"""Work whose result every rank needs, done by the first rank to come to it. The process group's store carries it."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from dali_torch.environment import positive_number
from dali_torch.order.peers import _store

_LARGEST = 4 << 20  # The store refuses values of 8 MiB.
_first_asked: dict[str, float] = {}


def once(name: str, work: Callable[[], bytes]) -> bytes | None:
    """What `work` gives, or None while another rank is at it. If that rank fails or is very slow, this one does it."""
    key, store = f"errand/{name}", None
    with suppress(torch.distributed.DistError):  # The store goes with its host, which may have finished.
        if (shared := _store()) is not None:
            if shared.add(f"{key}/asked", 1) == 1:
                store = shared
            elif shared.check([key]):
                if result := shared.get(key)[1:]:
                    return result
            elif time.monotonic() - _first_asked.setdefault(key, time.monotonic()) < _patience():
                return None
    result = b""
    try:
        return (result := work())
    finally:
        if store is not None:
            with suppress(torch.distributed.DistError):
                store.set(key, b"=" + result * (len(result) < _LARGEST))


def _patience() -> float:
    return positive_number("DALI_TORCH_RANK_WAIT", 60)
