"""Splitting a user's transform in three: what the decoder does, what runs per sample, and what runs on the batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from dali_torch.batch.deferred import Transform
from dali_torch.batch.op import Op
from dali_torch.batch.per_sample import takes_keywords
from dali_torch.images import albumentations, timm, torchvision
from dali_torch.images.ops.colour import Adjust, Grayscale, Jitter
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.filters import Blur
from dali_torch.images.ops.geometry import Frame, Size
from dali_torch.images.ops.policies import AugMix, Policy
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.rows import UNKNOWN, Given, Unsupported
from dali_torch.images.torchvision import is_altered

# On the CPU, Pillow's code per sample beats ops that have no kernel on pictures with more pixels than this.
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
    notes: tuple[str, ...] = field(default=(), compare=False)  # Why steps run per sample, and what to change.


def _steps(transform: Any) -> list[Transform]:
    if transform is None:
        return []
    if takes_keywords(transform):
        return albumentations.split(transform)
    if type(transform) not in (v1.Compose, v2.Compose, torch.nn.Sequential, torch.nn.Identity) or is_altered(transform):
        return [transform]
    parts = transform if type(transform) is torch.nn.Sequential else getattr(transform, "transforms", ())
    return [step for part in parts for step in _steps(part)]


def _build(step: Transform, given: Given) -> Op:
    if isinstance(step, albumentations.Ending):
        return albumentations.build(step, given)
    library = str(type(step).__module__).partition(".")[0]
    return (timm if library in ("timm", "open_clip") else torchvision).build(step, given)


def op_for(transform: Any, sample_type: SampleType, channels: int, dtype: torch.dtype) -> Op | None:
    """The op that does to a batch what `transform` does to each such picture, or None if it must run as it is.

    An op holds the values that the transform's arguments have now, and two ops are equal if those values are. Only a
    `Frame` changes the size, only a `Rescale` the dtype, and only a `Grayscale` the channels.
    """
    try:
        return _build(transform, Given(sample_type, channels, dtype))
    except Unsupported:
        return None


def members(op: Op | None) -> Iterator[Op | None]:
    """An op, and all that it holds."""
    yield op
    for member in op.ops if isinstance(op, (Chain, Choice)) else [op.chain] if isinstance(op, AugMix) else ():
        yield from members(member)


def _blurs(op: Op | None) -> bool:
    """torchvision's blur is not separable, which makes it slower than ours on any device."""
    return any(isinstance(member, Blur) for member in members(op))


def _lacks_a_kernel(op: Op | None) -> bool:
    return any(isinstance(each, Frame) or (isinstance(each, Policy) and each.blurs) for each in members(op))


def _commutes_with_flips(op: Op | None) -> bool:
    return all(isinstance(member, (Adjust, Jitter, Grayscale, Chain, Choice)) for member in members(op))


def _joined(ops: list[Op]) -> tuple[Op, ...]:
    """Neighbouring frames become one, as do neighbouring rescales."""
    joined: list[Op] = []
    for op in (op for op in ops if op != Chain(())):
        last = joined[-1] if joined else None
        both: Op | None = None
        if isinstance(op, Rescale) and isinstance(last, Rescale):
            both = last.then(op)
        elif isinstance(op, Frame) and isinstance(last, Frame):
            both = last.then(op.moves[0])
        joined[len(joined) - (both is not None) :] = [both or op]
    return tuple(op for op in joined if op != Rescale(torch.uint8))


def _for_decoder(ops: list[Op | None]) -> tuple[Frame, list[int]]:
    """The leading moves and their places. Any may follow a conversion to bytes, and a flip a change of colours."""
    frame, fused, recoloured = Frame(), list[int](), False
    for number, op in enumerate(ops):
        if isinstance(op, Frame) and (op.keeps_size or not recoloured) and (longer := frame.then(op.moves[0])):
            frame, fused = longer, [*fused, number]
        elif _commutes_with_flips(op):
            recoloured = True
        elif op != Rescale(torch.uint8):
            break
    return frame, fused


def plan(transform: Any, channels: int, size: Size | None, *, on_host: bool) -> Plan:
    """`size` is that of all source pictures, if it is known."""
    steps, forms, ops, refusals = _steps(transform), [Form(SampleType.PIL, channels, size)], list[Op | None](), {}
    for number, step in enumerate(steps):
        try:
            ops.append(_build(step, Given(forms[-1].sample_type, forms[-1].channels, forms[-1].dtype)))
        except Unsupported as why:
            ops.append(None)
            refusals[number] = _refusal(step, str(why))
        forms.append(forms[-1].after(ops[-1]))
    frame, fused = _for_decoder(ops)
    others = [number for number in range(len(steps)) if number not in fused]
    blur = next((number for number, op in enumerate(ops) if _blurs(op)), len(ops))

    def why_a_loop(number: int) -> str:
        op, form, name = ops[number], forms[number], _name(steps[number])
        if isinstance(op, Frame) and not op.keeps_size and form.size is None:
            late = any(place < number for place in refusals)
            advice = "That costs little on a lazy picture" if late else "Put it first, with one resize at most"
            return f"{name} gets pictures whose sizes may differ. {advice}."
        large = form.size is None or form.size[0] * form.size[1] > _SMALL
        if on_host and large and form.sample_type is SampleType.PIL and number < blur and _lacks_a_kernel(op):
            return f"{name} is quicker per sample than batched on the CPU. On a GPU it is batched."
        return refusals.get(number, "")

    reasons = list(map(why_a_loop, others))
    split = max((place + 1 for place, reason in enumerate(reasons) if reason), default=0)
    per_sample, rest = others[:split], others[split:]
    if held := [_name(steps[number]) for number, reason in zip(per_sample, reasons, strict=False) if not reason]:
        last = _name(steps[per_sample[-1]])
        reasons.append(f"{', '.join(held)} could be batched after {last}, if the order does not matter to you.")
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
        tuple((number, _identity(steps[number])) for number in refusals),
        forms[-1].sample_type is SampleType.PIL,
        " | ".join(f"{part}: {text}" for part, text in names.items()) or "no transform",
        tuple(filter(None, reasons)),
    )


def _refusal(step: Transform, why: str) -> str:
    if isinstance(step, albumentations.Run) and why == UNKNOWN:
        crop = "Only the crop is decoded." if step.crops_first else "Put a crop first, and only that is decoded."
        return f"albumentations runs its own code. {crop}"
    lazy = " It runs as it is. If it crops or resizes before it reads pixels, only those are decoded."
    return f"{_name(step)} {why}.{lazy * (why == UNKNOWN)}"


def _identity(step: Transform) -> int:
    return hash(tuple(map(id, step.parts))) if isinstance(step, albumentations.Run) else id(step)


def _name(step: Transform) -> str:
    return getattr(step, "__name__", type(step).__name__)
