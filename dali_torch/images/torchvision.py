"""torchvision's transforms as ops. `_TABLE`, at the end, has one row for each class that we recognise.

A row's function reads a transform's arguments and builds its op, or calls `_require` to leave it to torchvision.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from dali_torch.batch.op import Op
from dali_torch.images.ops import filters, pixels
from dali_torch.images.ops.affine import Affine, Warp
from dali_torch.images.ops.colour import Adjust, Grayscale, Jitter
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.erasing import Erase
from dali_torch.images.ops.geometry import Border, CenterCrop, Flip, Frame, Move, PadAndCrop, RandomResizedCrop, Resize
from dali_torch.images.ops.policies import OPERATIONS, Policy, Space, SubPolicies, Uniform
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.window import Filter, Padding

PIL, UINT8, FLOAT = SampleType.PIL, SampleType.UINT8, SampleType.FLOAT
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_AUTO_AUGMENT_BINS = 10
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_METHODS = ("__call__", "forward", "transform", "make_params", "get_params")


class _Unsupported(Exception):
    """The transform must run per sample: we cannot match it, or torchvision has an error of its own to raise."""


@dataclass(frozen=True)
class _Input:
    sample_type: SampleType
    channels: int
    dtype: torch.dtype


def op_for(transform: object, sample_type: SampleType, channels: int, dtype: torch.dtype) -> Op | None:
    """The op that does to a batch what `transform` does to each such picture, or None if it must run as it is.

    An op holds the values that the transform's arguments have now, and two ops are equal if those values are. Only a
    `Frame` changes the size, only a `Rescale` the dtype, and only a `Grayscale` the channels.
    """
    try:
        return _build(transform, _Input(sample_type, channels, dtype))
    except _Unsupported:
        return None


def is_altered(transform: object) -> bool:
    """Whether calling a transform of torch's or torchvision's runs other code too: a hook, or a replaced method."""
    own = vars(transform)
    hooks = (own.get(name) or vars(torch.nn.modules.module)[f"_global{name}"] for name in _HOOKS)
    methods = (getattr(transform, name) for name in _METHODS if hasattr(transform, name))
    foreign = any(not str(getattr(method, "__module__", "")).startswith("torch") for method in methods)
    return foreign or any(hooks) or any(callable(getattr(type(transform), name, None)) for name in own)


def _build(transform: object, given: _Input) -> Op:
    _require(type(transform) in _BUILDERS and not is_altered(transform))
    built = _BUILDERS[type(transform)](transform, given)
    return Frame((built,)) if isinstance(built, Move) else built


def _require(condition: bool) -> None:
    if not condition:
        raise _Unsupported


def _is_v2(transform: object) -> bool:
    return isinstance(transform, v2.Transform)


def _require_bytes_in_v1(transform: object, given: _Input) -> None:
    """v1 refuses to posterize or equalize floats."""
    _require(_is_v2(transform) or given.sample_type is not FLOAT)


def _numbers(values: Any) -> tuple[float, ...]:
    """A plain number, or a list or tuple of them, as a tuple."""
    values = values if isinstance(values, list | tuple) else (values,)
    _require(all(isinstance(value, Real) for value in values))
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
    _require(given.sample_type is FLOAT or all(0 <= level <= 255 for level in colour))
    return colour


def _size(size: Any) -> tuple[int, int]:
    sides = [size] if isinstance(size, int) else list(size)
    return int(sides[0]), int(sides[-1])


def _fill(transform: Any) -> Any:
    """v2 reads a copy of `fill` that it made when it was built, so the two must still agree."""
    _require(not hasattr(transform, "_fill") or np.array_equal(transform._fill.get("others"), transform.fill))
    return transform.fill


def _ratio(transform: Any) -> tuple[float, float]:
    """v2 reads logarithms of `ratio` that it took when it was built, so the two must still agree."""
    low, high = map(float, transform.ratio)
    logs = getattr(transform, "_log_ratio", None)
    _require(low > 0 and (logs is None or np.allclose(logs.exp().tolist(), (low, high))))
    return low, high


def _interpolation(transform: Any) -> Any:
    return _PILLOW_FILTERS.get(mode := transform.interpolation, getattr(mode, "value", mode))


def _resampling(transform: Any, given: _Input) -> dict[str, Any]:
    """The arguments of a `Move` that say how it resizes."""
    name, pillow = _interpolation(transform), given.sample_type is PIL
    # On tensors, nearest breaks ties in another way.
    _require(name in ("bilinear", "bicubic") or (pillow and name in ("nearest", "nearest-exact")))
    _require(pillow or transform.antialias is True)
    # v1 resizes uint8 tensors as floats, and so does not clip bicubic's overshoot between the two axes.
    _require(name != "bicubic" or given.sample_type is not UINT8 or _is_v2(transform))
    return {"method": Filter[name.removesuffix("-exact").upper()], "as_pillow": pillow}


def _resize(transform: Any, given: _Input) -> Move:
    size, longest = transform.size, transform.max_size
    _require(size is not None)
    if isinstance(size, int) or len(size) == 1:
        _require(longest is None or longest > _size(size)[0])
        return Resize(_size(size)[0], longest and int(longest), **_resampling(transform, given))
    _require(longest is None)
    return Resize(size=_size(size), **_resampling(transform, given))


def _random_resized_crop(transform: Any, given: _Input) -> Move:
    low, high = map(float, transform.scale)
    return RandomResizedCrop(
        (low, high), _ratio(transform), size=_size(transform.size), **_resampling(transform, given)
    )


def _sides(transform: Any) -> list[int]:
    return [int(side) for side in np.atleast_1d(transform.padding or 0)]


def _border(transform: Any, given: _Input, sides: list[int]) -> Border:
    """`sides` is left, top, right, bottom, or one of torchvision's shorter forms of that."""
    left, top, right, bottom = sides * (4 // len(sides))
    fill = _numbers(0 if _fill(transform) is None else transform.fill)
    _require(min(sides) >= 0 and len(fill) in (1, given.channels))
    return Border((top, left), (bottom, right), Padding[transform.padding_mode.upper()], fill)


def _random_crop(transform: Any, given: _Input) -> Move:
    sides, size, if_needed = _sides(transform), _size(transform.size), bool(transform.pad_if_needed)
    if not any(sides) and not if_needed:
        return PadAndCrop(size=size)
    if _is_v2(transform):  # It stores left, right, top, bottom.
        sides = [sides[0], sides[2], sides[1], sides[3]] if len(sides) == 4 else sides
    else:  # v1 pads twice, and so would mirror what it has already mirrored.
        _require(not (any(sides) and if_needed and transform.padding_mode in ("reflect", "symmetric")))
    return PadAndCrop(if_needed, size=size, border=_border(transform, given, sides))


def _only_if(condition: bool, op: Op) -> Op:
    _require(condition)
    return op


def _to_dtype(transform: Any, given: _Input) -> Op:
    _require(given.sample_type is not PIL and transform.dtype in (given.dtype, *_FLOATS))
    scales = given.sample_type is UINT8 and transform.dtype in _FLOATS and getattr(transform, "scale", True)
    return Rescale(transform.dtype, (1 / 255 if scales else 1.0,))


def _normalize(transform: Any, given: _Input) -> Op:
    mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (transform.mean, transform.std))
    _require(given.sample_type is FLOAT and bool(std.all()) and {len(mean), len(std)} <= {1, 3})
    return Rescale(given.dtype, tuple((1 / std).tolist()), tuple((-mean / std).tolist()))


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
    return Jitter(tuple(used), tuple(used.values()), given.sample_type)


