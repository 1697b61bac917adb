"""The transforms of timm and of its sibling open_clip as ops, without importing either. `_TABLE` has a row for each.

A class counts only while its own code still does what its row was written for: see `timm_checks`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_torch.batch.op import Op
from dali_torch.images import timm_checks
from dali_torch.images.ops.affine import Warp
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.erasing import Erase
from dali_torch.images.ops.geometry import Frame, RandomResizedCrop
from dali_torch.images.ops.policies import AugMix, Policy
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.ops.timm import AMOUNTS, AnyOf, Operation, Steps, SubPolicies
from dali_torch.images.rows import UNKNOWN, Given, as_colour, as_number, as_numbers, as_range, as_size, require
from dali_torch.images.window import FILTER, Filter
from dali_torch.order.draws import Draws

_CHANGED = "does not work as in the releases that we know. Upgrade dali_torch"
_FILTERS: dict[Any, Filter] = {0: Filter.NEAREST, 2: Filter.BILINEAR, 3: Filter.BICUBIC}
_FILTERS |= {method.name.lower(): method for method in Filter}
_OPERATION_FIELDS = "name aug_fn level_fn prob magnitude hparams kwargs magnitude_std magnitude_max"
_SETTINGS = {"translate_const", "translate_pct", "img_mean", "interpolation", "magnitude_std", "magnitude_max"}


def build(transform: Any, given: Given) -> Op:
    """The op of one of timm's transforms. Raises `Unsupported`."""
    kind = type(transform)
    name = timm_checks.name_of(kind)
    require(name in _TABLE and getattr(sys.modules[kind.__module__], kind.__name__, None) is kind, UNKNOWN)
    row, fields = _TABLE[name]
    required = {field for field in fields.split() if not field.endswith("?")}
    require(required <= set(vars(transform)) <= set(fields.replace("?", "").split()), _CHANGED)
    require(timm_checks.draws_as_known(kind), _CHANGED)
    return row(transform, given)


def _filters(choice: Any) -> tuple[Filter, ...]:
    """One, or two of which timm takes either."""
    names = [getattr(each, "value", each) for each in (choice if isinstance(choice, (list, tuple)) else [choice])]
    require(len(names) in (1, 2) and set(names) <= set(_FILTERS), "uses another filter than bilinear or bicubic")
    return tuple(_FILTERS[name] for name in names)


@dataclass(frozen=True)
class _CropWithEitherFilter(RandomResizedCrop):
    other: Filter

    def place(self, window: Any, draws: Draws) -> None:
        super().place(window, draws)
        window.fields[draws.chance(3, 0.5), :, FILTER] = self.other


def _crop(transform: Any, given: Given) -> Op:
    methods, scale, ratio = _filters(transform.interpolation), as_range(transform.scale), as_range(transform.ratio)
    require(given.sample_type is SampleType.PIL and ratio[0] > 0 and (len(methods) == 1 or all(methods)))
    return Frame((_CropWithEitherFilter(scale, ratio, methods[-1], size=as_size(transform.size), method=methods[0]),))


def _operation(source: Any) -> Operation:
    module = sys.modules["timm.data.auto_augment"]
    require(type(source) is module.AugmentOp and source.name in AMOUNTS, "holds an operation that we do not know")
    functions = module.NAME_TO_OP[source.name], module.LEVEL_TO_ARG[source.name]
    require((source.aug_fn, source.level_fn) == functions, "holds an operation whose function was replaced")
    require(set(vars(source)) == set(_OPERATION_FIELDS.split()) and set(source.hparams) <= _SETTINGS, _CHANGED)
    require(set(source.kwargs) == {"fillcolor", "resample"}, _CHANGED)
    require(timm_checks.draws_as_known(type(source)) and timm_checks.paints_as_known(source.name), _CHANGED)
    absolute = source.name in ("TranslateX", "TranslateY")
    reach = source.hparams.get("translate_const") if absolute else source.hparams.get("translate_pct", 0.45)
    numbers = source.prob, source.magnitude, source.magnitude_std, source.magnitude_max or 10, reach
    return Operation(source.name, *as_numbers(numbers))


