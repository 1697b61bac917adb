"""Pictures with annotations in COCO's JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from functools import cached_property
from typing import Any

from dali_torch.datasets.folder import local_or_remote
from dali_torch.datasets.mix import Addable
from dali_torch.formats.coco import pycocotools
from dali_torch.native.jit import I64
from dali_torch.sources.annotated import AnnotatedReader
from dali_torch.sources.coco import SOURCES, Annotations, CocoTargets
from dali_torch.sources.files import FrozenFileList
from dali_torch.sources.labels import Memo
from dali_torch.sources.reader import Reader
from dali_torch.storage.errors import NotFound
from dali_torch.storage.files import file_at
from dali_torch.storage.stores import to_uri


def _chosen(target_keys: Collection[str] | str | None) -> list[str]:
    if target_keys == "all":  # Those of torchvision.
        return [key for key, source in SOURCES.items() if source != "keypoints"]
    wanted = {target_keys} if isinstance(target_keys, str) else set(target_keys or ("image_id", "boxes", "labels"))
    if unknown := sorted(wanted - set(SOURCES)):
        raise ValueError(f"target_keys has {unknown}. Choose from {list(SOURCES)}.")
    return [key for key in SOURCES if key in wanted]


class CocoDetection(Addable):
    """torchvision's class of this name, with `(image, target)` samples as after `wrap_dataset_for_transforms_v2`.

    A picture without objects has empty tensors in its target. `ids` lists the pictures and can be assigned, and
    `categories` has the name of each label.

    Args:
        root: The folder of the pictures, local or remote.
        annFile: COCO's JSON file, local or remote.
        transforms: A torchvision v2 transform, or a function, of the picture and its target.
        target_keys: "boxes" (XYXY), "labels", "masks" and "image_id"; "keypoints" and their "visibility"; and as lists
            of what is stored, "area", "iscrowd", "bbox", "category_id" and "segmentation". "masks" needs the extra
            `coco`. `SanitizeBoundingBoxes` drops an object from them all.
        shuffle, seed, rank, world_size, on_error: As for `ImageFolder`.

    Example:
        >>> data = dt.CocoDetection("coco", "coco/instances.json", v2.Resize((24, 24)))
        >>> images, targets = next(iter(dt.DataLoader(data, 2)))
        >>> images.shape, targets["boxes"].lengths.tolist(), data.categories[int(targets["labels"].values[0])]
        (torch.Size([2, 3, 24, 24]), [1, 2], 'cat')
    """

    transform = target_transform = None

    def __init__(
        self,
        root: str | os.PathLike[str],
        annFile: str | os.PathLike[str],
        transforms: Any = None,
        *,
        target_keys: Collection[str] | str | None = ("boxes", "labels"),
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        self.root, self.transforms, keys = local_or_remote(root), transforms, _chosen(target_keys)
        if "masks" in keys:
            pycocotools("mask")
        if (file := file_at(to_uri(annFile))) is None:
            raise NotFound("there is no such file. annFile is COCO's JSON file.", os.fspath(annFile))
        self._file, self._annotations = file, Annotations(file, keys)
        self.ids: list[Any] = self._annotations.ids.tolist()
        self.categories: dict[int, str] = self._annotations.categories
        self._memo: Memo[tuple[str, I64, FrozenFileList]] = Memo()
        self._open_reader(frozen=True)

    @cached_property
    def coco(self) -> Any:
        """pycocotools' `COCO` of the file, for evaluation. It is parsed when it is first asked for."""
        api = pycocotools("coco").COCO()
        api.dataset = json.loads(self._file.read())
        api.createIndex()
        return api

    def _pictures(self, glance: bool) -> tuple[I64, FrozenFileList]:
        def freeze(ids: list[Any]) -> tuple[str, I64, FrozenFileList]:
            rows, names = self._annotations.rows_of(ids), self._annotations.names
            return root, rows, FrozenFileList([os.path.join(root, names[row]) for row in rows.tolist()], root)

        root = os.fspath(self.root)
        if (made := self._memo.get(self.ids, freeze, glance))[0] != root:
            self._memo = Memo()
            made = self._memo.get(self.ids, freeze)
        return made[1:]

    def _count(self) -> int:
        return len(self.ids)

    def _open_reader(self, frozen: bool) -> Reader:
        rows, files = self._pictures(glance=not frozen)
        return AnnotatedReader(files, CocoTargets(self._annotations, rows), self)

    def fingerprint(self) -> str:
        """A hash of the pictures' names below `root`."""
        return self._pictures(glance=True)[1].fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "coco"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.ids)} pictures in {self.root})"
