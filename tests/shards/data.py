"""Tar shards and Parquet files whose labels number their samples."""

import io
import tarfile
from pathlib import Path

import dali_torch as dt
from tests.sources import AUGMENT, jpeg


def tar_bytes(members, form=tarfile.PAX_FORMAT):
    """`members` has each name with its content."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def write_tar(path, numbers, bad=()):
    contents = (
        {"jpg": jpeg(n)[: 700 if n in bad else None], "cls": b"%d" % n, "txt": b"picture %d" % n} for n in numbers
    )
    members = {f"{n:04}.{end}": data for n, each in zip(numbers, contents, strict=True) for end, data in each.items()}
    Path(path).write_bytes(tar_bytes(members))


def write_parquet(path, numbers, bad=(), **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pictures = [{"bytes": jpeg(n)[: 700 if n in bad else None], "path": f"{n}.jpg"} for n in numbers]
    pq.write_table(pa.table({"image": pictures, "label": list(numbers)}), path, **{"row_group_size": 4, **options})


def write(kind, folder, count, bad=()):
    """Two files. Gives their pattern."""
    for number, numbers in enumerate((range(7), range(7, count))):
        (write_tar if kind == "tar" else write_parquet)(folder / f"part-{number}.{kind}", numbers, bad)
    return f"part-{{0..1}}.{kind}"


def opened(path, transform=AUGMENT, **options):
    if str(path).endswith("parquet"):
        return dt.ParquetDataset(path, (dt.Image("image", transform), dt.Int64("label")), **options)
    return dt.WebDataset(path, (dt.Image("jpg", transform), dt.Int64("cls")), **options)
