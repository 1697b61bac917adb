"""Signals to a whole job, as from Ctrl-C, SLURM or torchrun, are for the training process alone."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_OF_JOBS = tuple(
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "CONT", "URG")
)


@contextmanager
def signals_deferred(inherited: bool) -> Iterator[None]:
    """For starting a worker. Python would swallow what a handler raises during a fork, such as KeyboardInterrupt.

    If `inherited`, the worker begins with the signals blocked, so that it cannot run the user's handlers.
    """
    caught: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: list(map(signal.raise_signal, caught)))
        for number in _OF_JOBS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: caught.append(number))
        if inherited:
            stack.callback(
                signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, _OF_JOBS)
            )
        yield


def leave_signals_to_parent() -> None:
    """For a worker, which ends when its parent does. SIG_IGN would pass on to the programs that a transform runs."""
    signal.set_wakeup_fd(-1)
    for number in _OF_JOBS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _OF_JOBS)
