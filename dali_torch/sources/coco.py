"""COCO's annotations as a few flat arrays. Python's objects would be copied into each worker as it read them."""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_torch.batch.columns import Items, Ragged
from dali_torch.batch.deferred import Values
from dali_torch.batch.joint import Kind, Layout, Part
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.coco import FARTHEST, Segmentation, run_lengths
from dali_torch.native.jit import I64
from dali_torch.native.shared import SharedMemory
from dali_torch.sources.annotated import PICTURE
from dali_torch.sources.files import Strings
from dali_torch.storage.files import File

# What each key of a target is made from, in the order of a target's keys.
SOURCES = {
    "image_id": None,
    "boxes": "bbox",
    "masks": "outline",
    "labels": "category_id",
    "keypoints": "keypoints",
    "visibility": "keypoints",
    "area": "area",
    "iscrowd": "iscrowd",
    "bbox": "bbox",
    "category_id": "category_id",
    "segmentation": "segmentation",
}
_NUMBERS = {
    "bbox": np.float64,
    "category_id": np.int64,
    "keypoints": np.float32,
    "area": np.float64,
    "iscrowd": np.int64,
    "outline": np.int64,  # Where it starts and stops among the numbers of all outlines.
}
_KINDS = {"boxes": Kind.BOXES, "masks": Kind.MASK, "keypoints": Kind.KEYPOINTS}
_REPAIR = "Repair the annotation, or give the dataset on_error='replace'."


class Arrays(dict[str, NDArray[Any]]):
    """Workers that are spawned share them too."""

    _memory: SharedMemory | None = None

    def __reduce__(self) -> Any:
        if get_spawning_popen() is None:
            return Arrays, (dict(self),)
        forms = {name: (each.shape, each.dtype) for name, each in self.items()}
        if self._memory is None:
            self._memory = SharedMemory()
            for name, shared in _laid_out(self._memory, forms).items():
                shared[...], self[name] = self[name], shared
        return _laid_out, (self._memory, forms)


