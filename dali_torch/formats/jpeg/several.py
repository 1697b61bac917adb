"""Several JPEGs as three arrays, so that a kernel can take a whole task's pictures in one call.

Python's own work is slow between pictures, each of which pushes it out of the CPU's caches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import extending, types

from dali_torch.formats.jpeg.header import FIELDS
from dali_torch.native.jit import I64, U8, U64, kernel

Seekable = tuple[U8, I64, U64]  # A JPEG's bytes, header and seek table.
_NONE: Seekable = np.zeros(0, np.uint8), np.zeros(FIELDS, np.int64), np.zeros(0, np.uint64)


class Jpegs(NamedTuple):
    """It does not hold the files, which must outlive it."""

    spans: I64  # For each file: its address and length, and the end and length of its seek table in `tables`.
    headers: I64
    tables: U64

    @staticmethod
    def of(pictures: Sequence[Seekable | None]) -> Jpegs:
        """No table fits the rows that are None."""
        files, headers, tables = zip(*(picture or _NONE for picture in pictures), strict=True)
        lengths = np.array(list(map(len, tables)))
        spans = [file.ctypes.data for file in files], list(map(len, files)), lengths.cumsum(), lengths
        return Jpegs(np.stack(spans, 1), np.array(headers), np.concatenate(tables))


def _bytes_at(_: Any, address: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, one = context.make_array(signature.return_type)(context, builder), args[1].type(1)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[one], itemsize=one, meminfo=None)
        return array._getvalue()

    return types.uint8[::1](types.int64, types.int64), emit


_file: Any = extending.intrinsic(_bytes_at)


@kernel
def jpeg_at(spans: I64, headers: I64, tables: U64, row: int) -> Seekable:
    return _file(spans[row, 0], spans[row, 1]), headers[row], tables[spans[row, 2] - spans[row, 3] : spans[row, 2]]
