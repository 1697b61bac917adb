"""Seeded mutation fuzzers for the record parsers. Anything but a DataError or a BadRow is a failure.

    NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.records COUNT [SEED]

numba's cache does not know about bounds checks, hence the folder of its own. Each fuzzer returns how many inputs
were accepted.
"""

import gzip
import random
import struct
import sys
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
from tfrecord.writer import TFRecordWriter

from dali_torch.batch.features import Blob, Bytes, Float32, Int64, Ragged, Raw, Record
from dali_torch.cache.indexes import pack_index, unpack_index
from dali_torch.errors import BadRow, DataError
from dali_torch.formats import compression
from dali_torch.formats.contents import Malformed, read_contents
from dali_torch.formats.example.infer import survey
from dali_torch.formats.example.parser import Parser
from dali_torch.formats.tfds.decoding import Storage
from dali_torch.formats.tfds.episode import PIECE, Cutter, NotAnEpisode
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.formats.tfrecord import index
from tests.formats.wire import ODD_FORMS
from tests.records import example, frame, pack, sequence_example

EDGES = [b"\0", b"\x7f", b"\x80", b"\xff", b"\x0a", b"\x12", b"\x1a", b"\x0b", b"\x0c", b"\n", b" ", b"9" * 19]
EDGES += [b"\xff" * 8 + b"\x7f", b"\xff" * 9 + b"\x01", b"\x80" * 11, b"\xff\xff\xff\xff\x07", b"\xff\xfe"]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at = rng.randint(0, len(data))
        match rng.randrange(8):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2 if at < len(data):
                data[at] = (data[at] + rng.choice([-2, -1, 1, 2])) % 256
            case 3:
                edge = rng.choice(EDGES)
                data[at : at + rng.choice([0, len(edge)])] = edge
            case 4:
                del data[at : at + rng.choice([1, 2, 8, len(data)])]
            case 5:
                source = rng.randint(0, len(data))
                data[at:at] = data[source : source + rng.randint(1, 40)]
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def framing(count, seed):
    rng = random.Random(seed)
    records = [frame(rng.randbytes(size)) for size in (0, 1, 7, 8, 30, 100, 1700)]
    for length in (2**20, 2**31, 2**31 + 1, 2**63 - 16, 2**63, 2**64 - 16, 2**64 - 1):  # Lies with a right checksum.
        records.append(struct.pack("<Q", length) + TFRecordWriter.masked_crc(struct.pack("<Q", length)) + bytes(4))
    plain = [b"".join(rng.choices(records[: rng.choice([7, 7, 14])], k=rng.randint(1, 4))) for _ in range(100)]
    streams = plain + [compress(data) for data in plain[:20] for compress in (zlib.compress, gzip_twice)]
    accepted = 0
    for _ in range(count):
        data = mutate(rng, rng.choice(streams))
        buffer = np.frombuffer(bytearray(data), np.uint8)
        with suppress(BadRow):
            start, size = rng.choice([0, 0, 16, -1, len(data)]), rng.choice([16, 17, 46, 1716, -1, 2**63 - 1])
            tfrecord.verify(buffer, np.array([start]), np.array([size]))
        with suppress(DataError, BadRow):
            step = rng.choice([11, 64, 5000]) if len(data) < 300 else 700
            chunks = [data[at : at + step] for at in range(0, len(data), step)]
            if tfrecord.is_compressed(data[: tfrecord.SNIFF_SIZE], "data"):
                tfrecord.scan(compression.inflate(chunks, "data"), "data")
            else:
                bounds = tfrecord.scan(chunks, "data")
                assert bounds[-1] == len(data), data
                tfrecord.verify(buffer, bounds[:-1], np.diff(bounds))
                assert all(data[a:b] in records for a, b in pairwise(bounds)), data
            accepted += 1
    return accepted


def gzip_twice(data):
    return gzip.compress(data[:20], mtime=0) + gzip.compress(data[20:], mtime=0)


def some_bounds(rng):
    return [np.cumsum([0, *rng.choices([16, 17, 99, 1000, 2**31], k=rng.randrange(6))]) for _ in range(100)]


def text_index(count, seed):
    rng = random.Random(seed)
    samples = [(index.format_index(bounds), int(bounds[-1])) for bounds in some_bounds(rng)]
    accepted = 0
    for _ in range(count):
        text, size = rng.choice(samples)
        text = mutate(rng, text)
        with suppress(DataError):
            bounds = index.read_index(text, "index", "data", size)
            assert bounds[-1] == size and index.format_index(bounds).count(b"\n") == len(bounds) - 1, text
            accepted += 1
    return accepted


