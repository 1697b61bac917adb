"""The loops that find and decode the features of Examples.

A span is a (start, stop) pair of positions in the batch's buffer, which holds at least 8 bytes. Every field is checked
against the end of the message round it, and every write against the room that it was given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from dali_torch.native.jit import I64, U8, U64, borrowed, copy_bytes, inline, kernel, load_le32, load_le64, store_le64
from dali_torch.native.numba_internals import HELPER_OPTIONS, trailing_zeros

# Tags of length-delimited fields 1, 2 and 3, by the message that they appear in.
CONTEXT, LISTS = 0x0A, 0x12
ENTRY = 0x0A
KEY, VALUE = 0x0A, 0x12
STEP = 0x0A
BYTES_LIST, FLOAT_LIST, INT64_LIST = 0x0A, 0x12, 0x1A
_CHUNK, _ONE_FLOAT, _ONE_INT = 0x0A, 0x0D, 0x08
NO_KIND, MALFORMED = 0, -1

# A plan has one row a column. WIDTH is the bytes that a value takes in the output: 8 for an int, 4 for a float, 16 for
# a string's span and 1 for its bytes. COUNT is the values in a record, or what their number must be a multiple of.
# DEFAULT is a position in the array of defaults, or -1. OFFSET is added to ints.
SPAN, KIND, WIDTH, ACTION, COUNT, DEFAULT, OFFSET = range(7)
FIXED, MEASURE, FILL = range(3)  # Write COUNT values; write only their number, as an int64; write all that there are.
SPAN_WIDTH = 16

TILE = 32  # Records that are located and then decoded together, while they are in the CPU's cache. A power of two.

# In the six bytes that come before a short list's values: what each of the three lengths adds to the values' size.
_LENGTHS, _EACH_LENGTH = 4 << 8 | 2 << 24, 1 << 8 | 1 << 24 | 1 << 40

_ONE, _THREE = np.uint64(1), np.uint64(3)
_TOP_BITS = np.uint64(0x8080808080808080)
_LOW_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)
_ODD_8, _ODD_16 = np.uint64(0xFF00FF00FF00FF00), np.uint64(0xFFFF0000FFFF0000)
_LOW_32 = np.uint64(0xFFFFFFFF)
_MIX = np.uint64(0x9E3779B97F4A7C15)


class KeyTable(NamedTuple):
    """An open-addressed hash table, so that the order of keys in a record costs nothing."""

    slots: I64  # A position in `words`, or -1.
    words: U64  # For each key: its number, its size and section, then its bytes.


def key_table(keys: Sequence[tuple[int, bytes]]) -> KeyTable:
    """A table of distinct (CONTEXT or LISTS, key) pairs, which `_find_key` searches with the same hash."""
    bits = (8 * len(keys) + 1).bit_length()
    slots = np.full(1 << bits, -1, np.int64)
    words: list[int] = []
    for number, (section, key) in enumerate(keys):
        spelling = [int.from_bytes(key[at : at + 8], "little") for at in range(0, len(key) or 1, 8)]
        label = len(key) << 8 | section
        mixed = (label ^ spelling[0]) * int(_MIX) % 2**64
        for word in spelling[1:]:
            mixed = (mixed ^ mixed >> 32 ^ word) * int(_MIX) % 2**64
        slot = mixed >> 64 - bits
        while slots[slot] >= 0:
            slot = (slot + 1) % len(slots)
        slots[slot] = len(words)
        words += [number, label, *spelling]
    return KeyTable(slots, np.array(words, np.uint64))


@inline
def _word(buffer: U8, at: int) -> Any:
    """Eight bytes from a position inside the buffer, with zeros for any past its end. At its very end, any value."""
    last = len(buffer) - 8
    if at <= last:
        return load_le64(buffer, at)
    return load_le64(buffer, last) >> (8 * (at - last) & 63)


@inline
def varint(buffer: U8, at: int, end: int) -> tuple[Any, int]:
    """The value at `at < end` and the position after it, which is past `end` if the varint is malformed."""
    word = _word(buffer, at)
    stops = ~word & _TOP_BITS
    value = word & (stops ^ (stops - _ONE)) & _LOW_BITS
    value -= (value & _ODD_8) >> 1
    value -= ((value & _ODD_16) >> 2) * _THREE
    value = value & _LOW_32 | value >> 32 << 28
    if stops:
        return value, at + (np.int64(trailing_zeros(stops)) >> 3) + 1  # type: ignore[return-value]
    for byte in range(8, min(10, end - at)):
        rest = buffer[np.uint64(at + byte)]
        value |= np.uint64(rest & 0x7F) << 7 * byte
        if rest < 0x80:
            return value, at + byte + 1
    return value, end + 1


# Left unset, forceinline would be inherited from the caller, and this would be copied into every hot loop.
@njit(forceinline=False, error_model="numpy", **HELPER_OPTIONS)
def _any_field(buffer: U8, at: int, end: int) -> tuple[Any, Any, Any]:
    """`field` for every wire type, kept out of line. A group is skipped whole."""
    groups = 0
    while at < end:
        word, start = varint(buffer, at, end)
        tag = np.int64(word)
        wire, at = tag & 7, start
        if tag < 8 or tag >= 2**32 or wire > 5:
            break
        if wire == 0 or wire == 2:
            if start >= end:
                break
            word, at = varint(buffer, start, end)
            if wire == 2:
                if word > np.uint64(end):
                    break
                start, at = at, at + np.int64(word)  # type: ignore[assignment]
        elif wire == 1 or wire == 5:
            at += 8 if wire == 1 else 4
        else:
            groups += 1 if wire == 3 else -1
        if at > end or groups < 0:
            break
        if groups == 0:
            return tag, start, at
    return MALFORMED, end, end


@inline
def field(buffer: U8, at: int, end: int) -> tuple[Any, Any, Any]:
    """The tag and the span of the contents of the field at `at < end`. A bad one is `MALFORMED` and stops at `end`."""
    if at + 2 <= end:
        tag, size = np.int64(buffer[np.uint64(at)]), np.int64(buffer[np.uint64(at + 1)])
        if tag & 0x87 == 2 and tag > 7:
            if size < 0x80:
                if at + 2 + size <= end:
                    return tag, at + 2, at + 2 + size
            elif at + 3 <= end and buffer[np.uint64(at + 2)] < 0x80:
                size += (np.int64(buffer[np.uint64(at + 2)]) - 1) << 7
                if at + 3 + size <= end:
                    return tag, at + 3, at + 3 + size
    return _any_field(buffer, at, end)


@inline
def _first_bytes(word: Any, count: int) -> Any:
    return word if count >= 8 else word & (_ONE << np.uint64(8 * count)) - _ONE


@inline
def _key_word(buffer: U8, at: int, end: int) -> Any:
    return _first_bytes(_word(buffer, at), end - at)


@inline
def _hash(buffer: U8, at: int, stop: int, label: Any, first: Any) -> Any:
    mixed = (label ^ first) * _MIX
    while at + 8 < stop:
        at += 8
        mixed = (mixed ^ mixed >> 32 ^ _key_word(buffer, at, stop)) * _MIX
    return mixed


@inline
def key_hash(buffer: U8, at: int, stop: int, section: int) -> Any:
    return _hash(buffer, at, stop, np.uint64((stop - at) << 8 | section), _key_word(buffer, at, stop))


@inline
def _find_key(buffer: U8, start: int, stop: int, word: Any, section: int, slots: I64, words: U64) -> Any:
    """The number of the key in this span, or -1. `word` has the eight bytes from its start."""
    label, first = np.uint64((stop - start) << 8 | section), _first_bytes(word, stop - start)
    slot = _hash(buffer, start, stop, label, first) >> 64 - trailing_zeros(len(slots))
    while slots[slot] >= 0:
        entry = np.uint64(slots[slot])
        known = entry + _ONE + _ONE
        if words[entry + _ONE] == label and words[known] == first:
            at = start + 8
            while at < stop and words[known + _ONE] == _key_word(buffer, at, stop):
                at += 8
                known += _ONE
            if at >= stop:
                return np.int64(words[entry])
        slot = (slot + _ONE) & np.uint64(len(slots) - 1)
    return -1


@inline
def _note_usual_entries(buffer: U8, at: int, end: int, section: int, slots: I64, words: U64, noted: I64) -> int:
    """`_note_entry` while entries are a key and then a value, with lengths of one byte. Returns where that ends."""
    while at + 12 <= end:
        head: Any = np.int64(load_le32(buffer, at))
        stop, value_at = at + 2 + (head >> 8 & 0xFF), at + 4 + (head >> 24)
        if head & 0xFF80FF != ENTRY | KEY << 16 or not value_at + 2 <= stop <= end:
            break
        if np.int64(load_le32(buffer, value_at - 2)) >> 16 != VALUE | stop - value_at - 2 << 8:
            break
        number = _find_key(buffer, at + 4, value_at, load_le64(buffer, at + 4), section, slots, words)
        if number >= 0:
            noted[np.uint64(number), 0], noted[np.uint64(number), 1] = value_at, stop
        at = stop
    return at


@inline
def _note_entry(buffer: U8, at: int, end: int, section: int, slots: I64, words: U64, noted: I64) -> int:
    """Note the field at `at < end` if it is a wanted key's entry. Returns where it stops, or -1 if it is malformed."""
    tag, at, end = field(buffer, at, end)
    if tag != ENTRY:
        return -1 if tag == MALFORMED else end
    key_start = key_stop = 0
    value_at = end
    while at < end:
        tag, start, stop = field(buffer, at, end)
        if tag == KEY:
            key_start, key_stop = start, stop
        elif tag == VALUE:
            value_at = min(value_at, at)
        elif tag == MALFORMED:
            return -1
        at = stop
    number = _find_key(buffer, key_start, key_stop, _word(buffer, key_start), section, slots, words)
    if number >= 0:
        noted[np.uint64(number), 0], noted[np.uint64(number), 1] = value_at, end
    return end


