"""Whether timm's own code still does what we do in its place. Each check runs that code, once for each state of it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
import torch
import xxhash

from dali_torch.batch.per_sample import as_tensor
from dali_torch.batch.seeding import Seeder
from dali_torch.images.ops.affine import Warp
from dali_torch.images.ops.policies import OPERATIONS, Policy, Step
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.ops.timm import AMOUNTS, Level
from dali_torch.images.window import Filter

_POLICIES = "timm.data.auto_augment"
_FILL = (20, 90, 200)


def _picture() -> PIL.Image.Image:
    levels = 30 + np.arange(24 * 20 * 3).reshape(20, 24, 3) ** 2 // 7 % 190
    return PIL.Image.fromarray(levels.astype(np.uint8))


def _state(module: str) -> tuple[int, ...]:
    """It changes when a function, constant or method of the module is replaced."""
    values = [value for name, value in vars(sys.modules[module]).items() if not name.startswith("__")]
    classes = [vars(value) for value in values if isinstance(value, type) and value.__module__ == module]
    members = [member for own in classes for name, member in own.items() if name != "__slotnames__"]
    return tuple(
        map(id, values + members + [each for value in values if type(value) is dict for each in value.values()])
    )


def _holds(check: Callable[[], bool]) -> bool:
    with Seeder().borrowed() as seed, torch.device("cpu"):
        seed(0)
        try:
            return check()
        except Exception:  # Whatever has changed, timm's own code is still right.
            return False


def _operation_calls(kind: Any) -> Iterator[Any]:
    for settings in ({}, {"magnitude_std": 3, "magnitude_max": 12}, {"magnitude_std": float("inf")}):
        operation = kind("Rotate", 0.7, 9, {"img_mean": _FILL, **settings})
        operation.aug_fn = lambda image, degrees, **_: round(degrees, 6)
        yield from map(operation, [None] * 20)


def _noting(count: int) -> list[Callable[[str], str]]:
    return [lambda notes, number=number: f"{notes} {number}" for number in range(count)]  # type: ignore[misc]


def _rand_augment_calls(kind: Any) -> Iterator[Any]:
    for policy in (kind(_noting(9), 3), kind(_noting(4), 2, [0.1, 0.2, 0.3, 0.4])):
        yield from map(policy, [""] * 20)


def _aug_mix_calls(kind: Any) -> Iterator[Any]:
    operations = [lambda image, step=step: image.point(lambda level: level + step) for step in (9, 31, 50)]
    for policy in (kind(operations, 0.7, 4), kind(operations, 2.0, 2, 2)):
        yield from (policy(PIL.Image.new("L", (1, 1), 7)).getpixel((0, 0)) for _ in range(12))


def _erasing_calls(kind: Any) -> Iterator[Any]:
    for mode in ("const", "rand", "pixel"):
        for _ in range(12):
            erased = kind(0.7, 0.1, 0.9, mode=mode, max_count=3, device="cpu")(torch.full((3, 12, 16), 9.0))
            values = erased[erased != 9]
            yield (erased != 9).nonzero().tolist(), min(len(values.unique()), 10), bool((values.abs() < 6).all())


class _Noted(PIL.Image.Image):
    """Notes its crop and resize."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._mode, self._size, self.notes = "RGB", size, list[Any]()

    def crop(self, box: Any = None) -> _Noted:
        self.notes.append(tuple(box))
        return self

    def resize(self, size: Any, resample: Any = None, *_: Any, **__: Any) -> _Noted:
        self.notes.append((*size, int(resample)))
        return self


def _crop_calls(kind: Any) -> Iterator[Any]:
    for size in [(50, 40), (300, 9), (9, 300)] * 10:
        yield kind((8, 6), (0.3, 1), interpolation="random")(_Noted(size)).notes


def _conversions(kind: Any) -> Iterator[Any]:
    for given in (_picture(), torch.arange(3, dtype=torch.uint8).view(3, 1, 1)):
        made = kind()(given)
        yield str(made.dtype), tuple(made.shape), (made * 255.0).round().long().tolist()


# For each class, some calls, and a digest of what they give under one seed. Python's generator and NumPy's legacy one
# never change, so another digest means that timm draws in another way. The tests compare our draws with timm's.
_CALLS: dict[str, tuple[Callable[[Any], Iterator[Any]], str]] = {
    "timm.AugmentOp": (_operation_calls, "feb53f1c"),
    "timm.RandAugment": (_rand_augment_calls, "1731db0f"),
    "timm.AutoAugment": (lambda kind: map(kind([_noting(count) for count in (1, 2, 3)]), [""] * 20), "b5bcac14"),
    "timm.AugMixAugment": (_aug_mix_calls, "01588089 29550100"),  # Where Pillow truncates a blend, and where it rounds.
    "timm.RandomErasing": (_erasing_calls, "160e4af0"),
    "timm.RandomResizedCropAndInterpolation": (_crop_calls, "fc252b8f"),
    "timm.MaybeToTensor": (_conversions, "76aee844"),
    "timm.MaybePILToTensor": (_conversions, "9132832c"),
    "open_clip.MaybeToTensor": (_conversions, "d03e6476"),
    "open_clip.MaybeConvertMode": (
        lambda kind: (kind(mode)(_picture()).tobytes() for mode in ("RGB", "L")),
        "70496149",
    ),
}


def name_of(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _digest(kind: type) -> str:
    random.seed(0)
    np.random.seed(0)
    return xxhash.xxh32_hexdigest(repr(list(_CALLS[name_of(kind)][0](kind))).encode())


def draws_as_known(kind: type) -> bool:
    return _draws_as_known(kind, _state(kind.__module__))


@cache
def _draws_as_known(kind: type, state: object) -> bool:
    return _holds(lambda: _digest(kind) in _CALLS[name_of(kind)][1].split())


def paints_as_known(name: str) -> bool:
    """Whether one operation of the policies gives our pixels, within a level, for several magnitudes and signs."""
    return _paints_as_known(name, _state(_POLICIES))


@cache
def _paints_as_known(name: str, state: object) -> bool:
    picture, (operation, amount) = _picture(), AMOUNTS[name]
    settings = {"img_mean": _FILL, "interpolation": 3, "magnitude_max": 30, "translate_const": 7, "translate_pct": 0.3}
    magnitudes, reach = np.array([1.3, 4.1, 7.7, 9.9, 23.3]), 0.3 if name.endswith("Rel") else 7

    def check() -> bool:
        theirs, lucks = [], []
        for number, magnitude in enumerate(magnitudes.tolist()):
            random.seed(number)
            lucks.append(random.Random(number).random())
            theirs.append(as_tensor(sys.modules[_POLICIES].AugmentOp(name, 1.0, magnitude, settings)(picture)))
        amounts = np.zeros(len(lucks)) + amount(Level(magnitudes / 10, np.array(lucks), np.array(reach), 20, 24))
        step = Step.of(np.full(len(lucks), OPERATIONS.index(operation)), amounts, 20, 24)
        policy = Policy(lambda *_: iter(()), (Warp(Filter.BICUBIC, _FILL, SampleType.PIL),))
        ours = policy.apply(as_tensor(picture).repeat(len(lucks), 1, 1, 1), [step])
        return bool(((ours.int() - torch.stack(theirs)).abs() <= 1).all())

    return _holds(check)
