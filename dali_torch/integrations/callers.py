"""What is calling a dataset. Ranks take equal steps only if it knows, and loaders tell it nothing."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import default_collate


class Fetch(NamedTuple):
    """A batch that torch's or torchdata's loader is filling."""

    placeholders: list[None]  # It takes a sample for each, so cutting the list ends the batch early.
    drop_last: bool
    plain: bool  # Whether the samples go straight to `default_collate`.
    sent: bool  # Whether the batch is then pickled, for another process.


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def current_fetch(iterator: Any) -> Fetch | None:
    for frame in _frames():
        if frame.f_code.co_name == "fetch" and "possibly_batched_index" in frame.f_code.co_varnames:
            fetcher, placeholders = frame.f_locals["self"], frame.f_locals["possibly_batched_index"]
            if not fetcher.auto_collation or not hasattr(fetcher, "dataset_iter"):
                return None
            plain = fetcher.dataset_iter is iterator and fetcher.collate_fn is default_collate
            sent = frame.f_back is not None and frame.f_back.f_code.co_name == "_worker_loop"
            return Fetch(placeholders, fetcher.drop_last, plain, sent)
    return None


def accelerate_shards() -> bool:
    """Whether Accelerate is reading, to deal the samples to ranks itself. A forked worker has its parent's stack."""
    return any(
        frame.f_globals.get("__name__") == "accelerate.data_loader"
        and type(frame.f_locals.get("self")).__name__ in ("DataLoaderDispatcher", "IterableDatasetShard")
        for frame in _frames()
    )
