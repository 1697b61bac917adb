"""Counting what any number of Examples hold under each key. It is quick enough to run while a file is indexed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dali_torch.formats.example import kernels as wire
from dali_torch.formats.example.kernels import MALFORMED, NO_KIND, field, key_hash, read_list
from dali_torch.formats.tfrecord.framing import FRAMING, HEADER, WholeRecords, sound
from dali_torch.native.jit import I64, U8, inline, kernel

MOST_KEYS = 1 << 14
_SLOT_BITS = 15
_MANY = 1 << 62

# A key's row has a `Tally`, the same for the present record alone, and what is needed to find the key and its value.
_HELD, _WHOLE, _KINDS, _FEWEST, _MOST, _PRESENT = 0, 1, 2, 5, 6, 7
_HASH, _SECTION, _KEY_START, _KEY_STOP, _LAST_RECORD, _AT, _END, _COLUMNS = range(14, 22)
_RECORDS, _MALFORMED, _ODD, _KEYS, _OVERFLOWED = range(5)


class Tally(NamedTuple):
    """For one key. The kinds count lists of values, of which a feature list has one a step."""

    held: int  # Records that have the key.
    whole: int  # Those in which it has a kind, in every step.
    strings: int
    floats: int
    integers: int
    fewest: int  # Values in a list that has a kind.
    most: int

    def plus(self, other: Tally) -> Tally:
        sums = (mine + theirs for mine, theirs in zip(self[:_FEWEST], other, strict=False))
        return Tally._make((*sums, min(self.fewest, other.fewest), max(self.most, other.most)))


class Counts(NamedTuple):
    """What a census found. JSON turns it into lists, which `merged` takes too."""

    records: int
    malformed: int
    odd: int  # Records that parse, but that no writer of Examples would give.
    complete: bool  # False if there were more than `MOST_KEYS` keys.
    tallies: list[tuple[str, bool, Tally]]  # With each key, whether it is a feature list's.


def merged(parts: Iterable[Any]) -> Counts:
    totals, complete = np.zeros(3, np.int64), True
    tallies: dict[tuple[str, bool], Tally] = {}
    for part in map(Counts._make, parts):
        totals, complete = totals + part[:3], complete and part.complete
        for key, sequence, numbers in part.tallies:
            tally, known = Tally._make(numbers), tallies.get((key, sequence))
            tallies[key, sequence] = known.plus(tally) if known else tally
    return Counts._make((*totals.tolist(), complete, [(*name, tallies[name]) for name in sorted(tallies)]))


class Census:
    """Takes payloads, or as an `Observer` a TFRecord stream, whose damaged records it passes over."""

    def __init__(self) -> None:
        self._slots, self._rows = np.zeros(1 << _SLOT_BITS, np.int64), np.empty((MOST_KEYS, _COLUMNS), np.int64)
        self._totals, self._records = np.zeros(5, np.int64), WholeRecords()
        self._names: list[tuple[str, bool]] = []

    def feed(self, chunk: bytes) -> None:
        for buffer, starts, sizes, _ in self._records.feed(chunk):
            right = sound(buffer, starts, sizes)
            self.count(buffer, starts[right] + HEADER, sizes[right] - FRAMING)

    def count(self, buffer: U8, starts: I64, sizes: I64) -> None:
        """The payloads lie inside `buffer`, which has at least 8 bytes."""
        _count(buffer, starts, sizes, self._slots, self._rows, self._totals)
        for section, start, stop in self._rows[len(self._names) : self._totals[_KEYS], _SECTION:_LAST_RECORD].tolist():
            self._names.append((buffer[start:stop].tobytes().decode(errors="surrogateescape"), section == wire.LISTS))

    def findings(self) -> Counts:
        tallies = map(Tally._make, self._rows[: len(self._names), :_PRESENT].tolist())
        found = [(*name, tally) for name, tally in zip(self._names, tallies, strict=True) if tally.held]
        return Counts._make((*self._totals[:_KEYS].tolist(), not self._totals[_OVERFLOWED], found))


@inline
def _row_of(buffer: U8, start: int, stop: int, section: int, slots: I64, rows: I64, totals: I64) -> Any:
    """A key's row, which is added if need be. -1 if there is no room."""
    mixed = key_hash(buffer, start, stop, section)
    slot = np.int64(mixed >> 64 - _SLOT_BITS)
    while slots[slot]:
        if rows[slots[slot] - 1, _HASH] == np.int64(mixed):
            return slots[slot] - 1
        slot = (slot + 1) & (len(slots) - 1)
    row = totals[_KEYS]
    if row == len(rows):
        totals[_OVERFLOWED] = 1
        return -1
    for column in range(_COLUMNS):
        rows[row, column] = 0
    rows[row, _FEWEST], rows[row, _HASH], rows[row, _SECTION] = _MANY, np.int64(mixed), section
    rows[row, _KEY_START], rows[row, _KEY_STOP] = start, stop
    slots[slot] = totals[_KEYS] = row + 1
    return row


