"""torchvision's transforms as ops. `_TABLE`, at the end, has one row for each class that we recognise.

A row's function reads a transform's arguments and builds its op, or calls `rows.require` to leave it to torchvision.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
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
from dali_torch.images.ops.policies import OPERATIONS, AugMix, Binned, Policy, Space, SubPolicies, Uniform
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.rows import (
    UNKNOWN,
    Given,
    Unsupported,
    as_colour,
    as_number,
    as_numbers,
    as_pair,
    as_range,
    as_size,
    require,
)
from dali_torch.images.window import Filter, Padding

PIL, UINT8, FLOAT = SampleType.PIL, SampleType.UINT8, SampleType.FLOAT
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_AUTO_AUGMENT_BINS = 10
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_METHODS = ("__call__", "forward", "transform", "make_params", "get_params")


def is_altered(transform: object) -> bool:
    """Whether calling a transform of torch's or torchvision's runs other code too: a hook, or a replaced method."""
    own = vars(transform)
    hooks = (own.get(name) or vars(torch.nn.modules.module)[f"_global{name}"] for name in _HOOKS)
    methods = (getattr(transform, name) for name in _METHODS if hasattr(transform, name))
    foreign = any(not str(getattr(method, "__module__", "")).startswith("torch") for method in methods)
    return foreign or any(hooks) or any(callable(getattr(type(transform), name, None)) for name in own)


def build(transform: object, given: Given) -> Op:
    """The op of one of torchvision's transforms. Raises `Unsupported`."""
    require(type(transform) in _BUILDERS, UNKNOWN)
    require(not is_altered(transform), "has a hook or a replaced method. Remove that")
    built = _BUILDERS[type(transform)](transform, given)
    return Frame((built,)) if isinstance(built, Move) else built


def _is_v2(transform: object) -> bool:
    return isinstance(transform, v2.Transform)


def _require_bytes_in_v1(transform: object, given: Given) -> None:
    """v1 refuses to posterize or equalize floats."""
    require(_is_v2(transform) or given.sample_type is not FLOAT)


def _fill(transform: Any) -> Any:
    """v2 reads a copy of `fill` that it made when it was built, so the two must still agree."""
    require(not hasattr(transform, "_fill") or np.array_equal(transform._fill.get("others"), transform.fill))
    return transform.fill


def _ratio(transform: Any) -> tuple[float, float]:
    """v2 reads logarithms of `ratio` that it took when it was built, so the two must still agree."""
    low, high = map(float, transform.ratio)
    logs = getattr(transform, "_log_ratio", None)
    require(low > 0 and (logs is None or np.allclose(logs.exp().tolist(), (low, high))))
    return low, high


def _interpolation(transform: Any) -> Any:
    return _PILLOW_FILTERS.get(mode := transform.interpolation, getattr(mode, "value", mode))


def _resampling(transform: Any, given: Given) -> dict[str, Any]:
    """The arguments of a `Move` that say how it resizes."""
    name, pillow = _interpolation(transform), given.sample_type is PIL
    # On tensors, nearest breaks ties in another way.
    require(
        name in ("bilinear", "bicubic") or (pillow and name in ("nearest", "nearest-exact")),
        f"uses the filter {name}. Use bilinear or bicubic",
    )
    require(pillow or transform.antialias is True, "does not antialias. Pass antialias=True")
    # v1 resizes uint8 tensors as floats, and so does not clip bicubic's overshoot between the two axes.
    require(name != "bicubic" or given.sample_type is not UINT8 or _is_v2(transform), "is v1's, on bytes. Use v2's")
    return {"method": Filter[name.removesuffix("-exact").upper()], "as_pillow": pillow}


def _resize(transform: Any, given: Given) -> Move:
    size, longest = transform.size, transform.max_size
    require(size is not None)
    if isinstance(size, int) or len(size) == 1:
        require(longest is None or longest > as_size(size)[0])
        return Resize(as_size(size)[0], longest and int(longest), **_resampling(transform, given))
    require(longest is None)
    return Resize(size=as_size(size), **_resampling(transform, given))