def _policy(sources: list[Any], pick: AnyOf | SubPolicies, given: Given) -> Policy:
    require(given.sample_type is SampleType.PIL and sources)
    operations, warp = tuple(map(_operation, sources)), sources[0].kwargs
    require(all(source.kwargs == warp for source in sources), "has operations that differ in fill or filter")
    require(given.channels == 3 or not isinstance(warp["fillcolor"], (tuple, list)) or len(warp["fillcolor"]) == 1)
    require(given.channels == 1 or np.shape(warp["fillcolor"]) == (3,))  # Pillow reads one number as red.
    warps = tuple(
        Warp(method, as_colour(warp["fillcolor"], given), SampleType.PIL) for method in _filters(warp["resample"])
    )
    return Policy(Steps(operations, pick, len(warps)), warps, any("Blur" in each.name for each in operations))


def _rand_augment(transform: Any, given: Given) -> Op:
    count, steps, weights = len(transform.ops), transform.num_layers, transform.choice_weights
    require(isinstance(steps, int) and steps >= 0)
    if weights is not None:
        weights = as_numbers(list(weights))
        require(len(weights) == count and min(weights) >= 0 and np.count_nonzero(weights) >= steps)
        require(math.isclose(sum(weights), 1, abs_tol=1e-8))
    return _policy(list(transform.ops), AnyOf(count, steps, weights), given)


def _auto_augment(transform: Any, given: Given) -> Op:
    sources = [source for row in transform.policy for source in row]
    return _policy(sources, SubPolicies(tuple(map(len, transform.policy))), given)


def _aug_mix(transform: Any, given: Given) -> Op:
    depth, width = transform.depth, transform.width
    require(not transform.blended, "blends one chain at a time. Pass blended=False")
    require(isinstance(depth, int) and isinstance(width, int) and width > 0 and as_number(transform.alpha) > 0)
    pick = AnyOf(len(transform.ops), depth if depth > 0 else 3, stops_early=depth <= 0)
    return AugMix(_policy(list(transform.ops), pick, given), width, transform.alpha, on_pil=True)


def _erasing(transform: Any, given: Given) -> Op:
    noisy, fewest, most = transform.per_pixel or transform.rand_color, transform.min_count, transform.max_count
    require(
        given.sample_type is (SampleType.FLOAT if noisy else given.sample_type)
        and given.sample_type is not SampleType.PIL
    )
    require(isinstance(fewest, int) and isinstance(most, int) and 0 < fewest <= most)
    require(str(getattr(transform, "device", "cpu")) == "cpu", "makes its noise on another device. Pass device='cpu'")
    area, logs = as_range((transform.min_area, transform.max_area)), as_range(transform.log_aspect_ratio)

    def boxes(count: int) -> Op:
        scale, ratio = (area[0] / count, area[1] / count), (math.exp(logs[0]), math.exp(logs[1]))
        return Chain((Erase(scale, ratio, None if noisy else (0.0,), bool(transform.per_pixel)),) * count)

    counts, chance = range(fewest, most + 1), min(as_number(transform.probability), 1)
    return Choice(tuple(map(boxes, counts)), tuple(chance * (1 + at) / len(counts) for at in range(len(counts))))


def _to_tensor(conversion: Rescale) -> Callable[[Any, Given], Op]:
    return lambda transform, given: conversion if given.sample_type is SampleType.PIL else Rescale(given.dtype)


def _open_clip_to_tensor(transform: Any, given: Given) -> Op:
    require(given.sample_type is SampleType.PIL)
    return Rescale(torch.float32, (1 / 255,))


def _conversion(transform: Any, given: Given) -> Op:
    require(given.sample_type is SampleType.PIL and transform.mode == {1: "L", 3: "RGB"}[given.channels])
    return Chain(())


# For each class, its row and the attributes that the row knows. Only some releases have those with a question mark.
_TABLE: dict[str, tuple[Callable[[Any, Given], Op], str]] = {
    "timm.RandomResizedCropAndInterpolation": (_crop, "size interpolation scale ratio"),
    "timm.RandAugment": (_rand_augment, "ops num_layers choice_weights"),
    "timm.AutoAugment": (_auto_augment, "policy"),
    "timm.AugMixAugment": (_aug_mix, "ops alpha width depth blended"),
    "timm.RandomErasing": (
        _erasing,
        "probability min_area max_area log_aspect_ratio min_count max_count num_splits mode rand_color per_pixel"
        " device?",
    ),
    "timm.MaybeToTensor": (_to_tensor(Rescale(torch.float32, (1 / 255,))), ""),
    "timm.MaybePILToTensor": (_to_tensor(Rescale(torch.uint8)), ""),
    "open_clip.MaybeToTensor": (_open_clip_to_tensor, ""),
    "open_clip.MaybeConvertMode": (_conversion, "mode"),
}
