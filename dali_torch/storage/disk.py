"""The store of local files, which may lie on a network mount. A file's version is its time of last modification."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dali_torch.errors import DataError
from dali_torch.storage.errors import NotFound, changed
from dali_torch.storage.store import Page, Stamp


class Disk:
    def canonical(self, uri: str) -> str:
        return os.path.abspath(os.path.expanduser(uri))

    def list(self, folder: str, stem: str) -> Iterator[Page]:
        """Broken links count as files, because skipping one would lose its records in silence."""
        if os.path.isdir(folder):
            try:
                entries = list(os.scandir(folder))
                files = [entry.name for entry in entries if entry.is_file() or not os.path.exists(entry)]
                yield Page(dict.fromkeys(files), [entry.name for entry in entries if entry.is_dir()], last=True)
            except OSError as error:
                raise local_error(error, folder) from error

    def stat(self, uri: str) -> Stamp | None:
        try:
            status = os.stat(uri)
        except PermissionError as error:
            raise local_error(error, uri) from error
        except (OSError, ValueError):
            return None
        return Stamp(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None

    def read_into(self, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
        try:
            with open(uri, "rb", buffering=0) as stream:
                stream.seek(offset)
                while view and (count := stream.readinto(view)):
                    view = view[count:]
                status = os.fstat(stream.fileno())  # after the read, to notice a write during it
        except OSError as error:
            raise local_error(error, uri) from error
        if view or not has_stamp(status, stamp):
            raise changed(uri)

    def writing(self, uri: str) -> AbstractContextManager[Path]:
        return write_atomically(Path(uri))

    def delete(self, uri: str) -> None:
        Path(uri).unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """A file to write, which appears at `path` when the block ends well. So no reader sees it half-written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, content: bytes) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def has_stamp(status: os.stat_result, stamp: Stamp) -> bool:
    """A stamp with no version fits any file of its size."""
    return status.st_size == stamp.size and stamp.version in ("", str(status.st_mtime_ns))


def local_error(error: OSError, path: str) -> DataError:
    if isinstance(error, FileNotFoundError):
        return NotFound("it was deleted, or is a link to nothing. Restore it.", path)
    return DataError(f"it cannot be read ({error.strerror}). Check its permissions and its disk.", path)
