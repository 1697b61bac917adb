"""Finding the random generators that users' code keeps for itself, as albumentations' `Compose` does."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

_LONGEST_CONTAINER = 256  # A longer one holds data.
_STREAM = 0x5851F42D4C957F2D14057B7EF767814F  # PCG's default increment.
_MOST_OBJECTS = 20_000
_INERT = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, random.SystemRandom)


class Generator(NamedTuple):
    """Any library's generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    @staticmethod
    def of(value: Any) -> Generator | None:
        if isinstance(value, torch.Generator):
            return Generator(value.get_state, value.set_state, value.manual_seed)
        if isinstance(value, random.Random):
            return Generator(value.getstate, value.setstate, value.seed)
        if isinstance(value, np.random.RandomState):
            return Generator(value.get_state, value.set_state, lambda key: value.seed(key >> 32))
        if isinstance(value, np.random.Generator):
            bits: Any = value.bit_generator
            set_state = partial(setattr, bits, "state")
            return Generator(lambda: bits.state, set_state, lambda key: set_state(_state_for(type(bits), key)))
        return None


def _state_for(kind: Any, key: int) -> dict[str, Any]:
    """A key is a hash already, so NumPy's usual generator can do without its own slow seeding."""
    if kind is not np.random.PCG64:
        return kind(key).state
    return {
        "bit_generator": "PCG64",
        "state": {"state": key << 64 | key, "inc": _STREAM},
        "has_uint32": 0,
        "uinteger": 0,
    }


def find_generators(code: Iterable[Any]) -> list[Generator]:
    """Those in attributes, short containers and closures, and in the classes and globals of the user's own modules."""
    found: list[Generator] = []
    waiting, seen = deque(code), dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if not isinstance(value, _INERT) and id(value) not in seen:
            seen[id(value)] = value
            if generator := Generator.of(value):
                found.append(generator)
            else:
                waiting.extend(_referents(value))
    return found


def _is_users(module_name: str | None) -> bool:
    name = module_name or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package != "dali_torch" and "-packages" not in file


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _referents(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) <= _LONGEST_CONTAINER:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        names = list(_names(value.__code__)) if _is_users(value.__module__) else []
        for named in map(value.__globals__.get, names):
            own_module = isinstance(named, ModuleType) and _is_users(named.__name__)
            yield from map(vars(named).get, names) if own_module else [named]
    elif isinstance(value, (MethodType, BuiltinMethodType, staticmethod, classmethod)):
        yield from (getattr(value, "__self__", None), getattr(value, "__func__", None))
    elif isinstance(value, type):
        if _is_users(value.__module__):
            yield from (*vars(value).values(), *value.__bases__)
    elif not isinstance(value, ModuleType):
        yield from (type(value), *getattr(value, "__dict__", {}).values())
