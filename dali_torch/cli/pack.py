"""`dali-torch pack`."""

from __future__ import annotations

import math
import os
import re
from contextlib import closing, suppress

import numpy as np
from tfrecord.writer import TFRecordWriter

from dali_torch.cli.console import Result, counted, in_bytes
from dali_torch.cli.output import inside, staged, write
from dali_torch.cli.sources import Pictures, find_pictures, total_size
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.tfrecord.index import format_index
from dali_torch.images.decode import Encoded
from dali_torch.native.jit import I64
from dali_torch.order.sampling import Epoch
from dali_torch.sources.tfrecord.packed import LABEL_KEY, format_labels
from dali_torch.storage.errors import NotFound
from dali_torch.storage.parallel import Chunks, in_parallel
from dali_torch.storage.paths import Finder
from dali_torch.storage.stores import store_of, to_uri

_SHARD_BYTES = 128 << 20


def run(folder: str, out: str, name: str, shards: int | None, seed: int) -> Result:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"--name takes letters, digits, dots, dashes and underscores, not {name!r}.")
    out = to_uri(out)
    _refuse_leftovers(out, name)
    pictures = find_pictures(folder)
    count, size = len(pictures.files), total_size(pictures.files)
    shards = min(shards or math.ceil(size / _SHARD_BYTES) or 1, count)
    parts = np.array_split(Epoch(seed, 0, True).stream(np.arange(count), count, 1), shards)
    uris = [inside(out, f"{name}-{number:05d}-of-{shards:05d}.tfrecord") for number in range(shards)]
    classes = inside(out, f"{name}-classes.txt")
    written: list[str] = []
    labels: dict[str, tuple[int, list[int]]] = {}

    def work(number: int, chunks: Chunks) -> None:
        bounds = _write_shard(uris[number], pictures, parts[number], chunks)
        written.append(uris[number])
        write(f"{uris[number]}.idx", format_index(bounds))
        written.append(f"{uris[number]}.idx")
        labels[uris[number].rpartition("/")[2]] = int(bounds[-1]), [pictures.labels[each] for each in parts[number]]

    try:
        in_parallel("Packing", work, range(shards), size)
        write(inside(out, f"{name}-labels.json"), format_labels(dict(sorted(labels.items()))))
        write(classes, os.fsencode("".join(f"{each}\n" for each in pictures.classes)))
    except BaseException:
        for uri in written:  # Some of the shards would pass for the whole dataset.
            with suppress(DataError, OSError):
                store_of(uri).delete(uri)
        raise
    features = 'features=(dt.Image("image/encoded"), dt.Int64("image/class/label"))'
    return Result(
        {"records": count, "classes": pictures.classes, "shards": uris},
        [
            f"Packed {counted(count, 'picture')}, {in_bytes(size)}, into {counted(shards, 'shard')}. Read them with",
            f"dt.TFRecordDataset({inside(out, f'{name}@{shards}.tfrecord')!r}, {features})",
        ],
    )


def _refuse_leftovers(out: str, name: str) -> None:
    """Old shards beside the new ones would repeat samples."""
    shard = re.compile(rf"{re.escape(name)}-\d+-of-\d+\.tfrecord")
    with suppress(NotFound):
        found = Finder().find(out, lambda each: bool(shard.fullmatch(each)))
        raise FileExistsError(
            f"{found[0].uri} is already there. Remove it and its like, or choose another OUT or --name."
        )


def _write_shard(uri: str, pictures: Pictures, ids: I64, chunks: Chunks) -> I64:
    """Returns the boundaries of its records."""
    bounds = [0]
    with staged(uri) as path, closing(TFRecordWriter(str(path))) as writer:
        for sample in ids.tolist():
            file, label = pictures.files[sample], pictures.labels[sample]
            content = b"".join(chunks(file))
            try:
                height, width = Encoded([np.frombuffer(bytearray(content), np.uint8)], "RGB").sizes[0].tolist()
            except BadRow:
                cause = "it is not a picture that can be read. Repair or remove it: `dali-torch verify` lists them all."
                raise DataError(cause, file.uri) from None
            writer.write(
                {
                    "image/encoded": (content, "byte"),
                    LABEL_KEY: (label, "int"),
                    "image/class/text": (os.fsencode(pictures.classes[label]), "byte"),
                    "image/filename": (os.fsencode(file.uri.removeprefix(pictures.root)), "byte"),
                    "image/height": (height, "int"),
                    "image/width": (width, "int"),
                }
            )
            bounds.append(writer.file.tell())
    return np.array(bounds)
