"""Listing the members of a tar file from its headers alone, and finding its samples' boundaries."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dali_torch.errors import BadRow, DataError
from dali_torch.formats.compression import begins_compressed, too_many_records
from dali_torch.formats.lookalikes import seems_to_be
from dali_torch.formats.webdataset import headers
from dali_torch.formats.webdataset.headers import BLOCK, BODY, DOT, LONGEST_HEADERS, LONGEST_NAME, NAME, NAME_END, SIZE
from dali_torch.native.jit import I64, U8, Mask

Read = Callable[[int, int], U8]  # The bytes from an offset on: at least so many, unless the file ends. Offsets rise.

NO_STOP = 2**62
_LONGEST_PADDING = 4 << 20  # tar pads to 10 KiB unless told otherwise.
_MEMBERS_A_CALL = 1 << 14
_COPY_AGAIN = "Copy or download the file again."
_CAUSES = {
    headers.SHORT: f"the file ends here with no end marker, so it was cut short. {_COPY_AGAIN}",
    headers.DAMAGED: f"a tar header is damaged. {_COPY_AGAIN}",
    headers.TOO_LONG: f"a member's name is over {LONGEST_NAME:,} bytes, or its headers over 1 MiB. Shorten them.",
    headers.SPARSE: "a member is sparse, or continues another volume. Write the shard without --sparse or -M.",
    headers.MISPLACED: "its bytes are not one sample, so the file is damaged or its index is wrong. Index it again.",
    headers.REPEATED: "two of its members have the same name. Remove one.",
}


@dataclass(frozen=True)
class Members:
    """Those that belong to samples, with the columns in `headers`. `size` is the file's, if its end was reached."""

    table: I64
    names: U8
    size: int | None = None

    @staticmethod
    def joined(parts: Sequence[Members], size: int | None) -> Members:
        table, names = np.concatenate([part.table for part in parts]), np.concatenate([part.names for part in parts])
        shifts = np.cumsum([0, *(len(part.names) for part in parts[:-1])])
        table[:, NAME:] += np.repeat(shifts, [len(part.table) for part in parts])[:, None]
        return Members(table, names, size)

    def lasts(self) -> Mask:
        """Whether each is the last of its sample."""
        lasts = np.ones(len(self.table), bool)
        headers.mark_lasts(self.table, self.names, lasts)
        return lasts

    def bounds(self) -> I64:
        """A sample's bytes run from the end of the one before, and the last one's to the end of the file."""
        last = self.table[self.lasts()]
        return boundaries(last[:, BODY] + last[:, SIZE], self.size or 0)

    def ending(self, row: int) -> str:
        dot, end = self.table[row, DOT], self.table[row, NAME_END]
        return self.names[dot + 1 : end].tobytes().lower().decode(errors="surrogateescape")


def boundaries(ends: I64, size: int) -> I64:
    """From where each sample's last member ends."""
    return np.concatenate([[0], (ends[:-1] + BLOCK - 1) & -BLOCK, [size][: len(ends)]]).astype(np.int64)


def list_members(
    read: Read, name: str, at: int = 0, stop: int = NO_STOP, descriptor: int = -1, most: int | None = None
) -> Members:
    """From the header at `at` to the end of the file, or to the first member whose header is at `stop` or later."""
    parts, wanted, count = [Members(np.empty((0, 5), np.int64), np.empty(0, np.uint8))], BLOCK, 0
    table, names = np.empty((_MEMBERS_A_CALL, 5), np.int64), np.empty(64 * _MEMBERS_A_CALL, np.uint8)

    def error(cause: str) -> DataError:
        return DataError(cause, name, max(int(Members.joined(parts, None).lasts().sum()) - 1, 0))

    try:
        while True:
            window = read(at, wanted)
            found, reached, listed = headers.walk(window, len(window), at, stop, descriptor, table, names)
            if listed:
                parts.append(Members(table[:listed].copy(), names[: table[listed - 1, NAME_END]].copy()))
                if table[listed - 1, BODY] - BLOCK >= stop:
                    return Members.joined(parts, None)
            if most is not None and (count := count + listed) > most:
                raise too_many_records(name, most)
            if found == headers.END:
                return Members.joined(parts, _end_of_padding(read, reached, error))
            if found < headers.SHORT:
                raise error(f"at byte {reached:,}, {_CAUSES[found]}")
            if reached == at and (len(window) < wanted or wanted > LONGEST_HEADERS):
                raise error(_CAUSES[headers.SHORT if len(window) < wanted else headers.TOO_LONG])
            at, wanted = reached, 2 * len(window) if reached == at else BLOCK
    except zlib.error as damage:
        raise error(f"the compressed stream is damaged at or after this record ({damage}). {_COPY_AGAIN}") from damage


