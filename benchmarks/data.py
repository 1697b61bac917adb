"""Writes a data set in every layout that a contender reads."""

import gzip
import os
import shutil
import sys
import tarfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import pictures
from benchmarks.jobs import Data, Field
from tests.cifar import write_archive
from tests.records import example, frame, sequence_example

CLASSES = 10
POOL = 16384  # records without pictures repeat after this many: protobuf is slow, and nobody caches by their content


def make(data: Data) -> None:
    print(f"writing {data.path.name}", file=sys.stderr)
    shutil.rmtree(data.path, ignore_errors=True)
    data.path.mkdir(parents=True)
    if data.pictures == "cifar":
        write_cifar(data)
    elif data.pictures:
        files = write_pictures(data)
        write_shards(data, (frame(example(image=file.read_bytes(), label=int(file.parent.name))) for file in files))
    else:
        random = np.random.default_rng(0)
        write_shards(data, cycle(frame(record(data.fields, random)) for _ in range(POOL)))
    os.sync()  # else the write-back would run beside a measurement
    data.complete.touch()


def write_cifar(data: Data) -> None:
    real = np.stack(list(islice(pictures.decoded(pictures.CIFAR), data.count)))
    images, labels = np.resize(real, (data.count, 32, 32, 3)), np.arange(data.count) % CLASSES
    write_archive(data.path, "CIFAR10", (images, labels), unpack=True)
    np.savez(data.path / "arrays.npz", images=images, labels=labels)


def write_pictures(data: Data) -> list[Path]:
    """Writes `folder/LABEL/NUMBER.jpg` and `pictures.tar`, and returns the files."""
    files = []
    with tarfile.open(data.path / "pictures.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, content in enumerate(pictures.pictures(data.pictures, data.count)):
            suffix = "png" if content.startswith(b"\x89PNG") else "jpg"
            file = data.path / "folder" / str(number % CLASSES) / f"{number:06}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            tar.add(file, file.name)
            files.append(file)
    return files


def write_shards(data: Data, records: Iterator[bytes]) -> None:
    """Writes framed records, with DALI's index beside each file that is not compressed."""
    (data.path / "records").mkdir()
    for path in data.records:
        shard = list(islice(records, data.count // data.files))
        with gzip.open(path, "wb", compresslevel=6) if data.gzip else open(path, "wb") as file:
            file.writelines(shard)
        if not data.gzip:
            with open(f"{path}.idx", "w") as index:
                offset = 0
                for size in map(len, shard):
                    index.write(f"{offset} {size}\n")
                    offset += size


def record(fields: tuple[Field, ...], random: np.random.Generator) -> bytes:
    # A label on its own takes three bytes, which makes the record 20.
    label = random.integers(2**14, 2**21) if len(fields) == 1 else random.integers(2)
    context = {field.key: value(field, random) for field in fields[:-1] if not field.sequence} | {"label": label}
    lists = {field.key: value(field, random) for field in fields if field.sequence}
    return sequence_example(context, **lists) if lists else example(**context)


def value(field: Field, random: np.random.Generator) -> Any:
    """As in Criteo's logs: floats are logarithms of counts, and ints are ids from vocabularies of 2 to 16 million."""
    if field.kind == "byte":
        return random.integers(ord("a"), ord("z"), field.size, np.uint8).tobytes()
    shape = random.integers(1, field.length + 1) if field.ragged else field.shape
    if field.kind == "float":
        return np.log1p(np.floor(random.lognormal(2, 2, shape)))
    return random.integers(2 ** random.integers(1, 25, shape))
