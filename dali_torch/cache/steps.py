"""For each shard of episodes, a table of where its steps' pieces lie, with their checksums.

It is made while the episodes' own checksums are verified, so a step can be checked without reading its episode. The
file has each episode's part, then an index as `pack_index` writes it, and last the index's size.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from dali_torch.cache.indexes import Indexed, cache_names, is_compressed, pack_index, unpack_index
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.tfds.episode import Cutter, NotAnEpisode
from dali_torch.formats.tfrecord import framing
from dali_torch.native.file_lock import locked, try_lock
from dali_torch.native.jit import I64, U8
from dali_torch.storage.disk import write_atomically
from dali_torch.storage.errors import changed
from dali_torch.storage.files import File
from dali_torch.storage.parallel import Chunks

_FORMAT = "DTSTEPS1"  # Part of a table's name and of its index's checksum.


class StepTable(NamedTuple):
    """Episode `i` has `steps[i]` rows, from byte `rows[i]` of `file` on. A `damaged` one has one step, and no rows."""

    file: File
    digest: int  # Of all before the index.
    bounds: I64  # Those of the shard's records.
    steps: I64
    rows: I64
    large: I64  # For each list, the bytes of the pieces that lie in the shard.
    damaged: dict[int, str]


class StepCache:
    """What the cache keeps for one version of one shard."""

    def __init__(self, file: File, cutter: Cutter, roots: list[Path]) -> None:
        self.file, self._cutter = file, cutter
        name, self._key = cache_names(file, f"{_FORMAT} {cutter.identity}")
        self._paths = [root / "steps" / f"{name}.steps" for root in roots]

    def load(self) -> StepTable | None:
        """None if it is missing or its index is damaged. Other damage is found when steps are read."""
        for path in self._paths:
            with suppress(OSError), path.open("rb") as table:
                end = table.seek(-8, os.SEEK_END)
                size = int.from_bytes(table.read(), "little")
                table.seek(max(end - size, 0))
                if (index := unpack_index(table.read()[:-8], self._key)) and index.notes["size"] == end - size:
                    return _table(path, index, end + 8)
        return None

    def try_build(self, chunks: Chunks) -> StepTable | None:
        """None while another thread or process is doing so."""
        with try_lock(self._paths[0].with_suffix(".lock")) as ours:
            return self.load() or self._build(self._paths, chunks) if ours else None

    def restore(self, table: StepTable) -> None:
        """Make it again, if it is missing or damaged."""
        path, digest = Path(table.file.uri), xxhash.xxh3_64()
        with locked(path.with_suffix(".lock")):
            with suppress(DataError):
                left = int(table.rows[-1])
                for chunk in table.file.chunks():
                    digest.update(chunk[: max(left, 0)])
                    left -= len(chunk)
                if digest.intdigest() == table.digest:
                    return
            if self._build([path], File.chunks).digest != table.digest:
                raise changed(self.file.uri)

    def _build(self, paths: list[Path], chunks: Chunks) -> StepTable:
        if is_compressed(self.file, framing.TFRecord()):
            raise DataError("it is compressed, so its steps cannot be read one by one. Decompress it.", self.file.uri)
        faults = []
        for path in paths:
            try:
                with write_atomically(path) as partial, partial.open("wb") as table:
                    index = self._write(table, chunks)
                    packed = pack_index(*index, self._key)
                    table.write(packed + len(packed).to_bytes(8, "little"))
                    return _table(path, index, table.tell())
            except DataError:
                raise
            except OSError as error:
                faults.append(f"{path.parent} ({error.strerror or error})")
        cause = f"the table of its steps cannot be written in {' or '.join(faults)}."
        raise DataError(f"{cause} Set DALI_TORCH_CACHE to a writable folder with room.", self.file.uri)

    def _write(self, table: BinaryIO, chunks: Chunks) -> Indexed:
        records, digest, large = framing.WholeRecords(), xxhash.xxh3_64(), np.zeros(len(self._cutter.keys), np.int64)
        notes: dict[str, Any] = {"steps": [], "rows": [0], "damaged": {}}

        def add(record: U8, offset: int) -> None:
            try:
                steps, part, sizes = self._cut(record, offset, notes["rows"][-1])
            except BadRow as bad:
                steps, part, sizes = 1, np.empty(0, np.uint8), np.zeros_like(large)
                notes["damaged"][str(len(notes["steps"]))] = bad.cause
            digest.update(part.data)
            large[:] += sizes
            notes["steps"].append(steps)
            notes["rows"].append(notes["rows"][-1] + table.write(part.data))

        def passing() -> Iterator[bytes]:
            for chunk in chunks(self.file):
                yield chunk
                for buffer, starts, sizes, position in records.feed(chunk):
                    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                        add(buffer[start : start + size], position + start)

        bounds = framing.scan(passing(), self.file.uri)
        notes |= {"large": large.tolist(), "digest": digest.intdigest(), "size": notes["rows"][-1]}
        return Indexed(bounds, notes)

    def _cut(self, record: U8, offset: int, position: int) -> tuple[int, U8, I64]:
        whole = np.array([0]), np.array([len(record)])
        if self.file.remote and not framing.sound(record, *whole)[0]:  # It may have been damaged in transit.
            record = np.frombuffer(self.file.read(offset, len(record)), np.uint8)
        framing.verify(record, *whole)
        try:
            return self._cutter.cut(record, framing.HEADER, len(record) - 4, offset, position)
        except NotAnEpisode as error:
            raise BadRow(0, str(error)) from None


def _table(path: Path, index: Indexed, size: int) -> StepTable:
    notes = index.notes
    arrays = (np.array(notes[name], np.int64) for name in ("steps", "rows", "large"))
    damaged = {int(number): cause for number, cause in notes["damaged"].items()}
    return StepTable._make((File(str(path), size, ""), notes["digest"], index.offsets, *arrays, damaged))