def _laid_out(memory: SharedMemory, forms: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> Arrays:
    arrays, start = Arrays(), 0
    for name, (shape, dtype) in forms.items():
        size = math.prod(shape) * dtype.itemsize
        arrays[name], start = memory.view(start, size).view(dtype).reshape(shape), start + size + -size % 8
    arrays._memory = memory
    return arrays


def _outline(segmentation: Any) -> array[float]:
    """Its height and width if it is run lengths, or else 0 and the number of polygons and the length of each.

    The numbers follow. It is empty if the segmentation is none of COCO's forms.
    """
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if not isinstance(segmentation, dict):
            return array("d", [0, len(segmentation), *map(len, segmentation), *chain(*segmentation)])
        (height, width), runs = segmentation["size"], segmentation["counts"]
        if isinstance(runs, str):
            runs = run_lengths(np.frombuffer(bytearray(runs, "ascii"), np.uint8)).tolist()
        if height > 0 and min(runs) >= 0 and sum(runs) == height * width:
            return array("d", [height, width, *runs])
    return array("d")


def _compact(sources: Collection[str | None], outlines: array[float], entry: dict[str, Any]) -> dict[str, Any]:
    """Shrinks an annotation as soon as it is parsed. As Python's objects, polygons take five times the file's size."""
    if "segmentation" in entry and "image_id" in entry:
        start = len(outlines)
        outlines.extend(_outline(entry["segmentation"]) if "outline" in sources else ())
        entry["outline"] = [start, len(outlines)]
        entry["segmentation"] = json.dumps(entry["segmentation"]) if "segmentation" in sources else None
    return entry


class Annotations:
    """One file. `ids` and `names` have a row for each picture. `keys` are those of a target."""

    def __init__(self, file: File, keys: Sequence[str]) -> None:
        self.uri, self.keys, sources = file.uri, tuple(keys), {SOURCES[key] for key in keys}
        outlines = array("d")
        try:
            content = json.loads(file.read(), object_hook=partial(_compact, sources, outlines))
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"it is not JSON ({error}). Pass a file such as instances_train2017.json.", self.uri
            ) from None
        try:
            images = {image["id"]: image["file_name"] for image in content["images"]}
            self.categories = {each["id"]: each.get("name", "") for each in content.get("categories", ())}
            self.ids, entries = np.array(sorted(images)), content.get("annotations", [])
            self.names = Strings(images[each] for each in sorted(images))
            rows = {each: row for row, each in enumerate(sorted(images))}
            owners = np.array([rows.get(entry["image_id"], -1) for entry in entries], np.int64)
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"it is not in COCO's format ({error!r}). That is an object with 'images', each with an 'id' and a"
                " 'file_name', and 'annotations', each with an 'image_id'.",
                self.uri,
            ) from None
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        entries = [entries[at] for at in order.tolist()]
        self.arrays = Arrays(bounds=np.searchsorted(owners[order], np.arange(len(images) + 1)))
        self.arrays["outlines"] = np.frombuffer(outlines)
        for name in filter(None, sources):
            self._keep(name, entries)

    def _keep(self, name: str, entries: list[dict[str, Any]]) -> None:
        values: list[Any] = [entry.get(name, 0 if name == "iscrowd" else None) for entry in entries]
        points = len(values[0]) // 3 if values and isinstance(values[0], list) else 0
        shape = {"bbox": (4,), "outline": (2,), "keypoints": (points, 3)}.get(name, ())
        count = math.prod(shape)
        for entry, value in zip(entries, values, strict=True):
            if value is None or (shape and not (isinstance(value, list) and len(value) == count)):
                stored = "segmentation" if name == "outline" else name
                found = f"no {stored!r}" if value is None else f"a {stored!r} that is not {count} numbers"
                advice = "Repair it, or leave out of target_keys what needs that."
                raise DataError(
                    f"annotation {entry.get('id')} of picture {entry['image_id']} has {found}. {advice}", self.uri
                )
        if name == "segmentation":
            self._texts = Strings(values)
        else:
            try:
                self.arrays[name] = np.array(values, _NUMBERS[name]).reshape(len(values), *shape)
            except (TypeError, ValueError, OverflowError) as error:
                raise DataError(f"an annotation's {name!r} is not a number ({error}). Repair it.", self.uri) from None

    def rows_of(self, ids: Sequence[Any]) -> I64:
        wanted = np.array(ids) if len(ids) else self.ids[:0]
        rows = np.searchsorted(self.ids, wanted)
        for missing in wanted[~np.isin(wanted, self.ids)].tolist():
            raise ValueError(f"ids holds {missing!r}, which is no picture of {self.uri}.")
        return rows

    def _segmentation(self, entry: int, row: int) -> Segmentation:
        start, stop = self.arrays["outline"][entry].tolist()
        if start == stop:
            raise BadRow(row, f"a segmentation is neither polygons nor run lengths that fill its size. {_REPAIR}")
        numbers = self.arrays["outlines"][start:stop]
        height, count = int(numbers[0]), int(numbers[1])
        if height:
            return Segmentation(numbers[2:], np.empty(0, np.int64), (height, count))
        if not (np.abs(numbers[2 + count :]) <= FARTHEST).all():
            raise BadRow(
                row, f"a polygon has a corner that is not within {FARTHEST:,} pixels of the picture. {_REPAIR}"
            )
        return Segmentation(numbers, np.cumsum([2 + count, *numbers[2 : 2 + count]]).astype(np.int64), None)

    def column(self, key: str, rows: I64) -> Any:
        if key == "image_id":
            return Values(self.ids[rows].tolist())
        starts, stops = self.arrays["bounds"][rows], self.arrays["bounds"][rows + 1]
        lists = list(map(range, starts.tolist(), stops.tolist()))
        if key == "masks":
            return Items([self._segmentation(entry, row) for entry in entries] for row, entries in enumerate(lists))
        if key == "segmentation":
            return Items([json.loads(self._texts[entry]) for entry in entries] for entries in lists)
        values = self.arrays[str(SOURCES[key])][[entry for entries in lists for entry in entries]]
        offsets = np.cumsum([0, *(stops - starts)])
        if key == SOURCES[key] != "keypoints":  # torchvision passes these on as lists.
            return Items(values[start:stop].tolist() for start, stop in pairwise(offsets))
        if key == "boxes":
            values = values.astype(np.float32)
            values[:, 2:] += values[:, :2]
        elif key != "labels":
            values = values[..., :2].copy() if key == "keypoints" else values[..., 2].astype(np.int64)
        return Ragged(torch.from_numpy(values), torch.from_numpy(offsets))


class CocoTargets:
    """The targets of the pictures at `rows`."""

    def __init__(self, annotations: Annotations, rows: I64) -> None:
        self._annotations, self._rows, keys = annotations, rows, annotations.keys
        boxes = keys.index("boxes") + 1 if "boxes" in keys else None
        parts = [
            Part(
                _KINDS.get(key, Kind.VALUE),
                "a segmentation" if key == "masks" else repr(key),
                (None,) * (key == "masks"),
                follows=None if key in ("image_id", "boxes") else boxes,
            )
            for key in keys
        ]
        self.layout = Layout((PICTURE, *parts), (0, {key: at for at, key in enumerate(keys, 1)}), keeps_pil=True)
        self.key = id(annotations), id(rows)

    def columns(self, ids: I64) -> Sequence[Any]:
        return [self._annotations.column(key, self._rows[ids]) for key in self._annotations.keys]

    def place(self, sample: int) -> str:
        return f" It is picture {self._annotations.ids[self._rows[sample]]} of {self._annotations.uri}."
