"""Folders that TensorFlow Datasets has prepared, read without TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from dali_torch.batch.annotations import Boxes, Mask
from dali_torch.batch.columns import map_columns
from dali_torch.batch.features import Feature, Int64
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.featured import Featured
from dali_torch.datasets.tfrecord import read_all
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.tfds.decoding import feature_of, is_picture, is_readable, takes_transform
from dali_torch.formats.tfds.schema import Leaf, Role, leaves
from dali_torch.sources.reader import Reader
from dali_torch.sources.records import Records
from dali_torch.sources.tfds.folder import Folder
from dali_torch.sources.tfrecord.reader import Examples, RecordReader
from dali_torch.storage.paths import PathLike


class Prepared(Featured, IterableDataset[Any]):
    """What `TFDS` and `RLDS` share: choosing among a folder's features, their transforms, and their classes."""

    _folder: Folder
    _nest: dict[str, Any]  # All the leaves that a sample can have.
    _chosen: dict[str, Any]

    def _choose(self, keys: Any, transform: Any) -> None:
        self._chosen = self._nest if keys is None else self._renamed(keys) if isinstance(keys, Mapping) else {}
        if not self._chosen:
            wanted = {leaf for key in ([keys] if isinstance(keys, str) else keys) for leaf in leaves(self._find(key))}
            self._chosen = _pruned(self._nest, wanted)
        for leaf in leaves(self._chosen):
            if not is_readable(leaf):
                cause = f"{leaf.key!r} has several unknown extents and no encoding, so TFDS has not stored its shapes."
                raise ValueError(f"{cause} Pass keys= without it.")
        self._transform, self.features = transform, self._features(transform)

    def _renamed(self, keys: Any) -> Any:
        if isinstance(keys, Mapping):
            return {name: self._renamed(key) for name, key in keys.items()}
        return self._find(keys)

    def _find(self, key: str) -> Any:
        """The leaf or the dict under a key, whose parts are joined by slashes."""
        if not isinstance(key, str):
            raise TypeError(f"keys holds {key!r}. Name the features, as in keys=['image', 'objects/label'].")
        if key not in (found := by_key(self._nest)):
            raise ValueError(f"{self._folder.uri} has no feature {key!r}. {list_keys(key, found)}")
        return found[key]

    def _features(self, transform: Any) -> Any:
        pictures = [leaf for leaf in leaves(self._chosen) if is_picture(leaf)]
        own = dict.fromkeys(pictures, transform)
        if isinstance(transform, Mapping):
            own, names = dict.fromkeys(pictures), by_key(self._chosen)
            for key, each in sorted(transform.items(), key=lambda item: item[0].count("/")):
                under = own.keys() & leaves(names[key] if key in names else self._find(key))
                if not under:
                    raise ValueError(f"transform has {key!r}, which is none of the chosen pictures.")
                own |= dict.fromkeys(under, each)
        elif transform is not None and not pictures:
            raise ValueError("transform is for pictures, and none is among the chosen features. See batch_transform.")
        for leaf in (leaf for leaf, each in own.items() if each is not None):
            if not takes_transform(leaf):
                cause = f"{leaf.key!r} holds floats, 16-bit colour or nested lists, so no transform can take it."
                raise ValueError(f"{cause} Leave it out of keys=, or give transform as a dict by key.")
            if leaf.role is Role.LABEL_MAP and not isinstance(transform, Mapping):
                raise ValueError(
                    f"{leaf.key!r} is a map of classes, which a picture's transform would blend, or crop elsewhere."
                    " Pass transforms=, which keeps both aligned, or give transform as a dict by key."
                )
        return map_columns(lambda leaf: self._feature(leaf, own.get(leaf)), self._chosen)

    def _feature(self, leaf: Leaf, transform: Any) -> Feature:
        return feature_of(leaf, transform)

    @property
    def transform(self) -> Any:
        """For every picture, or a dict by key. It can be assigned."""
        return vars(self).get("transform", vars(self).get("_transform"))

    @transform.setter
    def transform(self, transform: Any) -> None:
        if any(map(self._overrides, ("__getitem__", "__iter__"))) or not hasattr(self, "features"):
            vars(self)["transform"] = transform  # It is a subclass's own.
        else:
            self._transform, self.features = transform, self._features(transform)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """The names of the classes, for each feature that has any."""
        labelled = (leaf for leaf in leaves(self._nest) if leaf.role is Role.LABEL or leaf.classes)
        return {leaf.key: self._folder.class_names(leaf) for leaf in labelled}

    def _label(self) -> Leaf:
        for nest in (self._chosen, self._nest):
            labels = [leaf for leaf in leaves(nest) if leaf.key in self.class_names]
            if len(named := [leaf for leaf in labels if leaf.key == "label"] or labels) == 1:
                return named[0]
        raise AttributeError(f"No one feature has the classes. Choose among class_names: {list(self.class_names)}.")

    @cached_property
    def classes(self) -> list[str]:
        """The `class_names` of the one feature that has any, or else of "label"."""
        return self.class_names[self._label().key]


