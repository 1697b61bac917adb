"""libjpeg's accurate inverse DCT of a block, which is 64 int16 coefficients in the file's order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_torch.native.packed import interleave, load_permuted, multiply_pairs, narrow, transpose_bytes
from dali_torch.native.vector import Array, Value, shuffle, traced

# Where each coefficient of the file's order stands in a block of 8 rows and 8 columns.
ZIGZAG = np.array(sorted(range(64), key=lambda at: (at // 8 + at % 8, at if (at // 8 + at % 8) % 2 else -at)))
_PAIRS = np.array([[0, 4], [2, 6], [1, 3], [5, 7]])  # Of frequencies.
# The coefficients as the first pass takes them: four vectors, each with a pair of rows for every column.
_ORDER = ZIGZAG.argsort()[8 * _PAIRS[:, None] + _PAIRS.reshape(8, 1)].ravel()
# No real picture makes the first pass exceed this. Beyond it, libjpeg's C and SIMD code give different pixels.
_SOUND = 1 << 14


def _loeffler(c0: Any, c1: Any, c2: Any, c3: Any, c4: Any, c5: Any, c6: Any, c7: Any) -> Any:
    """One axis, by Loeffler's method, with 13 bits after the point."""
    both, apart, turned = c0 + c4 << 13, c0 - c4 << 13, (c2 + c6) * 4433
    outer, inner = turned + c2 * 6270, turned + c6 * -15137
    even = np.array([both + outer, apart + inner, apart - inner, both - outer])
    shared, ends, middles = (c7 + c3 + (c5 + c1)) * 9633, (c7 + c1) * -7373, (c5 + c3) * -20995
    first, second = (c7 + c3) * -16069 + shared, (c5 + c1) * -3196 + shared
    odd = np.array([c1 * 12299 + ends, c3 * 25172 + middles, c5 * 16819 + middles, c7 * 2446 + ends])
    odd += [second, first, second, first]
    return np.concatenate([even + odd, (even - odd)[::-1]])


# For each of 8 outputs, what each of 8 frequencies is multiplied by.
COSINES = _loeffler(*np.eye(8, dtype=np.int32))


def _one_axis(pairs: Sequence[Value], bias: int, shift: int) -> list[Value]:
    """From the four pairs of frequencies of 8 lines, four vectors with two outputs of each line."""

    def term(pair: int, output: int) -> Value:
        return multiply_pairs(pairs[pair], COSINES[output, _PAIRS[pair]])

    both, apart, outer, inner = term(0, 0) + bias, term(0, 1) + bias, term(1, 0), term(1, 1)
    evens = both + outer, apart + inner, apart - inner, both - outer
    terms = [(even, term(2, output) + term(3, output)) for output, even in enumerate(evens)]
    outputs = [even + odd for even, odd in terms] + [even - odd for even, odd in reversed(terms)]
    return [narrow(outputs[at] >> shift, outputs[at + 1] >> shift) for at in range(0, 8, 2)]


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """A vector for each pair of columns. `rows` have two rows each: columns 0, 4, 2 and 6 of both, then the others."""
    words, by_pair = [row.view(np.int32) for row in rows], []
    for pair in (0, 1):
        lanes = pair + np.array([0, 2, 8, 10, 4, 6, 12, 14])
        by_pair.append((shuffle(words[0], words[1], lanes), shuffle(words[2], words[3], lanes)))
    halves = np.array([0, 1, 2, 3, 8, 9, 10, 11])
    return [shuffle(*by_pair[pair], halves + half).view(np.int16) for half in (0, 4) for pair in (0, 1)]


@traced
def store_steps(stored: Array, steps: Array, component: Value) -> None:
    """Put a component's quantisation steps into the order that `inverse` takes."""
    steps.store(64 * component, stored.load(64 * component, 64).astype(np.int16)[_ORDER])


@traced
def inverse(
    blocks: Array, at: Value, dc: Value, steps: Array, component: Value, out: Array, to: Value, pitch: Value
) -> Value:
    """Write the 8 lines of the block at int16 number `at`, whose first coefficient is `dc` too small, and clear it.

    Gives 0 unless the coefficients are out of range.
    """
    pairs = load_permuted(blocks.view(np.int16), at, _ORDER)
    blocks.view(np.int16).store(at, pairs[0].like(0)[[0] * 64])
    pairs[0] += shuffle(pairs[0].like(dc), 0, [0] + [16] * 15)
    rows = _one_axis([pairs[pair] * steps.load(64 * component + 16 * pair, 16) for pair in range(4)], 1 << 10, 11)
    columns = _one_axis(_transposed(rows), 257 << 17, 18)
    left, right = transpose_bytes(narrow(*columns[:2])), transpose_bytes(narrow(*columns[2:]))
    for first, lines in zip((0, 2), interleave(left, right, np.int32), strict=True):
        for lane, line in enumerate((0, 1, 4, 5)):
            out.store(to + pitch * (first + line), lines.view(np.int64)[[lane]])
    spread = rows[0] + _SOUND | rows[1] + _SOUND | rows[2] + _SOUND | rows[3] + _SOUND
    return (spread.view(np.int8) < 0).bits() & 0xAAAAAAAA
