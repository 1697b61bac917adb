"""torchvision's v2 transforms as the steps of a joint transform.

What a picture alone can do comes from the table in `images/torchvision.py`. `_TABLE`, at the end, has the rest.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Real
from typing import Any

import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from dali_torch.batch.joint import Kind, Layout
from dali_torch.batch.op import Op
from dali_torch.images import torchvision as pictures
from dali_torch.images.joint.iou_crop import IoUCrop
from dali_torch.images.joint.steps import Branches, Clamp, Paint, Place, Sanitize, Step, Turn
from dali_torch.images.ops.affine import Affine
from dali_torch.images.ops.colour import Grayscale
from dali_torch.images.ops.distort import Distort
from dali_torch.images.ops.geometry import Frame, Move, RandomResize, RandomShortestSize, ScaleJitter, ZoomOut
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.rows import UNKNOWN, Given, Unsupported, as_number, as_numbers, as_pair, as_range, require
from dali_torch.images.window import Padding

_TYPES = {Kind.MASK: tv_tensors.Mask, Kind.BOXES: tv_tensors.BoundingBoxes, Kind.KEYPOINTS: tv_tensors.KeyPoints}
_MASK_DTYPES = torch.uint8, torch.int32, torch.int64, torch.float32
_BOX_FORMATS = "XYXY", "XYWH", "CXCYWH"
_PICTURES_ONLY = v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix
_TOO_LATE = "comes after the picture has become float or grey. Move it before that"


@dataclass(frozen=True)
class State:
    """A sample as a step receives it. If `alone`, the steps see nothing but the picture."""

    layout: Layout
    alone: bool
    channels: int
    picture: type = PIL.Image.Image
    dtype: torch.dtype = torch.uint8
    mask_dtype: torch.dtype | None = None  # If it has been converted.
    format: str | None = None  # Of the boxes, if it has been converted.
    dropped: frozenset[int] | None = None  # The places of what a `labels_getter` drops with the boxes.
    closing: tuple[Op, ...] = ()  # The picture's ops, from the first that leaves it no longer bytes of its mode.
    pure: bool = False  # Whether torchvision's types have been taken off.

    def has(self, *kinds: Kind) -> bool:
        return not self.alone and any(part.kind in kinds for part in self.layout.parts)

    @property
    def has_one_list_of_boxes(self) -> bool:
        return not self.alone and len(self.layout.places(Kind.BOXES)) == 1

    @property
    def given(self) -> Given:
        tensor = SampleType.FLOAT if self.dtype.is_floating_point else SampleType.UINT8
        return Given(SampleType.PIL if self.picture is PIL.Image.Image else tensor, self.channels, self.dtype)


Built = tuple[tuple[Step, ...], State]


def build(transform: Any, state: State) -> Built:
    """The steps that a transform stands for, and the state after it. Raises `Unsupported`."""
    require(state.alone or isinstance(transform, v2.Transform), UNKNOWN)
    require(not state.pure or state.alone, "comes after ToPureTensor. Move it before that")
    if type(transform) not in _TABLE:
        return _picture_step(transform, state)
    require(not pictures.is_altered(transform), "has a hook or a replaced method. Remove that")
    return _TABLE[type(transform)](transform, state)


def _pick(by_type: Any, kind: type) -> Any:
    return by_type.get(kind, by_type.get("others")) if isinstance(by_type, dict) else by_type


def _with_fill(transform: Any, fill: Any) -> Any:
    clone = copy.copy(transform)
    clone.fill, clone._fill = fill, {"others": fill}
    return clone


def _mask_fill(fills: Any, state: State) -> int:
    fill = (_pick(fills, tv_tensors.Mask) if state.has(Kind.MASK) else None) or 0
    wide = state.mask_dtype not in (None, torch.uint8)
    whole = isinstance(fill, Real) and math.isfinite(fill) and fill == int(fill)  # type: ignore[call-overload]
    require(whole and (wide or 0 <= fill <= 255), "has a fill that is no class number. Use a dict, with one for Mask")
    return int(fill)


def _picture_step(transform: Any, state: State) -> Built:
    annotated = state.has(Kind.MASK, Kind.BOXES, Kind.KEYPOINTS)
    require(not (annotated and isinstance(transform, _PICTURES_ONLY)), "takes no masks, boxes or keypoints")
    fills = getattr(transform, "_fill", None) if isinstance(transform, v2.Transform) else None
    if isinstance(getattr(transform, "fill", None), dict):
        transform = _with_fill(transform, _pick(fills, state.picture))
    op = pictures.build(transform, state.given)
    if not isinstance(op, Frame | Affine):
        return _colour_step(op, _after_conversion(transform, state))
    require(not state.closing, _TOO_LATE)
    if isinstance(op, Affine):
        return (Turn(op, _mask_fill(fills, state)),), state
    move = op.moves[0]
    mirrors = move.border and move.border.padding is not Padding.CONSTANT
    require(not (mirrors and state.has(Kind.BOXES, Kind.KEYPOINTS)), "can pad boxes and keypoints only with a fill")
    exact = "exact" in str(getattr(transform, "interpolation", "")).lower()
    require(not (exact and state.has(Kind.MASK)), "uses the filter nearest-exact. Use nearest")
    return (Place(move, _mask_fill(fills, state) if move.border else 0),), state


def _after_conversion(transform: Any, state: State) -> State:
    if isinstance(transform, v2.ToImage):
        return replace(state, picture=tv_tensors.Image)
    return replace(state, picture=torch.Tensor) if type(transform).__name__ in ("PILToTensor", "ToTensor") else state


def _colour_step(op: Op, state: State) -> Built:
    if op == Rescale(state.dtype):
        return (), state
    channels = (op.channels if isinstance(op, Grayscale) else None) or state.channels
    if not (state.closing or isinstance(op, Rescale) or channels != state.channels):
        return (Paint(op, channels),), state
    closing, dtype = (*state.closing, op), op.dtype if isinstance(op, Rescale) else state.dtype
    if isinstance(op, Rescale) and state.closing and isinstance(last := state.closing[-1], Rescale):
        closing = (*state.closing[:-1], last.then(op))
    return (), replace(state, closing=closing, dtype=dtype, channels=channels)


def _like(stand_in: Any, state: State, make: Callable[..., Move]) -> Built:
    """A move that resizes or pads as a stand-in of a class in the pictures' table does."""
    (step,), _ = _picture_step(stand_in, state)
    assert isinstance(step, Place)
    move = step.move
    return (replace(step, move=make(method=move.method, border=move.border, as_pillow=move.as_pillow)),), state


