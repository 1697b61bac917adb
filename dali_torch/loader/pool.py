"""Running one job on many tasks, in threads or in processes, with nothing left behind."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any

import torch

from dali_torch.storage.stop import Stop

Job = Callable[[Any], Any]
_Entry = tuple[Future[Any], Any, Sequence[Future[Any]]]
_GRACE_SECONDS = 5


class WorkerDied(RuntimeError):
    pass


class _WorkerTraceback(Exception):
    """The cause of an exception from a worker process, since tracebacks cannot be pickled."""


class Pool:
    """One thread for each of `jobs`. Tasks start in order. The pool closes when it is collected, and at exit."""

    def __init__(self, jobs: Sequence[Job], processes: Sequence[BaseProcess] = ()) -> None:
        self._queue: SimpleQueue[_Entry | None] = SimpleQueue()
        closing = Stop()
        threads = [
            threading.Thread(target=_run_tasks, args=(self._queue, job, closing), name="dali_torch", daemon=True)
            for job in jobs
        ]
        self.close = weakref.finalize(self, _close, os.getpid(), self._queue, closing, threads, processes)
        for thread in threads:
            thread.start()

    def submit(self, task: Any, after: Sequence[Future[Any]] = ()) -> Future[Any]:
        """The task waits for the futures `after`, and fails as they do."""
        future: Future[Any] = Future()
        self._queue.put((future, task, after))
        return future


def _run_tasks(queue: SimpleQueue[_Entry | None], job: Job, closing: Stop) -> None:
    closing.obey()
    while entry := queue.get():
        _run_task(job, *entry, closing.is_set())
        del entry  # An idle thread must not keep a batch alive.


def _run_task(job: Job, future: Future[Any], task: Any, after: Sequence[Future[Any]], closing: bool) -> None:
    if closing:
        future.cancel()
    if future.set_running_or_notify_cancel():
        try:
            for earlier in after:
                earlier.result()
            future.set_result(job(task))
        except BaseException as error:
            future.set_exception(error)


def _close(
    owner: int,
    queue: SimpleQueue[_Entry | None],
    closing: Stop,
    threads: list[threading.Thread],
    processes: Sequence[BaseProcess],
) -> None:
    if os.getpid() != owner:
        return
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
        job: Job,
        count: int,
        lines: int,
        context: BaseContext,
        setup: Callable[[int], None] | None,
        overlapped: bool,
    ) -> None:
        self._processes: list[BaseProcess] = []
        self._lines: list[list[Job]] = [[] for _ in range(lines)]
        try:
            for number in range(count):
                ours, theirs = zip(*(context.Pipe() for _ in range(lines)), strict=True)
                arguments = job, theirs, setup, number, overlapped
                process = context.Process(target=_serve, args=arguments, daemon=True)  # type: ignore[attr-defined]
                process.start()
                self._processes.append(process)
                for line, own, other in zip(self._lines, ours, theirs, strict=True):
                    other.close()
                    line.append(_Line(own, process))
        except BaseException:
            Pool([], self._processes).close()
            raise

    def pool(self) -> Pool:
        return Pool([job for line in self._lines for job in line], self._processes)


class _Line:
    def __init__(self, connection: Connection, process: BaseProcess) -> None:
        self._connection, self._process = connection, process

    def __call__(self, task: Any) -> Any:
        try:
            self._connection.send_bytes(_dumps(task))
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
        return WorkerDied(f"The loader's worker process {self._process.pid} {how}. {hint}.")


def _tensor(data: bytearray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).clone().view(shape)


class _Pickler(pickle.Pickler):
    """Tensors go by value. torch's own ways are slow, or need /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.numel():
            return NotImplemented
        # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
        data = value.detach().contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data.data), value.dtype, value.shape)


def _dumps(value: Any) -> memoryview:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getbuffer()


def _failure(error: BaseException) -> memoryview:
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(reply := _dumps((error, trace)))
        return reply
    except Exception:
        return _dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))


def _answer(job: Job, connections: Sequence[Connection], broken: BaseException | None) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for connection in wait(connections):
                assert isinstance(connection, Connection)
                task = connection.recv_bytes()
                try:
                    reply = _failure(broken) if broken else _dumps((job(pickle.loads(task)), None))
                except Exception as error:
                    reply = _failure(error)
                connection.send_bytes(reply)


def _exit_with_parent() -> None:
    parent, first = parent_process(), os.getppid()
    assert parent
    while parent.is_alive() and os.getppid() == first:
        parent.join(0.5)
    os._exit(0)


def _serve(
    job: Job, connections: Sequence[Connection], setup: Callable[[int], None] | None, number: int, overlapped: bool
) -> None:
    gc.freeze()  # Collecting would copy the pages of all the parent's objects.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the whole group, and the parent handles it.
    if callable(signal.getsignal(signal.SIGTERM)):  # The parent's handler may save a checkpoint.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    broken = None
    try:
        if setup:
            setup(number)
    except Exception as error:
        broken = error
    for connection in connections[1:] if overlapped else ():
        threading.Thread(target=_answer, args=(job, [connection], broken), daemon=True).start()
    _answer(job, connections[:1] if overlapped else connections, broken)
