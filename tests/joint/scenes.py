"""Pictures with every kind of annotation: as records, as a COCO folder, and as torchvision's own types."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

import dali_torch as dt
from tests.formats.pictures import encode, picture, pillow
from tests.records import example, write_records

CORNERS = "xmin", "ymin", "xmax", "ymax"
TARGET = {
    "boxes": dt.Boxes("boxes", labels=("label", "crowd")),
    "labels": dt.Int64("label", (None,)),
    "crowd": dt.Int64("crowd", (None,)),
    "masks": dt.Mask("objects", (None,)),
    "points": dt.Keypoints("points", per_object=3),
    "classes": dt.Mask("mask"),
    "number": dt.Int64("number"),
}
FEATURES = dt.Image("image"), TARGET


def palette_png(classes, **options):
    image = PIL.Image.fromarray(classes)
    image.putpalette(bytes(range(256)) * 3)
    return encode(image, "PNG", **options)


@dataclass
class Scene:
    number: int
    image: bytes
    classes: np.ndarray
    boxes: np.ndarray
    masks: np.ndarray
    points: np.ndarray

    @staticmethod
    def random(number, size=None):
        """With up to four objects, or none. Some boxes touch the edge, and one may be too thin to keep."""
        rng = np.random.default_rng(number)
        height, width = size or rng.integers(40, 100, 2).tolist()
        count = number % 5
        corners = np.sort(rng.uniform(-0.1, 1.1, (count, 2, 2)).clip(0, 1), axis=1) * (width, height)
        corners[3:, 1, 0] = corners[3:, 0, 0] + 0.7
        return Scene(
            number,
            encode(picture(height, width, number), "PNG" if number % 7 == 3 else "JPEG"),
            rng.integers(0, 21, (height, width), np.uint8),
            corners.reshape(count, 4).astype(np.float32),
            rng.integers(0, 2, (count, height, width), np.uint8),
            (rng.random((count, 3, 2)) * (width, height)).astype(np.float32),
        )

    def record(self, **changes):
        count, objects = len(self.boxes), [encode(PIL.Image.fromarray(mask), "PNG") for mask in self.masks]
        values = {
            "image": self.image,
            "mask": palette_png(self.classes),
            "objects": objects or np.array([], "S"),
            "boxes": self.boxes,
            "points": self.points,
            "label": np.arange(count) + 10 * self.number,
            "crowd": np.arange(count) % 2,
            "number": self.number,
        }
        return example(**values | changes)

    def sample(self):
        size, count = self.classes.shape, len(self.boxes)
        return PIL.Image.fromarray(pillow(self.image)), {
            "boxes": tv_tensors.BoundingBoxes(self.boxes.copy(), format="XYXY", canvas_size=size),
            "labels": torch.arange(count) + 10 * self.number,
            "crowd": torch.arange(count) % 2,
            "masks": tv_tensors.Mask(self.masks),
            "points": tv_tensors.KeyPoints(self.points, canvas_size=size),
            "classes": tv_tensors.Mask(self.classes),
            "number": torch.tensor(self.number),
        }


def write_scenes(path, scenes):
    return write_records(path, [scene.record() for scene in scenes])


def write_doc_examples():
    """What the docstrings' examples read, in the working folder."""
    mask = palette_png(np.zeros((24, 32), np.uint8))
    lists = ({name: np.full(n, 0.25 if "min" in name else 0.75) for name in CORNERS} for n in range(3))
    image = encode(picture(24, 32))
    records = [example(image=image, mask=mask, label=np.arange(n), **each) for n, each in enumerate(lists)]
    write_records("objects.tfrecord", records)
    boxes = [{"bbox": [4, 4, 10, 10], "category_id": 1, "segmentation": [[4, 4, 14, 4, 14, 14]]}]
    write_coco(Path("coco"), [(24, 32), (24, 48)], [boxes, boxes * 2])


def write_coco(root, sizes, objects):
    """`objects` has the annotations of each picture. Returns the JSON file's path."""
    root.mkdir(exist_ok=True)
    images, annotations = [], []
    for number, (size, entries) in enumerate(zip(sizes, objects, strict=True)):
        (root / f"{number}.jpg").write_bytes(encode(picture(*size, number)))
        images.append({"id": 7 * number + 1, "file_name": f"{number}.jpg", "height": size[0], "width": size[1]})
        common = {"image_id": 7 * number + 1, "iscrowd": 0, "area": 1.5}
        annotations += [{"id": len(annotations) + at, **common, **entry} for at, entry in enumerate(entries)]
    content = {"images": images[::-1], "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (root / "instances.json").write_text(json.dumps(content))
    return root / "instances.json"
