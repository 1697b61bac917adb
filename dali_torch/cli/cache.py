"""`dali-torch cache`. Its folder may hold other things, so files count only by their exact names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dali_torch.cache.root import cache_root
from dali_torch.cli.console import Result, counted, in_bytes, table

_HASH = "[0-9a-f]{32}"
_FOLDERS = r"indexes|inflated|seek-v\d+|cifar|cifar/cifar-(10-batches-py|100-python)|dali_torch-blocks(/[0-9a-f]{2})?"
_KINDS = {
    "indexes": rf"indexes/{_HASH}\.(index|lock)",
    "inflated": rf"inflated/{_HASH}\.tfrecord",
    "seek": r"seek-v\d+/(index|values)",
    "cifar": r"cifar/(\.?cifar-100?-python\.tar\.gz(\.lock)?|cifar-100-python/(train|test|meta)"
    r"|cifar-10-batches-py/(data_batch_[1-5]|test_batch|batches\.meta))",
    "blocks": rf"dali_torch-blocks/(ledger|[0-9a-f]{{2}}/{_HASH}-\d+\.block)",
    "partial": rf".+/\.{_HASH}\.part",
}


def run(kinds: list[str] | None, clear: bool, cache_dir: str | None) -> Result:
    for kind in kinds or ():
        if kind not in _KINDS:
            raise ValueError(f"There is no kind {kind!r}. The kinds are: {', '.join(_KINDS)}. To delete, add --clear.")
    root = (Path(cache_dir).expanduser() if cache_dir else cache_root()).absolute()
    totals = {kind: {"files": 0, "bytes": 0} for kind in kinds or (["blocks"] if cache_dir else _KINDS)}
    for folder, names in _walk(root):
        removed = False
        for name in names:
            path = folder / name
            found = next(
                (kind for kind in totals if re.fullmatch(_KINDS[kind], path.relative_to(root).as_posix())), None
            )
            with suppress(FileNotFoundError):  # A running job renames its files.
                if found:
                    status = path.lstat()
                    totals[found]["files"] += 1
                    totals[found]["bytes"] += min(status.st_size, status.st_blocks * 512)  # Some are sparse.
                    if clear:
                        path.unlink()
                        removed = True
        if removed:
            with suppress(OSError):  # It holds something else.
                folder.rmdir()
    files, size = (sum(total[name] for total in totals.values()) for name in ("files", "bytes"))
    rows = [(kind, f"{total['files']:,}", in_bytes(total["bytes"])) for kind, total in totals.items()]
    summary = f"{'Deleted' if clear else 'In all,'} {counted(files, 'file')}, {in_bytes(size)}."
    return Result(
        {"folder": str(root), "cleared": clear, "kinds": totals, "files": files, "bytes": size},
        [str(root), *table([("kind", "files", "size"), *rows]), summary],
    )


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Our folders and the plain files in them. A link is the user's, and so is what it points to."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [
            name for name in subfolders if re.fullmatch(_FOLDERS, Path(folder, name).relative_to(root).as_posix())
        ]
        yield Path(folder), [name for name in names if not Path(folder, name).is_symlink()]
