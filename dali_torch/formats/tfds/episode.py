"""Cutting an episode into steps, and joining steps into a shorter episode.

An episode is one Example, whose lists hold the values of all its steps. A piece is the bytes that one step has in one
list: packed numbers, or strings with their tags. So the pieces of any steps, end to end, are again such a list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dali_torch.batch.features import Bytes, Float32, value_count
from dali_torch.formats.example import kernels as wire
from dali_torch.formats.example.explain import NOT_AN_EXAMPLE
from dali_torch.formats.example.kernels import field, locate, varint
from dali_torch.formats.tfds.decoding import Storage
from dali_torch.formats.tfrecord.crc import masked_crc
from dali_torch.native.jit import I64, U8, copy_bytes, inline, kernel, store_le64

#: A step has one for each list. A negative offset is `~` of one in the table, which has a copy of each small piece.
PIECE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
_SMALL = 256
_KIND, _COUNT, _COUNTED_BY = range(3)  # A list with a count of 0 is whole in every step.
_LENGTH = 5  # The bytes of a length in a header. A varint may be padded, so that headers have a fixed size.
_UNKNOWN_FIELD = 0x1A


class NotAnEpisode(Exception):
    """Its argument says why."""


def _tag(storage: Storage) -> int:
    return wire.BYTES_LIST if storage.kind is Bytes else wire.FLOAT_LIST if storage.kind is Float32 else wire.INT64_LIST


class Cutter:
    """`lists` have the steps as their outermost sequence, unless their depth is 0. Lengths come before their values."""

    def __init__(self, lists: Sequence[Storage]) -> None:
        self.keys = [each.key for each in lists]
        self._table = wire.key_table([(wire.CONTEXT, key.encode()) for key in self.keys])
        plan = [
            (
                _tag(each),
                value_count(each.shape) if each.depth else 0,
                self.keys.index(each.counted_by) if each.depth and each.counted_by else -1,
            )
            for each in lists
        ]
        self._plan = np.array(plan, np.int64)
        self.identity = repr((self.keys, self._plan.tolist()))

    def cut(self, buffer: U8, start: int, stop: int, shift: int, position: int) -> tuple[int, U8, I64]:
        """An episode's steps, its part of a table, and the bytes of each list that stay in the file.

        The part, which is to lie at `position`, has the steps' pieces and then the copies. The file's offsets are
        `shift` more than those of `buffer`.
        """
        fault, bounds = _cut(buffer, start, stop, *self._table, self._plan)
        if fault == -2:
            raise NotAnEpisode(NOT_AN_EXAMPLE)
        if fault >= 0:
            key, (_, count, counted_by) = self.keys[fault], self._plan.T
            first = self.keys[int(np.argmax((count > 0) & (counted_by < 0)))]
            steps = f", if there are {len(bounds)} steps as in {first!r}" * bool(len(bounds) and key != first)
            raise NotAnEpisode(f"{key!r} does not hold what features.json says{steps}. Write the episode again.")
        return len(bounds), *_tabulate(buffer, bounds, shift, position)


@inline
def _list_span(buffer: U8, at: int, end: int, kind: int) -> tuple[Any, Any]:
    """Where an entry's values lie, or a start of -1 unless they are of this kind and in one run."""
    start = stop = 0
    while at < end:
        tag, list_at, at = field(buffer, at, end)
        while tag == wire.VALUE and list_at < at:
            stored, first, list_at = field(buffer, list_at, at)
            if stored != kind or stop:
                return -1, 0
            start, stop = first, list_at
    if kind == wire.BYTES_LIST or start == stop:
        return start, stop
    tag, first, last = field(buffer, start, stop)
    return (first if tag == wire.ENTRY and last == stop else -1), stop


@inline
def _skip(buffer: U8, at: int, end: int, kind: int, count: int) -> tuple[Any, Any, Any]:
    """Pass up to `count` values. Gives the position after them, or -1, their number and, for lengths, their sum."""
    if kind == wire.FLOAT_LIST:
        passed = min(count, (end - at) >> 2)
        return at + 4 * passed, passed, 0
    passed = total = 0
    while passed < count and at < end:
        if kind == wire.INT64_LIST:
            value, at = varint(buffer, at, end)
            total += np.int64(min(value, np.uint64(1 << 31)))  # type: ignore[assignment]
        else:
            tag, _, at = field(buffer, at, end)
            at = end + 1 if tag != wire.ENTRY else at
        passed += 1
    return (at if at <= end else -1), passed, total


