"""Compiling kernels before they are called, from the list of their argument types in `signatures.py`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib import import_module
from itertools import product
from typing import Any

from numba import types

from dali_torch.native.signatures import SIGNATURES

_TYPE = re.compile(r"(const )?([a-z]+\d*)(?:\[(\d)([ACF])\]|\*(\d+))?")


def _parsed(text: str) -> Any:
    match: Any = _TYPE.fullmatch(text)
    const, name, dimensions, layout, count = match.groups()
    item: Any = types.boolean if name == "bool" else getattr(types, name)
    if dimensions:
        return types.Array(item, int(dimensions), layout, readonly=bool(const))
    return types.UniTuple(item, int(count)) if count else item


def lines_by_module(prefixes: tuple[str, ...] = ("",)) -> dict[str, list[str]]:
    """The lines that begin with one of the prefixes, in their order."""
    found: dict[str, list[str]] = {}
    for prefix, line in product(prefixes, SIGNATURES.strip().splitlines()):
        if line.startswith(prefix):
            found.setdefault(line.partition(":")[0], []).append(line)
    return found


def resolve(line: str) -> tuple[Any, tuple[Any, ...]]:
    """The kernel that a line names, and its arguments' types."""
    module, name, arguments = re.split(r"[:(]", line.removesuffix(")"))
    return getattr(import_module(f"dali_torch.{module}"), name), tuple(map(_parsed, arguments.split(", ")))


def compile_lines(lines: Iterable[str]) -> None:
    """Those that are in the cache already are only loaded."""
    for kernel, signature in map(resolve, lines):
        kernel.compile(signature)
