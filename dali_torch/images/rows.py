"""What the tables of other libraries' transforms share. A row reads a transform's arguments and builds its op."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from dali_torch.images.ops.sample_type import SampleType

UNKNOWN = "is code that we do not know"


class Unsupported(Exception):
    """The transform must run per sample: we cannot match it, or its library has an error of its own to raise.

    The message follows the transform's name in `repr(loader)`.
    """

    def __str__(self) -> str:
        return super().__str__() or "has an argument or an input that only its library handles (see docs/transforms.md)"


@dataclass(frozen=True)
class Given:
    """What a transform receives."""

    sample_type: SampleType
    channels: int
    dtype: torch.dtype


def require(condition: object, otherwise: str = "") -> None:
    if not condition:
        raise Unsupported(otherwise)


def as_numbers(values: Any) -> tuple[float, ...]:
    """A plain number, or a list or tuple of them, as a tuple."""
    values = values if isinstance(values, list | tuple) else (values,)
    require(all(isinstance(value, Real) for value in values))
    return tuple(map(float, values))


def as_number(value: Any) -> float:
    return as_numbers([value])[0]


def as_pair(values: Any) -> tuple[float, float]:
    numbers = as_numbers(values)
    require(len(numbers) == 2)
    return numbers[0], numbers[1]


def as_range(values: Any) -> tuple[float, float]:
    low, high = as_pair(values)
    require(low <= high)
    return low, high


def as_colour(value: Any, given: Given) -> tuple[float, ...]:
    colour = as_numbers(value)
    require(len(colour) in (1, given.channels))
    require(given.sample_type is SampleType.FLOAT or all(0 <= level <= 255 for level in colour))
    return colour


def as_size(size: Any) -> tuple[int, int]:
    sides = [size] if isinstance(size, int) else list(size)
    return int(sides[0]), int(sides[-1])