@inline
def locate(buffer: U8, at: int, end: int, lists: bool, slots: I64, words: U64, spans: I64, row: Any) -> bool:
    """Note each wanted key's last entry, from its first value on, or (0, 0). False if the record is malformed."""
    noted = spans[row]
    for number in range(len(noted)):
        noted[number, 0] = noted[number, 1] = 0
    while at < end:
        section, entry_at, at = field(buffer, at, end)
        if section == MALFORMED:
            return False
        while entry_at < at and (section == CONTEXT or (lists and section == LISTS)):
            entry_at = _note_usual_entries(buffer, entry_at, at, section, slots, words, noted)
            if entry_at < at:
                entry_at = _note_entry(buffer, entry_at, at, section, slots, words, noted)
                if entry_at < 0:
                    return False
    return True


@inline
def read_list(buffer: U8, at: int, end: int, width: int, offset: Any, out: U8, to: int, limit: int) -> Any:
    """Write a list's values from `out[to]`, as far as `limit`. Returns where all of them would end, or -1."""
    while at < end:
        tag, start, at = field(buffer, at, end)
        size = at - start
        if tag == MALFORMED:
            return -1
        if width == 8:
            if tag != _CHUNK and tag != _ONE_INT:
                continue
            while start < at and to < limit:
                value, start = varint(buffer, start, at)
                store_le64(out, to, value + offset)
                to += 8
            if start > at or (start < at and buffer[np.uint64(at - 1)] >= 0x80):
                return -1
            for position in range(start, at):
                to += 8 * (buffer[np.uint64(position)] < 0x80)
        elif width == SPAN_WIDTH:
            if tag == _CHUNK:
                if to < limit:
                    store_le64(out, to, np.uint64(start))
                    store_le64(out, to + 8, np.uint64(at))
                to += SPAN_WIDTH
        elif tag == _CHUNK or (tag == _ONE_FLOAT and width == 4):
            if size & (width - 1):
                return -1
            if size == 4 and to + 4 <= limit:  # A constant size needs no call.
                copy_bytes(out, to, buffer, start, 4)
            elif size > 0 and to + size <= limit:
                copy_bytes(out, to, buffer, start, size)
            to += size
    return to


