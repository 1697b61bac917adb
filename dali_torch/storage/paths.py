"""From the paths that users write to files, the same way in every store."""

from __future__ import annotations

import fnmatch
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

from braceexpand import braceexpand

from dali_torch.errors import DataError
from dali_torch.storage.disk import local_error
from dali_torch.storage.errors import Denied, NotFound
from dali_torch.storage.files import File, file_at
from dali_torch.storage.store import Stamp
from dali_torch.storage.stores import is_remote, store_of, to_uri
from dali_torch.storage.web.store import is_link

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Filter = Callable[[str], bool]

_WILDCARD = re.compile(r"[*?[]")
_BRACE_RANGE = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)")
_SHARDS = re.compile(r"(?P<stem>[^*?[]*)@(?P<count>[0-9]+)(?P<extension>\.[^*?[]*)?")
_MISSING_SHOWN = 5
_MOST_NAMES = 1_000_000  # Of one brace pattern.
_LOOKUP_THREADS = 32
# Looking up exact names in a folder of more pages than this takes a request for each name instead.
_LOOKUP_PAGES = 10


def to_uris(path: Paths) -> list[str]:
    """One path or several, each as `to_uri` gives it."""
    if uris := [to_uri(path)] if isinstance(path, str | bytes | os.PathLike) else list(map(to_uri, path)):
        return uris
    raise NotFound("The list of paths is empty. Give a file, a folder or a glob.")


class Finder:
    """Finds files. It remembers listings, so use one while opening a dataset and then drop it. Thread-safe."""

    def __init__(self) -> None:
        self._listings = _Listings()

    def find(self, path: Paths, keep: Filter | None = None, prefer: Filter | None = None) -> list[File]:
        """The files of a path, folder, glob or `name@N`, sorted; for a list or a brace pattern, those of each in turn.

        `keep` is asked about the name of each file that a folder or a glob matches, and about no other. If `prefer`
        likes some of those that are kept, the rest are left out.
        """
        return [file for _, files in self.find_each(path, keep, prefer) for file in files]

    def find_each(self, path: Paths, keep: Filter | None, prefer: Filter | None) -> list[tuple[str, list[File]]]:
        """`find`, for each entry of a list or a brace pattern."""
        uris = [name for uri in to_uris(path) for name in self._expanded(uri)]
        find = partial(self._find, keep=keep, prefer=prefer)
        found = list(map(find, uris[:2]))  # The second lists the folder, if that is allowed.
        with ThreadPoolExecutor(_LOOKUP_THREADS, "dali_torch-open") as pool:
            found += (pool.map if any(map(is_remote, uris)) else map)(find, uris[2:])  # type: ignore[operator]
        return list(zip(uris, found, strict=True))

    def _expanded(self, uri: str) -> list[str]:
        """The names that a brace pattern stands for, as in a shell. A path that has braces in its name stays."""
        for first, last in _BRACE_RANGE.findall(uri):  # The library would build the whole range first.
            if len(first + last) > 36 or abs(int(last) - int(first)) >= _MOST_NAMES:
                raise DataError(f"it stands for more than {_MOST_NAMES:,} names. Check its numbers.", uri)
        try:
            names = list(islice(braceexpand(uri, escape=False), _MOST_NAMES + 1)) if "{" in uri else [uri]
        except ValueError:  # Its braces do not pair up.
            return [uri]
        if len(names) > _MOST_NAMES:
            raise DataError(f"it stands for more than {_MOST_NAMES:,} names. Check its numbers.", uri)
        if names == [uri] or is_link(uri):  # Some web servers answer for any name, so none is asked about.
            return names
        braced, slash, _ = uri[uri.rindex("}") :].partition("/")
        literal = uri[: uri.rindex("}")] + braced
        if (not slash and self.get(literal)) or self._listings.has_folder(f"{literal}/"):
            return [uri]
        return names

    def get(self, uri: PathLike) -> File | None:
        """The file of exactly this name, if there is one."""
        try:
            return self._listings.get(to_uri(uri))
        except Denied:
            return None

    def is_folder(self, uri: PathLike) -> bool:
        return self._listings.has_folder(to_uri(uri).removesuffix("/") + "/")

    def _find(self, uri: str, keep: Filter | None, prefer: Filter | None) -> list[File]:
        folder, _, name = uri.rpartition("/")
        shards = _SHARDS.fullmatch(name)
        if is_remote(uri) and (shards or _WILDCARD.search(name)):
            # One listing then answers for the name itself, the files that it stands for, and their indexes.
            with suppress(Denied):
                self._listings.children(f"{folder}/", shards["stem"] if shards else _stem(name))
        denied = None
        try:
            if name and (file := self._listings.get(uri)):
                return [file]
        except Denied as error:
            denied = error
        if shards and not self._listings.has_folder(f"{uri}/"):
            return self._shards(folder, shards)
        try:
            matches = self._matches(uri)
        except Denied as error:
            raise (denied if denied and (is_link(uri) or not _WILDCARD.search(uri)) else error) from None
        kept = [match for match in matches if keep is None or keep(match.rpartition("/")[2])]
        if not kept:
            raise _nothing(uri, matches)
        preferred = [match for match in kept if prefer and prefer(match.rpartition("/")[2])]
        return [self._listings.listed(match) for match in preferred or kept]

    def _shards(self, folder: str, pattern: re.Match[str]) -> list[File]:
        count, extension = int(pattern["count"]), pattern["extension"] or ""
        files: list[File] = []
        missing: list[str] = []
        for number in range(count):
            name = f"{pattern['stem']}-{number:05d}-of-{count:05d}{extension}"
            if file := self.get(f"{folder}/{name}"):
                files.append(file)
            elif len(missing) < _MISSING_SHOWN:
                missing.append(name)
            else:
                missing.append("and more")
                break
        if missing or not files:
            raise NotFound(
                f"of its {count} shards, these are missing or may not be read: {', '.join(missing) or 'all'}. "
                "Check the name and the count, and that the copy finished.",
                f"{folder}/{pattern[0]}",
            )
        return files

    def _matches(self, uri: str) -> list[str]:
        """The files directly in the folder `uri`, else those that it matches as a glob."""
        folder = uri.removesuffix("/") + "/"
        if is_link(uri) or not _WILDCARD.search(uri) or self._listings.has_folder(folder):
            return sorted(self._glob(folder, ["*"]))
        root = _stem(uri).rpartition("/")[0] + "/"
        if root.endswith("://"):
            raise DataError("a bucket's name cannot hold a wildcard. Give a list of paths.", uri)
        return sorted(set(self._glob(root, uri.removeprefix(root).removesuffix("/").split("/"))))

    def _glob(self, folder: str, parts: list[str]) -> Iterator[str]:
        part, *rest = parts
        if part == "**":
            yield from self._glob(folder, rest or ["*"])
            for name in _matching(self._listings.children(folder, "")[1], "*"):
                if not os.path.islink(folder + name):  # links can form a loop
                    yield from self._glob(f"{folder}{name}/", parts)
        elif not rest:
            yield from (folder + name for name in _matching(self._listings.children(folder, _stem(part))[0], part))
        else:
            folders = self._listings.children(folder, _stem(part))[1] if _WILDCARD.search(part) else [part]
            for name in _matching(folders, part):
                yield from self._glob(f"{folder}{name}/", rest)


