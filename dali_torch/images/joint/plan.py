"""Splitting a joint transform in two: the steps that we make ourselves, and the rest, which runs as it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from dali_torch.batch.deferred import Transform
from dali_torch.batch.joint import Kind, Layout
from dali_torch.batch.op import Op, run
from dali_torch.images.joint.steps import Place, Pointwise, Step, size_after
from dali_torch.images.joint.torchvision import State, build
from dali_torch.images.ops.geometry import Frame, Size
from dali_torch.images.rows import Unsupported
from dali_torch.images.torchvision import is_altered
from dali_torch.order.draws import Draws

_GEOMETRY = ("Crop", "Flip", "Resize", "Pad", "Rotation", "Affine", "Perspective", "Elastic", "Zoom", "Size", "ScaleJ")


@dataclass(frozen=True)
class Numbered:
    """Ops that each take the draws of the number that they have among a plan's steps."""

    ops: tuple[tuple[int, Op], ...]

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> Draws:
        return draws

    def apply(self, images: Tensor, params: Draws) -> Tensor:
        for number, op in self.ops:
            images = run(op, images, params.child(number))
        return images


@dataclass(frozen=True)
class JointPlan:
    """Two plans are equal if they do the same. A step that we do not know counts only as equal to itself."""

    state: State  # After `steps`.
    steps: tuple[Step, ...] = ()
    rest: tuple[Transform, ...] = field(default=(), compare=False)
    unknown: tuple[int, ...] = ()  # The `id` of each step that runs as it is.
    picture: int | None = None  # The place of the picture that we render.
    ops: tuple[Op, ...] = ()  # For the device.
    summary: str = ""
    notes: tuple[str, ...] = ()  # Why a step runs per sample.

    @property
    def layout(self) -> Layout:
        return self.state.layout

    @property
    def size(self) -> Size | None:
        return None if self.unknown else size_after(self.steps, None)

    @property
    def closing(self) -> tuple[tuple[int, Op], ...]:
        return tuple(enumerate(self.state.closing, len(self.steps)))

    @property
    def frame(self) -> Frame | None:
        """The one window that makes the picture, if one does."""
        frame: Frame | None = Frame()
        for step in self.steps:
            if frame and not isinstance(step, Pointwise):
                frame = frame.then(step.move) if isinstance(step, Place) else None
        return frame

    def for_device(self) -> JointPlan:
        """With the colour operations after the last geometry taken out, and put in `ops`."""
        steps, ops = list(self.steps), list(self.closing)
        for number, step in reversed(list(enumerate(steps))):
            if op := step.as_op():
                steps[number] = Pointwise()
                ops.insert(0, (number, op))
            elif not isinstance(step, Pointwise):
                break
        state = replace(self.state, closing=(), dtype=torch.uint8, channels=_channels(self.layout, self.picture))
        return replace(self, state=state, steps=tuple(steps), ops=(Numbered(tuple(ops)),))


def flat_steps(transform: Any) -> list[Transform]:
    if type(transform) not in (v1.Compose, v2.Compose) or is_altered(transform):
        return [] if transform is None else [transform]
    return [step for part in transform.transforms for step in flat_steps(part)]


def nested_steps(transform: Any) -> Iterator[Any]:
    yield transform
    if isinstance(parts := getattr(transform, "transforms", None), list | tuple | torch.nn.ModuleList):
        for part in parts:
            yield from nested_steps(part)


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _channels(layout: Layout, place: int | None) -> int:
    return 0 if place is None else len(layout.parts[place].mode or "")


def _refuse_lone_geometry(layout: Layout) -> None:
    for part in layout.parts if len(layout.parts) > 1 else ():
        for step in nested_steps(part.transform):
            if type(step).__module__.startswith("torchvision") and any(word in _name(step) for word in _GEOMETRY):
                raise ValueError(
                    f"The transform of {part.name} has {_name(step)}, which would move the picture but not its masks,"
                    " boxes or keypoints. Pass the transform to the dataset as transforms=, and not to dt.Image."
                )


def as_it_is(layout: Layout, transform: Transform | None) -> JointPlan:
    """The plan that leaves everything to the user's own objects."""
    _refuse_lone_geometry(layout)
    rest = flat_steps(transform)
    for step in rest if len(layout.parts) > 1 else ():
        if (
            type(step).__module__ == v1.Resize.__module__
            and not hasattr(step, "transforms")
            and type(step) is not v1.Lambda
        ):
            raise TypeError(
                f"transforms= has v1's {_name(step)}, which takes a picture alone. Use torchvision.transforms.v2."
            )
    own = [part.transform for part in layout.parts if part.transform is not None]
    summary = "per sample: all" if rest or own else "no transform"
    return JointPlan(State(layout, False, 0), (), tuple(rest), tuple(map(id, rest + own)), summary=summary)


def plan(layout: Layout, transform: Transform | None) -> JointPlan:
    pictures, plain = layout.places(Kind.PICTURE), as_it_is(layout, transform)
    if len(pictures) != 1 or (part := layout.parts[pictures[0]]).shape or part.mode not in ("RGB", "L"):
        return replace(
            plain, notes=("Only a sample with one RGB or grey picture has a fast path.",) * bool(plain.unknown)
        )
    if any(each.opaque for each in layout.parts):
        return replace(
            plain, notes=("The targets are objects that we cannot see into. Use CocoDetection, or features.",)
        )
    state = State(layout, part.transform is not None, _channels(layout, pictures[0]))
    rest, ours, notes = flat_steps(part.transform if state.alone else transform), [], []
    steps: list[Step] = []
    while rest:
        try:
            more, state = build(rest[0], state)
        except Unsupported as unsupported:
            notes.append(f"{_name(rest[0])} {unsupported}. The steps after it run per sample too.")
            break
        steps += more
        ours.append(rest.pop(0))
    texts = {"decoder": ", ".join(map(_name, ours)), "per sample": ", ".join(map(_name, rest))}
    summary = " | ".join(f"{name}: {text}" for name, text in texts.items() if text) or "no transform"
    return JointPlan(state, tuple(steps), tuple(rest), tuple(map(id, rest)), pictures[0], (), summary, tuple(notes))
