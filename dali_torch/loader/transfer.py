"""Copying batches to the device. Only this module knows CUDA streams."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dali_torch.batch.columns import Items, Ragged, map_columns, split
from dali_torch.batch.deferred import Program, Unfinished
from dali_torch.batch.op import pinned
from dali_torch.loader.forks import spare_in_children

# The caller may run this many batches ahead of its stream. Each holds device memory until the stream has passed it.
LEAD = 4

# torch caches device memory for each stream apart, so a new loader takes over the stream of one that has gone.
_idle_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)


def _same(value: Any) -> Any:
    return value


def map_tensors(function: Callable[[Tensor], Any], value: Any, movable: Callable[[Any], Any] = _same) -> Any:
    """Apply `function` to the tensors of any nested batch, and `movable` to other objects that have a `to` method."""
    # A closure that called itself would be a cycle, and keep the device's memory until the next collection.
    walk = partial(map_tensors, function, movable=movable)
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (str, bytes, Items, Program)):
        return value
    if callable(getattr(value, "to", None)):  # It knows best: a PackedSequence keeps one tensor on the host.
        return movable(value)
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        clone.update({key: walk(part) for key, part in value.items()})
        return clone
    if isinstance(value, Mapping):
        return {key: walk(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([walk(part) for part in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, walk(getattr(value, field.name)))
        return changed
    return value


@dataclass(frozen=True)
class Sent:
    batch: Any
    copies: list[Tensor]
    done: Any  # The event that follows the copies, on CUDA.


class Transfer:
    """`send` starts a copy from any thread. `receive` makes the calling thread's current stream wait for it."""

    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device = device
        self._pins = device.type == "cuda" or (pin and device.type == "cpu" and torch.cuda.is_available())
        self._stream: Any = None
        self._choosing = threading.Lock()
        self._received: deque[Any] = deque()

    @property
    def needed(self) -> bool:
        return self._pins or self.device.type != "cpu"

    def _pinned(self, tensor: Tensor) -> Tensor:
        if not (self._pins and tensor.is_cpu and tensor.layout is torch.strided):
            return tensor
        # Pinning keeps strides: it fails on an expanded tensor, and one with gaps would be copied from pageable memory.
        dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        return pinned(tensor if dense else tensor.contiguous())

    def _copy_stream(self) -> Any:
        with self._choosing:
            if self._stream is None:
                idle = _idle_streams[self.device]
                try:
                    self._stream = idle.pop()
                except IndexError:
                    self._stream = torch.cuda.Stream(self.device)
                weakref.finalize(self, idle.append, self._stream)
        return self._stream

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Makes the copy stream current, and the device too: that is per thread, and pinning opens a context on it."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._copy_stream()))
            yield

    def _start(self, copies: list[Tensor], tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return self._pinned(tensor).to(self.device)
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor  # Another stream may be writing it: `receive` moves it.
        copies.append(self._pinned(tensor).to(self.device, non_blocking=True))
        return spare_in_children(copies[-1])

    def _event(self) -> Any:
        return spare_in_children(self._stream.record_event()) if self.device.type == "cuda" else None

    def send(self, batch: Any) -> Sent:
        copies: list[Tensor] = []
        with self._aside():
            return Sent(map_tensors(partial(self._start, copies), batch), copies, self._event())

    def send_load(self, load: Any, bounds: list[int]) -> list[Sent]:
        """The steps of a load. Small steps cost launches, and not time on the device, so they share what they can."""
        shared: list[Tensor] = []
        ragged: list[Ragged] = []  # Splitting one reads its offsets, which must still be on the host.

        def whole(leaf: Any) -> Any:
            if not isinstance(leaf, Unfinished):
                ragged.extend([leaf] * isinstance(leaf, Ragged))
                return self._start(shared, leaf) if isinstance(leaf, Tensor) else leaf
            source = leaf.program.source
            images = source(leaf.column, self.device) if source else self._start([], leaf.column)
            if len(bounds) > 2:
                images, leaf = leaf.finish(images), Unfinished(None, leaf.keys, Program(()))
            shared.append(spare_in_children(images))
            return leaf._replace(column=images, program=Program(leaf.program.ops))

        with self._aside():
            batches, done = split(map_columns(whole, load, stop=Unfinished), bounds), self._event()
        if not ragged:
            return [Sent(batch, shared, done) for batch in batches]
        return [dataclasses.replace(sent, copies=shared + sent.copies) for sent in map(self.send, batches)]

    def receive(self, sent: Sent) -> Any:
        if sent.done is not None:
            stream = torch.cuda.current_stream(self.device)
            self._keep_pace(stream)
            self._wait(sent, stream)
            self._hold(sent, stream)
        if self.device.type == "cpu":
            return sent.batch
        return map_tensors(lambda tensor: tensor.to(self.device), sent.batch, lambda value: value.to(self.device))

    def _keep_pace(self, stream: Any) -> None:
        self._received.append(stream.record_event(spare_in_children(torch.cuda.Event(blocking=True))))
        if len(self._received) > LEAD:
            self._received.popleft().synchronize()

    def _wait(self, sent: Sent, stream: Any) -> None:
        stream.wait_event(sent.done)

    def _hold(self, sent: Sent, stream: Any) -> None:
        """Without this, a freed tensor's memory could take the next copy while `stream` has yet to read it."""
        for tensor in sent.copies:
            tensor.record_stream(stream)
