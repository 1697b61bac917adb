"""The storage errors that callers tell apart."""

from __future__ import annotations

import errno

from dali_torch.errors import DataError


class NotFound(DataError, FileNotFoundError):
    """Nothing is at a path."""

    def __init__(self, cause: str, file: str | None = None, record: int | None = None) -> None:
        super().__init__(cause, file, record)
        self.errno, self.strerror, self.filename = errno.ENOENT, cause, file

    def __reduce__(self) -> tuple[type[NotFound], tuple[str, str | None, int | None]]:
        return type(self), (self.cause, self.file, self.record)


class StoreFault(DataError):
    """A store cannot be reached, or does not answer as it should. The file itself may be sound."""


class Unsupported(StoreFault):
    """A store does not take this form of a request."""


class Denied(DataError):
    """A store refused access. S3 also says so of a missing key, to those who may not list the bucket."""


class Unlisted(NotFound, Denied):
    """No file is at a path, and its store cannot say whether it is a folder."""


class Changed(DataError):
    """A file is no longer the one that was opened."""


def changed(uri: str) -> Changed:
    return Changed("it was replaced, changed or deleted after it was opened. Build the dataset again.", uri)
