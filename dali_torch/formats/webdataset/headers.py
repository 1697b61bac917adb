"""Tar's headers, as USTAR, GNU and PAX write them, and which members belong to a sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from dali_torch.native.jit import I64, U8, inline, kernel
from dali_torch.storage.local import pread

BLOCK = 512
LONGEST_NAME = 4096
LONGEST_HEADERS = 1 << 20  # Of one member, with its long name and attributes.

# What a walk meets. From `SHORT` down they stop it.
MEMBER, OTHER, FULL, END, SHORT, DAMAGED, TOO_LONG, SPARSE, MISPLACED, REPEATED = range(1, -9, -1)
# The columns of a table of members: the body's place, and where the name begins, has its ending's dot, and ends.
BODY, SIZE, NAME, DOT, NAME_END = range(5)

_SLASH, _DOT, _SPACE, _ZERO, _UNDERSCORE, _NEWLINE = b"/. 0_\n"
_FILE, _CONTIGUOUS, _LONG_NAME, _LONG_LINK, _PAX, _SOLARIS_PAX, _GLOBAL, _SPARSE, _CONTINUED = b"07LKxXgSM"
_PATH_KEY, _SIZE_KEY, _SPARSE_KEY, _USTAR = (
    np.frombuffer(text, np.uint8) for text in (b"path=", b"size=", b"GNU.sparse.", b"ustar\0")
)
_LARGEST = 1 << 56


@inline
def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


@inline
def _begins(data: U8, at: int, stop: int, text: U8) -> bool:
    matched = 0
    while matched < len(text) and at + matched < stop and data[at + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@inline
def digits(data: U8, at: int, stop: int, base: int) -> tuple[int, int]:
    """The number that begins at `at`, or -1 if it is too large, and where its digits end."""
    value: Any = 0
    while at < stop and _ZERO <= data[at] < _ZERO + base:
        value = -1 if value < 0 or value > _LARGEST else value * base + np.int64(data[at]) - _ZERO
        at += 1
    return value, at


@inline
def _field(data: U8, at: int, stop: int) -> int:
    """An octal number, or GNU's binary one. Negative if it is neither."""
    if data[at] == 0x80:
        value: Any = 0
        for place in range(at + 1, stop):
            value = -1 if value < 0 or value > _LARGEST >> 8 else value << 8 | np.int64(data[place])
        return value
    while at < stop and data[at] == _SPACE:
        at += 1
    value, at = digits(data, at, stop, 8)
    return value if at == stop or data[at] == 0 or data[at] == _SPACE else -1


@inline
def _check(data: U8, at: int) -> int:
    """`MEMBER` for a header whose checksum is right, of unsigned bytes or as old tools summed them."""
    total = high = np.int32(0)
    for place in range(BLOCK):
        byte = np.int32(data[np.uint64(at + place)])
        total, high = np.int32(total + byte), np.int32(high + (byte >> 7))
    if not total:
        return END
    for place in range(at + 148, at + 156):
        total += _SPACE - np.int32(data[place])
    stored = _field(data, at + 148, at + 156)
    return MEMBER if stored >= 0 and (stored == total or stored == total - 256 * high) else DAMAGED


@inline
def _copy_text(data: U8, at: int, stop: int, names: U8, to: int) -> int:
    while at < stop and data[at]:
        names[to], to, at = data[at], to + 1, at + 1
    return to


@inline
def _attributes(data: U8, at: int, stop: int, names: U8, to: int, end: int, size: int) -> tuple[int, int, int]:
    """Read PAX's lines of "length key=value". Gives any fault, and the name's `end` and the `size` that then hold."""
    while at < stop and data[at]:
        length, key = digits(data, at, stop, 10)
        last, key = at + length - 1, key + 1
        if not key < last < stop or data[key - 1] != _SPACE or data[last] != _NEWLINE:
            return DAMAGED, end, size
        if _begins(data, key, last, _SPARSE_KEY):
            return SPARSE, end, size
        if _begins(data, key, last, _PATH_KEY):
            if last - key - len(_PATH_KEY) > LONGEST_NAME:
                return TOO_LONG, end, size
            end = _copy_text(data, key + len(_PATH_KEY), last, names, to)
        elif _begins(data, key, last, _SIZE_KEY):
            size, after = digits(data, key + len(_SIZE_KEY), last, 10)
            if size < 0 or after != last:
                return DAMAGED, end, size
        at = last + 1
    return MEMBER, end, size


@inline
def ending_dot(names: U8, start: int, end: int) -> int:
    """The first dot after the folders. -1 for what is in no sample: no ending, a hidden file, or `__metadata__`."""
    base = top = end
    while base > start and names[base - 1] != _SLASH:
        base -= 1
    if end - start >= 4 and names[start] == _UNDERSCORE and names[start + 1] == _UNDERSCORE:
        top = start
        while top < end and names[top] != _SLASH:
            top += 1
        if top - start >= 4 and names[top - 1] == _UNDERSCORE and names[top - 2] == _UNDERSCORE:
            return -1
    dot = base
    while dot < end and names[dot] != _DOT:
        dot += 1
    return dot if base < dot < end else -1


