"""Where derived files are kept."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash


def cache_root() -> Path:
    """`DALI_TORCH_CACHE`, else the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("DALI_TORCH_CACHE") or platformdirs.user_cache_dir("dali_torch")).expanduser()


def cache_roots() -> list[Path]:
    """`cache_root`, and then the temporary folder that takes the indexes and inflated files that it cannot."""
    roots = [cache_root().absolute()]
    with suppress(OSError):
        roots.append(private_temporary_folder() / xxhash.xxh3_64_hexdigest(os.fsencode(roots[0])))
    return roots


def private_temporary_folder() -> Path:
    """A folder under `TMPDIR` that all of this user's processes find, and that no other user can write."""
    folder = Path(tempfile.gettempdir(), f"dali_torch-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is open to other users")
    return folder
