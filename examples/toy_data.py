"""The tiny data sets that the manual's examples read: `python examples/toy_data.py` writes them to out/toy."""

import io
import random
import shutil
import tarfile
from importlib.util import find_spec
from pathlib import Path

import synthetic
import synthetic_objects

COUNTS = {"train": 64, "val": 20}
Samples = list[tuple[bytes, int]]  # A JPEG and its class.


def write_folder(folder: Path, samples: Samples) -> None:
    for number, (jpeg, label) in enumerate(samples):
        path = folder / synthetic.SHAPES[label] / f"{number:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)


def write_tar(path: Path, samples: Samples) -> None:
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number, (jpeg, label) in enumerate(samples):
            contents = {"jpg": jpeg, "cls": b"%d" % label, "txt": f"a {synthetic.SHAPES[label]}".encode()}
            for extension, content in contents.items():
                member = tarfile.TarInfo(f"{path.stem}-{number:02}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_parquet(path: Path, samples: Samples) -> None:
    from pyarrow import Table, parquet

    path.parent.mkdir(exist_ok=True)
    rows = [{"image": {"bytes": jpeg, "path": ""}, "label": label} for jpeg, label in samples]
    parquet.write_table(Table.from_pylist(rows), path)


def write_lmdb(path: Path, samples: Samples) -> None:
    import lmdb

    with lmdb.open(str(path)) as database, database.begin(write=True) as transaction:
        for number, (jpeg, label) in enumerate(samples):
            transaction.put(b"image-%d" % number, jpeg)
            transaction.put(b"label-%d" % number, b"%d" % label)


def write(folder: Path) -> None:
    dice = random.Random(0)
    train, val = ([(synthetic.draw(synthetic.SHAPES[n % 4], dice), n % 4) for n in range(c)] for c in COUNTS.values())
    write_folder(folder / "images/train", train)
    write_folder(folder / "images/val", val)
    write_tar(folder / "tars/train-0.tar", train[:32])
    write_tar(folder / "tars/train-1.tar", train[32:])
    synthetic.write(folder / "records", synthetic.pictures(dice), *COUNTS.values(), shards=2)
    synthetic_objects.write(folder / "objects", 8)
    for name in ("pets", "robot"):  # TensorFlow Datasets wrote these.
        shutil.copytree(Path(__file__).parents[1] / "tests/tfds" / name, folder / name, dirs_exist_ok=True)
    if find_spec("pyarrow"):
        write_parquet(folder / "parquet/train-00000-of-00001.parquet", train)
        write_parquet(folder / "parquet/validation-00000-of-00001.parquet", val)
    if find_spec("lmdb"):
        write_lmdb(folder / "images.lmdb", train)


if __name__ == "__main__":
    write(Path("out/toy"))
