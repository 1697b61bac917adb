"""Handing kernels a part of a batch, which may have gaps between its rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def flat_view(array: NDArray[Any]) -> NDArray[Any]:
    """The memory from an array's first value to its last, gaps included. Its strides must be positive."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return array.reshape(-1, order="A")
    span = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    return np.lib.stride_tricks.as_strided(array, (span // array.itemsize + 1,), (array.itemsize,))
