"""Work on many files at once, under one progress bar."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

from tqdm import tqdm

from dali_torch.storage.files import File

THREADS = min((os.cpu_count() or 1) + 2, 16)  # Each holds a few chunks.

Chunks = Callable[[File], Iterator[bytes]]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_local = threading.local()


def current_progress() -> Callable[[int], None]:
    """For work of `in_parallel` that reads by itself: it takes the bytes done, and raises once work must stop."""
    return getattr(_local, "advance", lambda size: None)


def in_parallel(
    label: str,
    work: Callable[[_Item, Chunks], _Result],
    items: Sequence[_Item],
    total: int,
    threads: int = THREADS,
    delay: float = 0,
) -> list[_Result]:
    """The results in order. `work` reads through its second argument, which stops it after an error or Ctrl-C.

    A terminal is shown how many of `total` bytes have been read that way, after `delay` seconds.
    """
    stop, counting = threading.Event(), threading.Lock()

    def advance(size: int) -> None:
        if stop.is_set():
            raise CancelledError
        if bar is not None:
            with counting:
                bar.update(size)

    def chunks(file: File) -> Iterator[bytes]:
        for chunk in file.chunks():
            advance(len(chunk))
            yield chunk

    shown = total and sys.stderr and sys.stderr.isatty()  # Even a disabled bar would leave a thread running.
    progress = tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=delay) if shown else nullcontext()
    with progress as bar, ThreadPoolExecutor(threads, "dali_torch-open", setattr, (_local, "advance", advance)) as pool:
        try:
            return list(pool.map(lambda item: work(item, chunks), items))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
