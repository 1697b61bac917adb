"""Where derived files are kept, and how to write one that no reader sees half-written."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_root() -> Path:
    """`DALI_TORCH_CACHE`, else the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("DALI_TORCH_CACHE") or platformdirs.user_cache_dir("dali_torch")).expanduser()


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` when the block ends well, and never otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
