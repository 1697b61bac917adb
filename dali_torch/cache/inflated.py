"""A dataset's compressed files: inflated into the cache if they all fit, and otherwise streamed from access points."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash

from dali_torch.cache.room import CAP, OverCap, Room, inflated_cap
from dali_torch.cache.streamed import Streamed
from dali_torch.errors import DataError
from dali_torch.formats.compression import POINT_SPACING, AccessPoints, Point, inflate
from dali_torch.formats.libz import WINDOW
from dali_torch.native.file_lock import locked
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks, in_parallel

_WINDOWS = ".windows"
_COPIES_SHARE, _WINDOWS_SHARE = 0.95, 0.25  # Of the cap. Where there are copies, the windows are a 32nd of them.
_LEAST_FOR_WINDOWS = 256 << 20  # What they may take however low the cap is, and in memory.
_WRITE_BYTES = 8 << 20


def fits(plain_bytes: float) -> bool:
    """Whether a dataset of this inflated size gets copies. Ranks must agree on it, so the disk has no say."""
    return plain_bytes <= _COPIES_SHARE * inflated_cap()


def _spacing(total: float, on_disk: bool = True) -> int:
    """The bytes between access points at which the windows for `total` bytes fit their room."""
    return int(total * WINDOW / max(_WINDOWS_SHARE * inflated_cap() * on_disk, _LEAST_FOR_WINDOWS))


def worthwhile_run(plain_bytes: float) -> int:
    """Plain bytes to inflate together, so that little is spent on getting from an access point to their start."""
    return 8 * max(POINT_SPACING, _spacing(plain_bytes))


class _Output:
    """A new file in a room, written in large pieces. A fault is kept, so that the reading goes on."""

    def __init__(self, room: Room, name: str, needed: bool = False, even_empty: bool = True) -> None:
        self._opening, self._stack, self._even_empty = room.writing(name, needed), ExitStack(), even_empty
        self._append: Callable[[bytes], None] | None = None
        self._pending = bytearray()
        self.fault: BaseException | None = None

    def write(self, data: bytes, least: int = _WRITE_BYTES) -> None:
        if self.fault:
            return
        self._pending += data
        try:
            if len(self._pending) >= least:
                self._append = self._append or self._stack.enter_context(self._opening)
                self._append(self._pending)  # type: ignore[arg-type]
                self._pending.clear()
        except OSError as error:
            self.__exit__(type(error), error, None)

    def __enter__(self) -> _Output:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if not error and (self._pending or self._even_empty):
            self.write(b"", least=0)
        try:
            self._stack.__exit__(kind, error, traceback)
        except OSError as fault:
            error = fault
        self.fault = self.fault or error


@dataclass(frozen=True)
class Inflated:
    """The plain copy of a compressed file. It has no version, so that any process may write it again."""

    source: File
    copy: File
    digest: int  # Of the copy's bytes.
    room: Room

    def restore(self) -> None:
        """Inflate the source again, if the copy is missing or damaged."""
        try:
            self.write(File.chunks, needed=True)
        except DataError:
            raise
        except OSError as error:
            cause = f"its inflated copy was lost, and cannot be written again in {_fault(self.room, error)}."
            raise DataError(f"{cause} Build the dataset again.", self.source.uri) from error

    def write(self, chunks: Chunks, needed: bool) -> None:
        path, digest = Path(self.copy.uri), xxhash.xxh3_64()
        with locked(path.with_suffix(".lock")):
            if self._is_sound():
                return
            path.unlink(missing_ok=True)  # There may be no room for two.
            with _Output(self.room, path.name, needed) as copy:
                for chunk in _again(self.source, chunks):
                    digest.update(chunk)
                    copy.write(chunk)
                    if copy.fault:
                        raise copy.fault
                if digest.intdigest() != self.digest:
                    raise changed(self.source.uri)
            if copy.fault:
                raise copy.fault

    def _is_sound(self) -> bool:
        digest = xxhash.xxh3_64()
        try:
            for chunk in self.copy.chunks():
                digest.update(chunk)
        except DataError:
            return False
        return digest.intdigest() == self.digest


def _again(source: File, chunks: Chunks, points: AccessPoints | None = None) -> Iterator[bytes]:
    """The plain bytes of a file that was sound when it was indexed."""
    try:
        yield from inflate(chunks(source), source.uri, points)
    except zlib.error:
        raise changed(source.uri) from None


class _Windows:
    """Those of one file's access points: in the cache, or else in memory. Lost ones are found again."""

    def __init__(self, source: File, rooms: list[Room], stem: str) -> None:
        self._source, self._rooms, self._name = source, rooms, stem + _WINDOWS
        self._held = bytearray()

    @contextmanager
    def collecting(self, spacing: int, room: Room | None) -> Iterator[AccessPoints]:
        if room:
            with _Output(room, self._name, needed=True, even_empty=False) as file:
                yield AccessPoints(spacing, file.write)
        else:
            yield AccessPoints(spacing, (held := bytearray()).extend)
            self._held = held

    def get(self, points: list[Point], spacing: int, number: int) -> bytes:
        places = [*self._rooms, None]
        while (window := self._find(number, points[number].window_digest)) is None:
            with self.collecting(spacing, places.pop(0)) as found:
                for _ in _again(self._source, File.chunks, found):
                    pass
            if found.points != points:
                raise changed(self._source.uri)
        return window

    def _find(self, number: int, digest: int) -> bytes | None:
        at = (number - 1) * WINDOW
        if self._held or not number:
            return bytes(self._held[at : at + WINDOW]) if number else b""
        for room in self._rooms:
            with suppress(OSError), open(room.folder / self._name, "rb") as file:
                if xxhash.xxh3_64_intdigest(window := os.pread(file.fileno(), WINDOW, at)) == digest:
                    return window
        return None


