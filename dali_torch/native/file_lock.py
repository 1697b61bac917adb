"""Locks that save processes from repeating each other's work. No result depends on one, so none can stop a run.

Cluster file systems may refuse `flock`, keep it to one node, or go on honouring it for a node that has died. Where it
is refused, the work goes ahead. A holder touches its lock's file every second, and one that stops doing so loses it.
"""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

POLL_SECONDS = 0.05
_TOUCH_SECONDS, _ABANDONED_SECONDS = 1, 20


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Whether to do the work now: False while another thread or process is at it."""
    with ExitStack() as stack:
        try:
            ours = _acquire(path, stack)
        except OSError:
            ours = True
        yield ours


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits until `try_lock` says yes."""
    while True:
        with try_lock(path) as ours:
            if ours:
                yield
                return
        time.sleep(POLL_SECONDS)


def _acquire(path: Path, stack: ExitStack) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if abs(time.time() - os.fstat(descriptor).st_mtime) > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)  # The next try locks a new file.
        return False
    stack.callback(_remove, path, descriptor)
    done = threading.Event()
    toucher = threading.Thread(target=_touch_until, args=(descriptor, done), name="dali_torch-lock", daemon=True)
    toucher.start()
    stack.callback(toucher.join)
    stack.callback(done.set)
    return True


def _touch_until(descriptor: int, done: threading.Event) -> None:
    with suppress(OSError):
        os.utime(descriptor)
        while not done.wait(_TOUCH_SECONDS):
            os.utime(descriptor)


def _remove(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
