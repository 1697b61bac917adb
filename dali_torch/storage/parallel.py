"""Work on many files at once, under one progress bar."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from dali_torch.cli.console import progress
from dali_torch.storage.files import File

THREADS = min((os.cpu_count() or 1) + 2, 16)  # Each holds a few chunks.

Chunks = Callable[[File], Iterator[bytes]]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(
    label: str, work: Callable[[_Item, Chunks], _Result], items: Sequence[_Item], total_bytes: int
) -> list[_Result]:
    """The results in order. `work` reads through its second argument, which stops it after an error or Ctrl-C."""
    stop, counting = threading.Event(), threading.Lock()

    def chunks(file: File) -> Iterator[bytes]:
        for chunk in file.chunks():
            if stop.is_set():
                raise CancelledError
            yield chunk
            with counting:
                bar.update(len(chunk))

    with progress(label, total_bytes) as bar, ThreadPoolExecutor(THREADS) as pool:
        try:
            return list(pool.map(lambda item: work(item, chunks), items))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