def _grayscale(transform: Any, given: _Input) -> Op:
    channels = transform.num_output_channels
    _require(channels in (1, 3))
    # v1 never adds channels to a tensor.
    keeps = channels == 3 and not _is_v2(transform) and given.sample_type is not PIL
    return Grayscale(None if keeps else int(channels), given.sample_type)


def _blur(transform: Any, given: _Input) -> Op:
    width, height = transform.kernel_size
    _require(isinstance(width, int) and isinstance(height, int))
    return filters.Blur(width, height, _range(transform.sigma))


def _solarize(transform: Any, given: _Input) -> Op:
    level = _number(transform.threshold)
    _require(level >= 0 and (given.sample_type is PIL or level <= pixels.white(given.sample_type)))
    return _sometimes(
        Adjust(pixels.solarize, given.sample_type, float(pixels.threshold(level, given.sample_type))), transform
    )


def _posterize(transform: Any, given: _Input) -> Op:
    _require_bytes_in_v1(transform, given)
    fewest = 1 if given.sample_type is PIL else 0
    _require(isinstance(transform.bits, int) and fewest <= transform.bits <= 8)
    return _sometimes(Adjust(pixels.posterize, given.sample_type, transform.bits), transform)


def _equalize(transform: Any, given: _Input) -> Op:
    _require_bytes_in_v1(transform, given)
    return _sometimes(Adjust(pixels.equalize, given.sample_type), transform)


