"""Files that appear whole or not at all, on local disk or on S3."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dali_torch.cache.root import write_atomically
from dali_torch.errors import DataError
from dali_torch.storage.errors import Denied
from dali_torch.storage.s3 import store as s3


@contextmanager
def staged(uri: str) -> Iterator[Path]:
    """A local file to fill, which becomes `uri` if the block ends well."""
    try:
        if uri.startswith(s3.SCHEME):
            with tempfile.NamedTemporaryFile(prefix="dali_torch-") as temporary:
                yield Path(temporary.name)
                _upload(temporary.name, uri)
        else:
            with write_atomically(Path(uri)) as partial:
                yield Path(partial.name)
    except DataError:
        raise
    except OSError as error:
        raise OSError(f"{uri} cannot be written ({error.strerror or error}). Choose another place for it.") from None


def write(uri: str, content: bytes) -> None:
    with staged(uri) as path:
        path.write_bytes(content)


def remove(uri: str) -> None:
    if uri.startswith(s3.SCHEME):
        s3.delete(uri)
    else:
        Path(uri).unlink(missing_ok=True)


def inside(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}"


def _upload(path: str, uri: str) -> None:
    try:
        s3.upload(path, uri)
    except Denied:
        raise PermissionError("access is denied: the credentials need s3:PutObject") from None