class Inflating:
    """The compressed files among `files`, while their dataset is opened. `stems` are their names in the cache."""

    def __init__(self, files: list[File], stems: list[str], suffix: str, roots: list[Path]) -> None:
        self._files, self._stems, self._suffix = files, stems, suffix
        self._rooms = [Room(root, stems) for root in roots]
        self._packed_bytes = sum(file.size for file in files)
        self._copying = fits(self._packed_bytes)  # Until it turns out that the copies do not fit.
        self._windows = [_Windows(file, self._rooms, stem) for file, stem in zip(files, stems, strict=True)]

    def scan(self, place: int, chunks: Chunks, notes: dict[str, Any]) -> Iterator[bytes]:
        """A file's plain bytes, which are copied if there is room. At their end, `notes` has what `place` needs."""
        file, stem, digest = self._files[place], self._stems[place], xxhash.xxh3_64()
        room = next((room for room in self._rooms if _writable(room.root)), None)
        spacing = _spacing(self._packed_bytes, on_disk=room is not None)
        with self._windows[place].collecting(spacing, room) as points, ExitStack() as stack:
            copy = stack.enter_context(_Output(self._rooms[0], stem + self._suffix)) if self._copying else None
            for chunk in inflate(chunks(file), file.uri, points):
                yield chunk  # First, so that junk is refused before it is written.
                digest.update(chunk)
                if copy:
                    copy.write(chunk)
        self._copying &= not (copy and copy.fault)
        notes["inflated"] = {"digest": digest.intdigest(), "spacing": spacing, "points": points.points}

    def place(self, notes: dict[int, Any]) -> dict[int, Inflated | Streamed]:
        """How to read each compressed file, given what `scan` has noted under "inflated"."""
        if not notes:
            return {}
        points = {place: list(map(Point._make, each["points"])) for place, each in notes.items()}
        sizes = {place: each[-1].plain for place, each in points.items()}
        if fits(sum(sizes.values())) and (copies := self._copies(sizes, notes)):
            return dict(copies)
        streamed: dict[int, Inflated | Streamed] = {}
        for room in self._rooms:
            room.discard(self._suffix)
            if room.folder.is_dir():
                room.lease()
        for place, each in notes.items():
            file, windows = self._files[place], partial(self._windows[place].get, points[place], each["spacing"])
            streamed[place] = Streamed(file.uri, sizes[place], file.version, file, points[place], windows)
        return streamed

    def _copies(self, sizes: dict[int, int], notes: dict[int, Any]) -> dict[int, Inflated] | None:
        def in_room(room: Room, places: Iterable[int]) -> dict[int, Inflated]:
            copies = {at: File(str(room.folder / (self._stems[at] + self._suffix)), sizes[at], "") for at in places}
            return {at: Inflated(self._files[at], copy, notes[at]["digest"], room) for at, copy in copies.items()}

        found: dict[int, Inflated] = {}
        for room in self._rooms:
            if room.folder.is_dir():
                room.lease()
                found = {at: each for at, each in in_room(room, sizes).items() if _use(each.copy)} | found
        faults: list[str] = []
        for room in self._rooms:
            if not (missing := in_room(room, sizes.keys() - found.keys())):
                return found
            try:
                self._write(room, list(missing.values()))
            except DataError:
                raise
            except OSError as error:
                faults.append(_fault(room, error))
                if isinstance(error, OverCap):
                    break
            else:
                if faults:
                    _warn_once(f"Inflated files cannot be written in {faults[0]}, so they go to {room.root}.")
                return found | missing
        _warn_once(
            f"Inflated files cannot be written in {' or '.join(faults)}, so they are inflated again in each epoch."
            f" On several ranks that is slow, unless you set {CAP} below their size for all of them."
        )
        return None

    @staticmethod
    def _write(room: Room, missing: list[Inflated]) -> None:
        with room.claiming(sum(each.copy.size for each in missing), kept=False):
            total = sum(each.source.size for each in missing)
        in_parallel("Inflating", lambda each, chunks: each.write(chunks, needed=False), missing, total, delay=1)


def _use(copy: File) -> bool:
    """Whether it is there. Its time says when it was last used."""
    with suppress(OSError):
        os.utime(copy.uri)
    with suppress(OSError):
        return os.stat(copy.uri).st_size == copy.size
    return False


def _writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK)
    return False


def _fault(room: Room, error: OSError) -> str:
    return f"{room.folder} ({error.strerror or error})"


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("dali_torch").warning("%s DALI_TORCH_CACHE chooses another place.", message)
