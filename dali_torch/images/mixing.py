"""Where a `Mix` of different transforms can decode, and run its batched steps."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from dali_torch.batch.deferred import Target
from dali_torch.images.pipeline import Pipeline
from dali_torch.images.plan import Form, Plan


def _alike(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


def _shapes(own: Plan) -> object:
    """Before and after the batched steps."""
    return [(form.channels, form.size, form.dtype) for form in (own.form, reduce(Form.after, own.ops, own.form))]


def for_mix(datasets: list[list[Any]], target: Target) -> tuple[Target, bool, str]:
    """For each dataset's pipelines: their target, whether rows need ops of their own, and why the host decodes."""
    plans = [[own for pipeline in pipelines for own in pipeline.plans.values()] for pipelines in datasets]
    plain = all(isinstance(pipeline, Pipeline) for pipelines in datasets for pipeline in pipelines)
    own_ops = not _alike([[own.ops for own in each] for each in plans])
    if own_ops:  # The pictures must stack before the batched steps, and again after them.
        stacks = plain and _alike([list(map(_shapes, each)) for each in plans])
        if not (stacks and all(own.form.size and not own.unknown for each in plans for own in each)):
            why = "the transforms of the Mix differ too much. Give each dataset the same last steps, and one size"
            return replace(target, device=torch.device("cpu"), decode="host"), False, why
    decodes = plain and all(pipeline.decodes for pipelines in datasets for pipeline in pipelines)
    if decodes and _alike([[own.frame.packed_fill for own in each] for each in plans]):
        return target, own_ops, ""
    why = "the datasets of the Mix pad with different colours" if decodes else "a dataset of the Mix needs that"
    return replace(target, decode="host"), own_ops, why