def _random_resized_crop(transform: Any, given: Given) -> Move:
    low, high = map(float, transform.scale)
    return RandomResizedCrop(
        (low, high), _ratio(transform), size=as_size(transform.size), **_resampling(transform, given)
    )


def _sides(transform: Any) -> list[int]:
    return [int(side) for side in np.atleast_1d(transform.padding or 0)]


def _border(transform: Any, given: Given, sides: list[int]) -> Border:
    """`sides` is left, top, right, bottom, or one of torchvision's shorter forms of that."""
    left, top, right, bottom = sides * (4 // len(sides))
    fill = as_numbers(0 if _fill(transform) is None else transform.fill)
    require(min(sides) >= 0 and len(fill) in (1, given.channels))
    return Border((top, left), (bottom, right), Padding[transform.padding_mode.upper()], fill)


def _random_crop(transform: Any, given: Given) -> Move:
    sides, size, if_needed = _sides(transform), as_size(transform.size), bool(transform.pad_if_needed)
    if not any(sides) and not if_needed:
        return PadAndCrop(size=size)
    if _is_v2(transform):  # It stores left, right, top, bottom.
        sides = [sides[0], sides[2], sides[1], sides[3]] if len(sides) == 4 else sides
    else:  # v1 pads twice, and so would mirror what it has already mirrored.
        require(not (any(sides) and if_needed and transform.padding_mode in ("reflect", "symmetric")))
    return PadAndCrop(if_needed, size=size, border=_border(transform, given, sides))


def _only_if(condition: bool, op: Op) -> Op:
    require(condition)
    return op


def _to_dtype(transform: Any, given: Given) -> Op:
    require(given.sample_type is not PIL and transform.dtype in (given.dtype, *_FLOATS))
    scales = given.sample_type is UINT8 and transform.dtype in _FLOATS and getattr(transform, "scale", True)
    return Rescale(transform.dtype, (1 / 255 if scales else 1.0,))


def _normalize(transform: Any, given: Given) -> Op:
    mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (transform.mean, transform.std))
    require(given.sample_type is FLOAT and bool(std.all()) and {len(mean), len(std)} <= {1, 3})
    return Rescale(given.dtype, tuple((1 / std).tolist()), tuple((-mean / std).tolist()))


def _sometimes(op: Op, transform: Any) -> Op:
    return Choice((op,), (as_number(transform.p),))


def _jitter(transform: Any, given: Given) -> Op:
    ranges = {
        pixels.brightness: transform.brightness,
        pixels.contrast: transform.contrast,
        pixels.saturation: transform.saturation,
        pixels.hue: transform.hue,
    }
    used = {adjustment: as_range(bounds) for adjustment, bounds in ranges.items() if bounds is not None}
    return Jitter(tuple(used), tuple(used.values()), given.sample_type)


def _grayscale(transform: Any, given: Given) -> Op:
    channels = transform.num_output_channels
    require(channels in (1, 3))
    # v1 never adds channels to a tensor.
    keeps = channels == 3 and not _is_v2(transform) and given.sample_type is not PIL
    return Grayscale(None if keeps else int(channels), given.sample_type)


def _blur(transform: Any, given: Given) -> Op:
    width, height = transform.kernel_size
    require(isinstance(width, int) and isinstance(height, int))
    return filters.Blur(width, height, as_range(transform.sigma))


def _solarize(transform: Any, given: Given) -> Op:
    level = as_number(transform.threshold)
    require(level >= 0 and (given.sample_type is PIL or level <= pixels.white(given.sample_type)))
    return _sometimes(
        Adjust(pixels.solarize, given.sample_type, float(pixels.threshold(level, given.sample_type))), transform
    )


def _posterize(transform: Any, given: Given) -> Op:
    _require_bytes_in_v1(transform, given)
    fewest = 1 if given.sample_type is PIL else 0
    require(isinstance(transform.bits, int) and fewest <= transform.bits <= 8)
    return _sometimes(Adjust(pixels.posterize, given.sample_type, transform.bits), transform)