@inline
def _entry(data: U8, at: int, stop: int, names: U8, to: int) -> tuple[int, int, int, int]:
    """What begins at `at`, its body's place and size, and where its name ends, which is written at `names[to:]`."""
    end = given_size = -1
    while at + BLOCK <= stop:
        found, flag, body = _check(data, at), data[at + 156], at + BLOCK
        if found == END:
            return (END if end < 0 else DAMAGED), at, 0, 0
        size = _field(data, at + 124, at + 136)
        if found != MEMBER or size < 0:
            return DAMAGED, at, 0, 0
        if flag in (_SPARSE, _CONTINUED):
            return SPARSE, at, 0, 0
        if flag not in (_LONG_NAME, _PAX, _SOLARIS_PAX, _LONG_LINK, _GLOBAL):
            if end < 0:
                end = to
                if _begins(data, at + 257, body, _USTAR) and data[at + 345]:
                    end = _copy_text(data, at + 345, at + 500, names, to) + 1
                    names[end - 1] = _SLASH
                end = _copy_text(data, at, at + 100, names, end)
            has_body = not _FILE < flag < _CONTIGUOUS  # Links, devices and folders have none, whatever their size.
            size = (size if given_size < 0 else given_size) if has_body else 0
            return (MEMBER if flag in (_FILE, 0, _CONTIGUOUS) else OTHER), body, size, end
        if size > (LONGEST_NAME if flag == _LONG_NAME else LONGEST_HEADERS):
            return TOO_LONG, at, 0, 0
        if body + size > stop:
            break
        if flag == _LONG_NAME:
            end = _copy_text(data, body, body + size, names, to)
        elif flag in (_PAX, _SOLARIS_PAX):
            found, end, given_size = _attributes(data, body, body + size, names, to, end, given_size)
            if found != MEMBER:
                return found, at, 0, 0
        at = body + padded(size)
    return SHORT, at, 0, 0


@kernel
def walk(window: U8, filled: int, at: int, stop: int, descriptor: int, table: I64, names: U8) -> tuple[int, int, int]:
    """List members from byte `at` of a file, which `window` begins with. A `descriptor` refills the window.

    It ends after a member whose header is at `stop` or later. Gives what stopped it, where, and the count of members.
    """
    base, count, to, length = at, 0, 0, 0
    while count < len(table) and to + LONGEST_NAME <= len(names):
        found, body, size, end = _entry(window, at - base, filled, names, to)
        if found == SHORT and descriptor >= 0 and at > base:
            # After a large body, the next is likely to be large too, and is not worth copying.
            length = min(4 * BLOCK if at > base + filled + 2 * BLOCK else max(2 * length, 8 * BLOCK), len(window))
            base, filled = at, pread(np.int32(descriptor), window.ctypes.data, length, at)
            continue
        if found < OTHER:
            return found, base + body if found == END else at, count
        at = base + body + padded(size)
        dot = ending_dot(names, to, end) if found == MEMBER else -1
        if dot >= 0:
            table[count, BODY], table[count, SIZE] = base + body, size
            table[count, NAME], table[count, DOT], table[count, NAME_END] = to, dot, end
            count, to = count + 1, end
            if base + body - BLOCK >= stop:
                break
    return FULL, at, count


@inline
def same_text(names: U8, start: int, stop: int, other: int, other_stop: int) -> bool:
    if stop - start != other_stop - other:
        return False
    while stop > start and names[stop - 1] == names[other_stop - 1]:  # Neighbours differ near the end.
        stop, other_stop = stop - 1, other_stop - 1
    return stop == start


@kernel
def mark_lasts(table: I64, names: U8, lasts: np.ndarray) -> None:
    """Note whether each member is the last of its sample."""
    for row in range(len(table) - 1):
        lasts[row] = not same_text(names, table[row, NAME], table[row, DOT], table[row + 1, NAME], table[row + 1, DOT])


@inline
def _is_ending(names: U8, start: int, stop: int, endings: U8, at: int, end: int) -> bool:
    if stop - start != end - at:
        return False
    while at < end and (names[start] | 32 if 65 <= names[start] <= 90 else names[start] | 0) == endings[at]:
        start, at = start + 1, at + 1
    return at == end


@kernel
def find(buffer: U8, starts: I64, sizes: I64, endings: U8, cuts: I64, spans: I64, keys: U8) -> tuple[int, int]:
    """Check that each range of `buffer` holds one sample. Gives the first row that does not and its fault, or -1.

    `endings` are in lower case, and joined at `cuts`. `spans[i, row]` gets the start and size of the member with ending
    `i`, and the last of `spans` those of the key in `keys`, if that has `LONGEST_NAME` bytes for each row and one more.
    """
    key = 0
    for row in range(len(starts)):
        at, stop, key_end = starts[row], starts[row] + sizes[row], -1
        if not 0 <= at <= stop <= len(buffer):
            return row, MISPLACED
        key = key if key + 2 * LONGEST_NAME <= len(keys) else 0
        while at < stop:
            to = max(key_end, key)
            found, body, size, end = _entry(buffer, at, stop, keys, to)
            if found == END:
                rest = np.uint8(0)
                for place in range(body, stop):
                    rest |= buffer[np.uint64(place)]
                if rest:
                    return row, DAMAGED
                break
            if found < END or body + size > stop:
                return row, found if found < SHORT else MISPLACED
            at = body + padded(size)
            dot = ending_dot(keys, to, end) if found == MEMBER else -1
            if dot >= 0:
                if key_end < 0:
                    key_end = dot
                elif not same_text(keys, key, key_end, to, dot):
                    return row, MISPLACED
                for ending in range(len(cuts) - 1):
                    if _is_ending(keys, dot + 1, end, endings, cuts[ending], cuts[ending + 1]):
                        if spans[ending, row, 1] >= 0:
                            return row, REPEATED
                        spans[ending, row, 0], spans[ending, row, 1] = body, size
        if key_end < 0:
            return row, MISPLACED
        spans[-1, row, 0], spans[-1, row, 1], key = key, key_end - key, key_end
    return -1, MEMBER
