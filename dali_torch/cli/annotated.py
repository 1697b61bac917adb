"""The features to paste for records of TensorFlow's Object Detection API and of DeepLab."""

from __future__ import annotations

from collections.abc import Collection

from dali_torch.batch.annotations import Boxes, Keypoints, Mask
from dali_torch.batch.features import Feature, Image, Int64
from dali_torch.batch.parsed import Text

_PICTURE, _CLASSES, _OBJECT = "image/encoded", "image/segmentation/class/encoded", "image/object/"
_CORNERS = tuple(f"{_OBJECT}bbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax"))
_POINTS = f"{_OBJECT}keypoint/x", f"{_OBJECT}keypoint/y"
_LABEL, _NAME, _MASKS = f"{_OBJECT}class/label", f"{_OBJECT}class/text", f"{_OBJECT}mask"


def _objects(keys: Collection[str]) -> dict[str, Feature]:
    """The lists such as `is_crowd` and `area` are left out: writers often fill them for only some objects."""
    labels = {"labels": Int64(_LABEL, (None,))} if _LABEL in keys else {"names": Text(_NAME, (None,))}
    target: dict[str, Feature] = {
        "boxes": Boxes(_CORNERS, normalized=True, labels=[each.key for each in labels.values()])
    }
    target |= labels
    if _MASKS in keys:
        target["masks"] = Mask(_MASKS, (None,))
    if set(_POINTS) <= set(keys):
        target["keypoints"] = Keypoints(_POINTS, normalized=True)
    return target


def recognise(keys: Collection[str]) -> tuple[str, str] | None:
    """From the keys that have values: what the records are, and the `features=` that read them."""
    if _PICTURE not in keys:
        return None
    if set(_CORNERS) <= set(keys) and (_LABEL in keys or _NAME in keys):
        target = _objects(keys) | ({"classes": Mask(_CLASSES)} if _CLASSES in keys else {})
        name, lines = (
            "TensorFlow's Object Detection API",
            [f"        {key!r}: {each!r}," for key, each in target.items()],
        )
        second = "\n".join(["    {", *lines, "    },"])
    elif _CLASSES in keys:
        name, second = "DeepLab", f"    {Mask(_CLASSES)!r},"
    else:
        return None
    sentence = f"They have the layout of {name}. Pass a torchvision v2 transform of the whole sample as transforms=."
    return sentence, f"features=(\n    {Image(_PICTURE)!r},\n{second}\n)"
