"""Indexes that we build, kept in the cache for every rank and later runs."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dali_torch.cache.root import cache_roots
from dali_torch.formats.compression import most_records
from dali_torch.formats.container import SNIFF_SIZE, Container, Observer
from dali_torch.native.file_lock import try_lock
from dali_torch.native.jit import I64
from dali_torch.storage.disk import save
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks

_MAGIC = b"DTINDEX3"  # Its last byte is the version.
_TAIL = 64  # A compressed stream ends with a checksum of its contents.

Scan = Callable[[File, Chunks], I64 | None]  # The boundaries in a plain file, or None while another rank finds them.
Inflate = Callable[[Chunks, dict[str, Any]], Any]  # A generator of a compressed file's plain bytes. It adds notes.


class Indexed(NamedTuple):
    """The boundaries of a file's records, in its plain bytes, and what else was noted while they were found."""

    offsets: I64
    notes: dict[str, Any]


def cache_names(file: File, suffix: str) -> tuple[str, bytes]:
    """A name for what is derived from a file, and a key that tells this version of the file from all others."""
    # Copying tools and container images set times, so a size and a time do not tell local versions apart.
    tail = b"" if file.remote else file.read(max(file.size - _TAIL, 0))
    name = xxhash.xxh3_128_hexdigest(ascii((file.uri, file.size, file.version, suffix, tail)).encode())
    # No tool can set this time. But a `chmod` changes it, so a new one replaces the entry and does not add another.
    return name, f"{name} {0 if file.remote else os.stat(file.uri).st_ctime_ns}".encode()


class CacheEntry:
    """The index that the cache keeps for one version of one file."""

    def __init__(self, file: File, container: Container, roots: list[Path] | None = None) -> None:
        self.file, self._container, self._roots = file, container, roots or cache_roots()
        self.name, self.key = cache_names(file, container.suffix)

    def index_bytes(self) -> int:
        """The size of the stored index, or 0."""
        for root in self._roots:
            with suppress(OSError):
                return self._index(root).stat().st_size
        return 0

    def load(self) -> Indexed | None:
        """None if it is missing or damaged."""
        for root in self._roots:
            with suppress(OSError):
                stored = unpack_index(self._index(root).read_bytes(), self.key)
                if stored and ("inflated" in stored.notes or stored.offsets[-1] == self.file.size):
                    return stored
        return None

    def try_build(
        self, chunks: Chunks, inflate: Inflate, scan: Scan | None = None, observer: Observer | None = None
    ) -> Indexed | None:
        """Index the file. None while another thread or process is doing so."""
        with try_lock(self._index(self._roots[0]).with_suffix(".lock")) as ours:
            if not ours:
                return None
            if found := self.load():
                return found
            file, container = self.file, self._container
            notes: dict[str, Any] = {}
            offsets: I64 | None
            if is_compressed(file, container):
                with closing(inflate(chunks, notes)) as plain:
                    offsets = container.scan(_observed(plain, observer, notes), file.uri, most_records(file.size))
                    for _ in plain:  # A format may end before its file does.
                        pass
            elif scan:
                offsets = scan(file, chunks)
            else:
                offsets = container.scan(_observed(chunks(file), observer, notes), file.uri)
            if offsets is None:
                return None
            for root in self._roots:
                with suppress(OSError):
                    save(self._index(root), pack_index(offsets, notes, self.key))
                    break
            return Indexed(offsets, notes)

    def _index(self, root: Path) -> Path:
        return root / "indexes" / f"{self.name}.index"


def _observed(chunks: Iterable[bytes], observer: Observer | None, notes: dict[str, Any]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk  # First, so that junk is refused before it is looked at.
        if observer:
            observer.feed(chunk)
    if observer:
        notes["findings"] = observer.findings()


def is_compressed(file: File, container: Container) -> bool:
    return container.is_compressed(file.read(0, min(file.size, SNIFF_SIZE)), file.uri)


def pack_index(bounds: I64, notes: dict[str, Any], key: bytes) -> bytes:
    """The magic, an XXH3-64 of `key` and of the rest, the notes' size, the notes as JSON, and the bounds as int64."""
    text = json.dumps(notes, separators=(",", ":")).encode()
    body = len(text).to_bytes(8, "little") + text + bounds.astype("<i8", copy=False).tobytes()
    return _MAGIC + _checksum(body, key) + body


def unpack_index(data: bytes, key: bytes) -> Indexed | None:
    """What `pack_index` was given. None if `data` is damaged, of another version or for another file."""
    body = memoryview(data)[16:]
    start = 8 + int.from_bytes(body[:8], "little")
    if data[:16] != _MAGIC + _checksum(body, key) or (len(body) - start) % 8 or len(body) <= start:
        return None
    bounds = np.frombuffer(body[start:], "<i8").astype(np.int64)
    rising = bounds[0] == 0 and (bounds[1:] > bounds[:-1]).all()
    return Indexed(bounds, json.loads(bytes(body[8:start]))) if rising else None


def _checksum(body: bytes | memoryview, key: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(key))
