"""Running users' code, which draws from the global generators, as a pure function of a key."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def borrowed_generators(device: torch.device | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds torch's, NumPy's and Python's generators, and restores them all afterwards."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states, numpy_state, python_state = (
        [each.get_state() for each in generators],
        np.random.get_state(),
        random.getstate(),
    )

    def seed(key: int) -> None:
        for generator in generators:
            generator.manual_seed(key)
        np.random.seed(key >> 32)  # torch takes the low half, and would give the same stream from the same seed.
        random.seed(key)

    try:
        yield seed
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
