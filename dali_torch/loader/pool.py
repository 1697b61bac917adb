"""Running one function on many tasks, in threads or in processes, with nothing left behind."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

import torch

from dali_torch.loader.signals import leave_signals_to_parent, signals_deferred
from dali_torch.native.shared import SharedMemory
from dali_torch.storage.stop import Stop

Work = Callable[[Any], Any]
_Entry = tuple[Future[Any], Any, Sequence[Future[Any]]]
_GRACE_SECONDS = 5


class WorkerDied(RuntimeError):
    pass


class _WorkerTraceback(Exception):
    """The cause of an exception from a worker process, since tracebacks cannot be pickled."""


class Pool:
    """One thread for each of `works`. Tasks start in order. The pool closes when it is collected, and at exit."""

    def __init__(self, works: Sequence[Work], processes: Sequence[BaseProcess] = ()) -> None:
        self._queue: SimpleQueue[_Entry | None] = SimpleQueue()
        closing = Stop()
        threads = [
            threading.Thread(target=_run_tasks, args=(self._queue, work, closing), name="dali_torch", daemon=True)
            for work in works
        ]
        # At exit this runs before multiprocessing waits for its children, which would not heed its SIGTERM.
        self.close = Finalize(self, _close, (self._queue, closing, threads, processes), exitpriority=0)
        for thread in threads:
            thread.start()

    def submit(self, task: Any, after: Sequence[Future[Any]] = ()) -> Future[Any]:
        """The task waits for the futures `after`, and fails as they do."""
        future: Future[Any] = Future()
        self._queue.put((future, task, after))
        return future


def _run_tasks(queue: SimpleQueue[_Entry | None], work: Work, closing: Stop) -> None:
    closing.obey()
    while entry := queue.get():
        _run_task(work, *entry, closing.is_set())
        del entry  # An idle thread must not keep a batch alive.


def _run_task(work: Work, future: Future[Any], task: Any, after: Sequence[Future[Any]], closing: bool) -> None:
    if closing:
        future.cancel()
    if future.set_running_or_notify_cancel():
        try:
            for earlier in after:
                earlier.result()
            future.set_result(work(task))
        except BaseException as error:
            future.set_exception(error)


def _close(
    queue: SimpleQueue[_Entry | None],
    closing: Stop,
    threads: list[threading.Thread],
    processes: Sequence[BaseProcess],
) -> None:
    closing.set()
    for process in processes:
        process.kill()  # A worker holds nothing that needs an orderly end.
    for _ in threads:
        queue.put(None)
    for thread in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(_GRACE_SECONDS)
    for process in processes:
        process.join(_GRACE_SECONDS)


class Processes:
    """Worker processes. Start all that are needed before any `Pool`, since a fork copies no thread but its locks.

    Each has `lines` connections. It serves them in turn, so that its next task is waiting when one ends, or, if
    `overlapped`, each from a thread of its own.
    """

    def __init__(
        self,
        work: Work,
        count: int,
        lines: int,
        context: BaseContext,
        setup: Callable[[Any, int], None] | None,
        overlapped: bool,
    ) -> None:
        self._processes: list[BaseProcess] = []
        self._lines: list[list[Work]] = [[] for _ in range(lines)]
        try:
            for number in range(count):
                ours, theirs = zip(*(context.Pipe() for _ in range(lines)), strict=True)
                arguments = _Parcel((work, setup)), theirs, number, overlapped
                process = context.Process(target=_serve, args=arguments, daemon=True)  # type: ignore[attr-defined]
                with signals_deferred(inherited=context.get_start_method() != "forkserver"):
                    process.start()
                    self._processes.append(process)
                for line, own, other in zip(self._lines, ours, theirs, strict=True):
                    other.close()
                    line.append(_Line(own, process, forked=context.get_start_method() == "fork"))
        except BaseException:
            Pool([], self._processes).close()
            raise

    def pool(self) -> Pool:
        return Pool([work for line in self._lines for work in line], self._processes)


class _Parcel:
    """Reaches a spawned process through shared memory. Writing to its pipe would block for ever if it died early."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        pickled, self._memory = bytes(ForkingPickler.dumps(self.contents)), SharedMemory()
        self._memory.view(0, len(pickled)).data[:] = pickled
        return _unpack_parcel, (self._memory, len(pickled))


def _unpack_parcel(memory: SharedMemory, size: int) -> _Parcel:
    return _Parcel(pickle.loads(memory.view(0, size).data))


class _Line:
    def __init__(self, connection: Connection, process: BaseProcess, forked: bool) -> None:
        self._connection, self._process, self._forked = connection, process, forked

    def __call__(self, task: Any) -> Any:
        try:
            self._connection.send_bytes(dumps(task))
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        result, trace = pickle.loads(reply)
        if trace is not None:
            raise result from _WorkerTraceback(f"in worker process {self._process.pid}:\n{trace}")
        return result

    def _death(self) -> WorkerDied:
        # `join` would return at once if another thread had reaped it, but had yet to note the code.
        deadline = time.monotonic() + _GRACE_SECONDS
        while (code := self._process.exitcode) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        how = f"exited with code {code}" if code is None or code >= 0 else f"was killed by {signal.Signals(-code).name}"
        hint = "That often means a lack of memory" if code == -signal.SIGKILL else "Use num_workers=0 to see why"
        if code == 1 and not self._forked:
            hint = "Workers that are not forked import your script, so put its work under `if __name__ == '__main__':`"
        return WorkerDied(f"The loader's worker process {self._process.pid} {how}. {hint}.")


def _tensor(data: bytearray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).clone().view(shape)


def _retyped(tensor: torch.Tensor, kind: type, attributes: dict[str, Any]) -> torch.Tensor:
    typed: torch.Tensor = tensor.as_subclass(kind)
    vars(typed).update(attributes)
    return typed


class _Pickler(pickle.Pickler):
    """Tensors go by value. torch's own ways are slow, or need /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and type(value).__module__.startswith("torchvision.tv_tensors"):
            return _retyped, (value.as_subclass(torch.Tensor), type(value), vars(value))
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        if not value.numel():
            return partial(torch.empty, dtype=value.dtype), (value.shape,)
        # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
        data = value.detach().contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data.data), value.dtype, value.shape)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def _failure(error: BaseException) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(reply := dumps((error, trace)))
        return reply
    except Exception:
        return dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))


def _answer(work: Work, connections: Sequence[Connection], broken: BaseException | None) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for connection in wait(connections):
                assert isinstance(connection, Connection)
                task = connection.recv_bytes()
                try:
                    reply = _failure(broken) if broken else dumps((work(pickle.loads(task)), None))
                except Exception as error:
                    reply = _failure(error)
                connection.send_bytes(reply)


def _exit_with_parent() -> None:
    parent, first = parent_process(), os.getppid()
    assert parent
    while parent.is_alive() and os.getppid() == first:
        parent.join(0.5)
    os._exit(0)


def _serve(parcel: _Parcel, connections: Sequence[Connection], number: int, overlapped: bool) -> None:
    gc.freeze()  # Collecting would copy the pages of all the parent's objects.
    leave_signals_to_parent()
    # glibc keeps freed blocks of up to the size of the largest that it has unmapped, which must be under 32 MiB.
    bytes(31 << 20)
    work, setup = parcel.contents
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)
    broken = None
    try:
        if setup:
            setup(work, number)
    except Exception as error:
        broken = error
    for connection in connections[1:] if overlapped else ():
        threading.Thread(target=_answer, args=(work, [connection], broken), daemon=True).start()
    _answer(work, connections[:1] if overlapped else connections, broken)