def _end_of_padding(read: Read, at: int, error: Callable[[str], DataError]) -> int:
    """Other tools stop at the first block of zeros, and so lose in silence whatever damage has left after it."""
    rest = read(at, _LONGEST_PADDING + 1)
    if rest.any():
        cause = f"data follows the end marker at byte {at:,}, so the file is damaged or is several joined by cat."
        raise error(f"{cause} Copy it again, or join them with tar --concatenate.")
    if len(rest) > _LONGEST_PADDING:
        raise error(f"it holds only zeros from byte {at:,} on, as an unfinished download does. {_COPY_AGAIN}")
    return at + len(rest)


class Stream:
    """A `Read` over chunks that come in order."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._held, self._start = iter(chunks), np.empty(0, np.uint8), 0

    def __call__(self, at: int, size: int) -> U8:
        parts, end = [self._held[at - self._start :]], self._start + len(self._held)
        while end < at + size and (chunk := next(self._chunks, None)) is not None:
            if end + len(chunk) > at:
                parts.append(np.frombuffer(chunk, np.uint8)[max(at - end, 0) :])
            end += len(chunk)
        self._held = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._start = end - len(self._held)
        return self._held


def members_of(sample: bytes) -> dict[str, bytes]:
    """The members of a sound sample's bytes, by their endings."""
    members = list_members(Stream([sample, bytes(BLOCK)]), "")
    spans = members.table[:, [BODY, SIZE]].tolist()
    return {members.ending(row): sample[body : body + size] for row, (body, size) in enumerate(spans)}


def key_of(sample: bytes) -> str:
    """The name, without their endings, that the members of a sound sample share."""
    members = list_members(Stream([sample, bytes(BLOCK)]), "")
    return members.names[slice(*members.table[0, [NAME, DOT]])].tobytes().decode(errors="replace")


def find(buffer: U8, starts: I64, sizes: I64, endings: Sequence[bytes] = (), keyed: bool = False) -> tuple[I64, U8]:
    """The `spans` and `keys` of `headers.find`, with a size of -1 for a member that is absent. Raises `BadRow`."""
    spans = np.full((len(endings) + 1, len(starts), 2), -1)
    keys = np.empty((len(starts) * keyed + 2) * LONGEST_NAME, np.uint8)
    joined, cuts = np.frombuffer(bytearray().join(endings), np.uint8), np.cumsum([0, *map(len, endings)])
    row, fault = headers.find(buffer, starts.copy(), sizes.copy(), joined, cuts, spans, keys)
    if row >= 0:
        raise BadRow(row, _CAUSES[fault])
    return spans, keys


def begins_tar(head: bytes) -> bool:
    window, table = np.frombuffer(bytearray(head[:BLOCK]), np.uint8), np.empty((1, 5), np.int64)
    found = headers.walk(window, len(window), 0, NO_STOP, -1, table, np.empty(LONGEST_NAME, np.uint8))[0]
    return len(window) == BLOCK and found != headers.DAMAGED


class Tar:
    """WebDataset's shards as a `Container`. A payload is a sample's members with their headers."""

    suffix = ".tar"

    def is_compressed(self, head: bytes, name: str) -> bool:
        if begins_tar(head):
            return False
        if begins_compressed(head):
            return True
        if what := seems_to_be(head):
            raise DataError(f"this is not a tar file. It seems to be {what}.", name)
        raise DataError(f"it does not begin with a tar header, so it is damaged or is no tar file. {_COPY_AGAIN}", name)

    def scan(self, chunks: Iterable[bytes], name: str, most: int | None = None) -> I64:
        return list_members(Stream(chunks), name, most=most).bounds()

    def unframe(self, buffer: U8, starts: I64, sizes: I64) -> tuple[I64, I64]:
        find(buffer, starts, sizes)
        return starts, sizes
