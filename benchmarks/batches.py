"""What a contender must deliver, and the check that it did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.jobs import Field, Job

# One column a field, and a view of the picture, with the labels last. A ragged column has `values`, and `offsets` or
# `row_splits`. Work that is done and checked in other processes is reported as `(range(samples),)`.
Batch = Sequence[Any]

CONVERTED = "works on converted data"
NO_CRC = "no CRCs"
CHANNELS_LAST = "channels last"


def buffered(size: int) -> str:
    return f"shuffles within {size:,} records"


@dataclass(frozen=True)
class Run:
    """A contender, set up for a job, that has not started to work."""

    loader: Iterable[Batch]
    notes: Sequence[str] = ()  # how its work differs from the job
    fills_cache: bool = False  # so its warm-up must be a whole epoch


def shuffle_buffer(job: Job) -> int:
    """For the peers that cannot shuffle globally: a customary size, and never much of the data set."""
    size = job.batch if job.source == "s3" else 1024 if job.data.pictures else 10_000
    return min(size, job.data.count // 4)


def check(batch: Batch, job: Job) -> None:
    if isinstance(batch[-1], range):
        return
    rows, fields = len(batch[-1]), job.data.fields
    assert 0 < rows <= job.batch, f"a batch of {rows}"
    if job.recipe:
        assert len(batch) == job.views + 1, f"{len(batch)} columns"
        for view in batch[:-1]:
            # timm erases with noise, which goes beyond what normalising gives.
            check_pictures(
                np.asarray(view).clip(-2.9, 3.4) if job.recipe == "timm" else np.asarray(view), rows, job.size
            )
        batch, fields = batch[-1:], fields[-1:]
    for column, field in zip(batch, fields, strict=True):
        check_column(column, rows, field)


def check_pictures(pictures: np.ndarray, rows: int, size: int) -> None:
    assert pictures.shape in ((rows, 3, size, size), (rows, size, size, 3)), f"pictures of shape {pictures.shape}"
    assert pictures.dtype == np.float32, f"pictures of {pictures.dtype}"
    low, high = pictures[:32].min(), pictures[:32].max()
    # One crop alone may be all dark or all bright.
    assert -3 < low <= high < 3.5 and (low < 0 or high > 1 or rows == 1), f"not normalised: {low} to {high}"


def check_column(column: Any, rows: int, field: Field) -> None:
    if field.kind == "byte":
        strings = column.numpy() if hasattr(column, "numpy") else column
        assert [len(string) for string in strings] == [field.size] * rows, f"{field.key} has other strings"
        return
    if field.ragged:
        offsets = np.asarray(column.offsets if hasattr(column, "offsets") else column.row_splits)
        values = np.asarray(column.values)
        assert len(offsets) == rows + 1 and offsets[-1] == values.size, f"{field.key} has other offsets"
    else:
        values = np.asarray(column)
        assert values.shape in ((rows, *field.shape), (rows, field.length or 1)), f"{field.key} is {values.shape}"
    assert values.dtype == {"int": np.int64, "float": np.float32}[field.kind], f"{field.key} is {values.dtype}"
