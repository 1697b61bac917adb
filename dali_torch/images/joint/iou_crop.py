"""SSD's crop, which must overlap a box."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_torch.images.ops.geometry import Move
from dali_torch.native.jit import F32, F64, I64, U64, Mask, inline, kernel
from dali_torch.order.draws import Draws, mix

_ROUNDS = 10_000  # torchvision would try for ever, if no crop fits and no option leaves the picture whole.


@inline
def _uniform(key: np.uint64, number: int) -> float:
    return np.int64(mix(key, np.uint64(number)) >> np.uint64(11)) * 2.0**-53


@inline
def _holds_centre(box: F32, top: int, left: int, height: int, width: int) -> bool:
    x, y = 0.5 * (box[0] + box[2]), 0.5 * (box[1] + box[3])
    return left < x < left + width and top < y < top + height


@inline
def _overlap(box: F32, top: int, left: int, height: int, width: int) -> float:
    across = max(min(box[2], left + width) - max(box[0], left), 0)
    shared = across * max(min(box[3], top + height) - max(box[1], top), 0)
    return shared / ((box[2] - box[0]) * (box[3] - box[1]) + height * width - shared)


@inline
def _search(key: np.uint64, size: I64, boxes: F32, kept: Mask, limits: F64, options: F64, trials: int) -> Any:
    """The top, left, height and width of the first trial that fits, or zeros for the whole picture."""
    low, high, narrowest, widest = limits[0], limits[1], limits[2], limits[3]
    for round_ in range(_ROUNDS):
        own = mix(key, np.uint64(round_))
        least = options[int(_uniform(own, 0) * len(options))]
        if least >= 1:
            break
        for at in range(1, 4 * trials, 4):
            height = int(size[0] * (low + (high - low) * _uniform(own, at)))
            width = int(size[1] * (low + (high - low) * _uniform(own, at + 1)))
            if not (height and width and narrowest <= width / height <= widest):
                continue
            top, left = int((size[0] - height) * _uniform(own, at + 2)), int((size[1] - width) * _uniform(own, at + 3))
            for row in range(len(boxes)):
                holds = kept[row] and _holds_centre(boxes[row], top, left, height, width)
                if holds and _overlap(boxes[row], top, left, height, width) >= least:
                    return top, left, height, width
    return 0, 0, 0, 0


@kernel
def _crops(
    keys: U64, sizes: I64, boxes: F32, kept: Mask, starts: I64, stops: I64, limits: F64, options: F64, trials: int
) -> tuple[I64, Mask]:
    """Each picture's crop, and the boxes whose centres fall outside theirs."""
    crops, outside = np.zeros((len(keys), 4), np.int64), np.zeros(len(boxes), np.bool_)
    for row in range(len(keys)):
        own = slice(starts[row], stops[row])
        top, left, height, width = _search(keys[row], sizes[row], boxes[own], kept[own], limits, options, trials)
        crops[row] = top, left, height, width
        for at in range(starts[row], stops[row] if height else 0):
            outside[at] = not _holds_centre(boxes[at], top, left, height, width)
    return crops, outside


@dataclass(frozen=True)
class IoUCrop(Move):
    """As in torchvision, a box whose centre is outside the crop becomes zeros, for `SanitizeBoundingBoxes` to drop."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    options: tuple[float, ...]
    trials: int

    def place(self, window: Any, draws: Draws) -> None:
        """`window` is a `Canvas` with boxes."""
        boxes, rows, sizes = window.boxes, window.rows, window.sizes
        held = boxes.xy.reshape(-1, 4), boxes.kept, boxes.bounds[rows], boxes.bounds[rows + 1]
        settings = np.array([*self.scale, *self.ratio]), np.array(self.options), self.trials
        crops, outside = _crops(draws.keys, sizes, *held, *settings)
        whole, before = crops[:, 2] == 0, boxes.xy.copy()
        window.crop(crops[:, :2], np.where(whole[:, None], sizes, crops[:, 2:]))
        untouched = np.isin(boxes.owners, rows[whole])  # Not even clamped.
        boxes.xy[untouched], boxes.xy[outside] = before[untouched], 0