def _equalize(transform: Any, given: Given) -> Op:
    _require_bytes_in_v1(transform, given)
    return _sometimes(Adjust(pixels.equalize, given.sample_type), transform)


def _sharpness(transform: Any, given: Given) -> Op:
    factor = as_number(transform.sharpness_factor)
    require(factor >= 0 or given.sample_type is PIL)
    return _sometimes(Adjust(filters.sharpness, given.sample_type, factor), transform)


def _warp(transform: Any, given: Given) -> Warp:
    name = _interpolation(transform)
    require(name in ("nearest", "bilinear") or (name == "bicubic" and given.sample_type is PIL))
    require(_is_v2(transform) or not isinstance(transform.interpolation, str))
    fill = None if _fill(transform) is None else as_colour(transform.fill, given)
    return Warp(Filter[name.upper()], fill, given.sample_type)


def _centre(transform: Any) -> tuple[float, float] | None:
    return None if transform.center is None else as_pair(transform.center)


def _rotation(transform: Any, given: Given) -> Op:
    require(not transform.expand, "changes the size. Pass expand=False")
    low, high = as_range(transform.degrees)
    # RandomRotation turns anticlockwise, and RandomAffine clockwise.
    return Affine(_warp(transform, given), (-high, -low), _centre(transform))


def _affine(transform: Any, given: Given) -> Op:
    shear = (0, 0) if transform.shear is None else transform.shear
    return Affine(
        _warp(transform, given),
        as_range(transform.degrees),
        _centre(transform),
        translate=as_pair(transform.translate or (0, 0)),
        scale=as_range(transform.scale or (1, 1)),
        shear_x=as_range(shear[:2]),
        shear_y=as_range(shear[2:] or (0, 0)),
    )


def _erasing(transform: Any, given: Given) -> Op:
    require(_is_v2(transform) or given.sample_type is not PIL)
    value = None if transform.value in (None, "random") else as_colour(transform.value, given)
    return _sometimes(Erase(as_range(transform.scale), as_range(_ratio(transform)), value), transform)


@dataclass(frozen=True)
class _Magnitudes:
    """Gives a policy's `Space` for a picture size. Two are compared by `example`, the text of one such space."""

    transform: Any = field(compare=False)
    bins: int
    example: str = ""

    def __call__(self, height: int, width: int) -> Space:
        if _is_v2(self.transform):
            partial = not getattr(self.transform, "all_ops", True)
            rows = getattr(self.transform, f"{'_PARTIAL' * partial}_AUGMENTATION_SPACE").items()
            space = {name: (make(self.bins, height, width), signed) for name, (make, signed) in rows}
        else:
            size = () if isinstance(self.transform, v1.TrivialAugmentWide) else ((height, width),)
            space = self.transform._augmentation_space(self.bins, *size)
        return {name: (row.tolist() if np.ndim(row) else [], signed) for name, (row, signed) in space.items()}


def _space(transform: Any, given: Given, bins: Any) -> Space:
    """The policy's operations. They are private to torchvision, so a release that moves them costs only speed."""
    _require_bytes_in_v1(transform, given)
    require(isinstance(bins, int) and bins > 1)
    try:
        space = _Magnitudes(transform, bins)(224, 256)
    except (AttributeError, TypeError) as error:
        raise Unsupported from error
    require(set(space) <= set(OPERATIONS))
    return space


def _policy(transform: Any, given: Given, bins: int, pick: SubPolicies | Uniform) -> Policy:
    magnitudes = _Magnitudes(transform, bins, repr(_space(transform, given, bins)))
    # v2 gives Solarize's thresholds as shares of white.
    scale = pixels.white(given.sample_type) if _is_v2(transform) else 1
    return Policy(Binned(magnitudes, bins, pick, given.sample_type, scale), (_warp(transform, given),))


