"""Seeded mutation fuzzers for tar shards, their indexes and Parquet. Anything but a DataError or a BadRow is a failure.

    NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.shards COUNT [SEED]

Each fuzzer returns how many inputs were accepted.
"""

import io
import random
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dali_torch as dt
from dali_torch.batch.selection import Selection
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.parquet.rows import Strings
from dali_torch.formats.webdataset.headers import BLOCK, BODY, SIZE
from dali_torch.formats.webdataset.index import format_index, read_index
from dali_torch.formats.webdataset.members import Stream, boundaries, list_members
from dali_torch.formats.webdataset.parser import Parser
from dali_torch.sources.parquet import slots
from dali_torch.sources.reader import Request
from tests.fuzz.records import mutate
from tests.shards.data import tar_bytes

MEMBERS = {
    "a.jpg": b"j" * 9,
    "a.cls": b"12",
    f"{'d' * 90}/{'é' * 20}.cls": b"3 4",
    "__x__/y.z": b"",
    "b c.bin": b"1234",
}
TARS = [tar_bytes(MEMBERS, form).rstrip(b"\0") + bytes(1532) for form in range(3)]


def _spoilt_tar(rng):
    """One block is changed. A header mostly gets the checksum that then fits, so that its fields are reached."""
    data = bytearray(rng.choice(TARS))
    at = rng.randrange(len(data) // BLOCK - 1) * BLOCK
    start, size = rng.choice([(0, 100), (124, 12), (156, 1), (257, 8), (345, 155), (0, BLOCK)])
    was_header, field = data[at + 257 : at + 262] == b"ustar", bytes(data[at + start : at + start + size])
    changed = bytes([rng.choice(b"0157LKxXgSM")]) if size == 1 else bytes(mutate(rng, field))
    data[at + start : at + start + size] = changed.ljust(size, b"\0")[:size]
    if was_header and rng.random() < 0.9:
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + BLOCK])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def tars(count, seed):
    rng, accepted = random.Random(seed), 0
    parser = Parser([dt.Bytes("__key__"), dt.Int64("cls", (None,)), dt.Raw("bin;jpg", "int16", (None,))])
    for _ in range(count):
        data, step = _spoilt_tar(rng), rng.choice([100, 512, 10_000])
        with suppress(BadRow):  # Alone in its buffer, so that a step past its end is out of bounds.
            start = rng.randrange(4) * BLOCK
            parser.parse(np.frombuffer(bytearray(data), np.uint8), np.array([start]), np.array([len(data) - start]))
        try:
            members = list_members(Stream(data[at : at + step] for at in range(0, len(data), step)), "a")
        except DataError:
            continue
        accepted, bounds = accepted + 1, members.bounds()
        with suppress(tarfile.TarError, ValueError), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as oracle:
            theirs = [[each.offset_data, each.size] for each in oracle]
            ours = members.table[:, [BODY, SIZE]].tolist()
            assert all(each in theirs for each in ours if theirs and each[0] <= theirs[-1][0]), data
        with suppress(DataError):
            read_index(format_index(members), "a")
        with suppress(BadRow):
            parser.parse(np.frombuffer(bytearray(data), np.uint8), bounds[:-1], np.diff(bounds))
    return accepted


def tar_indexes(count, seed):
    rng, accepted = random.Random(seed), 0
    text = format_index(list_members(Stream(TARS[1:2]), "a"))
    for _ in range(count):
        with suppress(DataError):
            ends = read_index(bytes(mutate(rng, text)), "a").ends
            assert (np.diff(boundaries(ends, 2**62)) > 0).all()
            accepted += 1
    return accepted


def shared_slots(count, seed):
    rng, accepted = np.random.default_rng(seed), 0
    for _ in range(count):
        lengths, stride = rng.integers(-1, 40, rng.integers(1, 9)), slots.HEADER + int(rng.integers(1, 40))
        rows, memory = np.arange(len(lengths)), np.zeros(len(lengths) * stride, np.uint8)
        strings = [Strings(np.frombuffer(rng.bytes(50), np.uint8), rows, lengths)]
        packed, sizes = slots.packed(strings, rows)
        slots.put(strings, rows, memory, stride, 0, 0)
        places, strides, found = rows * stride, np.full(len(rows), stride), np.zeros_like(rows)
        end, out = slots.measure(memory, places, strides, found), packed.copy()
        out[np.repeat(found > 0, sizes)] = 0
        slots.get(memory[:end], places, strides, found, out, sizes.cumsum() - sizes)
        assert (out == packed).all()
        assert (found == sizes).all() or len(packed) > len(memory) - slots.HEADER * len(rows)
        accepted += bool((found == sizes).all())
    return accepted


def tables(count, seed):
    rng, accepted, stream = random.Random(seed), 0, io.BytesIO()
    columns = {"n": [1, None, 3], "s": [["a", "bc"], None, []], "b": [{"x": [[1.0], []]}, None, {"x": None}]}
    pq.write_table(pa.table(columns), stream, compression="none", store_schema=False)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count // 4):
            data = bytearray(stream.getvalue())
            for _ in range(rng.choice([1, 1, 2])):
                data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 4, 127, 255, rng.randrange(256)])
            (path := Path(folder, f"{number}.parquet")).write_bytes(data)
            with suppress(DataError, BadRow):
                dataset = dt.ParquetDataset(path)
                dataset._reader_for(Selection(dataset.features), False).read(Request(np.arange(min(len(dataset), 9))))
                accepted += 1
    return accepted


FUZZERS = (tars, tar_indexes, shared_slots, tables)

if __name__ == "__main__":
    count, seed = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for fuzzer in FUZZERS:
        print(f"{fuzzer.__name__}: {count} inputs, {fuzzer(count, seed)} accepted", flush=True)
