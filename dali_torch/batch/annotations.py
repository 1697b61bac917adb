"""Features that lie on a picture, and so follow it through a dataset's `transforms=`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dali_torch.batch.columns import Ragged, samples
from dali_torch.batch.features import Blob, Derived, Feature, Float32, Int64, Raw, Shape, list_shape
from dali_torch.batch.joint import Kind, Part, require_same_lengths
from dali_torch.batch.parsed import Tensor

BOX_FORMATS = ("XYXY", "XYWH", "CXCYWH", "YXYX")


@dataclass(frozen=True, repr=False)
class Annotation(Derived):
    def part(self) -> Part:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Mask(Annotation):
    """An encoded mask of class numbers as they are stored: `[B, H, W]`, in uint8, or int32 for a 16-bit file.

    Args:
        key: The feature's name. It holds a palette, grey or 16-bit PNG, or any other picture with one channel.
        shape: `(None,)` reads a list with one mask for each object, and gives a `Ragged` of `[N, H, W]`.

    Example:
        >>> features = {"image": dt.Image("image"), "mask": dt.Mask("mask")}
        >>> data = dt.TFRecordDataset("objects.tfrecord", features=features, transforms=v2.RandomResizedCrop(16))
        >>> next(iter(dt.DataLoader(data, batch_size=3)))["mask"].shape
        torch.Size([3, 16, 16])
    """

    shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(shape=list_shape(self.key, self.shape))

    def stored(self) -> Sequence[Feature]:
        return (Blob(self.key, self.shape),)

    def column(self, *stored: Any) -> Any:
        return stored[0]

    def part(self) -> Part:
        return Part(Kind.MASK, repr(self.key), self.shape)


@dataclass(frozen=True, repr=False)
class _Coordinates(Annotation):
    """Stored under one key, or under one for each coordinate."""

    key: Any

    def _check_keys(self, count: int) -> None:
        keys = tuple(self.key) if isinstance(self.key, list | tuple) else (self.key,)
        if len(keys) not in (1, count) or not all(
            isinstance(key, str | Float32 | Int64 | Raw | Tensor) for key in keys
        ):
            raise TypeError(
                f"{type(self).__name__} takes one key, or one for each of {count} coordinates: {self.key!r}."
            )
        self._set(key=keys if len(keys) > 1 else keys[0])

    @property
    def _keys(self) -> tuple[Any, ...]:
        return self.key if isinstance(self.key, tuple) else (self.key,)

    def _stored(self, *item: int) -> list[Feature]:
        shape = item[:-1] if isinstance(self.key, tuple) else item
        features = [Float32(key, (None, *shape)) if isinstance(key, str) else key for key in self._keys]
        return [each.stored()[0] if isinstance(each, Tensor) else each for each in features]

    def _names(self) -> list[str]:
        return [repr(feature.key) for feature in self.stored()]  # type: ignore[attr-defined]

    def _joined(self, stored: Sequence[Any], *item: int) -> Ragged:
        name, *names = self._names()
        columns = [
            dataclasses.replace(key, ragged=True).column(column) if isinstance(key, Tensor) else column
            for key, column in zip(self._keys, stored, strict=True)
        ]
        parts = [_as_ragged(column, item[:-1] if names else item, name) for column in columns]
        if len(parts) == 1:
            return parts[0]
        for other_name, other in zip(names, parts[1:], strict=True):
            if not torch.equal(parts[0].offsets, other.offsets):
                require_same_lengths(name, samples(parts[0]), other_name, samples(other))
        return Ragged(torch.stack([part.values for part in parts], -1), parts[0].offsets)  # type: ignore[misc]


def _as_ragged(column: Any, item: tuple[int, ...], name: str) -> Ragged:
    """Float rows of shape `item`. A column of fixed shape has as many for each sample."""
    if not isinstance(column, Ragged):
        values = column.reshape(-1, *item)
        return Ragged(values.float(), torch.arange(len(column) + 1) * (len(values) // max(len(column), 1)))
    if not isinstance(column.values, torch.Tensor) or column.values.shape[1:] != item:
        raise ValueError(f"{name} must be stored and read with shape={(None, *item)}.")
    return Ragged(column.values.float(), column.offsets)


@dataclass(frozen=True, repr=False)
class Boxes(_Coordinates):
    """Bounding boxes in pixels, as a `Ragged` of float32 `[N, 4]`.

    Args:
        key: The name of a list of floats with four for each box, or four names in the order of `format`. In place of a
            name, an `Int64`, `Raw` or `Tensor` reads coordinates that are stored in another way.
        format: "XYXY", "XYWH" or "CXCYWH", as in torchvision. TensorFlow's "YXYX" is delivered as "XYXY".
        normalized: Whether coordinates are stored as fractions of the image's width and height.
        labels: The keys of other features that have a value for each box. `SanitizeBoundingBoxes` drops their values
            with the box, as it drops the object's mask.

    Example:
        >>> boxes = dt.Boxes(("xmin", "ymin", "xmax", "ymax"), normalized=True, labels="label")
        >>> features = dt.Image("image"), {"boxes": boxes, "labels": dt.Int64("label", shape=(None,))}
        >>> data = dt.TFRecordDataset("objects.tfrecord", features=features, transforms=v2.Resize((20, 40)))
        >>> images, targets = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> targets["boxes"].lengths.tolist(), targets["boxes"].values[0].tolist()
        ([0, 1, 2], [10.0, 5.0, 30.0, 15.0])
    """

    format: str = "XYXY"
    normalized: bool = False
    labels: Any = None

    def __post_init__(self) -> None:
        self._check_keys(4)
        if (name := str(getattr(self.format, "value", self.format)).upper()) not in BOX_FORMATS:
            raise ValueError(f"The format of Boxes must be one of {BOX_FORMATS}, not {self.format!r}.")
        labels = (self.labels,) if isinstance(self.labels, str) else tuple(self.labels or ())
        self._set(format=name, labels=labels or None)

    def stored(self) -> Sequence[Feature]:
        return self._stored(4)

    def column(self, *stored: Any) -> Ragged:
        boxes = self._joined(stored, 4)
        return boxes._replace(values=boxes.values[:, [1, 0, 3, 2]]) if self.format == "YXYX" else boxes  # type: ignore[call-overload]

    def part(self) -> Part:
        name = self.format.replace("YXYX", "XYXY")
        return Part(Kind.BOXES, self._names()[0], format=name, normalized=self.normalized)


@dataclass(frozen=True, repr=False)
class Keypoints(_Coordinates):
    """Points in pixels, as a `Ragged` of float32 `[N, 2]`, x first.

    Args:
        key: The name of a list of floats with x and y alternating, or two names. In place of a name, an `Int64`, `Raw`
            or `Tensor` reads coordinates that are stored in another way.
        normalized: Whether coordinates are stored as fractions of the image's width and height.
        per_object: The number of points that each object has. Rows are then `[N, per_object, 2]`, and are dropped with
            the object's box.

    Example:
        >>> features = dt.Image("image"), dt.Keypoints(("xmin", "ymin"), normalized=True)
        >>> data = dt.TFRecordDataset("objects.tfrecord", features=features, transforms=v2.Resize((20, 40)))
        >>> data[1][1].tolist()
        [[10.0, 5.0]]
    """

    normalized: bool = False
    per_object: int | None = None

    def __post_init__(self) -> None:
        self._check_keys(2)
        self.stored()  # Checks `per_object`.

    @property
    def _item(self) -> tuple[int, ...]:
        return (2,) if self.per_object is None else (self.per_object, 2)

    def stored(self) -> Sequence[Feature]:
        return self._stored(*self._item)

    def column(self, *stored: Any) -> Ragged:
        return self._joined(stored, *self._item)

    def part(self) -> Part:
        return Part(Kind.KEYPOINTS, self._names()[0], (None,) * bool(self.per_object), normalized=self.normalized)


def with_followers(parts: list[Part], features: Sequence[Feature], names: dict[str, int]) -> tuple[Part, ...]:
    """The parts, where those with a row for each box say so. `names` has the places of the features in dicts."""
    parts, boxes = list(parts), {place: each for place, each in enumerate(features) if isinstance(each, Boxes)}
    for owner, feature in boxes.items():
        per_object = [at for at, part in enumerate(parts) if part.shape and part.kind in (Kind.MASK, Kind.KEYPOINTS)]
        followers = per_object if len(boxes) == 1 else []
        for label in feature.labels or ():
            found = [at for at, each in enumerate(features) if getattr(each, "key", None) == label]
            if not (found := found or ([names[label]] if label in names else [])):
                raise ValueError(
                    f"Boxes has labels={label!r}, but no feature has that key. Add one, such as"
                    f" dt.Int64({label!r}, shape=(None,))."
                )
            if any(getattr(features[at], "shape", None) == () for at in found):
                raise ValueError(f"{label!r} has a value for each box, so read it with shape=(None,).")
            followers += found
        for at in followers:
            parts[at] = dataclasses.replace(parts[at], follows=owner)
    return tuple(parts)
