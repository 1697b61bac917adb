"""Examples encoded by hand, in legal forms that protobuf's own writer never chooses."""

import struct


def varint(value, pad=0):
    value %= 2**64
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)] + [0] * pad
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, *parts, pad=0):
    body = b"".join(parts)
    return varint(number << 3 | 2, pad) + varint(len(body), pad) + body


def ints(*values):
    return field(3, field(1, *map(varint, values)))


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))


def entry(key, *features):
    return field(1, field(1, key), *(field(2, feature) for feature in features))


def message(*entries):
    return field(1, *entries)


def unpacked(value):
    return b"\x0d" + struct.pack("<f", value) if isinstance(value, float) else b"\x08" + varint(value)


# Field 9 in every wire type, a group within a group, and field 1000.
UNKNOWN = b"\x48\x96\x01" + b"\x49" + bytes(8) + field(9, b"\xff") + b"\x4d" + bytes(4)
UNKNOWN += b"\x4b\x53" + field(1, b"\xff") + b"\x54\x4c" + field(1000, b"x")
KEY = field(1, b"i")

# Each form's payload, and the values of "i" (ints), "f" (floats) and "b" (strings) where it has any.
ODD_FORMS = {
    "unpacked ints": (message(entry(b"i", field(3, unpacked(1), unpacked(-2)))), {"i": [1, -2]}),
    "unpacked floats": (message(entry(b"f", field(2, unpacked(1.5), unpacked(2.5)))), {"f": [1.5, 2.5]}),
    "chunks": (
        message(entry(b"i", field(3, field(1, b"\1\2"), unpacked(3), field(1), field(1, b"\4")))),
        {"i": [1, 2, 3, 4]},
    ),
    "value before key": (message(field(1, field(2, ints(5)), KEY)), {"i": [5]}),
    "key twice in an entry": (message(field(1, field(1, b"f"), field(2, ints(5)), KEY)), {"i": [5]}),
    "last duplicate wins": (message(entry(b"i", floats(1, 2)), entry(b"i", ints(3))), {"i": [3]}),
    "last duplicate is empty": (message(entry(b"i", ints(3)), entry(b"i")), {}),
    "concatenated": (
        message(entry(b"i", ints(1)), entry(b"f", floats(2))) + message(entry(b"i", ints(3))),
        {"i": [3], "f": [2]},
    ),
    "lists merge": (message(entry(b"i", ints(1) + ints(2))), {"i": [1, 2]}),
    "values merge": (message(entry(b"b", field(1, field(1, b"x")), field(1, field(1)))), {"b": [b"x", b""]}),
    "last kind wins": (message(entry(b"i", ints(1, 2, 3) + floats(1) + ints(4))), {"i": [4]}),
    "padded varints": (
        field(1, field(1, KEY, field(2, field(3, field(1, varint(7, 9), pad=1), pad=2), pad=3), pad=1), pad=4),
        {"i": [7]},
    ),
    "no key": (message(field(1, field(2, ints(1)))), {}),
    "unknown fields": (
        UNKNOWN + message(UNKNOWN, entry(b"i", UNKNOWN + field(3, UNKNOWN, unpacked(6), UNKNOWN))),
        {"i": [6]},
    ),
    "known numbers of other wire types": (
        b"\x08\x01" + message(b"\x08\x01", entry(b"f", b"\x18\x01" + field(2, unpacked(1), unpacked(2.0)))),
        {"f": [2]},
    ),
    "empty": (b"", {}),
}