@inline
def _read_feature(
    buffer: U8, at: int, end: int, wrapper: int, kind: int, width: int, offset: Any, out: U8, first: int, limit: int
) -> tuple[int, int]:
    """Merge the Features under the tag `wrapper`, as protobuf does. Returns the kind found and the output's size."""
    found, to = NO_KIND, first
    while at < end:
        tag, list_at, at = field(buffer, at, end)
        while tag == wrapper and list_at < at:
            stored, start, list_at = field(buffer, list_at, at)
            if stored == kind:
                found, to = kind, read_list(buffer, start, list_at, width, offset, out, to, limit)
                if to < 0:
                    return MALFORMED, 0
            elif stored == MALFORMED:
                return MALFORMED, 0
            elif stored in (BYTES_LIST, FLOAT_LIST, INT64_LIST):  # A later kind replaces an earlier one.
                found, to = stored, first
    return found, to - first


@inline
def _read_numbers(buffer: U8, spans: I64, key: Any, wrapper: int, kind: int, offset: Any, out: U8, to: int) -> int:
    """`_read_feature` for the first rows, as long as each holds one number in the usual form. Returns their count.

    Tables are mostly such columns, and one comparison stands for the walk through their three nested messages. It loads
    two bytes before the span too, where an entry's tag and length, at least, must be.
    """
    empty = (wrapper | kind << 16 | _CHUNK << 32) + _LENGTHS
    for row in range(len(spans)):
        at, end = spans[row, key, 0], spans[row, key, 1]
        size = end - at - 6
        if not 0 < size <= 10 or np.int64(load_le64(buffer, at - 2) >> 16) != empty + size * _EACH_LENGTH:
            return row
        if kind == INT64_LIST:
            value, stop = varint(buffer, at + 6, end)
            if stop != end:
                return row
            store_le64(out, to + 8 * row, value + offset)
        elif size == 4:
            copy_bytes(out, to + 4 * row, buffer, at + 6, 4)
        else:
            return row
    return len(spans)


