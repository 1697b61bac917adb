"""A task's JPEGs, decoded and written into the batch in one call."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_torch.formats.jpeg import crop
from dali_torch.formats.jpeg.several import jpeg_at
from dali_torch.images.render import render, unpack
from dali_torch.native.jit import F32, I64, U8, U64, Mask, borrowed, kernel


@kernel
def render_jpegs(
    spans: I64, headers: I64, tables: U64, boxes: I64, windows: I64, fill: int, rescale: F32, channels_last: bool,
    scratch: U8, out: NDArray[Any],
) -> Mask:  # fmt: skip
    """Gives the rows that it has left, because `crop.decode` refuses them or needs more than `scratch`."""
    left, layout, scratch = np.empty(len(boxes), np.bool_), np.empty(5, np.int64), borrowed(scratch)
    for row in range(len(boxes)):
        (data, header, table), box = jpeg_at(spans, headers, tables, row), boxes[row]
        left[row] = not 0 <= crop.decode(data, header, table, box, scratch) <= len(scratch)
        if not left[row]:
            layout[0], layout[1], layout[2], layout[3], layout[4] = box[0], box[1], box[2] - box[0], box[3] - box[1], 4
            unpack(render(scratch, layout, windows[row], fill), rescale, channels_last, out[row])
    return left
