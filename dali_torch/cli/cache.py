"""`dali-torch cache`. Its folder may hold other things, so files count only by their exact names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dali_torch.cache.root import cache_roots
from dali_torch.cli.console import Result, counted, in_bytes, table

_HASH = "[0-9a-f]{32}"
_FOLDERS = r"indexes|inflated|leases|steps|seek-v\d+"
_FOLDERS += r"|cifar|cifar/cifar-(10-batches-py|100-python)|dali_torch-blocks(/[0-9a-f]{2})?"
_KINDS = {
    "indexes": rf"indexes/{_HASH}\.(index|lock)|steps/{_HASH}\.(steps|lock)",
    "inflated": rf"inflated/{_HASH}\.(tfrecord|tar|windows|lock)|leases/({_HASH}\.lease|used(\.lock)?)",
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
    roots = [Path(cache_dir).expanduser().absolute()] if cache_dir else cache_roots()
    totals = {kind: {"files": 0, "bytes": 0} for kind in kinds or (["blocks"] if cache_dir else _KINDS)}
    for root, folder, names in _walk(roots):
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
    folders = [str(root) for root in roots if root == roots[0] or os.path.isdir(root)]
    return Result(
        {"folder": str(roots[0]), "cleared": clear, "kinds": totals, "files": files, "bytes": size},
        [*folders, *table([("kind", "files", "size"), *rows]), summary],
    )


def _walk(roots: list[Path]) -> Iterator[tuple[Path, Path, list[str]]]:
    """Our folders under each root, and the plain files in them. A link is the user's, and so is what it points to."""
    for root in roots:
        for folder, subfolders, names in os.walk(root):
            relative = Path(folder).relative_to(root)
            subfolders[:] = [name for name in subfolders if re.fullmatch(_FOLDERS, (relative / name).as_posix())]
            yield root, Path(folder), [name for name in names if not Path(folder, name).is_symlink()]