@inline
def _measure(buffer: U8, at: int, end: int, wrapper: int, rows: I64, row: int, nothing: U8) -> bool:
    """Add the Feature under the tag `wrapper` to the present record's tally. False if it is malformed."""
    kind, count = NO_KIND, 0
    while at < end:
        tag, list_at, at = field(buffer, at, end)
        while tag == wrapper and list_at < at:
            stored, start, list_at = field(buffer, list_at, at)
            if stored == MALFORMED:
                return False
            if stored in (wire.BYTES_LIST, wire.FLOAT_LIST, wire.INT64_LIST):
                shift = 4 if stored == wire.BYTES_LIST else 2 if stored == wire.FLOAT_LIST else 3
                size = read_list(buffer, start, list_at, 1 << shift, np.uint64(0), nothing, 0, 0)
                if size < 0:
                    return False
                kind, count = stored, (size >> shift) + count * (stored == kind)
    if kind == NO_KIND:
        rows[row, _PRESENT + _WHOLE] = 0
    else:
        rows[row, _PRESENT + _KINDS + (kind >> 3) - 1] += 1
        rows[row, _PRESENT + _FEWEST] = min(rows[row, _PRESENT + _FEWEST], count)
        rows[row, _PRESENT + _MOST] = max(rows[row, _PRESENT + _MOST], count)
    return True


@inline
def _measure_entry(buffer: U8, rows: I64, row: int, nothing: U8) -> bool:
    for column in range(_PRESENT):
        rows[row, _PRESENT + column] = column <= _WHOLE
    rows[row, _PRESENT + _FEWEST] = _MANY
    at, end = rows[row, _AT], rows[row, _END]
    if rows[row, _SECTION] == wire.CONTEXT:
        return _measure(buffer, at, end, wire.VALUE, rows, row, nothing)
    while at < end:
        tag, step_at, at = field(buffer, at, end)
        while tag == wire.VALUE and step_at < at:
            inner, _, stop = field(buffer, step_at, at)
            if inner == MALFORMED:
                return False
            if inner == wire.STEP and not _measure(buffer, step_at, stop, wire.STEP, rows, row, nothing):
                return False
            step_at = stop
    return True


@kernel
def _count(buffer: U8, starts: I64, sizes: I64, slots: I64, rows: I64, totals: I64) -> None:
    """`bad` and `odd` have a bit for each section: to an Example, that of the lists may hold anything."""
    touched, nothing = np.empty(len(rows), np.int64), np.empty(0, np.uint8)
    for record in range(len(starts)):
        totals[_RECORDS] += 1
        at, end = starts[record], starts[record] + sizes[record]
        count = bad = odd = found = 0
        while at < end:
            section, entry_at, at = field(buffer, at, end)
            bit = 1 if section == wire.CONTEXT else 2 if section == wire.LISTS else 4
            bad, odd = bad | (section == MALFORMED), odd | (bit & 4)
            while entry_at < at and bit < 4:
                tag, first, entry_at = field(buffer, entry_at, at)
                part_at, key_start, key_stop, parts, others = first, 0, 0, 0, 0
                while tag == wire.ENTRY and part_at < entry_at:
                    inner, start, part_at = field(buffer, part_at, entry_at)
                    if inner == wire.KEY:
                        key_start, key_stop, parts = start, part_at, parts | 1
                    elif inner == wire.VALUE:
                        parts |= 2
                    else:
                        others, bad = 1, bad | bit * (inner == MALFORMED)
                bad, odd = bad | bit * (tag == MALFORMED), odd | bit * (parts != 3 or others)
                row = _row_of(buffer, key_start, key_stop, section, slots, rows, totals) if tag == wire.ENTRY else -1
                if row >= 0:
                    if rows[row, _LAST_RECORD] != totals[_RECORDS]:
                        touched[count], count = row, count + 1
                    rows[row, _LAST_RECORD], rows[row, _AT], rows[row, _END] = totals[_RECORDS], first, entry_at
                    found |= bit
        for number in range(count):
            if not _measure_entry(buffer, rows, touched[number], nothing):
                bad |= 1 if rows[touched[number], _SECTION] == wire.CONTEXT else 2
        if bad & 1 or (bad and not found & 1):
            totals[_MALFORMED] += 1
            continue
        totals[_ODD] += bool(odd & 1 or (odd & 2 and not found & 1) or (odd and not found))
        for number in range(count):
            row = touched[number]
            if rows[row, _SECTION] == wire.CONTEXT or not (bad | odd) & 2:
                for column in range(_FEWEST):
                    rows[row, column] += rows[row, _PRESENT + column]
                rows[row, _FEWEST] = min(rows[row, _FEWEST], rows[row, _PRESENT + _FEWEST])
                rows[row, _MOST] = max(rows[row, _MOST], rows[row, _PRESENT + _MOST])
