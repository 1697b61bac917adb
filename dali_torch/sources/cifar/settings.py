"""What the environment and the arguments together ask for: where CIFAR is, and what may be done if it is not there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from dali_torch.cache.root import cache_root
from dali_torch.environment import switch

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")


@dataclass(frozen=True)
class CifarSettings:
    place: Path
    """The only path that is searched or written."""
    no_download: str | None
    """Why nothing may be downloaded, or None if it may."""
    keep: bool
    """Whether anything may be written."""
    repair: bool
    """Whether files that are already there may be unpacked or replaced."""
    must_keep: bool = True
    """Whether it is an error if a download cannot be written. It is not where the place is only the cache."""


def settings_for_loading(name: str, root: str | os.PathLike[str] | None, download: bool | None) -> CifarSettings:
    path = os.environ.get(f"{name}_DATASET_PATH")
    store = switch(f"STORE_{name}")
    no_download = _offline(name)
    if not no_download and not store:
        if path:
            no_download = f"{name}_DATASET_PATH is set and STORE_{name} is not 1"
        elif download is not None and not download:
            no_download = "download=False"
    given = path or root
    in_cache = given is None
    keep = store is not False
    asked = bool(store or (download and not path) or (in_cache and not no_download))
    place = cache_root() / "cifar" if given is None else _local(given)
    return CifarSettings(place, no_download, keep, keep and asked, must_keep=bool(store) or not in_cache)


def settings_for_fetching(name: str, folder: str | os.PathLike[str]) -> CifarSettings:
    return CifarSettings(_local(folder), _offline(name), keep=True, repair=True)


def download_url(name: str, official: str) -> str:
    """The mirror, which names the archive or its folder, replaces the official address: that is then never tried."""
    mirror = os.environ.get(f"{name}_MIRROR", "").strip()
    if not mirror:
        return official
    parts = urlsplit(mirror)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError(
            f"{name}_MIRROR must be an http:// or https:// address with no user name. "
            f"For files on this machine, set {name}_DATASET_PATH."
        )
    if parts.path.endswith(ARCHIVE_SUFFIXES):
        return mirror
    return parts._replace(path=f"{parts.path.rstrip('/')}/{official.rpartition('/')[2]}").geturl()


def _offline(name: str) -> str | None:
    return f"{name}_OFFLINE is set" if switch(f"{name}_OFFLINE") else None


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"CIFAR is read from a local path, not from {path}. Copy it to this machine first.")
    return Path(path).expanduser().absolute()
