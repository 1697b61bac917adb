"""One version of a local file or an S3 object, read by byte range."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from dali_torch.errors import DataError
from dali_torch.storage.errors import NotFound, changed
from dali_torch.storage.s3 import store as s3

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class File:
    """A file as it was when found. It holds no descriptor, and reads fail once the file has changed."""

    uri: str  # an absolute path, or s3://bucket/key with nothing escaped
    size: int
    version: str  # st_mtime_ns, or the ETag without its quotes

    @property
    def remote(self) -> bool:
        return self.uri.startswith(s3.SCHEME)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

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
        if not view.nbytes:
            return
        if self.remote:
            s3.read_into(self.uri, self.size, self.version, offset, view.cast("B"))
        else:
            self._read_local(offset, view.cast("B"))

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

    def _read_local(self, offset: int, view: memoryview) -> None:
        try:
            with open(self.uri, "rb", buffering=0) as stream:
                stream.seek(offset)
                while view and (count := stream.readinto(view)):
                    view = view[count:]
                status = os.fstat(stream.fileno())  # after the read, to notice a write during it
        except OSError as error:
            raise local_error(error, self.uri) from error
        if view or local_file(self.uri, status) != self:
            raise changed(self.uri)


def local_file(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, str(status.st_mtime_ns))


def local_error(error: OSError, path: str) -> DataError:
    if isinstance(error, FileNotFoundError):
        return NotFound("it was deleted, or is a link to nothing. Restore it.", path)
    return DataError(f"it cannot be read ({error.strerror}). Check its permissions and its disk.", path)
