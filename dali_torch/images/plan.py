"""Splitting a user's transform in three: what the decoder does, what runs per sample, and what runs on the batch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from dali_torch.batch.deferred import Transform
from dali_torch.batch.op import Op
from dali_torch.images import timm, torchvision
from dali_torch.images.ops.colour import Grayscale
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.filters import Blur
from dali_torch.images.ops.geometry import Frame, Size
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.rows import Given, Unsupported
from dali_torch.images.torchvision import is_altered

# On the CPU, Pillow's code per sample beats batched torch operations on pictures with more pixels than this.
_SMALL = 64 * 64


@dataclass(frozen=True)
class Form:
    """What a transform receives. Once an unknown transform has run, this is a guess that is checked on each sample."""

    sample_type: SampleType
    channels: int
    size: Size | None  # If it is the same for all pictures.
    dtype: torch.dtype = torch.uint8

    def after(self, op: Op | None) -> Form:
        if op is None:
            return replace(self, size=None)
        if isinstance(op, Rescale):
            sample_type = SampleType.FLOAT if op.dtype.is_floating_point else SampleType.UINT8
            return replace(self, sample_type=sample_type, dtype=op.dtype)
        if isinstance(op, Frame):
            return replace(self, size=op.size_after(self.size))
        return replace(self, channels=op.channels) if isinstance(op, Grayscale) and op.channels else self


@dataclass(frozen=True)
class Plan:
    """Two plans are equal if they do the same. A step that we do not know counts only as equal to itself."""

    frame: Frame  # Rendered by the decoder.
    per_sample: tuple[Transform, ...] = field(compare=False)  # Run as they are, starting from a PIL image.
    form: Form  # Of what `ops` receive.
    ops: tuple[Op, ...]
    # What `ops` stand for. They run per sample where `form` turns out to be wrong.
    batched: tuple[Transform, ...] = field(default=(), compare=False)
    known: tuple[Op, ...] = ()  # What those of `per_sample` that we know stand for.
    unknown: tuple[tuple[int, int], ...] = ()  # The place and `id` of each of the others.
    ends_as_pil: bool = True  # Whether no step that we know makes a tensor.
    summary: str = ""


def _steps(transform: Any) -> list[Transform]:
    if transform is None:
        return []
    if type(transform) not in (v1.Compose, v2.Compose, torch.nn.Sequential, torch.nn.Identity) or is_altered(transform):
        return [transform]
    parts = transform if type(transform) is torch.nn.Sequential else getattr(transform, "transforms", ())
    return [step for part in parts for step in _steps(part)]


def _build(step: Transform, given: Given) -> Op:
    library = str(type(step).__module__).partition(".")[0]
    return (timm if library == "timm" else torchvision).build(step, given)


def op_for(transform: Any, sample_type: SampleType, channels: int, dtype: torch.dtype) -> Op | None:
    """The op that does to a batch what `transform` does to each such picture, or None if it must run as it is.

    An op holds the values that the transform's arguments have now, and two ops are equal if those values are. Only a
    `Frame` changes the size, only a `Rescale` the dtype, and only a `Grayscale` the channels.
    """
    try:
        return _build(transform, Given(sample_type, channels, dtype))
    except Unsupported:
        return None


def _op(step: Transform, form: Form) -> Op | None:
    return op_for(step, form.sample_type, form.channels, form.dtype)


def _blurs(op: Op | None) -> bool:
    """torchvision's blur is not separable, which makes it slower than ours on any device."""
    return any(map(_blurs, op.ops)) if isinstance(op, (Chain, Choice)) else isinstance(op, Blur)


def _joined(ops: list[Op]) -> tuple[Op, ...]:
    """Neighbouring frames become one, as do neighbouring rescales."""
    joined: list[Op] = []
    for op in ops:
        last = joined[-1] if joined else None
        both: Op | None = None
        if isinstance(op, Rescale) and isinstance(last, Rescale):
            both = last.then(op)
        elif isinstance(op, Frame) and isinstance(last, Frame):
            both = last.then(op.moves[0])
        joined[len(joined) - (both is not None) :] = [both or op]
    return tuple(op for op in joined if op != Rescale(torch.uint8))


def plan(transform: Any, channels: int, size: Size | None, *, on_host: bool) -> Plan:
    """`size` is that of all source pictures, if it is known."""
    steps = _steps(transform)
    forms, ops = [Form(SampleType.PIL, channels, size)], []
    for step in steps:
        ops.append(_op(step, forms[-1]))
        forms.append(forms[-1].after(ops[-1]))

    # A conversion to a uint8 tensor changes no pixel, so the decoder may take the moves that follow it.
    frame, fused, others = Frame(), [], list(range(len(steps)))
    for number, op in enumerate(ops):
        if isinstance(op, Frame) and (longer := frame.then(op.moves[0])):
            frame = longer
            fused.append(others.pop(others.index(number)))
        elif op != Rescale(torch.uint8):
            break

    blur = next((number for number, op in enumerate(ops) if _blurs(op)), len(ops))

    def needs_a_loop(number: int) -> bool:
        op, form = ops[number], forms[number]
        if isinstance(op, Frame) and not op.keeps_size and form.size is None:
            return True
        large = form.size is None or form.size[0] * form.size[1] > _SMALL
        quicker = (
            on_host and large and form.sample_type is SampleType.PIL and not isinstance(op, Rescale) and number < blur
        )
        return op is None or quicker

    split = max((place + 1 for place, number in enumerate(others) if needs_a_loop(number)), default=0)
    per_sample, rest = others[:split], others[split:]
    form = forms[per_sample[-1] + 1] if per_sample else replace(forms[0], size=frame.size_after(size))
    parts = {"decoder": fused, "per sample": per_sample, "batched": rest}
    names = {part: ", ".join(_name(steps[number]) for number in numbers) for part, numbers in parts.items() if numbers}
    return Plan(
        frame,
        tuple(steps[number] for number in per_sample),
        form,
        _joined([op for number in rest if (op := ops[number]) is not None]),
        tuple(steps[number] for number in rest),
        tuple(op for number in per_sample if (op := ops[number]) is not None),
        tuple((number, id(steps[number])) for number in per_sample if ops[number] is None),
        forms[-1].sample_type is SampleType.PIL,
        " | ".join(f"{part}: {text}" for part, text in names.items()) or "no transform",
    )


def _name(step: Transform) -> str:
    return getattr(step, "__name__", type(step).__name__)