def _resizes(transform: Any, state: State, kind: type[Move], *arguments: Any) -> Built:
    stand_in = v2.Resize((1, 1), transform.interpolation, antialias=transform.antialias)
    return _like(stand_in, state, lambda **how: kind(*arguments, **how))


def _scale_jitter(transform: Any, state: State) -> Built:
    target = as_pair(transform.target_size)[::-1]  # torchvision takes the width first.
    return _resizes(transform, state, ScaleJitter, target, as_range(transform.scale_range))


def _shortest_size(transform: Any, state: State) -> Built:
    longest = math.inf if transform.max_size is None else as_number(transform.max_size)
    require(choices := as_numbers(transform.min_size))
    return _resizes(transform, state, RandomShortestSize, choices, longest)


def _random_resize(transform: Any, state: State) -> Built:
    low, stop = transform.min_size, transform.max_size
    require(isinstance(low, int) and isinstance(stop, int) and 0 < low < stop)
    return _resizes(transform, state, RandomResize, low, None, stop)


def _zoom_out(transform: Any, state: State) -> Built:
    sides, chance = as_range(transform.side_range), as_number(transform.p)
    require(sides[0] >= 1)
    return _like(v2.Pad(0, dict(transform._fill)), state, lambda **how: ZoomOut(sides, chance, **how))


def _iou_crop(transform: Any, state: State) -> Built:
    require(state.has_one_list_of_boxes, "needs one feature of boxes")
    require(not state.closing, _TOO_LATE)
    scale = as_range((transform.min_scale, transform.max_scale))
    ratio, options = as_pair((transform.min_aspect_ratio, transform.max_aspect_ratio)), as_numbers(transform.options)
    require(options and isinstance(transform.trials, int) and scale[0] > 0 and scale[1] <= 1)
    return (Place(IoUCrop(scale, ratio, options, transform.trials)),), state


def _distort(transform: Any, state: State) -> Built:
    ranges = tuple(map(as_range, (transform.brightness, transform.contrast, transform.saturation, transform.hue)))
    require(min(low for low, _ in ranges[:3]) >= 0 and max(map(abs, ranges[3])) <= 0.5)
    return _colour_step(Distort(ranges, as_number(transform.p), state.given.sample_type), state)


def _to_dtype(transform: Any, state: State) -> Built:
    wanted = transform.dtype
    if isinstance(wanted, dict):
        present = [each for kind, each in _TYPES.items() if state.has(kind)]
        require("others" in wanted or {*present, state.picture} <= {*wanted, PIL.Image.Image})
        require(all(_pick(wanted, each) in (None, torch.float32) for each in present if each is not tv_tensors.Mask))
        if state.has(Kind.MASK) and (dtype := _pick(wanted, tv_tensors.Mask)):
            require(dtype in _MASK_DTYPES and state.mask_dtype in (None, dtype))
            state = replace(state, mask_dtype=dtype)
        wanted = _pick(wanted, state.picture)
    if wanted is None or state.picture is PIL.Image.Image:
        return (), state
    return _picture_step(v2.ToDtype(wanted, transform.scale), state)