def _stem(pattern: str) -> str:
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def _matching(names: list[str], pattern: str) -> list[str]:
    if pattern in names:
        return [pattern]
    shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
    return [name for name in shown if fnmatch.fnmatchcase(name, pattern)]


def _nothing(uri: str, left_out: list[str]) -> NotFound:
    if left_out:
        names = ", ".join(match.rpartition("/")[2] for match in left_out[:_MISSING_SHOWN])
        return NotFound(f"it matches only files of another kind, such as {names}. Check the path.", uri)
    if _WILDCARD.search(uri):
        return NotFound("no file matches this pattern. Check the path.", uri)
    return NotFound(
        "no such file, and no folder with files directly in it. Check the path; to match several names, use *.", uri
    )


class _Listings:
    """Folders and files, from as few requests as will do: a listing is remembered, and answers for all names in it.

    A folder ends with a slash, and a stem is how some names in it begin.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stems: dict[str, list[str]] = {}  # by folder: the stems that have been listed in full
        self._files: dict[str, dict[str, Stamp | None]] = {}
        self._folders: dict[str, set[str]] = {}
        self._visited: set[str] = set()
        self._unlistable: set[str] = set()

    def has_folder(self, folder: str) -> bool:
        if not is_remote(folder):
            return os.path.isdir(folder)
        parent, _, name = folder[:-1].rpartition("/")
        with self._lock, suppress(Denied):
            if self._covers(f"{parent}/", name):
                return name in self._folders[f"{parent}/"]
            return any(self.children(folder, ""))
        return False

    def get(self, uri: str) -> File | None:
        """The first name in a remote folder costs a request of its own; a second one lists the folder."""
        name = uri.rpartition("/")[2]
        folder = uri.removesuffix(name)
        if not name or not is_remote(uri):
            return file_at(uri) if name else None
        with self._lock:
            first = folder not in self._visited
            self._visited.add(folder)
            if not first and not self._covers(folder, name) and folder not in self._unlistable:
                with suppress(Denied):
                    self._list(folder, "", _LOOKUP_PAGES)
                if not self._covers(folder, name):
                    self._unlistable.add(folder)
            if self._covers(folder, name):
                return self.listed(uri) if name in self._files[folder] else None
        try:
            return file_at(uri)
        except Denied:
            if first:  # a listing tells a missing key from a forbidden one, and both from bad credentials
                return self.get(uri)
            raise

    def listed(self, uri: str) -> File:
        """A file that `children` named."""
        folder, _, name = uri.rpartition("/")
        if stamp := self._files[f"{folder}/"][name] or store_of(uri).stat(uri):
            return File(uri, *stamp)
        raise local_error(FileNotFoundError(), uri)

    def children(self, folder: str, stem: str) -> tuple[list[str], list[str]]:
        """The names of the files and of the folders in `folder`: at least those that begin with `stem`."""
        with self._lock:
            self._list(folder, stem)
            return list(self._files[folder]), list(self._folders[folder])

    def _covers(self, folder: str, name: str) -> bool:
        return any(name.startswith(stem) for stem in self._stems.get(folder, ()))

    def _list(self, folder: str, stem: str, most_pages: int | None = None) -> None:
        if self._covers(folder, stem):
            return
        files, folders = self._files.setdefault(folder, {}), self._folders.setdefault(folder, set())
        self._visited.add(folder)
        for page in islice(store_of(folder).list(folder, stem), most_pages):
            files.update(page.files)
            folders.update(page.folders)
            if page.last:
                self._stems.setdefault(folder, []).append(stem)
