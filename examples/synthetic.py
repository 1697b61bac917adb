"""Small made-up data sets for the examples: `python examples/synthetic.py out/data` writes them all."""

import argparse
import io
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from tfrecord.writer import TFRecordWriter

SHAPES = ("disc", "triangle", "ring", "cross")
Record = dict[str, tuple[Any, str]]


def draw(shape: str, dice: random.Random) -> bytes:
    """A JPEG of a light shape on a dark ground, of any colour, size and place."""
    width, height = dice.randint(96, 160), dice.randint(96, 160)
    ground, ink = (tuple(dice.randint(low, low + 115) for _ in "rgb") for low in (0, 140))
    x, y = width * dice.uniform(0.4, 0.6), height * dice.uniform(0.4, 0.6)
    radius = min(width, height) * dice.uniform(0.25, 0.4)
    picture = Image.new("RGB", (width, height), ground)
    pen, line = ImageDraw.Draw(picture), int(radius / 3)
    if shape == "triangle":
        pen.regular_polygon((x, y, radius), 3, rotation=dice.randrange(120), fill=ink)
    elif shape == "cross":
        pen.line((x - radius, y, x + radius, y), ink, line)
        pen.line((x, y - radius, x, y + radius), ink, line)
    else:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), ink if shape == "disc" else None, ink, line)
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def pictures(dice: random.Random) -> Iterator[Record]:
    """Records with ImageNet's keys. As there, labels start at 1."""
    while True:
        label = dice.randrange(len(SHAPES))
        yield {"image/encoded": (draw(SHAPES[label], dice), "byte"), "image/class/label": (label + 1, "int")}


def clicks(dice: random.Random) -> Iterator[Record]:
    """Rows of 13 numbers and 26 categories. The label depends on one of each."""
    while True:
        dense, sparse = [dice.gauss(0, 1) for _ in range(13)], [dice.randrange(20) for _ in range(26)]
        clicked = dense[0] + (1 if sparse[0] % 2 else -1) > 0
        yield {"dense": (dense, "float"), "sparse": (sparse, "int"), "label": (int(clicked), "int")}


def write(folder: Path, records: Iterator[Record], train: int, validation: int, shards: int = 4) -> None:
    """Writes that many records to `train-*` and `validation-*` files."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": train, "validation": validation}.items():
        for shard in range(shards):
            writer = TFRecordWriter(str(folder / f"{split}-{shard:05}-of-{shards:05}"))
            for record in islice(records, len(range(shard, count, shards))):
                writer.write(record)
            writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=2000)
    parser.add_argument("--validation", type=int, default=500)
    arguments = parser.parse_args()
    for seed, (name, source) in enumerate({"shapes": pictures, "more-shapes": pictures, "clicks": clicks}.items()):
        write(arguments.folder / name, source(random.Random(seed)), arguments.train, arguments.validation)
