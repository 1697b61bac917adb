"""`dali-torch verify`."""

from __future__ import annotations

import numpy as np

from dali_torch.cli.console import BAD_DATA, Result, counted, listed
from dali_torch.cli.examine import examine
from dali_torch.cli.sources import Pictures, Tables, files_of, find_source
from dali_torch.images.decode import Encoded
from dali_torch.native.jit import U8
from dali_torch.sources.tfrecord.pairing import index_finder
from dali_torch.storage.paths import Finder


def run(
    paths: list[str], index_path: str | None, keys: list[str] | None, split: str | None, name: str | None
) -> Result:
    finder = Finder()
    source = find_source(finder, paths, split, name)
    files = len(files_of(source))
    if isinstance(source, Pictures | Tables):
        found = examine("Verifying", source, _decode, keys)
    else:
        found = examine("Verifying", source, _decode, keys, index_finder(finder, files_of(source), index_path))
    read = f"{counted(files, 'file')}, {counted(found.records, 'record')}, {counted(found.pictures, 'sound picture')}"
    return Result(
        {"files": files, "records": found.records, "pictures": found.pictures, "problems": listed(found.problems)},
        [*map(str, found.problems), f"{read}: {counted(len(found.problems), 'problem')}."],
        BAD_DATA if found.problems else 0,
    )


def _decode(picture: U8) -> bool:
    """By the loader's own decoder, so that the two agree on what is bad."""
    encoded = Encoded([picture], "RGB")
    encoded.region(0, np.array([0, 0, *encoded.sizes[0]]))
    return True