def by_key(nest: dict[str, Any]) -> dict[str, Any]:
    """Every leaf and dict in a nest, under its names joined by slashes."""
    inner = {name: by_key(part) for name, part in nest.items() if isinstance(part, dict)}
    return nest | {f"{name}/{key}": part for name, parts in inner.items() for key, part in parts.items()}


def _pruned(nest: dict[str, Any], wanted: set[Leaf]) -> dict[str, Any]:
    kept = {name: part for name, part in nest.items() if not wanted.isdisjoint(leaves(part))}
    return {name: _pruned(part, wanted) if isinstance(part, dict) else part for name, part in kept.items()}


class TFDS(Prepared):
    """A dataset that TensorFlow Datasets has prepared, local or remote. A batch is nested, shaped and typed as there.

    Pictures have their channels first, text is `str`, and a sequence of any length is a `Ragged`.

    Args:
        path: The folder that holds `dataset_info.json`, or one above it if there is only one version.
        split: As in TFDS: "train", "train[:95%]", "train[100:200]", "train[:4shard]+test" or "all".
        keys: The features to read, as "label" or "objects/bbox". A dict gives them new names. By default all.
        transform: Takes each picture as a PIL image, or is a dict of such by key.
        transforms: A torchvision v2 transform of the whole sample, whose pictures, label maps and boxes share each
            draw. Boxes are then in pixels, and TFDS's order of coordinates becomes XYXY.
        cache_dir: Keeps fetched bytes on local disk.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> data = dt.TFDS("pets/1.0.0", "train[:50%]", ["image", "label"], T.CenterCrop(16))
        >>> batch = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> batch["image"].shape, data.classes
        (torch.Size([3, 3, 16, 16]), ['cat', 'dog'])
    """

    def __init__(
        self,
        path: PathLike,
        split: str,
        keys: Any = None,
        transform: Any = None,
        *,
        transforms: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        self._folder, self.split, self._transforms = Folder(path, split), split, transforms
        self._nest = self._folder.features
        self._choose(keys, transform)
        Selection(self.features, transforms)  # Its errors come before the files are indexed.
        self.records = Records(self._folder.shards(), BlockCache(cache_dir, block_cache_limit()) if cache_dir else None)
        self._examples = Examples(self.records)

    @property
    def transforms(self) -> Any:
        """The transform of the whole sample. It can be assigned."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Any) -> None:
        self._transforms = transforms
        if hasattr(self, "features"):
            self.features = self._features(self._transform)

    def _feature(self, leaf: Leaf, transform: Any) -> Feature:
        if self._transforms is None or not (is_picture(leaf) or leaf.role is Role.BOX):
            return feature_of(leaf, transform)
        if len(leaf.levels) > 1 or (is_picture(leaf) and not takes_transform(leaf)):
            raise ValueError(f"transforms= cannot move {leaf.key!r} with the picture. Pass keys= without it.")
        if leaf.role is Role.BOX:
            group = f"{leaf.key.rpartition('/')[0]}/"
            beside = (
                each for each in leaves(self._chosen) if each.key.startswith(group) and each.levels[:1] == (None,)
            )
            labels = [getattr(feature_of(each), "key", None) for each in beside if each.role is not Role.BOX]
            relative, _, order = leaf.box_format.rpartition("_")
            return Boxes(leaf.key, order, bool(relative), labels if leaf.levels else None)
        return Mask(leaf.key, leaf.levels) if leaf.role is Role.LABEL_MAP else feature_of(leaf, transform)

    @cached_property
    def targets(self) -> list[int]:
        """The class of each record, as `classes` names them. All the records are read for it."""
        if (label := self._label()).levels or label.role is not Role.LABEL:
            raise AttributeError(f"A record has no targets, because {label.key!r} holds more than one class.")
        return read_all(self._reader_for(Selection(Int64(label.key)), False))

    def fingerprint(self) -> str:
        """A hash of where the records lie, and of eight of them."""
        return self._examples.fingerprint

    def _count(self) -> int:
        return self.records.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        return RecordReader(self._examples, selection, replaces)

    def __repr__(self) -> str:
        return f"TFDS({self.records.count} records of {self.split!r} in {self._folder.uri})"
