"""AutoAugment, RandAugment and TrivialAugmentWide, made of the single operations and torchvision's own tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.op import upload
from dali_torch.images.ops import filters, pixels
from dali_torch.images.ops.affine import Warp, inverse_maps
from dali_torch.images.ops.containers import Routes
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.native.jit import F64, I64
from dali_torch.order.draws import Draws

_BY_FACTOR: dict[str, pixels.Adjustment] = {
    "Brightness": pixels.brightness,
    "Color": pixels.saturation,
    "Contrast": pixels.contrast,
    "Sharpness": filters.sharpness,
}
_ADJUSTMENTS: dict[str, pixels.Adjustment] = {
    **_BY_FACTOR,
    "Posterize": pixels.posterize,
    "Solarize": pixels.solarize,
    "AutoContrast": pixels.autocontrast,
    "Equalize": pixels.equalize,
    "Invert": pixels.invert,
}
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")

# An operation's number is its place here.
OPERATIONS = (*_ADJUSTMENTS, *_MOVES, "Identity")
_IDENTITY = OPERATIONS.index("Identity")
# Each adjustment has a route of its own, and the moves share the next.
_WARP = len(_ADJUSTMENTS)

# For each operation: its magnitude in each bin (none if it takes no amount), and whether that gets a random sign.
Space = dict[str, tuple[list[float], bool]]
# For each step, every sample's operation and its bin of magnitude.
Picks = Iterator[tuple[I64, I64]]


@dataclass(frozen=True)
class SubPolicies:
    """AutoAugment's pick: one row, whose (operation, probability, bin) steps each happen or not."""

    rows: tuple[tuple[tuple[int, float, int], ...], ...]

    def __call__(self, draws: Draws) -> Picks:
        chosen = np.array(self.rows)[draws.below(0, len(self.rows))]
        for step, (operations, chances, bins) in enumerate(chosen.transpose(1, 2, 0)):
            happens = draws.uniform(1 + step) < chances
            yield np.where(happens, operations, _IDENTITY).astype(np.int64), bins.astype(np.int64)


@dataclass(frozen=True)
class Uniform:
    """RandAugment's and TrivialAugmentWide's pick: at each step any of `operations`, and any of `bins`."""

    operations: tuple[int, ...]
    bins: tuple[int, ...]
    steps: int

    def __call__(self, draws: Draws) -> Picks:
        for step in range(self.steps):
            operations = np.take(self.operations, draws.below(2 * step, len(self.operations)))
            yield operations, np.take(self.bins, draws.below(2 * step + 1, len(self.bins)))


@dataclass(frozen=True)
class Step:
    """One operation for each sample. `amounts` follow the routes' rows, and `maps` those of the warp's route."""

    routes: Routes
    amounts: F64
    maps: F64

    @staticmethod
    def of(operations: I64, amounts: F64, height: int, width: int) -> Step:
        choices = np.where(operations == _IDENTITY, _WARP + 1, np.minimum(operations, _WARP))
        routes = Routes.of(choices, _WARP + 1)
        moved = choices == _WARP
        shear_x, shear_y, shift_x, shift_y, degrees = (
            np.where(operations[moved] == OPERATIONS.index(name), amounts[moved], 0.0) for name in _MOVES
        )
        turned = degrees != 0  # Shears are about the corner.
        maps = inverse_maps(
            angle=-np.radians(degrees),
            shift=(np.trunc(shift_x), np.trunc(shift_y)),
            scale=1.0,
            shear=(np.arctan(shear_x), np.arctan(shear_y)),
            centre=(turned * width / 2, turned * height / 2),
        )
        return Step(routes, amounts[routes.rows], maps)


@dataclass(frozen=True)
class Policy:
    """Operations that `pick` chooses for each sample. `space` gives their magnitudes for a height and a width."""

    space: Callable[[int, int], Space]
    bins: int
    pick: Callable[[Draws], Picks]
    warp: Warp
    sample_type: SampleType
    threshold_scale: float  # Turns a magnitude of Solarize into a pixel value.

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> list[Step]:
        table = self._amounts(*shape[1:])
        return [
            Step.of(operations, table[operations, bins, draws.child(1).below(step, 2)], *shape[1:])
            for step, (operations, bins) in enumerate(self.pick(draws.child(0)))
        ]

    def apply(self, images: Tensor, params: list[Step]) -> Tensor:
        for step in params:
            images = self._step(images, step)
        return images

    def _amounts(self, height: int, width: int) -> F64:
        """The argument of each operation, by `[operation, bin, sign]`."""
        table = np.zeros((len(OPERATIONS), self.bins, 2))
        for name, (magnitudes, signed) in self.space(height, width).items():
            if not magnitudes:
                continue
            amounts = np.outer(magnitudes, (1, -1 if signed else 1)) + (name in _BY_FACTOR)
            if name == "Solarize":
                amounts = pixels.threshold(amounts * self.threshold_scale, self.sample_type)
            table[OPERATIONS.index(name)] = amounts
        return table

    def _step(self, images: Tensor, step: Step) -> Tensor:
        amounts = upload(step.amounts.reshape(-1, 1, 1, 1), images.device, torch.float32)

        def change(choice: int, group: Tensor) -> Tensor:
            if choice == _WARP:
                return self.warp.apply(group, step.maps)
            return _ADJUSTMENTS[OPERATIONS[choice]](group, amounts[step.routes.spans[choice]], self.sample_type)

        return step.routes.apply(images, change)
