"""Which files hold the records, and which index belongs to each."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from dali_torch.errors import DataError
from dali_torch.formats.lookalikes import is_web_page
from dali_torch.sources.tfrecord import tfds
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder, Paths, to_uri, to_uris
from dali_torch.storage.web.store import is_link

_INDEX_SUFFIXES = (".idx", ".tfindex", ".index")
_BESIDE_SUFFIXES = (".idx", ".tfindex")
_NUMBERED = re.compile(r"(.*\D)(\d+)([-_]of[-_](\d+)[^/]*)")
_SIDE_FILE = re.compile(
    r"(readme|license|licence|notice|\w+sums|_success|_started_\d+|_committed_\d+|thumbs\.db|desktop\.ini)"
    r"|.*(\.(json|ya?ml|pbtxt|txt|csv|md|rst|py|sh|log|lock|crc|md5|sha1|sha256)|_\$folder\$|[:\uf03a]Zone\.Identifier)",
    re.IGNORECASE,
)


def is_data(name: str) -> bool:
    """Whether a name that a folder or a glob matched may be records. What is in doubt is opened, and so reported."""
    return not name.lower().endswith(_INDEX_SUFFIXES) and not _SIDE_FILE.fullmatch(name)


def find_data(finder: Finder, path: Paths, split: str | None = None) -> list[File]:
    """The record files of `path`, in order. A TFDS folder gives those of one split."""
    return [file for uri in to_uris(path) for file in _entry_files(finder, uri, split)]


def find_named(finder: Finder, path: Paths, named: Callable[[str], bool]) -> list[File]:
    """For a format whose files have an ending: where a folder or a glob has some so `named`, the rest describe them."""
    found = finder.find_each(path, is_data, named)
    for uri, files in found:
        check_shards(files, uri)
    return [file for _, files in found for file in files]


def _entry_files(finder: Finder, uri: str, split: str | None) -> list[File]:
    matched: set[str] = set()

    def keep(name: str) -> bool:
        matched.add(name)
        return is_data(name)

    files = _find(finder, uri, keep) if split is None else []
    if split is not None or tfds.INFO in matched:
        chosen = tfds.split_files(finder, uri, split)
        if chosen is not None:
            return chosen
        if split is not None:
            raise NotFound(f"split= needs a TFDS folder, which holds {tfds.INFO}. Check the path.", uri)
    check_shards(files, uri if matched else "")
    return files


def _find(finder: Finder, uri: str, keep: Callable[[str], bool]) -> list[File]:
    """A folder with no records of its own stands for its partitions, such as Spark's and Hive's `day=1/hour=2`."""
    try:
        return finder.find(uri, keep)
    except NotFound as missing:
        try:
            below = finder.find(f"{uri.removesuffix('/')}/*=*/**", is_data)
        except DataError:
            raise missing from None
        depth = len(uri.removesuffix("/").split("/"))
        if files := [file for file in below if all("=" in part for part in file.uri.split("/")[depth:-1])]:
            return files
        raise


def check_shards(files: list[File], pattern: str) -> None:
    """Raises if a numbered shard is missing that the folder or glob would have matched."""
    sets: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for match in filter(None, (_NUMBERED.fullmatch(file.uri) for file in files if pattern)):
        sets[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
    wanted = pattern.rpartition("/")[2]
    for (before, digits, after, count), numbers in sets.items():
        first = int(count in numbers and 0 not in numbers)  # Some tools count from 1.
        if max(numbers) > count or len(numbers) >= count or count > tfds.MOST_SHARDS:
            continue
        in_folder = before.startswith(f"{pattern.removesuffix('/')}/")
        for number in sorted(set(range(first, first + count)) - numbers):
            uri = f"{before}{number:0{digits}d}{after}"
            if in_folder or fnmatch.fnmatchcase(uri.rpartition("/")[2], wanted):
                raise NotFound(
                    f"this shard is missing: {pattern} finds {len(numbers)} of {count}. Finish the copy, or to read"
                    " only some shards, pass a list of their paths.",
                    uri,
                )


def index_finder(finder: Finder, files: list[File], index_path: Paths | None) -> Callable[[int], File | None]:
    """A function from a file's position to its index. It may make requests, so that callers can overlap them."""
    if index_path is None:
        return lambda place: _beside(finder, files[place])
    if not isinstance(index_path, str | bytes | os.PathLike):
        return _by_position(files, _find_indexes(finder, files, index_path), "index_path").__getitem__
    pattern = to_uri(index_path)
    if "{name}" in pattern:
        return lambda place: _by_pattern(finder, files[place], pattern)
    return _by_name(files, _find_indexes(finder, files, pattern), pattern).__getitem__


def _stems(name: str) -> list[str]:
    """`x.tfrecord` and `x`. An extension with digits numbers a shard, and stays."""
    return list(dict.fromkeys([name, re.sub(r"(?<=.)\.[A-Za-z]+$", "", name)]))


def _first(finder: Finder, uris: list[str]) -> File | None:
    return next(filter(None, map(finder.get, uris)), None)


def _beside(finder: Finder, file: File) -> File | None:
    index = _first(finder, [file.sibling(stem + suffix) for stem in _stems(file.name) for suffix in _BESIDE_SUFFIXES])
    # Some web servers answer with a page for any name that they do not have.
    return None if index and is_link(index.uri) and is_web_page(index.read(0, min(index.size, 512))) else index


def _by_pattern(finder: Finder, file: File, pattern: str) -> File:
    uris = [pattern.replace("{name}", stem) for stem in _stems(file.name)]
    if index := _first(finder, uris):
        return index
    raise NotFound(f"its index {uris[0]} is missing. Check index_path, or leave it out and one is built.", file.uri)


def _find_indexes(finder: Finder, files: list[File], index_path: Paths) -> list[File]:
    """Names with an index's suffix if a folder or a glob has any, else all that is neither data nor a side file."""
    data = {file.uri for file in files}
    indexes = []
    for entry in to_uris(index_path):
        found = finder.find(entry)
        others = [file for file in found if file.uri not in data]
        suffixed = [file for file in others if file.name.lower().endswith(_INDEX_SUFFIXES)]
        indexes += suffixed or [file for file in others if is_data(file.name)] or others or found
    return indexes


def _by_position(files: list[File], indexes: list[File], source: str) -> list[File]:
    if len(indexes) != len(files):
        raise DataError(
            f"There are {len(files)} data files, such as {files[0].uri if files else 'none'}, but {source} gives "
            f"{len(indexes)} indexes. Give one for each, or a pattern such as 'indexes/{{name}}.idx'."
        )
    return indexes


def _by_name(files: list[File], indexes: list[File], source: str) -> list[File]:
    """Pairs by name, so that spare indexes do no harm. Where names repeat or none agree, both lists are in order."""
    named = {index.name: index for index in indexes}

    def match(file: File) -> File | None:
        names = (stem + suffix for stem in _stems(file.name) for suffix in (*_INDEX_SUFFIXES, ".txt", ""))
        return next((named[name] for name in names if name in named), None)

    pairs = {file: index for file in files if (index := match(file))}
    if not pairs or len(named) < len(indexes) or max(Counter(pairs.values()).values()) > 1:
        return _by_position(files, indexes, source)
    for file in files:
        if file not in pairs:
            raise NotFound(f"{source} has no index for it, such as {file.name}.idx. Add one.", file.uri)
    return [pairs[file] for file in files]
