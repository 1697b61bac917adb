"""albumentations' `Compose`, split so that a leading crop saves decoding and the end is batched. It is not imported.

Its own code draws the crop and does all else. That needs only methods which it documents for subclasses.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from dali_torch.batch.deferred import Transform
from dali_torch.batch.op import Op
from dali_torch.batch.per_sample import apply, takes_keywords
from dali_torch.images.lazy import LazyImage
from dali_torch.images.ops.rescale import UNCHANGED, Rescale
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.rows import Given, as_number, as_numbers, require
from dali_torch.native.jit import U8

_CROPS = ("RandomResizedCrop", "RandomSizedCrop", "RandomCrop", "CenterCrop", "Crop")


def _is(transform: Any, *names: str) -> bool:
    """Whether it is of one of these very classes, unchanged, and always applies."""
    own = type(transform).__module__.startswith("albumentations.") and type(transform).__name__ in names
    replaced = any(callable(getattr(type(transform), name, None)) for name in getattr(transform, "__dict__", ()))
    return own and not replaced and transform.p >= 1 and not getattr(transform, "deterministic", False)


def _array(picture: Any) -> U8:
    return picture.array() if isinstance(picture, LazyImage) else np.array(picture)


def _cropped(crop: Any, picture: PIL.Image.Image) -> U8:
    data = {"image": np.broadcast_to(np.uint8(0), (picture.height, picture.width, 3)[: 2 + (picture.mode != "L")])}
    params = crop.update_transform_params(params=crop.get_params(), data=data)
    params |= crop.get_params_dependent_on_data(params=params, data=data)
    left, top, right, bottom = map(int, params["crop_coords"])
    if not params.get("pad_params") and 0 <= left < right <= picture.width and 0 <= top < bottom <= picture.height:
        picture, params["crop_coords"] = picture.crop((left, top, right, bottom)), (0, 0, right - left, bottom - top)
    return crop.apply_with_params(params, image=_array(picture))["image"]


_agreeing: dict[type, bool] = {}


def _crops_alike(crop: Any) -> bool:
    """Whether `_cropped` gives what this release's own call gives."""
    if type(crop) not in _agreeing:
        sides = [getattr(crop, name, 0) for name in ("height", "width", "x_max", "y_max", "min_max_height")]
        levels, twins = np.arange(64 + 2 * np.hstack(sides).max()).astype(np.uint8), [copy.deepcopy(crop) for _ in "ab"]
        array = (levels[:, None, None] * 7 + levels[:, None] * 3 + levels[:3])[9:]
        try:
            for twin in twins:
                twin.set_random_seed(0)
            agrees = np.array_equal(apply(twins[0], array), _cropped(twins[1], PIL.Image.fromarray(array)))
        except Exception:  # Whatever has changed, its own call is still right.
            agrees = False
        _agreeing[type(crop)] = agrees
    return _agreeing[type(crop)]


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive transforms of a `Compose`. If `to_picture`, bytes come back as a picture, which can be batched."""

    parts: tuple[Any, ...]
    crops_first: bool = False
    to_picture: bool = False

    @property
    def __name__(self) -> str:
        return ", ".join(type(part).__name__ for part in self.parts)

    def __call__(self, sample: Any) -> Any:
        crops = self.crops_first and isinstance(sample, LazyImage)
        array = (
            _cropped(self.parts[0], sample) if crops else sample if isinstance(sample, np.ndarray) else _array(sample)
        )
        for part in self.parts[crops:]:
            array = part(image=array)["image"]
        if self.to_picture and isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.shape[2:] == (3,):
            return LazyImage.of_pixels(
                np.require(array, requirements=["C", "W"]).reshape(-1), len(array), array.shape[1], "RGB"
            )
        return array


class Ending(Run):
    """`ToTensorV2`, and the `Normalize` before it if there is one."""


def split(transform: Any) -> list[Transform]:
    """The steps of anything that `takes_keywords`."""
    if not _is(transform, "Compose") or transform.processors or not all(map(takes_keywords, transform.transforms)):
        return [transform]
    parts, tail = tuple(transform.transforms), 0
    if parts and _is(parts[-1], "ToTensorV2"):
        tail = 1 + (len(parts) > 1 and _is(parts[-2], "Normalize"))
    head, ending = parts[: len(parts) - tail], parts[len(parts) - tail :]
    crops = bool(head) and _is(head[0], *_CROPS) and _crops_alike(head[0])
    return [*([Run(head, crops, bool(tail))] if head or not tail else []), *([Ending(ending)] if tail else [])]


def build(step: Ending, given: Given) -> Op:
    """Raises `Unsupported`."""
    require(given.sample_type is SampleType.PIL and given.channels == 3)
    op = UNCHANGED
    if len(step.parts) == 2:
        normalize = step.parts[0]
        require(
            getattr(normalize, "normalization", "standard") == "standard", "normalises each picture by its own values"
        )
        mean, std, white = (
            np.array(as_numbers(normalize.mean)),
            np.array(as_numbers(normalize.std)),
            as_number(normalize.max_pixel_value),
        )
        require(white and std.all() and {len(mean), len(std)} <= {1, 3})
        op = Rescale(torch.float32, tuple((1 / (std * white)).tolist()), tuple((-mean / std).tolist()))
    levels = np.arange(6 * 3, dtype=np.uint8).reshape(2, 3, 3) * 15
    theirs, ours = step(levels), torch.from_numpy(levels).permute(2, 0, 1)
    ours = ours if op == UNCHANGED else op.apply(ours, op.table(3))
    same = isinstance(theirs, torch.Tensor) and (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
    require(same and torch.allclose(theirs, ours, atol=1e-5), "does not work as in the releases that we know")
    return op
