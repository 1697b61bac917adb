"""How timm's policies choose their operations and amounts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dali_torch.images.ops.policies import IDENTITY, OPERATIONS, Step
from dali_torch.native.jit import F64, I64
from dali_torch.order.draws import Draws


class Level(NamedTuple):
    """What decides an operation's amount, for each sample."""

    share: F64  # The magnitude, over 10.
    luck: F64  # Uniform in [0, 1).
    reach: F64  # A translation at a share of 1.
    height: int
    width: int

    @property
    def signed(self) -> F64:
        return np.where(self.luck > 0.5, -self.share, self.share)

    def whole(self, scale: int) -> F64:
        return np.floor(self.share * scale)


_ENHANCERS = ("Color", "Contrast", "Brightness", "Sharpness")
# For each of timm's names, our operation and its amount.
AMOUNTS: dict[str, tuple[str, Callable[[Level], Any]]] = {
    **{name: (name, lambda level: 0) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: (name, lambda level: level.share * 1.8 + 0.1) for name in _ENHANCERS},
    **{f"{name}Increasing": (name, lambda level: np.maximum(1 + level.signed * 0.9, 0.1)) for name in _ENHANCERS},
    **{name: (name, lambda level: level.signed * 0.3) for name in ("ShearX", "ShearY")},
    **{name: (name, lambda level: -level.signed * level.reach) for name in ("TranslateX", "TranslateY")},
    "TranslateXRel": ("TranslateX", lambda level: -level.signed * level.reach * level.width),
    "TranslateYRel": ("TranslateY", lambda level: -level.signed * level.reach * level.height),
    "Rotate": ("Rotate", lambda level: level.signed * 30),
    "Posterize": ("Posterize", lambda level: np.minimum(level.whole(4), 8)),
    "PosterizeIncreasing": ("Posterize", lambda level: np.maximum(4 - level.whole(4), 0)),
    "PosterizeOriginal": ("Posterize", lambda level: np.minimum(4 + level.whole(4), 8)),
    "Solarize": ("Solarize", lambda level: level.whole(256)),
    "SolarizeIncreasing": ("Solarize", lambda level: 256 - level.whole(256)),
    "SolarizeAdd": ("SolarizeAdd", lambda level: np.minimum(level.whole(110), 128)),
    "Desaturate": ("Color", lambda level: np.maximum(0.5 - level.share / 2, 0)),
    "GaussianBlur": ("BoxBlur", lambda level: np.minimum(0.1 + 1.9 * level.share, 2)),
    "GaussianBlurRand": ("BoxBlur", lambda level: 0.1 + (2 * np.minimum(level.share, 1) - 0.1) * level.luck),
}


class Operation(NamedTuple):
    name: str
    probability: float
    magnitude: float
    deviation: float  # Infinity makes the magnitude uniform, from 0.
    ceiling: float
    reach: float


@dataclass(frozen=True)
class AnyOf:
    """At each step any of `count` operations. With `weights`, none is taken twice."""

    count: int
    steps: int
    weights: tuple[float, ...] | None = None
    stops_early: bool = False  # After any step, with equal chances.

    def __call__(self, draws: Draws) -> I64:
        """`[samples, steps]` operations, and -1 for none."""
        if self.weights:  # The first to arrive, of exponential waits at these rates.
            rates = np.maximum(self.weights, 1e-300)
            return (-np.log1p(-draws.table(0, self.count)) / rates).argsort(axis=1)[:, : self.steps]
        last = draws.below(1, self.steps)[:, None] if self.stops_early else self.steps
        return np.where(np.arange(self.steps) <= last, (draws.table(0, self.steps) * self.count).astype(np.int64), -1)


@dataclass(frozen=True)
class SubPolicies:
    """One of the runs of consecutive operations that have these lengths."""

    lengths: tuple[int, ...]

    def __call__(self, draws: Draws) -> I64:
        chosen, steps = draws.below(0, len(self.lengths))[:, None], np.arange(max(self.lengths))
        starts = np.cumsum((0, *self.lengths))
        return np.where(steps < np.take(self.lengths, chosen), starts[chosen] + steps, -1)


@dataclass(frozen=True)
class Steps:
    """A `Policy`'s steps. A move takes any of its `warps` warps."""

    operations: tuple[Operation, ...]
    pick: Callable[[Draws], I64]
    warps: int

    @cached_property
    def _tables(self) -> tuple[I64, F64]:
        kinds = [list(AMOUNTS).index(each.name) for each in self.operations]
        return np.array(kinds), np.array([each[1:] for each in self.operations])

    def __call__(self, draws: Draws, height: int, width: int) -> Iterator[Step]:
        rows = list(AMOUNTS.values())
        for step, picks in enumerate(self.pick(draws.child(0)).T):
            probability, magnitude, deviation, ceiling, reach = self._tables[1][picks].T
            happens, radius, angle, luck, warp = draws.table(1 + step, 5).T
            normal, uniform = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle), deviation == np.inf
            magnitude = np.where(uniform, magnitude * radius, magnitude + np.clip(deviation, 0, 1e300) * normal)
            share = np.maximum(np.minimum(magnitude, ceiling), 0) / 10
            kinds = np.where((picks >= 0) & (happens < probability), self._tables[0][picks], -1)
            operations, amounts = np.full(len(draws), IDENTITY), np.zeros(len(draws))
            for kind in set(kinds.tolist()) - {-1}:
                (name, amount), own = rows[kind], kinds == kind
                operations[own] = OPERATIONS.index(name)
                amounts[own] = amount(Level(share[own], luck[own], reach[own], height, width))
            yield Step.of(operations, amounts, height, width, (warp * self.warps).astype(np.int64))
