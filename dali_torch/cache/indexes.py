"""Indexes that we build, and inflated copies of compressed files, kept in the cache for every rank and later runs."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from dali_torch.cache.lock import locked, try_lock
from dali_torch.cache.root import cache_roots
from dali_torch.errors import DataError
from dali_torch.formats.compression import inflate, most_records
from dali_torch.formats.container import SNIFF_SIZE, Container
from dali_torch.native.jit import I64
from dali_torch.storage.disk import save, write_atomically
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks

FREE_RESERVE = 256 << 20  # Inflating stops before it leaves less than this on the disk.
_CHECK_EVERY = 64 << 20
_MAGIC = b"DTINDEX2"  # Its last byte is the version.
_TAIL = 64  # A compressed stream ends with a checksum of its contents.

Scan = Callable[[File, Chunks], I64 | None]  # The boundaries in a plain file, or None while another rank finds them.


@dataclass(frozen=True)
class Inflated:
    """The plain copy of a compressed file. It has no version, so that any process may write it again."""

    source: File
    copy: File
    digest: int  # Of the copy's bytes, and never 0.

    def restore(self, container: Container) -> None:
        """Inflate the source again, if the copy is missing or damaged."""
        path = Path(self.copy.uri)
        with locked(path.with_suffix(".lock")):
            if self._is_sound():
                return
            try:
                path.unlink(missing_ok=True)  # There may be no room for two.
                digest = _inflate(self.source, container, File.chunks, path)[1]
            except DataError:
                raise
            except OSError as error:
                raise _no_room(self.source, [_fault(path, error)]) from error
            if digest != self.digest:
                path.unlink(missing_ok=True)
                raise changed(self.source.uri)

    def _is_sound(self) -> bool:
        digest = xxhash.xxh3_64()
        try:
            for chunk in self.copy.chunks():
                digest.update(chunk)
        except DataError:
            return False
        return digest.intdigest() | 1 == self.digest


class Indexed(NamedTuple):
    """The boundaries of a file's records. For a compressed file, they are those in its inflated copy."""

    offsets: I64
    inflated: Inflated | None = None


class CacheEntry:
    """What the cache keeps for one version of one file. `key` tells that version from all others."""

    def __init__(self, file: File, container: Container, roots: list[Path] | None = None) -> None:
        self.file, self._container, self._roots = file, container, roots or cache_roots()
        # Copying tools and container images set times, so a size and a time do not tell local versions apart.
        tail = b"" if file.remote else file.read(max(file.size - _TAIL, 0))
        self._name = xxhash.xxh3_128_hexdigest(
            ascii((file.uri, file.size, file.version, container.suffix, tail)).encode()
        )
        # No tool can set this time. But a `chmod` changes it, so a new one replaces the entry and does not add another.
        self.key = f"{self._name} {0 if file.remote else os.stat(file.uri).st_ctime_ns}".encode()

    def index_bytes(self) -> int:
        """The size of the stored index, or 0."""
        for root in self._roots:
            with suppress(OSError):
                return self._index(root).stat().st_size
        return 0

    def load(self) -> Indexed | None:
        """None if it is missing or damaged. Damage inside an inflated copy is found when its records are read."""
        for root in self._roots:
            with suppress(OSError):
                if stored := unpack_index(self._index(root).read_bytes(), self.key):
                    offsets, digest = stored
                    if offsets[-1] == (self._copy(root).stat().st_size if digest else self.file.size):
                        return self._indexed(root, offsets, digest)
        return None

    def try_build(self, chunks: Chunks, scan: Scan | None = None) -> Indexed | None:
        """Index the file, and inflate it if need be. None while another thread or process is doing so."""
        with try_lock(self._index(self._roots[0]).with_suffix(".lock")) as ours:
            if not ours:
                return None
            if found := self.load():
                return found
            return self._inflate(chunks) if is_compressed(self.file, self._container) else self._scan(chunks, scan)

    def _scan(self, chunks: Chunks, scan: Scan | None) -> Indexed | None:
        offsets = scan(self.file, chunks) if scan else self._container.scan(chunks(self.file), self.file.uri)
        if offsets is None:
            return None
        for root in self._roots:
            with suppress(OSError):
                save(self._index(root), pack_index(offsets, 0, self.key))
                break
        return Indexed(offsets)

    def _inflate(self, chunks: Chunks) -> Indexed:
        faults: list[str] = []
        for root in self._roots:
            try:
                offsets, digest = _inflate(self.file, self._container, chunks, self._copy(root))
            except DataError:
                raise
            except OSError as error:
                faults.append(_fault(self._copy(root), error))
                continue
            if faults:
                _warn_once(faults[0], root)
            with suppress(OSError):
                save(self._index(root), pack_index(offsets, digest, self.key))
            return self._indexed(root, offsets, digest)
        raise _no_room(self.file, faults)

    def _indexed(self, root: Path, offsets: I64, digest: int) -> Indexed:
        copy = File(str(self._copy(root)), int(offsets[-1]), "")
        return Indexed(offsets, Inflated(self.file, copy, digest) if digest else None)

    def _index(self, root: Path) -> Path:
        return root / "indexes" / f"{self._name}.index"

    def _copy(self, root: Path) -> Path:
        return root / "inflated" / f"{self._name}{self._container.suffix}"


