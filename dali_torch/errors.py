"""Errors about data."""

from __future__ import annotations


class DataError(Exception):
    """Data that cannot be read. The message names the file, the record, the cause and what to do.

    >>> str(DataError("its checksum is wrong. Copy the file again.", file="a.tfrecord", record=3))
    'a.tfrecord, record 3: its checksum is wrong. Copy the file again.'
    """

    def __init__(self, cause: str, file: str | None = None, record: int | None = None) -> None:
        super().__init__(cause, file, record)
        self.cause, self.file, self.record = cause, file, record

    def __str__(self) -> str:
        if self.file is None:
            return self.cause
        return f"{self.file}{'' if self.record is None else f', record {self.record}'}: {self.cause}"


class RowError(Exception):
    """Something about one sample of a batch. The dataset adds its file and record."""

    def __init__(self, row: int, *args: object) -> None:
        super().__init__(row, *args)
        self.row = row


class BadRow(RowError):
    """The sample is bad. This becomes a `DataError`, or the sample is replaced."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.cause = cause