def cached_index(count, seed):
    rng = random.Random(seed)
    samples = some_bounds(rng)
    accepted = 0
    for _ in range(count):
        bounds = rng.choice(samples)
        if forged := rng.random() < 0.5:  # Wrong numbers under a right checksum.
            body = mutate(rng, bounds.tobytes())
            data = pack_index(np.frombuffer(body, np.int64, len(body) // 8), {}, b"key")
        else:
            data = mutate(rng, pack_index(bounds, {}, b"key"))
        found, _ = unpack_index(data, b"key") or (None, 0)
        if found is not None:
            assert forged or found.tolist() == bounds.tolist(), data
            assert found.tolist() == sorted(found.tolist()) and found[0] == 0, data
            accepted += 1
    return accepted


def examples(count, seed):
    rng = random.Random(seed)
    context = {"i": [1, -1, 300, 2**40], "f": [0.5, 2.0], "b": [b"abcd"], "a/key/of/several/words": 7, "none": None}
    lists = {"i": [[1, 2], [3, 2**62]], "f": [[1.0], None, [2.0, 3.0]], "b": [b"x", b"yz"]}
    samples = [example(**context), sequence_example(context, **lists)] * 8 + [form for form, _ in ODD_FORMS.values()]
    samples.append(example(**context | {"b": bytes(200), "i": list(range(0, 9000, 100))}))
    variable = [Int64("i", (None,)), Float32("f", (None,)), Bytes("b", (None,))]
    parsers = [
        Parser(variable),
        Parser([Int64("i", (4,), 0, offset=1), Float32("f", (2,), 0.0), Bytes("b", default=b""), Record()]),
        Parser([Blob("b"), Raw("b", "int16", (2,)), Raw("b", "uint8", (None, 2)), Int64("a/key/of/several/words")]),
        Parser([Int64("i", (2,), 0, sequence=True), Float32("f", (None,), sequence=True), Bytes("b", sequence=True)]),
    ]
    accepted = 0
    for _ in range(count):
        payload = mutate(rng, rng.choice(samples))
        parser = rng.choice(parsers)
        if rng.random() < 0.3:
            survey([payload]).features()
        # Alone in its buffer, so that a step past either end is out of bounds.
        with suppress(BadRow):
            columns = parser.parse(*pack([payload]))
            accepted += 1
            if parser is parsers[0]:
                with suppress(Malformed):  # The parser does not look inside features that nobody asked for.
                    stored = read_contents(payload).features
                    counts = [len(columns[0].values), len(columns[1].values), len(columns[2][0])]
                    assert counts == [stored[key].count if key in stored else 0 for key in "ifb"], payload
    return accepted


def single_numbers(count, seed):
    """Columns of one number a record have a shortcut, which must agree with reading them as lists."""
    rng = random.Random(seed)
    samples = [example(i=value, f=0.5) for value in (0, 200, 2**40, -1)]
    pairs = [(Parser([kind(key)]), Parser([kind(key, (None,))])) for kind, key in [(Int64, "i"), (Float32, "f")]]

    def stored(parser, payload):
        with suppress(BadRow):
            (column,) = parser.parse(*pack([payload]))
            values = column.values if isinstance(column, Ragged) else column
            return values.numpy().tobytes() if len(values) == 1 else None

    accepted = 0
    for _ in range(count):
        payload, (single, listed) = mutate(rng, rng.choice(samples)), rng.choice(pairs)
        value = stored(single, payload)
        assert value == stored(listed, payload), payload
        accepted += value is not None
    return accepted


def episodes(count, seed):
    rng = random.Random(seed)
    lists = [
        Storage("n", Int64, (), 1, None),
        Storage("i", Int64, (2,), 2, "n"),
        Storage("f", Float32, (40, 2), 1, None),
    ]
    lists += [Storage("b", Bytes, (), 1, None), Storage("e", Bytes, (), 0, None)]
    cutter = Cutter(lists)
    sample = example(n=[2, 0, 1], i=[1, -1, 300, 4, 5, 6], f=[0.5] * 240, b=[b"", b"ab", bytes(300)], e="all")
    accepted = 0
    for _ in range(count):
        record = np.frombuffer(bytes(12) + mutate(rng, sample), np.uint8)
        with suppress(NotAnEpisode):
            steps, part, _ = cutter.cut(record, 12, len(record), 0, 0)
            pieces = part[: steps * len(lists) * PIECE.itemsize].view(PIECE)
            for offset, size, _ in pieces.tolist():
                assert offset + size <= len(record) if offset >= 0 else ~offset + size <= len(part), record
            accepted += 1
    return accepted


FUZZERS = (framing, text_index, cached_index, examples, single_numbers, episodes)

if __name__ == "__main__":
    count, seed = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for fuzzer in FUZZERS:
        print(f"{fuzzer.__name__}: {count} inputs, {fuzzer(count, seed)} accepted", flush=True)
