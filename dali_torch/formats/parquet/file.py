"""A Parquet file in any store: its footer, and some columns of some row groups, a piece at a time."""

from __future__ import annotations

import io
import mmap
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dali_torch.errors import DataError
from dali_torch.formats.lookalikes import seems_to_be
from dali_torch.formats.parquet.schema import Leaf, leaves_of
from dali_torch.storage.files import File
from dali_torch.storage.readahead import BLOCK_BYTES, RangeCache

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_USUAL_FOOTER, _LARGEST_FOOTER = 32 << 10, 512 << 20
READ_WHOLE = 32 << 20  # Column chunks of up to so many bytes in all are read at once, and larger ones in blocks.
_LONGEST_GAP = 8 << 10  # Unwanted bytes between two chunks that are fetched to save a request.
_COPY_AGAIN = "Copy or download the file again."


class Damaged(DataError):
    """pyarrow cannot make sense of a file's bytes."""


@contextmanager
def reading(file: File, what: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise Damaged(f"{what} is damaged ({reason}). {_COPY_AGAIN}", file.uri) from None


@dataclass(frozen=True)
class Footer:
    metadata: pq.FileMetaData
    schema: pa.Schema
    leaves: list[Leaf]
    stored: bytes


@lru_cache(64)
def footer_of(file: File, cache: RangeCache | None = None) -> Footer:
    tail = _read(file, cache, max(file.size - _USUAL_FOOTER, 0), min(file.size, _USUAL_FOOTER)).to_pybytes()
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        raise _not_parquet(file, tail)
    if size > _LARGEST_FOOTER:
        raise DataError(
            f"its footer is over the limit of {_LARGEST_FOOTER >> 20} MiB. Write larger row groups.", file.uri
        )
    stored = tail[-size:] if size <= len(tail) else _read(file, cache, file.size - size, size).to_pybytes()
    with reading(file, "its footer"):
        opened = pq.ParquetFile(pa.BufferReader(_MAGIC + stored))
        footer = Footer(opened.metadata, opened.schema_arrow, leaves_of(opened.schema_arrow), stored)
        if len(footer.leaves) != footer.metadata.num_columns:
            raise OSError("its two schemas differ")
    return footer


def check_chunks(file: File, footer: Footer) -> None:
    """pyarrow aborts the process if asked about a column chunk with contradictory metadata. Its reader only raises.

    So the reader is started first, on zeros of the file's size. That it finds no pages there is of no interest.
    """
    zeros = pa.BufferReader(mmap.mmap(-1, file.size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    try:
        next(pq.ParquetFile(zeros, metadata=footer.metadata, pre_buffer=True).iter_batches(1, use_threads=False), None)
    except (pa.ArrowException, OSError) as error:
        if re.search("histogram|Unencoded|metadata|columns|encrypted", str(error)):
            raise


def _not_parquet(file: File, tail: bytes) -> DataError:
    head = file.read(0, min(file.size, 512))
    if tail.endswith(_ENCRYPTED):
        return DataError("it is encrypted. Decrypt it first.", file.uri)
    if head.startswith(_MAGIC):
        return DataError(f"it has no footer, so it was cut short or is still being written. {_COPY_AGAIN}", file.uri)
    what = seems_to_be(head)
    return DataError(
        f"this is not a Parquet file. {f'It seems to be {what}.' if what else 'Check the path.'}", file.uri
    )


def _read(file: File, cache: RangeCache | None, offset: int, size: int) -> pa.Buffer:
    buffer = pa.allocate_buffer(size)  # Arrow's pool reuses memory, and so saves the page faults.
    if cache and file.remote:
        cache.read_into(file, offset, memoryview(buffer))
    else:
        file.read_into(offset, memoryview(buffer))
    return buffer


class Pieces(io.RawIOBase):
    """The leaves `names` of some row groups, in `batches` of `rows` rows at most. To pyarrow it is the file.

    Neighbouring chunks of a remote file come in one request. `fetched` has the offset and size of each read so far.
    """

    def __init__(self, file: File, cache: Any, groups: range, names: Sequence[tuple[str, ...]], rows: int):
        self._file, self._cache, self._position = file, cache, 0
        self._footer, self._groups, self._rows = footer_of(file, cache), groups, rows
        self._columns = [number for number, leaf in enumerate(self._footer.leaves) if leaf.names in names]
        self._spans: list[list[int]] = []
        self._held: dict[int, pa.Buffer] = {}
        self.fetched: list[tuple[int, int]] = []

    def batches(self) -> Iterator[pa.RecordBatch]:
        metadata = self._footer.metadata
        with reading(self._file, "its row group"):
            chunks = sorted(_span(metadata.row_group(g).column(c)) for g in self._groups for c in self._columns)
            whole = sum(stop - start for start, stop in chunks) <= READ_WHOLE
            for start, stop in chunks if whole and self._file.remote else ():
                if self._spans and start - self._spans[-1][1] <= _LONGEST_GAP:
                    self._spans[-1][1] = max(self._spans[-1][1], stop)
                else:
                    self._spans.append([start, stop])
            block = max(READ_WHOLE // 2 // max(len(self._columns), 1) * self._file.remote, BLOCK_BYTES)
            options = {"buffer_size": 0 if whole else block, "pre_buffer": False}
            opened = pq.ParquetFile(self, metadata=metadata, page_checksum_verification=True, **options)
            paths = [metadata.schema.column(number).path for number in self._columns]
            for batch in opened.iter_batches(self._rows, list(self._groups), paths, use_threads=False):
                batch.validate()
                yield batch

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start = min(self._position, self._file.size)
        self._position = stop = min(start + size, self._file.size)
        number = bisect_right(self._spans, [start, self._file.size + 1]) - 1
        if number < 0 or not 0 <= self._spans[number][0] <= stop <= self._spans[number][1] <= self._file.size:
            return self._fetch(start, stop)
        if number not in self._held:
            self._held[number] = self._fetch(*self._spans[number])
        return self._held[number].slice(start - self._spans[number][0], stop - start)

    def _fetch(self, start: int, stop: int) -> pa.Buffer:
        self.fetched.append((start, stop - start))
        return _read(self._file, self._cache, start, stop - start)


def _span(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size