def _aug_mix(transform: Any, given: Given) -> Op:
    given = replace(given, sample_type=UINT8) if given.sample_type is PIL else given  # It works on tensors.
    bins, depth, width = getattr(transform, "_PARAMETER_MAX", 0), transform.chain_depth, transform.mixture_width
    operations = tuple(map(OPERATIONS.index, _space(transform, given, bins)))
    require(
        all(isinstance(each, int) for each in (depth, width, transform.severity)) and 0 < transform.severity <= bins
    )
    require(width > 0 and as_number(transform.alpha) > 0 and given.dtype in (torch.uint8, torch.float32))
    pick = Uniform(operations, tuple(range(transform.severity)), depth if depth > 0 else 3, stops_early=depth <= 0)
    return AugMix(_policy(transform, given, bins, pick), width, transform.alpha)


def _auto_augment(transform: Any, given: Given) -> Op:
    space = _space(transform, given, _AUTO_AUGMENT_BINS)
    policies = getattr(transform, "_policies" if _is_v2(transform) else "policies", ())
    require({len(policy) for policy in policies} == {2})

    def step(name: str, chance: float, level: int | None) -> tuple[int, float, int]:
        require(name in space and (level is None if not space[name][0] else level in range(_AUTO_AUGMENT_BINS)))
        return OPERATIONS.index(name), as_number(chance), level or 0

    pick = SubPolicies(tuple(tuple(step(*entry) for entry in policy) for policy in policies))
    return _policy(transform, given, _AUTO_AUGMENT_BINS, pick)


def _uniform_policy(transform: Any, given: Given, steps: int, level: int | None) -> Op:
    bins = transform.num_magnitude_bins
    operations = tuple(map(OPERATIONS.index, _space(transform, given, bins)))
    require(level is None or 0 <= level < bins)
    pick = Uniform(operations, tuple(range(bins)) if level is None else (level,), steps)
    return _policy(transform, given, bins, pick)


def _rand_augment(transform: Any, given: Given) -> Op:
    require(isinstance(transform.num_ops, int) and isinstance(transform.magnitude, int))
    return _uniform_policy(transform, given, transform.num_ops, transform.magnitude)


def _child(transform: object, given: Given) -> Op:
    """A transform inside a container, where samples that take different branches must end with one shape."""
    try:
        op = build(transform, given)
    except Unsupported as why:
        raise Unsupported(f"holds {type(transform).__name__}, which {why}") from None
    keeps = op.keeps_size if isinstance(op, Frame) else not isinstance(op, Rescale)
    require(keeps, f"holds {type(transform).__name__}, which changes the size or the type. Move that out")
    require(not isinstance(op, Grayscale) or op.channels in (None, given.channels))
    return op


def _children(transform: Any, given: Given) -> tuple[Op, ...]:
    require(isinstance(transform.transforms, list | tuple | torch.nn.ModuleList))
    return tuple(_child(child, given) for child in transform.transforms)


def _choice(transform: Any, given: Given) -> Op:
    ops = _children(transform, given)
    weights = (1.0,) * len(ops) if transform.p is None else as_numbers(transform.p)
    require(len(weights) == len(ops) and sum(weights) > 0 and min(weights) >= 0)
    totals = list(accumulate(weights))
    return Choice(ops, tuple(total / totals[-1] for total in totals))


# A name stands for the class of that name in v1 and in v2, and not for their subclasses.
_TABLE: dict[str, Callable[[Any, Given], Op | Move]] = {
    "RandomHorizontalFlip": lambda transform, given: Flip(1, float(transform.p)),
    "RandomVerticalFlip": lambda transform, given: Flip(0, float(transform.p)),
    "CenterCrop": lambda transform, given: CenterCrop(size=as_size(transform.size), border=Border()),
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
    "AugMix": _aug_mix,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": lambda transform, given: _uniform_policy(transform, given, steps=1, level=None),
    "Compose": lambda transform, given: Chain(_children(transform, given)),
    "RandomApply": lambda transform, given: _sometimes(Chain(_children(transform, given)), transform),
    "RandomChoice": _choice,
}
_BUILDERS = {getattr(api, name): row for name, row in _TABLE.items() for api in (v1, v2) if hasattr(api, name)}
