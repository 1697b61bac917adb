"""Which torchvision transforms have a batched form, and with which arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch.nn import ModuleList
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from dali_torch.batch.op import Op
from dali_torch.images.ops import filters, pixels
from dali_torch.images.ops.affine import Affine, Warp
from dali_torch.images.ops.colour import Adjust, Grayscale, Jitter
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.erasing import Erase
from dali_torch.images.ops.geometry import frame_op
from dali_torch.images.ops.policies import OPERATIONS, Policy, Space, SubPolicies, Uniform, space_of
from dali_torch.images.ops.sample_type import SampleType

# Whether each supported way to name an interpolation is bilinear. The integers are PIL's.
_BILINEAR: dict[object, bool] = {
    **dict.fromkeys((InterpolationMode.NEAREST, "nearest", 0), False),
    **dict.fromkeys((InterpolationMode.BILINEAR, "bilinear", 2), True),
}
_AUTO_AUGMENT_BINS = 10


class _Unsupported(Exception):
    """The transform must run per sample: we cannot match it, or torchvision has an error of its own to raise."""


@dataclass(frozen=True)
class _Input:
    kind: SampleType
    channels: int


def batched(transform: object, kind: SampleType, channels: int = 3) -> Op | None:
    """The batched form of a transform that would receive `kind` pictures of `channels` channels, if it has one.

    The op keeps height, width and dtype. Only a Grayscale outside any container changes the channels.
    """
    try:
        _require(channels in (1, 3))
        return _build(transform, _Input(kind, channels))
    except _Unsupported:
        return None


def _build(transform: object, given: _Input) -> Op:
    _require(type(transform) in _BUILDERS)
    return _BUILDERS[type(transform)](transform, given)


def _require(condition: bool) -> None:
    if not condition:
        raise _Unsupported


def _is_v2(transform: object) -> bool:
    return isinstance(transform, v2.Transform)


def _require_bytes_in_v1(transform: object, given: _Input) -> None:
    """v1 refuses to posterize or equalize floats."""
    _require(_is_v2(transform) or given.kind is not SampleType.FLOAT)


def _numbers(values: Any) -> tuple[float, ...]:
    """A plain number, or a list or tuple of them, as a tuple."""
    values = values if isinstance(values, list | tuple) else (values,)
    _require(all(isinstance(value, int | float) for value in values))
    return tuple(map(float, values))


def _number(value: Any) -> float:
    return _numbers([value])[0]


def _pair(values: Any) -> tuple[float, float]:
    numbers = _numbers(values)
    _require(len(numbers) == 2)
    return numbers[0], numbers[1]


def _range(values: Any) -> tuple[float, float]:
    low, high = _pair(values)
    _require(low <= high)
    return low, high


def _colour(value: Any, given: _Input) -> tuple[float, ...]:
    colour = _numbers(value)
    _require(len(colour) in (1, given.channels))
    _require(given.kind is SampleType.FLOAT or all(0 <= level <= 255 for level in colour))
    return colour


def _sometimes(op: Op, transform: Any) -> Op:
    return Choice((op,), (_number(transform.p),))


def _jitter(transform: Any, given: _Input) -> Op:
    ranges = {
        pixels.brightness: transform.brightness,
        pixels.contrast: transform.contrast,
        pixels.saturation: transform.saturation,
        pixels.hue: transform.hue,
    }
    used = {adjustment: _range(bounds) for adjustment, bounds in ranges.items() if bounds is not None}
    return Jitter(tuple(used), tuple(used.values()), given.kind)


def _grayscale(transform: Any, given: _Input) -> Op:
    channels = transform.num_output_channels
    _require(channels in (1, 3))
    # v1 never adds channels to a tensor.
    keeps = channels == 3 and not _is_v2(transform) and given.kind is not SampleType.PIL
    return Grayscale(None if keeps else int(channels), given.kind)


def _blur(transform: Any, given: _Input) -> Op:
    width, height = transform.kernel_size
    _require(isinstance(width, int) and isinstance(height, int))
    return filters.Blur(width, height, _range(transform.sigma))


def _solarize(transform: Any, given: _Input) -> Op:
    level = _number(transform.threshold)
    _require(level >= 0 and (given.kind is SampleType.PIL or level <= pixels.white(given.kind)))
    return _sometimes(Adjust(pixels.solarize, given.kind, float(pixels.threshold(level, given.kind))), transform)


def _posterize(transform: Any, given: _Input) -> Op:
    _require_bytes_in_v1(transform, given)
    fewest = 1 if given.kind is SampleType.PIL else 0
    _require(isinstance(transform.bits, int) and fewest <= transform.bits <= 8)
    return _sometimes(Adjust(pixels.posterize, given.kind, transform.bits), transform)


def _equalize(transform: Any, given: _Input) -> Op:
    _require_bytes_in_v1(transform, given)
    return _sometimes(Adjust(pixels.equalize, given.kind), transform)


def _sharpness(transform: Any, given: _Input) -> Op:
    factor = _number(transform.sharpness_factor)
    _require(factor >= 0 or given.kind is SampleType.PIL)
    return _sometimes(Adjust(filters.sharpness, given.kind, factor), transform)


def _warp(transform: Any, given: _Input) -> Warp:
    mode = transform.interpolation
    _require(mode in _BILINEAR and (_is_v2(transform) or not isinstance(mode, str)))
    fill = None if transform.fill is None else _colour(transform.fill, given)
    return Warp(_BILINEAR[mode], fill, given.kind)


def _centre(transform: Any) -> tuple[float, float] | None:
    return None if transform.center is None else _pair(transform.center)


def _rotation(transform: Any, given: _Input) -> Op:
    _require(not transform.expand)
    low, high = _range(transform.degrees)
    # RandomRotation turns anticlockwise, and RandomAffine clockwise.
    return Affine(_warp(transform, given), (-high, -low), _centre(transform))


def _affine(transform: Any, given: _Input) -> Op:
    shear = (0, 0) if transform.shear is None else transform.shear
    return Affine(
        _warp(transform, given),
        _range(transform.degrees),
        _centre(transform),
        translate=_pair(transform.translate or (0, 0)),
        scale=_range(transform.scale or (1, 1)),
        shear_x=_range(shear[:2]),
        shear_y=_range(shear[2:] or (0, 0)),
    )


def _erasing(transform: Any, given: _Input) -> Op:
    _require(_is_v2(transform) or given.kind is not SampleType.PIL)
    ratio = _range(transform.ratio)
    _require(ratio[0] > 0)
    value = None if transform.value in (None, "random") else _colour(transform.value, given)
    return _sometimes(Erase(_range(transform.scale), ratio, value), transform)


def _space(transform: Any, given: _Input, bins: Any) -> Space:
    """The policy's operations. They are private to torchvision, so a release that moves them costs only speed."""
    _require_bytes_in_v1(transform, given)
    _require(isinstance(bins, int) and bins > 1)
    try:
        space = space_of(transform, bins, 1, 1)
    except (AttributeError, TypeError) as error:
        raise _Unsupported from error
    _require(set(space) <= set(OPERATIONS))
    return space