def labels_getter(transform: Any, layout: Layout) -> Callable[[Any], Any]:
    """That of a `SanitizeBoundingBoxes`. The default one need find no labels where `Boxes` has named them."""
    getter = transform._labels_getter
    if transform.labels_getter != "default" or all(part.follows is None for part in layout.parts):
        return getter

    def lenient(sample: Any) -> Any:
        with suppress(ValueError, IndexError):
            return getter(sample)

    return lenient


def _labels(transform: Any, layout: Layout) -> frozenset[int]:
    """The places of what a `SanitizeBoundingBoxes` takes for labels."""
    probes = [torch.zeros(0) if part.kind is Kind.VALUE else object() for part in layout.parts]
    places = {id(probe): place for place, probe in enumerate(probes)}
    try:
        found = labels_getter(transform, layout)(layout.nest(probes))
        found = () if found is None else found if isinstance(found, tuple | list) else (found,)
        return frozenset(places[id(each)] for each in found)
    except Exception as error:
        raise Unsupported("has a labels_getter that does not pick features. Pass one that does") from error


def _sanitize(transform: Any, state: State) -> Built:
    require(state.has_one_list_of_boxes, "needs one feature of boxes")
    labels = _labels(transform, state.layout)
    require(state.dropped in (None, labels) and not labels.intersection(state.layout.places(Kind.PICTURE)))
    return (Sanitize(as_number(transform.min_size), as_number(transform.min_area)),), replace(state, dropped=labels)


def _clamp(transform: Any, state: State) -> Built:
    clamps = not state.alone and vars(transform).get("clamping_mode", "auto") is not None
    return ((Clamp(isinstance(transform, v2.ClampBoundingBoxes)),) if clamps else ()), state


def _convert_boxes(transform: Any, state: State) -> Built:
    name = str(getattr(transform.format, "value", transform.format)).upper()
    require(name in _BOX_FORMATS, "makes rotated boxes")
    return (), replace(state, format=state.format if state.alone else name)


def _to_pure(transform: Any, state: State) -> Built:
    return (), replace(state, pure=True, picture=torch.Tensor if state.picture is tv_tensors.Image else state.picture)


def _branch(children: Any, state: State) -> tuple[Step, ...]:
    """Samples that take different branches must end as the same types."""
    require(isinstance(children, list | tuple | torch.nn.ModuleList))
    steps: tuple[Step, ...] = ()
    for child in children:
        more, after = build(child, state)
        require(after == state, "holds a conversion. Move that out of it")
        steps += more
    return steps


def _container(transform: Any, state: State, options: list[Any], bounds: tuple[float, ...]) -> Built:
    if state.closing:  # Only colours can still change.
        for children in options:
            for child in children:
                require(not build(child, state)[0])
        return _picture_step(transform, state)
    return (Branches(tuple(_branch(children, state) for children in options), bounds),), state


def _choice(transform: Any, state: State) -> Built:
    weights = as_numbers(transform.p)
    require(len(weights) == len(transform.transforms) and sum(weights) > 0 and min(weights) >= 0)
    totals = list(accumulate(weights))
    bounds = tuple(total / totals[-1] for total in totals)
    return _container(transform, state, [[child] for child in transform.transforms], bounds)


_ROWS: dict[str, Callable[[Any, State], Built]] = {
    "ScaleJitter": _scale_jitter,
    "RandomShortestSize": _shortest_size,
    "RandomResize": _random_resize,
    "RandomZoomOut": _zoom_out,
    "RandomIoUCrop": _iou_crop,
    "RandomPhotometricDistort": _distort,
    "ToDtype": _to_dtype,
    "ToPureTensor": _to_pure,
    "SanitizeBoundingBoxes": _sanitize,
    "ClampBoundingBoxes": _clamp,
    "ClampKeyPoints": _clamp,
    "ConvertBoundingBoxFormat": _convert_boxes,
    "Identity": lambda transform, state: ((), state),
    "Compose": lambda transform, state: _container(transform, state, [transform.transforms], (1.0,)),
    "RandomApply": lambda transform, state: _container(transform, state, [transform.transforms], (transform.p,)),
    "RandomChoice": _choice,
}
_TABLE = {getattr(v2, name): row for name, row in _ROWS.items()}
