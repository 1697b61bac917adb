"""Running the user's own objects on a sample."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from dali_torch.batch.deferred import Transform
from dali_torch.batch.joint import Kind, Layout, count
from dali_torch.images.joint.plan import JointPlan, nested_steps
from dali_torch.images.joint.samples import keep
from dali_torch.images.joint.torchvision import labels_getter
from dali_torch.images.lazy import LazyImage


def inner_template(template: Any, key: Any) -> Any:
    """What a layout's template has at a key or index of a transformed sample, or None."""
    if isinstance(template, dict):
        return template.get(key)
    return template[key] if isinstance(template, tuple | list) and key in range(len(template)) else None


def _map_places(change: Callable[[int, Any], Any], template: Any, sample: Any) -> Any:
    """Change the leaves that are still where the layout has them."""
    if template is None or isinstance(template, int):
        return sample if template is None else change(template, sample)
    if isinstance(sample, Mapping):
        return {key: _map_places(change, inner_template(template, key), part) for key, part in sample.items()}
    if not isinstance(sample, tuple | list):
        return sample
    parts = [_map_places(change, inner_template(template, at), part) for at, part in enumerate(sample)]
    return getattr(sample, "_make", type(sample))(parts)


def _takes(step: Transform, arguments: int) -> bool:
    try:
        inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True


def _call(step: Transform, sample: Any) -> Any:
    """A tuple is unpacked, as torchvision's datasets do, unless the step takes only one argument."""
    unpacks = type(sample) in (tuple, list) and len(sample) > 1
    return step(*sample) if unpacks and (isinstance(step, v2.Transform) or _takes(step, len(sample))) else step(sample)


def _sanitize(step: Any, layout: Layout, sample: Any) -> Any:
    """torchvision drops what its `labels_getter` finds. We add all else that has a row for each box."""
    found: dict[int, Any] = {}
    _map_places(found.setdefault, layout.template, sample)
    if not isinstance(boxes := found.get(layout.places(Kind.BOXES)[0]), tv_tensors.BoundingBoxes):
        return _call(step, sample)
    kept = v2.functional.sanitize_bounding_boxes(boxes, min_size=step.min_size, min_area=step.min_area)[1].numpy()
    lenient = copy.copy(step)
    lenient._labels_getter = labels_getter(step, layout)

    # torchvision would take the rows of a mask of classes for objects, if they were as many as the boxes.
    hidden = {place for place in layout.places(Kind.MASK) if getattr(found.get(place), "ndim", 0) == 2}
    sample = _map_places(lambda place, leaf: None if place in hidden else leaf, layout.template, sample)

    def drop(place: int, values: Any) -> Any:
        if place in hidden:
            return found[place]
        return keep(values, kept) if layout.parts[place].follows is not None and count(values) == len(kept) else values

    return _map_places(drop, layout.template, _call(lenient, sample))


def _with_plain_pictures(step: Transform, layout: Layout, sample: Any) -> Any:
    """A dict of fills goes by a picture's exact class."""
    _map_places(lambda _, leaf: isinstance(leaf, LazyImage) and leaf.plain(), layout.template, sample)
    return _call(step, sample)


def _require_one_row_a_box(layout: Layout, sample: Any) -> Any:
    """We cannot see which boxes the user's own code has dropped, and so cannot drop the rest with them."""
    found: dict[int, Any] = {}
    _map_places(found.setdefault, layout.template, sample)
    for place, values in found.items():
        part, boxes = layout.parts[place], found.get(layout.parts[place].follows)  # type: ignore[arg-type]
        if count(boxes) is not None and count(values) not in (None, count(boxes)):
            raise ValueError(
                f"The transform has left {count(boxes)} boxes, but {count(values)} entries in {part.name}. Put"
                " SanitizeBoundingBoxes straight in the v2.Compose that is transforms=, where it drops from every list."
                " Or drop those entries too, or leave that list out of the dataset."
            )
    return sample


def calls(plan: JointPlan) -> list[Transform]:
    """The plan's other steps, as functions of a sample."""
    layout, made = plan.layout, []
    for step in plan.rest:
        if type(step) is v2.SanitizeBoundingBoxes and layout.places(Kind.BOXES):
            made.append(partial(_sanitize, step, layout))
        elif any(isinstance(getattr(each, "fill", None), dict) for each in nested_steps(step)):
            made.append(partial(_with_plain_pictures, step, layout))
        else:
            made.append(partial(_call, step))
    checks = made and any(part.follows is not None for part in layout.parts)
    return [*made, partial(_require_one_row_a_box, layout)] if checks else list(made)
