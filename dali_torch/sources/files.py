"""Pictures that are each a file of their own, local or remote."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from dali_torch.batch.deferred import PilPictures, Transform, Values
from dali_torch.batch.memory import Recycled
from dali_torch.batch.per_sample import apply
from dali_torch.errors import BadRow
from dali_torch.native.jit import I64, U8
from dali_torch.sources.labels import Labels
from dali_torch.sources.map_style import Forgiving
from dali_torch.sources.reader import Reader, Request
from dali_torch.storage.files import File
from dali_torch.storage.paths import Finder
from dali_torch.storage.readahead import FETCH_THREADS, ByteRange
from dali_torch.storage.stop import current_stop
from dali_torch.storage.stores import is_remote

_MAX_FILE_BYTES = 2**31
_TOO_LARGE = "it is over the limit of 2 GiB a picture. Shrink or remove it."
_GRAIN_BYTES, _LEAST_GRAIN, _FEWEST_TASKS, _GLANCE = 4 << 20, 64, 16, 4
_ROOM_A_FILE, _MOST_ROOM = 1 << 20, 1 << 28  # Only the pages that are written take memory.
_NO_ROOM = np.empty(0, np.uint8)
_memory = Recycled()  # Page faults on fresh memory cost more than the read.


class Strings(Sequence[str]):
    """Many strings as one. Reading a list of them would copy its pages into every forked worker."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._bytes = os.fsencode("".join(f"{string}\0" for string in strings))
        self._ends = np.flatnonzero(np.frombuffer(self._bytes, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        return os.fsdecode(self._bytes[self._ends.item(index - 1) + 1 if index else 0 : self._ends.item(index)])


class RemotePath(str):
    """A path as a listing gave it, with the size and version that its file had."""

    __slots__ = ("stamp",)
    stamp: tuple[int, str]

    @staticmethod
    def of(file: File) -> RemotePath:
        path = RemotePath(file.uri)
        path.stamp = file.size, file.version
        return path


def stamped(paths: list[str]) -> list[str]:
    """The paths, with a `RemotePath` for each remote one that exists. A folder is listed once for all its files."""
    folders: dict[str, list[int]] = defaultdict(list)
    for row, path in enumerate(paths):
        if type(path) is not RemotePath and is_remote(path):
            folders[path.rpartition("/")[0]].append(row)

    def look_up(rows: list[int]) -> None:
        for row, file in zip(rows, map(Finder().get, map(paths.__getitem__, rows)), strict=True):
            paths[row] = RemotePath.of(file) if file else paths[row]

    paths = list(paths)
    with ThreadPoolExecutor(FETCH_THREADS) as pool:
        list(pool.map(look_up, folders.values()))
    return paths


class FileList:
    """Paths as the user holds them."""

    sizes = np.zeros(0, np.int64)  # If any file is remote: each one's, or 0 for a local one and -1 for a missing one.
    fingerprint = ""

    def __init__(self, paths: Sequence[Any]) -> None:
        self.paths = paths

    @property
    def grain(self) -> int:
        """The files that make a task worth its fixed cost."""
        return _LEAST_GRAIN

    def remote(self, sample: int) -> File | None:
        if not is_remote(path := os.fspath(self.paths[sample])):
            return None
        return File(path, *getattr(stamped([path])[0], "stamp", (-1, "")))


class FrozenFileList(FileList):
    """Paths as they were at one moment. Its fingerprint leaves out `root`, so that a copy elsewhere has the same."""

    def __init__(self, paths: list[str], root: str) -> None:
        names = "\0".join(path.removeprefix(root).lstrip(os.sep) for path in paths)
        self.fingerprint = xxhash.xxh3_64_hexdigest(os.fsencode(names))
        if "://" in names or "://" in root:
            paths = stamped(paths)
            stamps = [getattr(path, "stamp", (-is_remote(path), "")) for path in paths]
            self.sizes = np.array([size for size, _ in stamps], np.int64)
            self._versions = Strings(version for _, version in stamps)
        self.paths = Strings(paths)

    @cached_property
    def grain(self) -> int:
        """More of small local files, going by a few, as long as an epoch has tasks for several workers."""
        sizes = []
        for sample in () if len(self.sizes) else range(0, len(self.paths), len(self.paths) // _GLANCE + 1):
            with suppress(OSError):
                sizes.append(os.stat(self.paths[sample]).st_size)
        worthwhile = _GRAIN_BYTES // (max(sizes, default=0) or _GRAIN_BYTES)
        return max(min(worthwhile, len(self.paths) // _FEWEST_TASKS), _LEAST_GRAIN)

    def remote(self, sample: int) -> File | None:
        if not len(self.sizes) or not is_remote(path := self.paths[sample]):
            return None
        return File(path, int(self.sizes[sample]), self._versions[sample])


@dataclass(frozen=True)
class _Load:
    """A picture by the user's own `loader`."""

    loader: Callable[[str], Any]
    transform: Transform | None

    def __call__(self, path: str) -> Any:
        picture = self.loader(path)
        return picture if self.transform is None else apply(self.transform, picture)


class FileReader(Reader):
    """Without `labels`, a sample's label is its path. Without `loader`, the files are read as pictures."""

    takes_gil = True

    def __init__(
        self, files: FileList, labels: Labels | None, dataset: Any, loader: Callable[[str], Any] | None, replaces: bool
    ) -> None:
        self._files, self._labels = files, labels or Labels(files.paths)
        self._transform, self._relabel = dataset.transform, dataset.target_transform
        self._load = loader and _Load(Forgiving(loader) if replaces else loader, dataset.transform)
        self.size, self.replaces, self.users_code = len(files.paths), replaces, self._labels.mutable
        self.grain = _LEAST_GRAIN if loader else files.grain
        self._own_labels = labels is not None
        if len(files.sizes) and not loader:
            self.remote_bytes = float(self._fetched.mean())
            self.pinned = bool(files.sizes.all())

    @cached_property
    def _fetched(self) -> I64:
        sizes = self._files.sizes
        return np.where((sizes > 0) & (sizes < _MAX_FILE_BYTES), sizes, 0)

    def _columns(self, ids: I64, contents: list[U8]) -> Any:
        labels = self._labels.column(ids, self._relabel)
        if self._load:
            return Values([self._files.paths[sample] for sample in ids.tolist()], self._load), labels
        return PilPictures(contents, self._transform), labels

    def read(self, request: Request) -> Any:
        if self._load:
            return self._columns(request.ids, [])
        with request.timing("read"):
            rows, remote = range(len(request.ids)), list(map(self._files.remote, request.ids.tolist()))
            if not any(remote):
                paths = list(map(self._files.paths.__getitem__, request.ids.tolist()))
                return self._columns(request.ids, _read_all_local(paths))
            contents = partial(self._contents, request)
            if request.staged is not None and request.staged.min() >= 0:
                return self._columns(request.ids, list(map(contents, rows, remote)))
            with ThreadPoolExecutor(FETCH_THREADS, initializer=current_stop().obey) as pool:
                return self._columns(request.ids, list(pool.map(contents, rows, remote)))

    def _contents(self, request: Request, row: int, remote: File | None) -> U8:
        staged = request.staged is not None and request.staged[row] >= 0
        if remote and 0 <= remote.size < _MAX_FILE_BYTES and request.staging and staged:
            return request.staging.view(int(request.staged[row]), remote.size)  # type: ignore[index]
        return read_file(self._files.paths[int(request.ids[row])], remote, row)

    def outlines(self) -> list[Any]:
        return [self._columns(np.empty(0, np.int64), [])]

    def fingerprint(self) -> str:
        return self._files.fingerprint

    def key(self) -> object:
        labels = self._own_labels and self._labels.key
        return id(self._files), os.getcwd(), labels, self._load, id(self._relabel), self.replaces

    def locate(self, sample: int) -> tuple[str, int | None]:
        return os.fspath(self._files.paths[sample]), None

    def remote_sizes(self, ids: I64) -> I64:
        return self._fetched[ids] if self.remote_bytes else np.zeros_like(ids)

    def ranges(self, ids: I64) -> list[ByteRange]:
        files = map(self._files.remote, ids[self.remote_sizes(ids) > 0].tolist())
        return [ByteRange(file, 0, file.size, np.array([0]), np.array([file.size]), None) for file in files if file]


def read_file(path: str, remote: File | None, row: int) -> U8:
    if remote is None:
        return _read_local(path, row)
    if not 0 <= remote.size < _MAX_FILE_BYTES:
        raise BadRow(row, _TOO_LARGE if remote.size > 0 else "it is missing, or may not be read. Check the path.")
    data = np.empty(remote.size, np.uint8)
    remote.read_into(0, data.data)
    return data


def _read_all_local(paths: list[str]) -> list[U8]:
    room, contents = _memory.take(min(len(paths) * _ROOM_A_FILE, _MOST_ROOM)), []
    for row, path in enumerate(paths):
        contents.append(data := _read_local(path, row, room))
        room = room[len(data) :] if len(data) <= len(room) else room
    return contents


def _read_local(path: str, row: int, room: U8 = _NO_ROOM) -> U8:
    """A file's bytes, at the start of `room` if they fit there."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if (size := os.fstat(descriptor).st_size) >= _MAX_FILE_BYTES:
                raise BadRow(row, _TOO_LARGE)
            data = room[:size] if size <= len(room) else np.empty(size, np.uint8)
            return data[: os.readv(descriptor, [data.data])]
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadRow(row, f"it cannot be read ({error.strerror}). Restore it, or check its permissions.") from None