def _sharpness(transform: Any, given: _Input) -> Op:
    factor = _number(transform.sharpness_factor)
    _require(factor >= 0 or given.sample_type is PIL)
    return _sometimes(Adjust(filters.sharpness, given.sample_type, factor), transform)


def _warp(transform: Any, given: _Input) -> Warp:
    name = _interpolation(transform)
    _require(name in ("nearest", "bilinear") and (_is_v2(transform) or not isinstance(transform.interpolation, str)))
    fill = None if _fill(transform) is None else _colour(transform.fill, given)
    return Warp(name == "bilinear", fill, given.sample_type)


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
    _require(_is_v2(transform) or given.sample_type is not PIL)
    value = None if transform.value in (None, "random") else _colour(transform.value, given)
    return _sometimes(Erase(_range(transform.scale), _range(_ratio(transform)), value), transform)


@dataclass(frozen=True)
class _Magnitudes:
    """Gives a policy's `Space` for a picture size. Two are compared by `example`, the text of one such space."""

    transform: Any = field(compare=False)
    bins: int
    example: str = ""

    def __call__(self, height: int, width: int) -> Space:
        if _is_v2(self.transform):
            rows = self.transform._AUGMENTATION_SPACE.items()
            space = {name: (make(self.bins, height, width), signed) for name, (make, signed) in rows}
        else:
            size = () if isinstance(self.transform, v1.TrivialAugmentWide) else ((height, width),)
            space = self.transform._augmentation_space(self.bins, *size)
        return {name: (row.tolist() if np.ndim(row) else [], signed) for name, (row, signed) in space.items()}


def _space(transform: Any, given: _Input, bins: Any) -> Space:
    """The policy's operations. They are private to torchvision, so a release that moves them costs only speed."""
    _require_bytes_in_v1(transform, given)
    _require(isinstance(bins, int) and bins > 1)
    try:
        space = _Magnitudes(transform, bins)(224, 256)
    except (AttributeError, TypeError) as error:
        raise _Unsupported from error
    _require(set(space) <= set(OPERATIONS))
    return space


def _policy(transform: Any, given: _Input, bins: int, pick: SubPolicies | Uniform) -> Op:
    magnitudes = _Magnitudes(transform, bins, repr(_space(transform, given, bins)))
    scale = (
        pixels.white(given.sample_type) if _is_v2(transform) else 1
    )  # v2 gives Solarize's thresholds as shares of white.
    return Policy(magnitudes, bins, pick, _warp(transform, given), given.sample_type, scale)


