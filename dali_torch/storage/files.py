"""One version of a local or remote file, read by byte range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dali_torch.errors import DataError
from dali_torch.storage.store import Stamp
from dali_torch.storage.stores import is_remote, store_of
from dali_torch.storage.web.store import split_query

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class File:
    """A file as it was when found. It holds no descriptor, and reads fail once the file has changed."""

    uri: str  # as `to_uri` gives it, with nothing escaped
    size: int
    version: str  # its store's word for this content, such as a time or an ETag; if empty, any is accepted

    @property
    def remote(self) -> bool:
        return is_remote(self.uri)

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.version)

    @property
    def name(self) -> str:
        return split_query(self.uri)[0].rpartition("/")[2]

    def sibling(self, name: str) -> str:
        """The URI of another file in its folder. A link's query is kept, since it may grant access to them all."""
        path, query = split_query(self.uri)
        return f"{path.rpartition('/')[0]}/{name}{query}"

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Exactly `size` bytes from `offset`; by default, all the rest."""
        size = self.size - offset if size is None else size
        self._check_range(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, view: memoryview) -> None:
        """Fill a contiguous `view` with the bytes from `offset`."""
        self._check_range(offset, view.nbytes)
        if view.nbytes:
            store_of(self.uri).read_into(self.uri, self.stamp, offset, view.cast("B"))

    def chunks(self) -> Iterator[bytes]:
        """The whole file, in order, in pieces of at most `CHUNK_BYTES`."""
        for offset in range(0, self.size, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, self.size - offset))

    def _check_range(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise DataError(
                f"{size} bytes at offset {offset} lie outside its {self.size} bytes. "
                "It may be truncated, or its index may be another file's.",
                self.uri,
            )


def file_at(uri: str) -> File | None:
    """The file that is at `uri` now, if there is one."""
    stamp = store_of(uri).stat(uri)
    return stamp and File(uri, *stamp)