def is_compressed(file: File, container: Container) -> bool:
    return container.is_compressed(file.read(0, min(file.size, SNIFF_SIZE)), file.uri)


def pack_index(bounds: I64, digest: int, key: bytes) -> bytes:
    """The magic, an XXH3-64 of `key` and of the rest, the inflated copy's digest or 0, and the boundaries as int64."""
    body = digest.to_bytes(8, "little") + bounds.astype("<i8", copy=False).tobytes()
    return _MAGIC + _checksum(body, key) + body


def unpack_index(data: bytes, key: bytes) -> tuple[I64, int] | None:
    """What `pack_index` was given. None if `data` is damaged, of another version or for another file."""
    body = memoryview(data)[16:]
    if data[:16] != _MAGIC + _checksum(body, key) or len(body) % 8 or len(body) < 16:
        return None
    bounds = np.frombuffer(body[8:], "<i8").astype(np.int64)
    rising = bounds[0] == 0 and (bounds[1:] > bounds[:-1]).all()
    return (bounds, int.from_bytes(body[:8], "little")) if rising else None


def _checksum(body: bytes | memoryview, key: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(key))


def _inflate(file: File, container: Container, chunks: Chunks, path: Path) -> tuple[I64, int]:
    """Write the plain copy. Gives its records' boundaries and its digest."""
    digest = xxhash.xxh3_64()
    with write_atomically(path) as partial, partial.open("wb") as copy:
        plain = _copied(inflate(chunks(file), file.uri), copy, digest)
        offsets = container.scan(plain, file.uri, most_records(file.size))
    return offsets, digest.intdigest() | 1


def _copied(chunks: Iterable[bytes], copy: BinaryIO, digest: xxhash.xxh3_64) -> Iterator[bytes]:
    unchecked = 0
    for chunk in chunks:
        yield chunk  # First, so that junk is refused before it is written.
        digest.update(chunk)
        unchecked += copy.write(chunk)
        if unchecked >= _CHECK_EVERY:
            unchecked = 0
            if shutil.disk_usage(copy.name).free < FREE_RESERVE:
                raise OSError("the disk is nearly full")


def _fault(path: Path, error: OSError) -> str:
    return f"{path.parent} ({error.strerror or error})"


def _no_room(file: File, faults: list[str]) -> DataError:
    return DataError(
        f"it is compressed, and its inflated copy cannot be written in {' or '.join(faults)}. "
        "Set DALI_TORCH_CACHE to a writable folder with room, or decompress it first.",
        file.uri,
    )


@cache
def _warn_once(fault: str, root: Path) -> None:
    message = "Inflated files cannot be written in %s, so they go to %s. DALI_TORCH_CACHE chooses another place."
    logging.getLogger("dali_torch").warning(message, fault, root)
