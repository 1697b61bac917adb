"""Episodes in the RLDS layout, such as Open X-Embodiment's and DROID's, read step by step."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dali_torch.batch.columns import map_columns
from dali_torch.batch.features import Feature, value_count
from dali_torch.batch.selection import Selection
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.tfds import Prepared, by_key
from dali_torch.errors import DataError
from dali_torch.formats.tfds.decoding import ONE, feature_of, is_picture, is_readable, storage
from dali_torch.formats.tfds.schema import Leaf, leaves
from dali_torch.native.jit import I64
from dali_torch.sources.reader import Reader
from dali_torch.sources.tfds.episodes import Episodes
from dali_torch.sources.tfds.folder import Folder
from dali_torch.sources.tfds.reader import StepReader
from dali_torch.sources.tfds.statistics import statistics
from dali_torch.storage.paths import PathLike

_STEPS = "steps"
_AXES = {"history": "observation", "horizon": "action"}
_LONGEST_AXIS = 10_000


class RLDS(Prepared):
    """The steps of a TFDS dataset of episodes. A batch has a step's features and, beside them, its episode's.

    The episodes are read once, to note where each step lies. A sample then reads, and checks, only its own bytes.

    Args:
        path: The folder that holds `dataset_info.json`, or one above it if there is only one version.
        split: As for `TFDS`. It chooses whole episodes.
        keys: The features to read, as "action" or "observation/image_0". A dict gives them new names. By default all.
        transform: Is called with each frame as a PIL image. A dict gives a transform for each key. All frames of one
            camera get the same random parameters.
        history: Gives what is under "observation" an axis of this many steps, which ends with the sample's own.
            Before the episode's start its first step is repeated, and "history_mask" is False.
        horizon: Gives what is under "action" an axis of this many steps, which begins with the sample's own. After
            the episode's end its last step is repeated, and "horizon_mask" is False.
        cache_dir: Keeps fetched bytes on local disk.
        shuffle, seed, rank, world_size: As for `DataLoader`. They apply in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> keys = ["observation/image", "action"]
        >>> data = dt.RLDS("robot/1.0.0", "train", keys, T.RandomCrop(12), history=2, horizon=8)
        >>> batch = next(iter(dt.DataLoader(data, batch_size=3)))
        >>> batch["observation"]["image"].shape, batch["action"].shape
        (torch.Size([3, 2, 3, 12, 12]), torch.Size([3, 8, 7]))
        >>> batch["history_mask"].tolist()
        [[False, True], [True, True], [True, True]]
    """

    def __init__(
        self,
        path: PathLike,
        split: str,
        keys: Any = None,
        transform: Any = None,
        history: int | None = None,
        horizon: int | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        self._folder, self.split = Folder(path, split), split
        self._lengths = {"history": _checked("history", history), "horizon": _checked("horizon", horizon)}
        whole = dict(self._folder.features)
        steps = whole.pop(_STEPS, None)
        if not isinstance(steps, dict) or not steps or not all(leaf.levels for leaf in leaves(steps)):
            raise DataError(f"it has no sequence of {_STEPS!r}, so it is not RLDS. Use dt.TFDS.", self._folder.uri)
        stored = steps | {f"episode_{name}" if name in steps else name: part for name, part in whole.items()}
        self._nest = map_columns(self._as_sampled, stored)
        self._choose(keys, transform)
        lists = [
            each if _is_stepped(leaf) else each._replace(depth=0)
            for leaf in filter(is_readable, leaves(stored))
            for each in storage(leaf)
        ]
        self._episodes = Episodes(self._folder.parts, lists)
        self._cache = BlockCache(cache_dir, block_cache_limit()) if cache_dir else None
        for episode, cause in self._episodes.damaged.items() if on_error == "raise" else ():
            raise DataError(
                f"{cause} on_error='replace' takes one other step in its place.", *self._episodes.locate(episode)
            )

    @property
    def history(self) -> int | None:
        return self._lengths["history"]

    @property
    def horizon(self) -> int | None:
        return self._lengths["horizon"]

    @property
    def episode_lengths(self) -> I64:
        """The steps of each episode. Samples are numbered through the episodes in turn."""
        return self._episodes.lengths.copy()

    def _find(self, key: str) -> Any:
        if key == _STEPS:
            return {name: part for name, part in self._nest.items() if all(map(_is_stepped, leaves(part)))}
        return super()._find(key.removeprefix(f"{_STEPS}/") if isinstance(key, str) else key)

    def _axis(self, leaf: Leaf) -> str | None:
        under = (axis for axis, name in _AXES.items() if f"{leaf.key}/".startswith(f"{_STEPS}/{name}/"))
        return next((axis for axis in under if self._lengths[axis]), None)

    def _as_sampled(self, leaf: Leaf) -> Leaf:
        """A step's leaf as it is in an episode that has only the sample's steps."""
        if not _is_stepped(leaf) or not is_readable(leaf):
            return leaf
        return replace(leaf, levels=(self._lengths.get(self._axis(leaf) or "") or ONE, *leaf.levels[1:]))

    def _features(self, transform: Any) -> Any:
        features = super()._features(transform)
        for axis, length in self._lengths.items():
            if length and axis not in map(self._axis, leaves(self._chosen)):
                raise ValueError(f"{axis}= is for the features under {_AXES[axis]!r}, and none of them is chosen.")
            if length and f"{axis}_mask" in features:
                raise ValueError(f"{axis}= adds '{axis}_mask' to a batch. Give that feature another name with keys=.")
            if length:
                features[f"{axis}_mask"] = feature_of(Leaf(f"{axis} mask", dtype=torch.bool, shape=(length,)))
        return features

    def statistics(self, keys: Sequence[str] | None = None) -> dict[str, dict[str, torch.Tensor]]:
        """Statistics over all steps, for each numeric feature by its name in a batch.

        They are "mean", "std", "min", "max", "q01", "median" and "q99".

        Args:
            keys: By default, every chosen feature of a step that holds numbers in a fixed shape.
        """
        named = by_key(self._chosen)
        wanted = self._chosen if keys is None else {key: named.get(key) or self._find(key) for key in keys}
        features: dict[str, Feature] = {}
        for key, leaf in ((key, part) for key, part in by_key(wanted).items() if isinstance(part, Leaf)):
            one = replace(leaf, levels=(ONE, *leaf.levels[1:]))
            numeric = leaf.dtype not in (None, torch.bool) and not is_picture(leaf) and value_count(leaf.shape)
            if numeric and _is_stepped(leaf) and None not in one.levels + one.shape:
                features[key] = feature_of(one)
        if not features:
            raise ValueError("None of these features holds numbers in a fixed shape for each step.")
        reader = StepReader(self._episodes, Selection(features), {}, False, self._cache)
        return statistics(reader, self._episodes.firsts[np.array(list(self._episodes.damaged), np.int64)])

    def fingerprint(self) -> str:
        """A hash of every step's place and checksum."""
        return self._episodes.fingerprint

    def _count(self) -> int:
        return self._episodes.count

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        distances = {"history": range(1 - (self.history or 1), 1), "horizon": range(self.horizon or 1)}
        reach = {f"{axis} mask": each for axis, each in distances.items()}
        for leaf in leaves(self._chosen):
            if axis := self._axis(leaf):
                reach |= {each.key: distances[axis] for each in storage(leaf)}
        return StepReader(self._episodes, selection, reach, replaces, self._cache)

    def __repr__(self) -> str:
        return f"RLDS({self._count()} steps in {len(self._episodes.lengths)} episodes of {self._folder.uri})"


def _is_stepped(leaf: Leaf) -> bool:
    return leaf.key.startswith(f"{_STEPS}/")


def _checked(name: str, length: int | None) -> int | None:
    if length is not None and not 1 <= operator.index(length) <= _LONGEST_AXIS:
        raise ValueError(f"{name} counts steps, the sample's own too, so it is 1 to {_LONGEST_AXIS:,}, not {length}.")
    return length and operator.index(length)
