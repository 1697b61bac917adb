"""Indexes of TFRecord files, in the text form of tfrecord2idx and DALI."""

from __future__ import annotations

import codecs

import numpy as np

from dali_torch.errors import DataError
from dali_torch.formats.tfrecord.framing import FRAMING, MAX_PAYLOAD
from dali_torch.native.jit import I64, U8, inline, kernel

REMAKE = "Make the index again, or remove it and one is built."
_TAB, _LF, _CR, _SPACE, _ZERO, _NINE = b"\t\n\r 09"
_MAX_NUMBER = 10**17  # Keeps every sum inside an int64.


@kernel
def _read_lines(text: U8, offsets: I64, sizes: I64) -> tuple[int, int]:
    """Returns the count of lines that hold two numbers, and the position of the first junk or -1."""
    count = fields = previous = value = 0
    in_number = False
    for at in range(len(text) + 1):
        byte = text[np.uint64(at)] if at < len(text) else _LF
        if _ZERO <= byte <= _NINE:
            if not in_number:
                previous, value, fields, in_number = value, 0, fields + 1, True
            value = 10 * value + byte - _ZERO
            if value > _MAX_NUMBER:
                return count, at
            continue
        in_number = False
        if byte in (_LF, _CR):
            if fields == 2:
                offsets[count], sizes[count] = previous, value
                count += 1
            elif fields:
                return count, at - 1
            fields = 0
        elif byte != _SPACE and byte != _TAB:
            return count, at
    return count, -1


def parse_index(text: bytes, name: str) -> tuple[I64, I64]:
    """The offsets and sizes in a text index, in the order of its lines."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell writes redirected output.
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8)
    most = len(text) // len(b"0 0\n") + 1
    offsets, sizes = np.empty(most, np.int64), np.empty(most, np.int64)
    count, junk = _read_lines(np.frombuffer(text, np.uint8), offsets, sizes)
    if junk >= 0:
        lines = text[: junk + 1].splitlines()
        line = text[junk + 1 - len(lines[-1]) :][:40].splitlines()[0].decode(errors="replace")
        cause = f"line {len(lines)} is {line!r}, but an index has a record's offset and size a line, as in '0 1234'."
        raise DataError(f"{cause} {REMAKE}", name)
    return offsets[:count], sizes[:count]


def read_index(text: bytes, name: str, data_name: str, data_size: int) -> I64:
    """The n + 1 record boundaries in a text index, whose lines must cover the data file exactly, in any order."""
    offsets, sizes = parse_index(text, name)
    if (offsets[1:] < offsets[:-1]).any():
        order = np.argsort(offsets)
        offsets, sizes = offsets[order], sizes[order]
    bounds = np.zeros(len(offsets) + 1, np.int64)
    np.add(offsets, sizes, out=bounds[1:])
    wrong = (offsets != bounds[:-1]) | (sizes < FRAMING) | (sizes > MAX_PAYLOAD + FRAMING) | (bounds[1:] > data_size)
    if wrong.any():
        record = int(wrong.argmax())
        if offsets[record] != bounds[record]:
            problem = f"puts it at byte {offsets[record]}, not {bounds[record]}, so a line is missing or repeated"
        elif bounds[record + 1] > data_size:
            problem = f"has it end at byte {bounds[record + 1]} of {data_size}, so the file was cut short or is another"
        else:
            problem = f"gives it {sizes[record]} bytes, but a record has {FRAMING} bytes to {MAX_PAYLOAD >> 30} GiB"
        raise DataError(f"the index {name} {problem}. {REMAKE}", data_name, record)
    if bounds[-1] != data_size:
        problem = f"covers {bounds[-1]} of its {data_size} bytes, so it is incomplete or is another file's"
        raise DataError(f"the index {name} {problem}. {REMAKE}", data_name)
    return bounds


@inline
def _write_before(text: U8, at: int, number: int, separator: int) -> int:
    at -= 1
    text[at] = separator
    rest, ten = np.uint64(number), np.uint64(10)
    while True:
        at -= 1
        text[np.uint64(at)] = _ZERO + rest % ten
        rest //= ten
        if not rest:
            return at


@kernel
def _write_lines(bounds: I64, text: U8) -> int:
    """Fill `text` from its end, so that no digits need counting. Returns where the lines begin."""
    at = len(text)
    for record in range(len(bounds) - 2, -1, -1):
        at = _write_before(text, at, bounds[record + 1] - bounds[record], _LF)
        at = _write_before(text, at, bounds[record], _SPACE)
    return at


def format_index(bounds: I64) -> bytes:
    """The text that tfrecord2idx writes for these record boundaries."""
    if not len(bounds) or bounds[0] or bounds.min() or (np.diff(bounds) < FRAMING).any():
        raise ValueError("Record boundaries must rise from 0.")
    text = np.empty(2 * len(f"{bounds[-1]} ") * len(bounds), np.uint8)
    return text[_write_lines(bounds, text) :].tobytes()
