"""A column with a list of encoded pictures for each sample."""

from __future__ import annotations

from dataclasses import dataclass

from dali_torch.batch.deferred import Pictures


@dataclass(frozen=True, eq=False)
class Frames(Pictures):
    """`files` has a list of frames for each sample. `transform` takes each frame, with one draw for the sample.

    With a `count` the batch is `[B, count, C, H, W]`, and without one a `Ragged`.
    """

    count: int | None = None
