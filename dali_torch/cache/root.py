"""Where derived files are kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`DALI_TORCH_CACHE`, else the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("DALI_TORCH_CACHE") or platformdirs.user_cache_dir("dali_torch")).expanduser()