@kernel
def decode(
    buffer: U8,
    starts: I64,
    sizes: I64,
    lists: bool,
    slots: I64,
    words: U64,
    spans: I64,
    wrapper: int,
    plan: I64,
    defaults: U8,
    out: U8,
    bounds: I64,
) -> tuple[int, int]:
    """Write each column of `plan` into `out[bounds[column]:bounds[column + 1]]`.

    Given payloads, it first fills `spans[row, key]`, of which one tile is enough if no later call needs them. Given
    none, it decodes the spans as they are. Returns a bad (row, column), with column -1 for a malformed record,
    or (-1, -1).
    """
    buffer, spans, out = borrowed(buffer), borrowed(spans), borrowed(out)
    rows = len(starts) or len(spans)
    wrap = TILE - 1 if len(spans) < rows else -1
    cursors = bounds.copy()
    for first in range(0, rows, TILE):
        last = min(rows, first + TILE)
        for row in range(first, min(last, len(starts))):
            start, size = starts[row], sizes[row]
            if start < 0 or size < 0 or size > len(buffer) - start:
                return row, -1
            if not locate(buffer, start, start + size, lists, slots, words, spans, np.uint64(row & wrap)):
                return row, -1
        for column in range(len(plan)):
            key, kind, width = np.uint64(plan[column, SPAN]), plan[column, KIND], plan[column, WIDTH]
            action, default, offset = plan[column, ACTION], plan[column, DEFAULT], np.uint64(plan[column, OFFSET])
            expected = plan[column, COUNT] * width
            to, limit = cursors[column], 0 if action == MEASURE else bounds[column + 1]
            single = action == FIXED and expected == width and kind != BYTES_LIST
            row = first
            while True:
                if single:
                    rest = spans[row & wrap : (row & wrap) + last - row]
                    count = _read_numbers(buffer, rest, key, wrapper, kind, offset, out, to)
                    row, to = row + count, to + count * width
                if row == last:
                    break
                at, end = spans[np.uint64(row & wrap), key, 0], spans[np.uint64(row & wrap), key, 1]
                found, size = _read_feature(buffer, at, end, wrapper, kind, width, offset, out, to, limit)
                if found != kind and found != NO_KIND:
                    return row, column
                if action == MEASURE:
                    if size % expected:
                        return row, column
                    store_le64(out, to, np.uint64(size // expected))
                    size = 8
                elif action == FIXED and size != expected:
                    if found == kind or default < 0:
                        return row, column
                    copy_bytes(out, to, defaults, default, expected)
                    size = expected
                row, to = row + 1, to + size
            cursors[column] = to
    return -1, -1


@kernel
def list_steps(buffer: U8, spans: I64, key: int, required: bool, offsets: I64, steps: I64) -> int:
    """Count each row's steps into `offsets`, and note as many of their spans as fit. Returns a bad row, or -1."""
    count = offsets[0] = 0
    for row in range(len(spans)):
        at, end = spans[row, key, 0], spans[row, key, 1]
        if required and end == 0:
            return row
        while at < end:
            tag, step_at, at = field(buffer, at, end)
            while tag == VALUE and step_at < at:
                inner, _, stop = field(buffer, step_at, at)
                if inner == MALFORMED:
                    return row
                if inner == STEP:
                    if count < len(steps):
                        steps[count, 0, 0], steps[count, 0, 1] = step_at, stop
                    count += 1
                step_at = stop
        offsets[row + 1] = count
    return -1
