"""Operations on vectors of 32 bytes that are one instruction each in AVX2, and a few on any other CPU.

As in AVX2, those that move numbers about treat each half of 16 bytes as a vector of its own.
"""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from dali_torch.native.jit import I64
from dali_torch.native.numba_internals import cpu_has
from dali_torch.native.vector import Array, Value, concatenate, instruction, shuffle

_HALF = np.arange(16) & 8


def multiply_pairs(pairs: Value, factors: Any) -> Value:
    """For each pair of int16s, the int32 sum of their products with a pair of factors."""
    if cpu_has("avx2"):
        return instruction("llvm.x86.avx2.pmadd.wd", np.int32, 8, pairs, pairs.like(factors))
    products = pairs.astype(np.int32) * pairs.like(factors)
    return products[::2] + products[1::2]


def multiply_fraction(values: Value, factor: int) -> Value:
    """int16s times `factor / 32768`, rounded."""
    if cpu_has("avx2"):
        return instruction("llvm.x86.avx2.pmul.hr.sw", np.int16, 16, values, values.like(factor))
    return (values.astype(np.int32) * factor + (1 << 14) >> 15).astype(np.int16)


def narrow(left: Value, right: Value) -> Value:
    """int32s as int16s, or int16s as uint8s, clipped to their range. The left's come first in each half."""
    dtype, name = (np.int16, "packssdw") if left.dtype == np.int32 else (np.uint8, "packuswb")
    if cpu_has("avx2"):
        return instruction(f"llvm.x86.avx2.{name}", dtype, 2 * len(left), left, right)
    both = concatenate(left, right)[np.arange(2 * len(left)).reshape(2, 2, -1).swapaxes(0, 1)]
    return both.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def interleave(left: Value, right: Value, dtype: Any = None) -> tuple[Value, Value]:
    """The lanes of two vectors, seen as `dtype`, by turns: from the start of each half, and from its middle."""
    left, right = left.view(dtype or left.dtype), right.view(dtype or right.dtype)
    early, late = np.arange(2 * len(left)).reshape(2, 2, 2, -1).transpose(2, 1, 3, 0)
    return shuffle(left, right, early), shuffle(left, right, late)


def load_permuted(array: Array, at: Value, order: I64) -> list[Value]:
    """The int16s at `at + order`, as vectors of 16. Each is put together from runs of 8, loaded into both halves."""
    runs = [array.load(at + start, 8)[np.arange(16) % 8] for start in range(0, len(order), 8)]
    return [
        reduce(
            or_, (shuffle(runs[run], 0, np.where(own // 8 == run, own % 8 + _HALF, 16)) for run in np.unique(own // 8))
        )
        for own in order.reshape(-1, 16)
    ]


def transpose_bytes(value: Value) -> Value:
    """Each half as 4 x 4 bytes, transposed."""
    return value[np.arange(32).reshape(2, 4, 4).swapaxes(1, 2)]
