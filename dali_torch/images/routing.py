"""Which pipeline makes which kind of deferred column. The rarer ones are imported only when they are needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Pictures, Target, is_plain
from dali_torch.batch.frames import Frames
from dali_torch.batch.joint import Joint
from dali_torch.batch.per_sample import call
from dali_torch.images.decode import opened
from dali_torch.images.modes import WholePipeline, steps_of
from dali_torch.images.pipeline import Pipeline

if TYPE_CHECKING:
    from dali_torch.images.frames import FramesPipeline
    from dali_torch.images.joint.pipeline import JointPipeline

    AnyPipeline = Pipeline | WholePipeline | FramesPipeline | JointPipeline


def pipeline_for(columns: dict[int, Pictures], target: Target, resident: bool) -> AnyPipeline:
    """For columns of the same files, by their tags."""
    (tag, first), *others = columns.items()
    if isinstance(first, Joint) or (target.unwritten and not others and is_plain(first)):
        from dali_torch.images.joint.pipeline import JointPipeline

        if isinstance(first, Joint):
            return JointPipeline(tag, first, target)
        if lone := JointPipeline.for_pictures(tag, first, target):
            return lone
    if isinstance(first, Frames):
        from dali_torch.images.frames import FramesPipeline

        return FramesPipeline(columns, target)
    return Pipeline(columns, target, resident) if is_plain(first) else WholePipeline(columns, target)


def items_of(column: Pictures) -> Items:
    """A column that is not plain, as `dataset[i]` gives it."""
    if isinstance(column, Joint):
        from dali_torch.images.joint.pipeline import joint_items

        return joint_items(column)
    if isinstance(column, Frames):
        from dali_torch.images.frames import frame_items

        return frame_items(column)
    pictures, steps = opened(column.files, column.mode), steps_of(column.transform)
    return Items(call(steps, pictures.own(row), row) for row in range(len(pictures.sizes)))
