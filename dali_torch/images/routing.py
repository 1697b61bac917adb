"""Which pipeline makes which kind of deferred column."""

from __future__ import annotations

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Pictures, Target, is_plain
from dali_torch.batch.frames import Frames
from dali_torch.batch.per_sample import call
from dali_torch.images.decode import opened
from dali_torch.images.frames import FramesPipeline, frame_items
from dali_torch.images.modes import WholePipeline, steps_of
from dali_torch.images.pipeline import Pipeline

AnyPipeline = Pipeline | WholePipeline | FramesPipeline


def pipeline_for(columns: dict[int, Pictures], target: Target, resident: bool) -> AnyPipeline:
    """For columns of the same files, by their tags."""
    first = next(iter(columns.values()))
    if isinstance(first, Frames):
        return FramesPipeline(columns, target)
    return Pipeline(columns, target, resident) if is_plain(first) else WholePipeline(columns, target)


def items_of(column: Pictures) -> Items:
    """A column that is not plain, as `dataset[i]` gives it."""
    if isinstance(column, Frames):
        return frame_items(column)
    pictures, steps = opened(column.files, column.mode), steps_of(column.transform)
    return Items(call(steps, pictures.image(row), row) for row in range(len(pictures.sizes)))
