"""AutoAugment, RandAugment, TrivialAugmentWide and AugMix, torchvision's and timm's, made of the single operations."""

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
    "SolarizeAdd": pixels.solarize_add,
    "BoxBlur": filters.box_blur,
}
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")

# An operation's number is its place here.
OPERATIONS = (*_ADJUSTMENTS, *_MOVES, "Identity")
IDENTITY = OPERATIONS.index("Identity")
# Each adjustment has a route of its own, and the moves share one for each of a policy's warps.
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
            yield np.where(happens, operations, IDENTITY).astype(np.int64), bins.astype(np.int64)


@dataclass(frozen=True)
class Uniform:
    """RandAugment's and TrivialAugmentWide's pick: at each step any of `operations`, and any of `bins`."""

    operations: tuple[int, ...]
    bins: tuple[int, ...]
    steps: int
    stops_early: bool = False  # After any step, with equal chances, as AugMix's chains do.

    def __call__(self, draws: Draws) -> Picks:
        last = draws.below(2 * self.steps, self.steps) if self.stops_early else self.steps
        for step in range(self.steps):
            operations = np.take(self.operations, draws.below(2 * step, len(self.operations)))
            operations = np.where(step <= last, operations, IDENTITY)
            yield operations, np.take(self.bins, draws.below(2 * step + 1, len(self.bins)))


@dataclass(frozen=True)
class Step:
    """One operation for each sample. `amounts` and the moves' `maps` follow the routes' rows."""

    routes: Routes
    amounts: F64
    maps: F64

    @staticmethod
    def of(operations: I64, amounts: F64, height: int, width: int, warps: I64 | int = 0) -> Step:
        """`warps` says which of the policy's two warps a move takes."""
        moves = np.where(operations == IDENTITY, 2, warps)
        routes = Routes.of(np.where(operations < _WARP, operations, _WARP + moves), _WARP + 2)
        operations, amounts = operations[routes.rows], amounts[routes.rows]
        shear_x, shear_y, shift_x, shift_y, degrees = (
            np.where(operations == OPERATIONS.index(name), amounts, 0.0) for name in _MOVES
        )
        turned = degrees != 0  # Shears are about the corner.
        maps = inverse_maps(
            angle=-np.radians(degrees),
            shift=(shift_x, shift_y),
            scale=1.0,
            shear=(np.arctan(shear_x), np.arctan(shear_y)),
            centre=(turned * width / 2, turned * height / 2),
        )
        return Step(routes, amounts, maps)


@dataclass(frozen=True)
class Binned:
    """torchvision's steps: `pick` chooses operations and bins, and `space` gives the magnitudes for a size."""

    space: Callable[[int, int], Space]
    bins: int
    pick: Callable[[Draws], Picks]
    sample_type: SampleType
    threshold_scale: float  # Turns a magnitude of Solarize into a pixel value.

    def __call__(self, draws: Draws, height: int, width: int) -> Iterator[Step]:
        table = self.amounts(height, width)
        for step, (operations, bins) in enumerate(self.pick(draws.child(0))):
            yield Step.of(operations, table[operations, bins, draws.child(1).below(step, 2)], height, width)

    def amounts(self, height: int, width: int) -> F64:
        """The argument of each operation, by `[operation, bin, sign]`."""
        table = np.zeros((len(OPERATIONS), self.bins, 2))
        for name, (magnitudes, signed) in self.space(height, width).items():
            if not magnitudes:
                continue
            amounts = np.outer(magnitudes, (1, -1 if signed else 1)) + (name in _BY_FACTOR)
            if name == "Solarize":
                amounts = pixels.threshold(amounts * self.threshold_scale, self.sample_type)
            table[OPERATIONS.index(name)] = np.trunc(amounts) if name.startswith("Translate") else amounts
        return table


@dataclass(frozen=True)
class Policy:
    """The operations that `steps` chooses for each sample, given a height and a width."""

    steps: Callable[[Draws, int, int], Iterator[Step]]
    warps: tuple[Warp, ...]
    blurs: bool = False  # Whether it may choose BoxBlur.

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> list[Step]:
        return list(self.steps(draws, *shape[1:]))

    def apply(self, images: Tensor, params: list[Step]) -> Tensor:
        for step in params:
            images = self._step(images, step)
        return images

    def _step(self, images: Tensor, step: Step) -> Tensor:
        amounts = upload(step.amounts.reshape(-1, 1, 1, 1), images.device, torch.float32)

        def change(choice: int, group: Tensor) -> Tensor:
            span = step.routes.spans[choice]
            if choice >= _WARP:
                return self.warps[choice - _WARP].apply(group, step.maps[span])
            return _ADJUSTMENTS[OPERATIONS[choice]](group, amounts[span], self.warps[0].sample_type)

        return step.routes.apply(images, change)


@dataclass(frozen=True)
class AugMix:
    """A random blend of the picture with `width` results of `chain`. `on_pil`, their sum is truncated first."""

    chain: Policy
    width: int
    alpha: float
    on_pil: bool = False

    def draw(self, draws: Draws, shape: tuple[int, int, int]) -> tuple[F64, list[list[Step]]]:
        """Rows of the results' share and each one's part of it; and the chains' steps."""
        generators = map(np.random.default_rng, draws.child(0).keys.tolist())
        shares = [(own.beta(self.alpha, self.alpha), *own.dirichlet([self.alpha] * self.width)) for own in generators]
        return np.array(shares), [self.chain.draw(draws.child(1 + number), shape) for number in range(self.width)]

    def apply(self, images: Tensor, params: tuple[F64, list[list[Step]]]) -> Tensor:
        share, *parts = upload(params[0].T[..., None, None, None], images.device, torch.float32)
        mixed = torch.zeros(images.shape, dtype=torch.float32, device=images.device)
        for part, steps in zip(parts, params[1], strict=True):
            mixed.add_(self.chain.apply(images.clone(), steps) * part)
        mixed = mixed.floor_() if self.on_pil else mixed
        bias = SampleType.PIL.blend_bias if self.on_pil else 0.0
        return mixed.sub_(images).mul_(share).add_(images).add_(bias).to(images.dtype)