def _auto_augment(transform: Any, given: _Input) -> Op:
    space = _space(transform, given, _AUTO_AUGMENT_BINS)
    policies = getattr(transform, "_policies" if _is_v2(transform) else "policies", ())
    _require({len(policy) for policy in policies} == {2})

    def step(name: str, chance: float, level: int | None) -> tuple[int, float, int]:
        _require(name in space and (level is None if space[name][0] is None else level in range(_AUTO_AUGMENT_BINS)))
        return OPERATIONS.index(name), _number(chance), level or 0

    pick = SubPolicies(tuple(tuple(step(*entry) for entry in policy) for policy in policies))
    return Policy(transform, _AUTO_AUGMENT_BINS, pick, _warp(transform, given), given.kind)


def _uniform_policy(transform: Any, given: _Input, steps: int, level: int | None) -> Op:
    bins = transform.num_magnitude_bins
    operations = tuple(map(OPERATIONS.index, _space(transform, given, bins)))
    _require(level is None or 0 <= level < bins)
    pick = Uniform(operations, tuple(range(bins)) if level is None else (level,), steps)
    return Policy(transform, bins, pick, _warp(transform, given), given.kind)


def _rand_augment(transform: Any, given: _Input) -> Op:
    _require(isinstance(transform.num_ops, int) and isinstance(transform.magnitude, int))
    return _uniform_policy(transform, given, transform.num_ops, transform.magnitude)


def _child(transform: object, given: _Input) -> Op:
    """A transform inside a container, where samples that take different branches must end with one shape."""
    frame = frame_op(transform, given.kind)
    if frame is not None:
        _require(frame.keeps_size)
        return frame
    op = _build(transform, given)
    _require(not isinstance(op, Grayscale) or op.channels in (None, given.channels))
    return op


def _children(transform: Any, given: _Input) -> tuple[Op, ...]:
    _require(isinstance(transform.transforms, list | tuple | ModuleList))
    return tuple(_child(child, given) for child in transform.transforms)


def _choice(transform: Any, given: _Input) -> Op:
    ops = _children(transform, given)
    weights = (1.0,) * len(ops) if transform.p is None else _numbers(transform.p)
    _require(len(weights) == len(ops) and sum(weights) > 0 and min(weights) >= 0)
    totals = list(accumulate(weights))
    return Choice(ops, tuple(total / totals[-1] for total in totals))


_BY_NAME: dict[str, Callable[[Any, _Input], Op]] = {
    "ColorJitter": _jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": lambda transform, given: _sometimes(Grayscale(None, given.kind), transform),
    "GaussianBlur": _blur,
    "RandomSolarize": _solarize,
    "RandomPosterize": _posterize,
    "RandomInvert": lambda transform, given: _sometimes(Adjust(pixels.invert, given.kind), transform),
    "RandomAutocontrast": lambda transform, given: _sometimes(Adjust(pixels.autocontrast, given.kind), transform),
    "RandomEqualize": _equalize,
    "RandomAdjustSharpness": _sharpness,
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "RandomErasing": _erasing,
    "AutoAugment": _auto_augment,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": lambda transform, given: _uniform_policy(transform, given, steps=1, level=None),
    "Compose": lambda transform, given: Chain(_children(transform, given)),
    "RandomApply": lambda transform, given: _sometimes(Chain(_children(transform, given)), transform),
    "RandomChoice": _choice,
}
_BUILDERS = {getattr(version, name): builder for name, builder in _BY_NAME.items() for version in (v1, v2)}
