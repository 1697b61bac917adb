"""Running batched ops on the CPU, where temporaries should stay in the cache and the result belongs in batch memory."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.deferred import Program
from dali_torch.batch.memory import Allocate, private
from dali_torch.batch.op import Op, run
from dali_torch.images.ops import host
from dali_torch.images.ops.colour import Grayscale
from dali_torch.images.ops.containers import Chain, Choice
from dali_torch.images.ops.erasing import Erase
from dali_torch.images.ops.filters import Blur
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.policies import AugMix
from dali_torch.images.ops.rescale import Rescale
from dali_torch.images.plan import Plan, members
from dali_torch.order.draws import Draws

# The values that an op takes at a time. Kernels make no temporaries, and take more to save on calls.
_FOR_TORCH, _FOR_KERNELS = 1 << 20, 1 << 24


def reshapes(op: Op) -> bool:
    return isinstance(op, (Frame, Rescale, Grayscale))


def _values_at_a_time(op: Op, images: Tensor) -> int:
    if host.takes(images):
        kernels = not any(isinstance(member, (Blur, Frame, Rescale, AugMix)) for member in members(op))
    else:
        kernels = all(isinstance(member, (Chain, Choice, Erase)) for member in members(op))
    return _FOR_KERNELS if kernels else _FOR_TORCH


def run_on_host(
    program: Program, images: Tensor, draws: Draws, allocate: Allocate, temporary: Allocate, channels_last: bool
) -> Tensor:
    """It overwrites `images`, which is the result too, unless an op `reshapes`. Then `allocate` gives the memory."""
    last = max((place for place, op in enumerate(program.ops) if reshapes(op)), default=-1)
    for place, (op, own) in enumerate(program.steps(draws)):
        memory, layout = (allocate, channels_last) if place == last else (temporary, False)
        if isinstance(op, Rescale) and op.dtype is torch.float32 and host.takes(images):
            out = memory(len(images), tuple(images.shape[1:]), op.dtype, layout)
            host.rescale(host.planes(images.contiguous()), op.table(images.shape[1]), out.flatten(2).numpy())
        else:
            step = max(_values_at_a_time(op, images) // images[0].numel(), 1)
            for rows in (slice(start, start + step) for start in range(0, len(images), step)):
                done = run(op, images[rows], own[rows])
                if not rows.start:
                    out = memory(len(images), tuple(done.shape[1:]), done.dtype, layout) if reshapes(op) else images
                if done.data_ptr() != out[rows].data_ptr():
                    out[rows] = done
        images = out
    return images


def warm_kernels(plan: Plan) -> None:
    """Compile those that the ops use, so that forked workers need not each do so. Enough samples draw every branch."""
    ops: Any = tuple(op for op in plan.ops if not isinstance(op, Frame))
    if plan.form.dtype is torch.uint8 and not all(isinstance(op, Rescale) for op in ops[:1]):
        _warm(ops, plan.form.channels)


@lru_cache(maxsize=16)
def _warm(ops: tuple[Any, ...], channels: int) -> None:
    images = private(128, (channels, 17, 17), torch.uint8, False).zero_()
    with suppress(ValueError):  # A blur may be too wide for these pictures.
        run_on_host(Program(ops), images, Draws.at(0, np.arange(len(images))), private, private, False)
