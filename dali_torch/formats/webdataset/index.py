"""Indexes of tar shards, in the text form of DALI's wds2idx.

The first line is "v1.2" and the count of samples. Each other line has, for each member of one sample, its ending, the
offset and size of its body, and its name. Version 1.1 has no names. Nothing is quoted, though a name may hold spaces.
"""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

import numpy as np

from dali_torch.errors import DataError
from dali_torch.formats.tfrecord.index import REMAKE
from dali_torch.formats.webdataset.headers import BLOCK, BODY, DOT, NAME, NAME_END, SIZE, digits, ending_dot, same_text
from dali_torch.formats.webdataset.members import Members
from dali_torch.native.jit import I64, U8, Mask, inline, kernel

_TAB, _LF, _CR, _SPACE, _ZERO, _UNKNOWN = b"\t\n\r 0?"
_FIRST_LINE = re.compile(rb"\s*v1\.[12][ \t]+(\d{1,18})[ \t]*(\r|\n|\Z)")
_SHORT_NAME = 100


class Listed(NamedTuple):
    ends: I64  # Of each sample's last member.
    long_named: int  # The first sample whose last member has a name too long for a plain header, or -1.


@kernel
def _read_lines(text: U8, at: int, ends: I64) -> tuple[int, int, int]:
    """Gives the counts of lines, or -1 after one that lists no member, and of samples, and `Listed.long_named`."""
    lines = samples = end = key = key_end = 0
    long_named = -1
    while at < len(text):
        words, previous, name, last = 0, -1, -1, at
        while at < len(text) and text[at] != _LF and text[at] != _CR:
            if text[at] == _SPACE or text[at] == _TAB:
                at += 1
                continue
            number, after = digits(text, at, len(text), 10)
            while at < len(text) and text[at] != _SPACE and not _TAB <= text[at] <= _CR:
                at += 1
            number, words, last = number if at == after else -1, words + 1, at
            if words > 2 and number >= 0 and previous >= end + BLOCK and previous % BLOCK == 0:
                end, name, number = previous + number, at + 1, -1
            previous, at = number, at + (at < len(text) and _LF < text[at] < _CR)
        at += 1
        if not words:
            continue
        if name < 0:
            return -1, lines, long_named
        lines += 1
        if name < last:  # wds2idx also lists files that have no ending, even in the middle of a sample.
            dot = ending_dot(text, name, last)
            if dot < 0:
                continue
            samples -= samples > 0 and same_text(text, key, key_end, name, dot)
            key, key_end = name, dot
            if long_named < 0 and last - name >= _SHORT_NAME:
                long_named = samples
        ends[samples], samples = end, samples + 1
    return lines, samples, long_named


def read_index(text: bytes, name: str) -> Listed:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8)
    if not (first := _FIRST_LINE.match(text)):
        raise DataError(
            f"it does not begin as an index of wds2idx does, with a line such as 'v1.2 100'. {REMAKE}", name
        )
    ends = np.empty(len(text) // len(b"a 512 0\n") + 1, np.int64)
    lines, samples, long_named = _read_lines(np.frombuffer(text, np.uint8), first.end(), ends)
    if lines < 0:
        raise DataError(f"its line has no ending, offset and size that follow the line before. {REMAKE}", name, samples)
    if lines != int(first[1]):
        raise DataError(f"it lists {lines:,} samples, but its first line says {int(first[1]):,}. {REMAKE}", name)
    return Listed(ends[:samples].copy(), long_named)


@inline
def _write_text(text: U8, at: int, names: U8, start: int, stop: int) -> int:
    for place in range(start, stop):
        text[at], at = _UNKNOWN if _TAB <= names[place] <= _CR else names[place], at + 1
    return at


@inline
def _write_number(text: U8, at: int, number: int) -> int:
    """With a space before it."""
    text[at], rest, ten = _SPACE, np.uint64(number), np.uint64(10)
    end, power = at + 2, ten
    while power <= rest:
        end, power = end + 1, power * ten
    for place in range(end - 1, at, -1):
        text[place], rest = _ZERO + rest % ten, rest // ten
    return end


@kernel
def _write_lines(table: I64, names: U8, lasts: Mask, text: U8) -> int:
    at = 0
    for row in range(len(table)):
        if table[row, DOT] + 1 == table[row, NAME_END]:  # An empty ending would leave the line a word short.
            text[at], at = _UNKNOWN, at + 1
        at = _write_text(text, at, names, table[row, DOT] + 1, table[row, NAME_END])
        at = _write_number(text, _write_number(text, at, table[row, BODY]), table[row, SIZE])
        text[at] = _SPACE
        at = _write_text(text, at + 1, names, table[row, NAME], table[row, NAME_END])
        text[at], at = _LF if lasts[row] else _SPACE, at + 1
    return at


def format_index(members: Members) -> bytes:
    lasts, text = members.lasts(), np.empty(2 * len(members.names) + 48 * len(members.table), np.uint8)
    return b"v1.2 %d\n" % lasts.sum() + text[: _write_lines(members.table, members.names, lasts, text)].data
