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

    def chunks(file: File) -> Iterator[bytes]:
        for chunk in file.chunks():
            if stop.is_set():
                raise CancelledError
            yield chunk
            if bar is not None:
                with counting:
                    bar.update(len(chunk))

    shown = total and sys.stderr and sys.stderr.isatty()  # Even a disabled bar would leave a thread running.
    progress = tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=delay) if shown else nullcontext()
    with progress as bar, ThreadPoolExecutor(threads, "dali_torch-open") as pool:
        try:
            return list(pool.map(lambda item: work(item, chunks), items))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
