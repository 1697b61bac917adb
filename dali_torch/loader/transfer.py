"""Copying batches to the device. Only this module knows CUDA streams."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dali_torch.features import Items
from dali_torch.transforms.finish import Program


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, movable: Callable[[Any], Any] = lambda value: value
) -> Any:
    """Apply `function` to the tensors of any nested batch, and `movable` to other objects that have a `to` method."""

    def walk(value: Any) -> Any:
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

    return walk(value)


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

    @property
    def needed(self) -> bool:
        return self._pins or self.device.type != "cpu"

    def _pinned(self, tensor: Tensor) -> Tensor:
        # torch's allocator does not hand pinned memory out again until the copies from it have ended.
        return tensor.pin_memory() if self._pins and tensor.is_cpu and tensor.layout is torch.strided else tensor

    def send(self, batch: Any) -> Sent:
        if self.device.type != "cuda":
            return Sent(map_tensors(lambda tensor: self._pinned(tensor).to(self.device), batch), [], None)
        copies = []

        def start(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout is not torch.strided:
                return tensor  # Another stream may be writing it: `receive` moves it.
            copies.append(self._pinned(tensor).to(self.device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self.device):  # The current device is per thread, and pinning opens a context on it.
            self._stream = self._stream or torch.cuda.Stream(self.device)
            with torch.cuda.stream(self._stream):
                return Sent(map_tensors(start, batch), copies, self._stream.record_event())

    def receive(self, sent: Sent) -> Any:
        if sent.done is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(sent.done)
            for tensor in sent.copies:
                tensor.record_stream(stream)  # Else its memory could take the next copy while `stream` still reads it.
        if self.device.type == "cpu":
            return sent.batch
        return map_tensors(lambda tensor: tensor.to(self.device), sent.batch, lambda value: value.to(self.device))
