"""What a place that holds files must offer. `stores.py` chooses one by a URI's scheme."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol


class Stamp(NamedTuple):
    """Tells one version of a file from another."""

    size: int
    version: str


class Page(NamedTuple):
    """Part of a folder's listing, in any order. A file's stamp is None if listing it does not give one."""

    files: dict[str, Stamp | None]
    folders: list[str]
    last: bool


class Store(Protocol):
    """Its methods are called from many threads and from forked processes. Faults are raised as `DataError`."""

    def canonical(self, uri: str) -> str:
        """The one spelling of a path, which the other methods are given."""

    def list(self, folder: str, stem: str) -> Iterator[Page]:
        """What lies directly in `folder`, which ends with a slash: at least the names that begin with `stem`."""

    def stat(self, uri: str) -> Stamp | None:
        """None if there is no such file."""

    def read_into(self, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
        """Fill a non-empty view of bytes from `offset`. Raises `Changed` if the file no longer has this stamp."""

    def writing(self, uri: str) -> AbstractContextManager[Path]:
        """A local file to fill, which becomes `uri` if the block ends well."""

    def delete(self, uri: str) -> None:
        """A missing file is no error."""
