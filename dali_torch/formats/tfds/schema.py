"""features.json, in its present form and in that of TFDS 4.0 to 4.4."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from dali_torch.batch.features import Shape

# The old form names only the class. Any other class is a user's own.
_CLASSES = {"FeaturesDict": "featuresDict", "Sequence": "sequence", "Dataset": "sequence", "ClassLabel": "classLabel"}
_CLASSES |= {"Tensor": "tensor", "Scalar": "tensor", "Image": "image", "LabeledImage": "image", "Video": "video"}
_CLASSES |= {"Audio": "audio", "BBoxFeature": "boundingBox", "Text": "text"}
_CLASSES |= {"Translation": "translation", "TranslationVariableLanguages": "translation"}


class Role(Enum):
    TENSOR = auto()
    TEXT = auto()
    LABEL = auto()
    BOX = auto()
    PICTURE = auto()
    LABEL_MAP = auto()


@dataclass(frozen=True)
class Leaf:
    """A feature that has no parts. An Example holds its values flat, under `key` or keys that begin with it."""

    key: str
    role: Role = Role.TENSOR
    dtype: torch.dtype | None = None  # None for strings.
    shape: Shape = ()
    levels: Shape = ()  # The lengths of the sequences round it, outermost first.
    encoding: str = "none"  # Or "bytes" or "zlib".
    optional: bool = False
    classes: int = 0
    names_file: str = ""
    box_format: str = ""


def parse_features(description: Any) -> dict[str, Any]:
    """Nested dicts of leaves, sorted by name. What is not as TFDS writes it raises one of Python's own errors."""
    nest = _parse(description, (), ())
    if not isinstance(nest, dict):
        raise TypeError("its outermost feature is no dict")
    return nest


def leaves(nest: Any) -> Iterator[Leaf]:
    for part in nest.values() if isinstance(nest, dict) else ():
        yield from leaves(part)
    if isinstance(nest, Leaf):
        yield nest


def _kind_and_content(feature: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    name = (feature.get("type") or feature.get("pythonClassName", "")).rpartition(".")[2]
    if "type" not in feature and "jsonFeature" not in feature:
        kind = next((kind for kind in _CLASSES.values() if kind in feature), None)
        return kind, feature.get(kind or "", {})
    content = feature["content"] if "type" in feature else feature["jsonFeature"].get("json", "{}")
    content = json.loads(content) if isinstance(content, str) else content
    if name == "FeaturesDict" and "proto_cls" not in feature:
        content = {"features": content}
    elif name == "TranslationVariableLanguages":
        content = {"variableLanguagesPerExample": True}
    return _CLASSES.get(name), content


def _parse(feature: dict[str, Any], path: tuple[str, ...], levels: Shape) -> Any:
    kind, content = _kind_and_content(feature)

    def get(name: str, old_name: str = "", default: Any = None) -> Any:
        return content.get(name) or content.get(old_name) or default

    if kind == "featuresDict":
        return {name: _parse(part, (*path, name), levels) for name, part in sorted(get("features", "", {}).items())}
    if kind == "sequence":
        return _parse(content["feature"], path, (*levels, _extent(content.get("length") or None)))
    if kind == "translation":
        varies = get("variableLanguagesPerExample")
        names = ("language", "translation") if varies else sorted(content["languages"])
        return {name: _parse({"text": {}}, (*path, name), levels + (None,) * bool(varies)) for name in names}
    stored = get("shape", default=())
    shape = tuple(map(_extent, stored.get("dimensions", ()) if isinstance(stored, dict) else stored))
    leaf = Leaf("/".join(path), levels=levels, names_file=f"{'-'.join(path).replace('/', '.')}.labels.txt")
    if kind == "tensor" or (kind == "audio" and not get("lazyDecode", "lazy_decode")):
        encoding = get("encoding", default="none").lower()
        if encoding not in ("none", "bytes", "zlib"):
            return leaf
        dtype = _dtype(get("dtype", default="int64"))
        return replace(leaf, dtype=dtype, shape=shape, encoding=encoding, optional=bool(get("optional")))
    if kind == "classLabel":
        return replace(leaf, role=Role.LABEL, dtype=torch.int64, classes=int(get("numClasses", "num_classes", 0)))
    if kind == "boundingBox":
        box_format = get("bboxFormat", "bbox_format", "REL_YXYX")
        return replace(leaf, role=Role.BOX, dtype=torch.float32, shape=(4,), box_format=box_format)
    if kind in ("image", "video"):
        if kind == "video":
            leaf, shape = replace(leaf, levels=(*levels, shape[0] if shape else None)), shape[1:]
        labelled = get("useColormap", "use_colormap") or "label" in content or "labels" in content
        leaf = replace(leaf, role=Role.LABEL_MAP if labelled else Role.PICTURE, shape=shape or (None, None, 3))
        classes = int(get("label", default={}).get("numClasses", 0))
        return replace(leaf, dtype=_dtype(get("dtype", default="uint8")), classes=classes)
    return replace(leaf, role=Role.TEXT) if kind == "text" else leaf


def _extent(value: Any) -> int | None:
    return None if value is None or int(value) < 0 else int(value)


def _dtype(name: str) -> torch.dtype | None:
    if (name := name.removeprefix("tf.").rstrip("_")) in ("string", "str", "object", "bytes"):
        return None
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"torch has no type {name!r}")
    return dtype
