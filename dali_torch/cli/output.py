"""Files that appear whole or not at all, in any store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dali_torch.errors import DataError, without_queries
from dali_torch.storage.stores import store_of


@contextmanager
def staged(uri: str) -> Iterator[Path]:
    """A local file to fill, which becomes `uri` if the block ends well."""
    try:
        with store_of(uri).writing(uri) as path:
            yield path
    except DataError:
        raise
    except OSError as error:
        raise OSError(
            f"{without_queries(uri)} cannot be written ({error.strerror or error}). Choose another place with --out."
        ) from None


def write(uri: str, content: bytes) -> None:
    with staged(uri) as path:
        path.write_bytes(content)


def inside(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}"
