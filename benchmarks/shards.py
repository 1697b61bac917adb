"""Writes a data set as tar shards and as Parquet, beside the layouts of `benchmarks.data`."""

import json
import os
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

import tests.clouds  # noqa: F401  (it keeps `datasets` off the network)
from benchmarks import data as records
from benchmarks import environments
from benchmarks.jobs import Data
from benchmarks.suites.shards import ShardJob


def make(data: Data) -> None:
    tars = ShardJob("", data, "").files()
    if not data.pictures:
        write_tar(
            tars[0],
            ((f"{n:08}.{end}", b"1" * size) for n in range(data.count) for end, size in (("jpg", 900), ("cls", 1))),
        )
    else:
        records.make(data)
        data.complete.unlink()
        samples = sorted(data.labelled_files, key=lambda pair: Path(pair[0]).name)
        shards = [samples[n * len(samples) // data.files :][: len(samples) // data.files] for n in range(data.files)]
        for path, shard in zip(tars, shards, strict=True):
            write_tar(path, (member for sample in shard for member in members(*sample, data.pictures != "imagenet")))
        if data.pictures == "imagenet":
            write_parquet(data, shards)
    python = environments.DALI.python()
    for path in tars:
        subprocess.run([python, python.with_name("wds2idx"), path, f"{path}.idx"], check=True, capture_output=True)
    os.sync()
    data.complete.touch()


def members(file: str, label: int, captioned: bool) -> list[tuple[str, bytes]]:
    """Captioned samples have the three members that img2dataset writes."""
    key, caption = (
        Path(file).stem,
        f"A photograph of a thing of class {label}, {'seen from afar, ' * (label % 5)}by day",
    )
    notes = json.dumps({"key": key, "caption": caption, "url": "x" * 100, "width": 256, "height": 256})
    others = {"json": notes, "txt": caption} if captioned else {"cls": str(label)}
    return [(f"{key}.jpg", Path(file).read_bytes()), *((f"{key}.{end}", text.encode()) for end, text in others.items())]


def write_tar(path: str, contents: Iterable[tuple[str, bytes]]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        for name, content in contents:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            file.write(member.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % 512))
        file.write(bytes(1024 + -(file.tell() + 1024) % 10240))


def write_parquet(data: Data, shards: list[list[tuple[str, int]]]) -> None:
    import datasets
    import pyarrow.parquet as pq

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=records.CLASSES))
    paths = (ShardJob("", data, "", layout=layout).files() for layout in ("parquet", "parquet-snappy"))
    for shard, path, snappy in zip(shards, *paths, strict=True):
        pictures = [{"bytes": Path(file).read_bytes(), "path": Path(file).name} for file, _ in shard]
        columns = {"image": pictures, "label": [label for _, label in shard]}
        datasets.Dataset.from_dict(columns, features).to_parquet(path)
        Path(snappy).parent.mkdir(exist_ok=True)
        pq.write_table(pq.read_table(path), snappy, row_group_size=100)  # as most of the hub's older sets are
