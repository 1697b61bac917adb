"""Compiling the pictures' kernels in another process, while slower stand-ins give the same results.

One process on a machine starts the compiler, which holds a lock for as long as it lives, and leaves a mark in the cache
when it has finished. It is a new program and not a fork, so it shares no signal, thread or file with the user's, and it
ends when that does. If it ends early for any reason, kernels are compiled where they are called, as all others are.
"""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from dali_torch.environment import switch
from dali_torch.native.ahead import compile_lines, lines_by_module
from dali_torch.native.code_cache import CodeCache
from dali_torch.native.jit import Function
from dali_torch.native.locks import ProcessLock
from dali_torch.native.numba_internals import Kernel, config, this_machine

SWITCH = "DALI_TORCH_BACKGROUND_COMPILE"
# First some that the job is about to need. Then those that have stand-ins, and those that the stand-ins' results avoid.
# Their modules do not import torch.
_COMPILED = (
    *("storage.local:", "formats.tfrecord.framing:_first_fault", "images.window:source_boxes"),
    *("formats.jpeg.header:", "formats.jpeg.seek:", "images.crops:", "formats.jpeg.crop:"),
    *("images.render:render", "images.render:unpack"),
)
_LOOK_SECONDS = 0.2
_PATIENCE_SECONDS = 180  # For a compiler that has been suspended, or a lock that has outlived its node.
# Its input is a pipe that nobody writes to, and so it ends when the process that started it does.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
import gc, os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
gc.disable()
from dali_torch.native.background import compile_now
compile_now()
os._exit(0)
"""


def compile_now() -> None:
    """The compiler's work."""
    for lines in lines_by_module(_COMPILED).values():
        compile_lines(lines)
    _marks.write(this_machine(), b"finished")


_marks = CodeCache(compile_now)


def _start(lock: int) -> None:
    process = subprocess.Popen(
        [sys.executable or "", "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock],
        env=os.environ | {SWITCH: "0", "NUMBA_CACHE_DIR": config.CACHE_DIR},
        start_new_session=True,
    )
    stop = Finalize(None, _stop, (process,), exitpriority=0)
    threading.Thread(target=lambda: (process.wait(), stop()), name="dali_torch-compiler", daemon=True).start()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


class _Watch:
    """Once it has answered no, it always does. A forked worker goes on from its parent's answers."""

    def __init__(self) -> None:
        self._over = self._started = False
        self._next_look = self._deadline = 0.0
        self._lock = ProcessLock()

    def __call__(self) -> bool:
        with self._lock.own:
            if not self._over and (now := time.monotonic()) >= self._next_look:
                self._next_look, self._deadline = now + _LOOK_SECONDS, self._deadline or now + _PATIENCE_SECONDS
                self._over = now > self._deadline or not self._look()
            return not self._over

    def _look(self) -> bool:
        if switch(SWITCH) is False or _marks.read(this_machine()) or not (path := _marks.lock_path(this_machine())):
            return False
        with suppress(OSError), open(path, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            if not self._started and not multiprocessing.current_process().daemon:  # Workers do not live long enough.
                self._started = True
                _start(lock.fileno())
                return True
        return False


#: Whether the kernels are being compiled in the background. If they need to be and are not, this starts that.
compiling = _Watch()


def meanwhile(stand_in: Callable[..., Any] | None) -> Callable[[Function], Function]:
    """Gives a kernel a stand-in, which Python's calls go to while `compiling`. Afterwards it costs nothing."""

    def decorate(function: Function) -> Function:
        if isinstance(function, Kernel) and stand_in:
            function.substitute = lambda: stand_in if compiling() else None
        return function

    return decorate
