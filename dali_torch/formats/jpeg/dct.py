"""libjpeg's accurate inverse DCT, on 16 blocks at a time.

A panel holds them side by side, as int16: row `k` has the coefficient number `k`, in the file's order, of each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.native.jit import I16, I32, U8, inline
from dali_torch.native.vector import LANES, load_ints, load_scaled, splat, store_interleaved, store_ints, to_level

PANEL = 64 * LANES
# Where each coefficient of the file's order stands in its block.
ZIGZAG = np.array(sorted(range(64), key=lambda at: (at // 8 + at % 8, at if (at // 8 + at % 8) % 2 else -at)))
_NUMBER_OF = ZIGZAG.argsort()
# No real picture makes the first pass exceed this. Beyond it, libjpeg's C and SIMD code give different pixels.
_SOUND = 1 << 14


def butterfly(c0: Any, c1: Any, c2: Any, c3: Any, c4: Any, c5: Any, c6: Any, c7: Any, bias: int) -> Any:
    """One axis, by Loeffler's method, with 13 bits after the point."""
    both, apart, turned = (c0 + c4 << 13) + bias, (c0 - c4 << 13) + bias, (c2 + c6) * 4433
    outer, inner = turned + c2 * 6270, turned + c6 * -15137
    even0, even1, even2, even3 = both + outer, apart + inner, apart - inner, both - outer

    shared, ends, middles = (c7 + c3 + (c5 + c1)) * 9633, (c7 + c1) * -7373, (c5 + c3) * -20995
    first, second = (c7 + c3) * -16069 + shared, (c5 + c1) * -3196 + shared
    odd0, odd1 = c1 * 12299 + ends + second, c3 * 25172 + middles + first
    odd2, odd3 = c5 * 16819 + middles + second, c7 * 2446 + ends + first
    return (
        even0 + odd0, even1 + odd1, even2 + odd2, even3 + odd3, even3 - odd3, even2 - odd2, even1 - odd1, even0 - odd0
    )  # fmt: skip


_butterfly = inline(butterfly)


@inline
def _coefficient(panel: I16, steps: I32, place: int) -> Any:
    number = _NUMBER_OF[np.uint64(place)]
    return load_scaled(panel, LANES * number, steps[np.uint64(number)])


@inline
def _packed(a: Any, b: Any, c: Any, d: Any) -> Any:
    return to_level(a >> 18) | to_level(b >> 18) << 8 | to_level(c >> 18) << 16 | to_level(d >> 18) << 24


@inline
def inverse(panel: I16, steps: I32, work: I32, out: U8, pitch: int) -> bool:
    """Write the blocks next to one another in 8 lines of `out`. False if the coefficients are out of range."""
    spread = splat(np.int32(0))
    for x in range(8):
        column = _butterfly(
            _coefficient(panel, steps, x), _coefficient(panel, steps, x + 8), _coefficient(panel, steps, x + 16),
            _coefficient(panel, steps, x + 24), _coefficient(panel, steps, x + 32), _coefficient(panel, steps, x + 40),
            _coefficient(panel, steps, x + 48), _coefficient(panel, steps, x + 56), 1 << 10,
        )  # fmt: skip
        for y, value in enumerate(column):
            store_ints(work, (8 * y + x) * LANES, value >> 11)
            spread = spread | (value >> 11) + _SOUND
    for y in range(8):
        at = 8 * y * LANES
        line = _butterfly(
            load_ints(work, at), load_ints(work, at + LANES), load_ints(work, at + 2 * LANES),
            load_ints(work, at + 3 * LANES), load_ints(work, at + 4 * LANES), load_ints(work, at + 5 * LANES),
            load_ints(work, at + 6 * LANES), load_ints(work, at + 7 * LANES), 257 << 17,
        )  # fmt: skip
        store_interleaved(out, y * pitch, _packed(*line[:4]), _packed(*line[4:]))
    store_ints(work, 0, spread >> 15)
    beyond = 0
    for lane in range(LANES):
        beyond |= work[lane]
    return beyond == 0