def _auto_augment(transform: Any, given: _Input) -> Op:
    space = _space(transform, given, _AUTO_AUGMENT_BINS)
    policies = getattr(transform, "_policies" if _is_v2(transform) else "policies", ())
    _require({len(policy) for policy in policies} == {2})

    def step(name: str, chance: float, level: int | None) -> tuple[int, float, int]:
        _require(name in space and (level is None if not space[name][0] else level in range(_AUTO_AUGMENT_BINS)))
        return OPERATIONS.index(name), _number(chance), level or 0

    pick = SubPolicies(tuple(tuple(step(*entry) for entry in policy) for policy in policies))
    return _policy(transform, given, _AUTO_AUGMENT_BINS, pick)


def _uniform_policy(transform: Any, given: _Input, steps: int, level: int | None) -> Op:
    bins = transform.num_magnitude_bins
    operations = tuple(map(OPERATIONS.index, _space(transform, given, bins)))
    _require(level is None or 0 <= level < bins)
    pick = Uniform(operations, tuple(range(bins)) if level is None else (level,), steps)
    return _policy(transform, given, bins, pick)


def _rand_augment(transform: Any, given: _Input) -> Op:
    _require(isinstance(transform.num_ops, int) and isinstance(transform.magnitude, int))
    return _uniform_policy(transform, given, transform.num_ops, transform.magnitude)


def _child(transform: object, given: _Input) -> Op:
    """A transform inside a container, where samples that take different branches must end with one shape."""
    op = _build(transform, given)
    _require(op.keeps_size if isinstance(op, Frame) else not isinstance(op, Rescale))
    _require(not isinstance(op, Grayscale) or op.channels in (None, given.channels))
    return op


def _children(transform: Any, given: _Input) -> tuple[Op, ...]:
    _require(isinstance(transform.transforms, list | tuple | torch.nn.ModuleList))
    return tuple(_child(child, given) for child in transform.transforms)


def _choice(transform: Any, given: _Input) -> Op:
    ops = _children(transform, given)
    weights = (1.0,) * len(ops) if transform.p is None else _numbers(transform.p)
    _require(len(weights) == len(ops) and sum(weights) > 0 and min(weights) >= 0)
    totals = list(accumulate(weights))
    return Choice(ops, tuple(total / totals[-1] for total in totals))


# A name stands for the class of that name in v1 and in v2, and not for their subclasses.
_TABLE: dict[str, Callable[[Any, _Input], Op | Move]] = {
    "RandomHorizontalFlip": lambda transform, given: Flip(1, float(transform.p)),
    "RandomVerticalFlip": lambda transform, given: Flip(0, float(transform.p)),
    "CenterCrop": lambda transform, given: CenterCrop(size=_size(transform.size), border=Border()),
    "Pad": lambda transform, given: PadAndCrop(border=_border(transform, given, _sides(transform))),
    "RandomCrop": _random_crop,
    "Resize": _resize,
    "RandomResizedCrop": _random_resized_crop,
    "ToTensor": lambda transform, given: _only_if(given.sample_type is PIL, Rescale(torch.float32, (1 / 255,))),
    "PILToTensor": lambda transform, given: _only_if(given.sample_type is PIL, Rescale(torch.uint8)),
    "ToImage": lambda transform, given: Rescale(given.dtype),
    "ToPureTensor": lambda transform, given: _only_if(given.sample_type is not PIL, Rescale(given.dtype)),
    "ConvertImageDtype": _to_dtype,
    "ToDtype": _to_dtype,
    "Normalize": _normalize,
    "ColorJitter": _jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": lambda transform, given: _sometimes(Grayscale(None, given.sample_type), transform),
    "GaussianBlur": _blur,
    "RandomSolarize": _solarize,
    "RandomPosterize": _posterize,
    "RandomInvert": lambda transform, given: _sometimes(Adjust(pixels.invert, given.sample_type), transform),
    "RandomAutocontrast": lambda transform, given: _sometimes(
        Adjust(pixels.autocontrast, given.sample_type), transform
    ),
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
_BUILDERS = {getattr(api, name): row for name, row in _TABLE.items() for api in (v1, v2) if hasattr(api, name)}
