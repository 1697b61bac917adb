"""Writes pictures with COCO's annotations: `pictures/`, their classes as palette PNGs in `masks/`, and COCO's JSON.

The annotations are those of `coco-sample.tar` (Lin et al. and COCO's annotators). ImageNet's pictures, which have the
sizes of PASCAL VOC's, get COCO's masks stretched to fit.
"""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from benchmarks import pictures
from benchmarks.jobs import Data


def sample() -> tuple[dict[str, Any], list[bytes]]:
    """The annotations, and the file of each of their pictures."""
    with tarfile.open(Path(os.environ["DALI_TORCH_TEST_DATA"]) / "coco-sample.tar") as tar:
        content = json.load(tar.extractfile("annotations/instances_train2017.json"))
        annotated = {each["image_id"] for each in content["annotations"]}  # torchvision's SSD recipe needs boxes.
        content["images"] = [image for image in content["images"] if image["id"] in annotated]
        return content, [tar.extractfile(f"train2017/{image['file_name']}").read() for image in content["images"]]


def repeated(content: dict[str, Any], count: int, most: int | None = None) -> dict[str, Any]:
    """Annotations for `count` pictures named `NUMBER.jpg`, with at most `most` objects each."""
    images, annotations = [], []
    owned = [
        [each for each in content["annotations"] if each["image_id"] == image["id"]] for image in content["images"]
    ]
    for number in range(count):
        at = number % len(owned)
        images.append(content["images"][at] | {"id": number, "file_name": f"{number:06}.jpg"})
        annotations += [
            each | {"image_id": number, "id": len(annotations) + n} for n, each in enumerate(owned[at][:most])
        ]
    return content | {"images": images, "annotations": annotations}


def class_map(content: dict[str, Any], image: dict[str, Any]) -> Image.Image:
    classes = np.zeros((image["height"], image["width"]), np.uint8)
    for each in content["annotations"]:
        if each["image_id"] == image["id"]:
            filled = coco_masks.decode(coco_masks.frPyObjects(each["segmentation"], *classes.shape))
            classes[np.atleast_3d(filled).any(2)] = each["category_id"]
    mask = Image.fromarray(classes)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    return mask


def make(data: Data) -> None:
    shutil.rmtree(data.path, ignore_errors=True)
    for folder in ("pictures", "masks"):
        (data.path / folder).mkdir(parents=True)
    content, files = sample()
    masks = [class_map(content, image) for image in content["images"]]
    if data.pictures == "coco":
        (data.path / "instances.json").write_text(json.dumps(repeated(content, data.count)))
        files = [pictures.distinct(files[number % len(files)], number // len(files)) for number in range(data.count)]
    else:
        files = list(pictures.pictures(data.pictures, data.count))
    for number, file in enumerate(files):
        (data.path / "pictures" / f"{number:06}.jpg").write_bytes(file)
        masks[number % len(masks)].resize(Image.open(io.BytesIO(file)).size).save(
            data.path / "masks" / f"{number:06}.png"
        )
    os.sync()
    data.complete.touch()
