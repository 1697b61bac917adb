"""Which store a path belongs to. A new store is a class that follows `Store`, and a line in `_REMOTE`."""

import os
import re

from dali_torch.errors import DataError
from dali_torch.storage.disk import Disk
from dali_torch.storage.errors import NotFound
from dali_torch.storage.s3.store import S3
from dali_torch.storage.store import Store
from dali_torch.storage.web.services import Azure, Google, Hub
from dali_torch.storage.web.store import Web

_DISK = Disk()
_REMOTE: dict[str, Store] = {"s3": S3(), "gs": Google(), "az": Azure(), "hf": Hub(), "https": Web(), "http": Web()}


def to_uri(path: str | os.PathLike[str]) -> str:
    """An absolute local path, or a remote URI as its store spells it."""
    text = os.fsdecode(path)
    if not text:
        raise NotFound("The path is empty. Give a file, a folder or a glob.")
    match = re.match(r"(\w+):(//?)", text)  # pathlib turns two slashes into one
    if match and (scheme := match[1].lower()) in _REMOTE:
        return _REMOTE[scheme].canonical(f"{scheme}://{text[match.end() :]}")
    if match and match[2] == "//" and not os.path.exists(text):
        known = ", ".join(f"{scheme}://" for scheme in _REMOTE)
        raise DataError(
            f"{match[0]} paths are not supported. Give a local path, or one that begins with one of {known}."
        )
    return _DISK.canonical(text)


def store_of(uri: str) -> Store:
    return _REMOTE.get(uri.partition("://")[0], _DISK)


def is_remote(uri: str) -> bool:
    """For a path as `to_uri` gives it."""
    return store_of(uri) is not _DISK
