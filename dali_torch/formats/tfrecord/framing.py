"""TFRecord framing: a u64 length, its checksum, the payload and its checksum."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from dali_torch.errors import BadRow, DataError
from dali_torch.formats.compression import begins_compressed, too_many_records
from dali_torch.formats.container import SNIFF_SIZE
from dali_torch.formats.lookalikes import seems_to_be
from dali_torch.formats.tfrecord.crc import masked_crc, masked_crc_of_word
from dali_torch.native.jit import I64, U8, Mask, inline, kernel, load_le32, load_le64

HEADER = 12
FRAMING = 16
MAX_PAYLOAD = 2**31  # Protobuf's own limit on a message.

_BAD_HEADER, _WRONG_SIZE, _BAD_PAYLOAD, _TOO_LARGE = -1, -2, -3, -4
_COPY_AGAIN = "Copy or download the file again."
_CAUSES = {
    _BAD_HEADER: f"the checksum of its length is wrong, so the file is damaged. {_COPY_AGAIN}",
    _WRONG_SIZE: "its stored length is not the one in the index. Make the index again, or leave it out.",
    _BAD_PAYLOAD: f"the checksum of its payload is wrong, so the file is damaged. {_COPY_AGAIN}",
    _TOO_LARGE: f"it is larger than the limit of {MAX_PAYLOAD >> 30} GiB a record. Write it as several records.",
}


@inline
def size_at(data: U8, at: int) -> int:
    """For kernels: the framed size of the record whose header is at `at`, or a negative code for its fault."""
    length = load_le64(data, at)
    if masked_crc_of_word(length) != load_le32(data, at + 8):
        return _BAD_HEADER
    return _TOO_LARGE if length > np.uint64(MAX_PAYLOAD) else np.int64(length) + FRAMING  # type: ignore[return-value]


@kernel
def _first_fault(buffer: U8, starts: I64, sizes: I64) -> tuple[int, int]:
    for row in range(len(starts)):
        start, size = starts[row], sizes[row]
        if start < 0 or size < FRAMING or size > len(buffer) - start:
            return row, _WRONG_SIZE
        stored = size_at(buffer, start)
        if stored != size:
            return row, stored if stored < 0 else _WRONG_SIZE
        end = start + size - 4
        if masked_crc(buffer, start + HEADER, end) != load_le32(buffer, end):
            return row, _BAD_PAYLOAD
    return 0, 0


def verify(buffer: U8, starts: I64, sizes: I64) -> None:
    """Check the length and both checksums of framed records, and raise `BadRow` for the first bad one."""
    if len(starts) != len(sizes):
        raise ValueError(f"There are {len(starts)} starts but {len(sizes)} sizes.")
    row, fault = _first_fault(buffer, np.ascontiguousarray(starts), np.ascontiguousarray(sizes))
    if fault:
        raise BadRow(row, _CAUSES[fault])


@kernel
def sound(buffer: U8, starts: I64, sizes: I64) -> Mask:
    """Which of the records that `WholeRecords` gave have the right checksum."""
    right = np.empty(len(starts), np.bool_)
    for row in range(len(starts)):
        end = starts[row] + sizes[row] - 4
        right[row] = masked_crc(buffer, starts[row] + HEADER, end) == load_le32(buffer, end)
    return right


@kernel
def _follow_headers(data: U8, ends: I64) -> tuple[int, int]:
    """Note where each record ends whose header lies in `data`. Returns their count and any fault."""
    at = count = 0
    while at + HEADER <= len(data):
        size = size_at(data, at)
        if size < 0:
            return count, size
        at += size
        ends[count] = at
        count += 1
    return count, 0


def _record_ends(data: bytes | memoryview) -> tuple[I64, int]:
    ends = np.empty(len(data) // FRAMING + 1, np.int64)
    count, fault = _follow_headers(np.frombuffer(memoryview(data).toreadonly(), np.uint8), ends)
    return ends[:count], fault


def framed_size(header: bytes) -> int | None:
    """The size, with framing, of the record that begins with these bytes. None if they are no valid header."""
    ends, _ = _record_ends(header[:HEADER])
    return int(ends[0]) if len(ends) else None


def scan(chunks: Iterable[bytes], name: str, most: int | None = None) -> I64:
    """The n + 1 record boundaries of a plain stream. Lengths are checked here, and payloads when they are read."""
    found = [np.zeros(1, np.int64)]
    records = boundary = seen = 0
    head = partial = b""  # The stream's first bytes, and a header that a chunk's end has split.
    try:
        for chunk in chunks:
            head += chunk[: SNIFF_SIZE - len(head)]
            skip = boundary - seen
            data = partial + chunk if partial else memoryview(chunk)[skip:]
            seen += len(chunk)
            ends, fault = _record_ends(data)
            records += len(ends)
            if fault:
                raise _not_records(head, name) if records == 0 else DataError(_CAUSES[fault], name, records)
            if most is not None and records > most:
                raise too_many_records(name, most)
            if len(ends):
                found.append(ends + boundary)
                boundary += int(ends[-1])
            partial = bytes(data[len(data) - (seen - boundary) :]) if boundary < seen else b""
    except zlib.error as error:
        cause = f"the compressed stream is damaged at or before this record ({error}). {_COPY_AGAIN}"
        raise DataError(cause, name, records - (boundary > seen)) from error
    if boundary != seen:
        cause = f"the file ends in the middle of this record, so it was cut short. {_COPY_AGAIN}"
        raise DataError(cause, name, records - (boundary > seen))
    return np.concatenate(found)


class WholeRecords:
    """Finds whole records in the chunks of a plain stream. It stops at a bad header, which `scan` reports."""

    def __init__(self) -> None:
        self._head, self._stopped = b"", False  # A header that a chunk's end has split.
        self._record: U8 | None = None  # One that a chunk's end has split, of which `_filled` bytes have come.
        self._filled = self._position = 0

    def feed(self, chunk: bytes) -> Iterator[tuple[U8, I64, I64, int]]:
        """Read-only buffers, the starts and sizes of framed records in each, and its position in the stream."""
        data, self._head = np.frombuffer(memoryview(self._head + chunk).toreadonly(), np.uint8), b""
        if (record := self._record) is not None:
            part = data[: len(record) - self._filled]
            record[self._filled :][: len(part)] = part
            self._filled, data = self._filled + len(part), data[len(part) :]
            if self._filled < len(record):
                return
            self._record, record.flags.writeable = None, False
            yield self._whole(record, np.array([0, len(record)]))
        if self._stopped:
            return
        ends, fault = _record_ends(data.data)
        bounds, self._stopped = np.concatenate([[0], ends[ends <= len(data)]]), bool(fault)
        if len(bounds) > 1:
            yield self._whole(data, bounds)
        rest = data[bounds[-1] :]
        if len(bounds) <= len(ends):
            self._record, self._filled = np.empty(ends[-1] - bounds[-1], np.uint8), len(rest)
            self._record[: len(rest)] = rest
        elif not fault:
            self._head = rest.tobytes()

    def _whole(self, buffer: U8, bounds: I64) -> tuple[U8, I64, I64, int]:
        position, self._position = self._position, self._position + int(bounds[-1])
        return buffer, bounds[:-1], np.diff(bounds), position


def is_compressed(head: bytes, name: str) -> bool:
    """Whether a file that begins with these `SNIFF_SIZE` bytes is GZIP or ZLIB. Raises if it is not plain either."""
    # A plain file can begin with either magic number, so its checksum is asked first.
    if not head or framed_size(head) is not None:
        return False
    if begins_compressed(head):
        return True
    raise _not_records(head, name)


def _not_records(head: bytes, name: str) -> DataError:
    if _record_ends(head[:HEADER])[1] == _TOO_LARGE:
        return DataError(_CAUSES[_TOO_LARGE], name, 0)
    if what := seems_to_be(head):
        return DataError(f"this is not a TFRecord file. It seems to be {what}.", name)
    fault = "the file ends inside its header" if len(head) < HEADER else "the checksum of its length is wrong"
    return DataError(f"{fault}, so the file is damaged or is not a TFRecord file. {_COPY_AGAIN}", name, 0)


class TFRecord:
    """TFRecord as a `Container`."""

    suffix = ".tfrecord"
    is_compressed, scan = staticmethod(is_compressed), staticmethod(scan)

    def unframe(self, buffer: U8, starts: I64, sizes: I64) -> tuple[I64, I64]:
        verify(buffer, starts, sizes)
        return starts + HEADER, sizes - FRAMING
