"""Errors about data."""

from __future__ import annotations

import re

_QUERY = re.compile(r"(https?://[^\s?]+)\?\S*[^\s.,:]")  # That of a signed link is a secret.


def without_queries(text: str) -> str:
    """A text that may be shown, whatever links it holds."""
    return _QUERY.sub(r"\1", text)


class DataError(Exception):
    """Data that cannot be read. The message names the file, the record, the cause and what to do.

    Args:
        cause: What is wrong, and what to do about it.
        file: The path or URL of the file, if it is known.
        record: The record's number in that file, counted from 0, if the file has records.

    Example:
        >>> str(dt.DataError("its checksum is wrong. Copy the file again.", file="a.tfrecord", record=3))
        'a.tfrecord, record 3: its checksum is wrong. Copy the file again.'
    """

    def __init__(self, cause: str, file: str | None = None, record: int | None = None) -> None:
        super().__init__(cause, file, record)
        self.cause, self.file, self.record = cause, file, record

    def __str__(self) -> str:
        place = "" if self.file is None else f"{self.file}{'' if self.record is None else f', record {self.record}'}: "
        return without_queries(place + self.cause)


class RowError(Exception):
    """An error in the sample at `row` of a batch. The dataset, which knows that sample's file and record, adds them."""

    def __init__(self, row: int, *args: object) -> None:
        super().__init__(row, *args)
        self.row = row


class BadRow(RowError):
    """A sample that cannot be read. It becomes a `DataError`, or with `on_error="replace"` the sample is replaced."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.cause = cause
        self.tag: int | None = None  # That of the column of pictures which has the fault, if one has.


class CannotDecode(RuntimeError):
    """The device cannot decode pictures, or not to the host's pixels."""
