"""Made-up pictures with objects: `python examples/synthetic_objects.py out/objects`.

It writes `pictures/`, each picture's classes as a palette PNG in `masks/`, and `instances.json` in COCO's format.
"""

import argparse
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"triangle": 3, "square": 4, "disc": 24}


def polygon(corners: int, width: int, height: int, dice: random.Random) -> list[tuple[float, float]]:
    radius, turn = min(width, height) * dice.uniform(0.12, 0.25), dice.uniform(0, math.tau)
    x, y = dice.uniform(radius, width - radius), dice.uniform(radius, height - radius)
    angles = (turn + math.tau * corner / corners for corner in range(corners))
    return [(round(x + radius * math.cos(angle), 2), round(y + radius * math.sin(angle), 2)) for angle in angles]


def write(folder: Path, count: int) -> None:
    dice, images, annotations = random.Random(0), [], []
    for name in ("pictures", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        size = dice.randint(200, 320), dice.randint(160, 240)
        picture, mask = Image.new("RGB", size, tuple(dice.randint(20, 90) for _ in "rgb")), Image.new("P", size)
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
        for _ in range(dice.randint(1, 4)):
            label, corners = dice.choice(list(enumerate(CORNERS.values(), 1)))
            points = polygon(corners, *size, dice)
            ImageDraw.Draw(picture).polygon(points, tuple(dice.randint(160, 230) for _ in "rgb"))
            ImageDraw.Draw(mask).polygon(points, label)
            xs, ys = zip(*points, strict=True)
            outline, box = (
                [[value for point in points for value in point]],
                [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)],
            )
            entry = {"image_id": number, "category_id": label, "bbox": box, "segmentation": outline, "iscrowd": 0}
            annotations.append({"id": len(annotations), **entry})
        picture.save(folder / "pictures" / f"{number:04}.jpg", quality=90)
        mask.save(folder / "masks" / f"{number:04}.png")
        images.append({"id": number, "file_name": f"{number:04}.jpg", "width": size[0], "height": size[1]})
    categories = [{"id": label, "name": name} for label, name in enumerate(CORNERS, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pictures", type=int, default=200)
    arguments = parser.parse_args()
    write(arguments.folder, arguments.pictures)