@kernel
def _cut(buffer: U8, start: int, stop: int, slots: I64, words: Any, plan: I64) -> tuple[int, I64]:
    """The list at fault (-1 for none, -2 for all), and the span in `buffer` of each step's piece of each list."""
    lists, steps = len(plan), -1
    spans, bounds = np.empty((1, lists, 2), np.int64), np.empty((0, lists, 2), np.int64)
    if not locate(buffer, start, stop, False, slots, words, spans, np.uint64(0)):
        return -2, bounds
    for key in range(lists):
        first, last = _list_span(buffer, spans[0, key, 0], spans[0, key, 1], plan[key, _KIND])
        if first < 0:
            return key, bounds
        spans[0, key, 0], spans[0, key, 1] = first, last
        if steps <= 0 and plan[key, _COUNT] and plan[key, _COUNTED_BY] < 0:
            steps = _skip(buffer, first, last, plan[key, _KIND], stop)[1] // plan[key, _COUNT]
    steps = max(steps, 0)
    bounds, totals = np.empty((steps, lists, 2), np.int64), np.empty((lists, steps), np.int64)
    for key in range(lists):
        at, last, count, counter = spans[0, key, 0], spans[0, key, 1], plan[key, _COUNT], plan[key, _COUNTED_BY]
        for step in range(steps):
            bounds[step, key, 0], bounds[step, key, 1] = at, last
            if count:
                wanted = count * (min(totals[counter, step], 1 << 31) if counter >= 0 else 1)
                at, passed, totals[key, step] = _skip(buffer, at, last, plan[key, _KIND], wanted)
                if at < 0 or passed != wanted:
                    return key, bounds
                bounds[step, key, 1] = at
        if count and at != last:
            return key, bounds
    return -1, bounds


@kernel
def _tabulate(buffer: U8, bounds: I64, shift: int, position: int) -> tuple[U8, I64]:
    steps, lists, _ = bounds.shape
    used = room = 16 * steps * lists
    for step in range(steps):
        for key in range(lists):
            size = bounds[step, key, 1] - bounds[step, key, 0]
            room += size * (size <= _SMALL)
    part, large = np.empty(room, np.uint8), np.zeros(lists, np.int64)
    for key in range(lists):
        offset, checksum = 0, np.uint64(0)
        for step in range(steps):
            start, stop = bounds[step, key, 0], bounds[step, key, 1]
            if not step or start != bounds[step - 1, key, 0] or stop != bounds[step - 1, key, 1]:
                offset, checksum = start + shift, masked_crc(buffer, start, stop)
                if stop - start <= _SMALL:
                    if start < stop:
                        copy_bytes(part, used, buffer, start, stop - start)
                    offset, used = ~(position + used), used + stop - start
            large[key] += (stop - start) * (offset >= 0)
            at = 16 * (step * lists + key)
            store_le64(part, at, np.uint64(offset))
            store_le64(part, at + 8, checksum << np.uint64(32) | np.uint64(stop - start))
    return part[:used], large


@kernel
def first_damaged(buffer: U8, starts: I64, sizes: I64, checksums: I64) -> int:
    """The first piece with a wrong checksum, or -1. None may end within the buffer's first 8 bytes."""
    for number in range(len(starts)):
        if masked_crc(buffer, starts[number], starts[number] + sizes[number]) != np.uint64(checksums[number]):
            return number
    return -1


class Joiner:
    """Lays out Examples that have `counts[i]` pieces, end to end, in the list `lists[i]`.

    Each list comes as an Example of its own, since messages that follow each other merge.
    """

    def __init__(self, lists: Sequence[Storage], counts: Sequence[int]) -> None:
        headers, lengths = [], []
        for each in lists:
            key, blank = each.key.encode(), bytes(_LENGTH)
            tags = [wire.CONTEXT, wire.ENTRY, wire.VALUE, _tag(each), wire.ENTRY][: 4 + (each.kind is not Bytes)]
            fields = [bytes([tag]) + blank for tag in tags]
            size = bytes(len(key) >> 7 * at & 0x7F | 0x80 * (at < _LENGTH - 1) for at in range(_LENGTH))
            fields[2] = bytes([wire.KEY]) + size + key + fields[2]
            ends = np.cumsum(list(map(len, fields))).tolist()
            headers.append(b"".join(fields))
            lengths.append([*ends, ends[-1]][:5])
        self._headers, self._length_ends = np.frombuffer(b"".join(headers), np.uint8), np.array(lengths)
        self._header_sizes, self._counts = np.array(list(map(len, headers))), np.array(counts, np.int64)

    def size(self, sizes: I64) -> int:
        """Of the Examples whose pieces have these sizes, `[Examples, pieces]`."""
        return int(sizes.sum()) + len(sizes) * len(self._headers)

    def lay_out(self, sizes: I64, buffer: U8) -> tuple[I64, I64]:
        """Writes all but the pieces. Gives where each of those belongs, and the Examples' boundaries."""
        return _lay_out(sizes, self._counts, self._headers, self._header_sizes, self._length_ends, buffer)


@kernel
def _lay_out(sizes: I64, counts: I64, headers: U8, header_sizes: I64, length_ends: I64, buffer: U8) -> tuple[I64, I64]:
    starts, bounds, at = np.empty_like(sizes), np.zeros(len(sizes) + 1, np.int64), 0
    for row in range(len(sizes)):
        piece = header = 0
        for key in range(len(counts)):
            first, at = at, at + header_sizes[key]
            copy_bytes(buffer, first, headers, header, header_sizes[key])
            header += header_sizes[key]
            for _ in range(counts[key]):
                starts[row, piece], at, piece = at, at + sizes[row, piece], piece + 1
            for number in range(length_ends.shape[1]):
                end = first + length_ends[key, number]
                for byte in range(_LENGTH):
                    buffer[end - _LENGTH + byte] = (at - end) >> 7 * byte & 0x7F | 0x80 * (byte < _LENGTH - 1)
            if at == first + header_sizes[key]:  # An optional value is absent, and an empty list may as well be.
                buffer[first] = _UNKNOWN_FIELD
        bounds[row + 1] = at
    return starts, bounds
