"""Running users' code, which draws from generators that we do not own, as a pure function of a key."""

from __future__ import annotations

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch
import xxhash

from dali_torch.batch.generators import Generator, find_generators
from dali_torch.native.locks import ProcessLock
from dali_torch.order.draws import hash_of

Seed = Callable[[int], None]

_borrowing = ProcessLock()


def global_generators(device: torch.device | None = None) -> list[Generator]:
    ours = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        ours.append(torch.cuda.default_generators[device.index])
    return [
        *(Generator(each.get_state, each.set_state, each.manual_seed) for each in ours),
        # torch takes a key's low half, and NumPy would give the same stream from the same seed.
        Generator(np.random.get_state, np.random.set_state, lambda key: np.random.seed(key >> 32)),
        Generator(random.getstate, random.setstate, random.seed),
    ]


def _digest(state: Any) -> int:
    return xxhash.xxh3_64_intdigest(state.numpy().data if torch.is_tensor(state) else pickle.dumps(state))


class Seeder:
    """Seeds the global generators, and those that `code` holds, for one sample or batch at a time."""

    def __init__(self, *code: Any, device: torch.device | None = None) -> None:
        self._code, self._device = code, device

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Seeder, device=self._device), self._code

    @cached_property
    def _own(self) -> list[tuple[Generator, int]]:
        """Each with a salt. Generators that the user has seeded alike share one, and so go on drawing alike."""
        generators = find_generators(self._code)
        states = [_digest(generator.get_state()) for generator in generators]
        return list(zip(generators, map(hash_of, map(states.index, states)), strict=True))

    @contextmanager
    def borrowed(self) -> Iterator[Seed]:
        """Gives a function that seeds them all. Afterwards nothing that any thread has drawn is drawn again."""
        own, shared = self._own, global_generators(self._device)
        saved: list[tuple[Generator, Any]] = []
        salted = [*((each, 0) for each in shared), *own]

        def seed(key: int) -> None:
            if saved:
                for generator, salt in salted:
                    generator.seed(key ^ salt)
                return
            for generator, salt in salted:  # In one step, so that no other thread draws from a state once it is saved.
                state, _ = map(methodcaller("__call__"), (generator.get_state, partial(generator.seed, key ^ salt)))
                saved.append((generator, state))

        with _borrowing.own:
            try:
                yield seed
            finally:
                # Beside a training thread even that step is not safe, so the generators move on and not back.
                beside = threading.current_thread() is not threading.main_thread()
                for generator, state in reversed(saved):
                    generator.seed(_digest(state)) if beside and generator in shared else generator.set_state(state)
