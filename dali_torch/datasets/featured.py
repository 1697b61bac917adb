"""What the datasets share whose samples are a nest of features."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dali_torch.batch.columns import map_columns
from dali_torch.batch.deferred import Transform
from dali_torch.batch.features import Image, flatten
from dali_torch.batch.selection import Selection
from dali_torch.datasets.mix import Addable
from dali_torch.sources.reader import Reader


class Featured(Addable):
    """`features` and `transforms` can be assigned, and hold from the next pass on."""

    features: Any
    transforms: Any = None
    _indexed: tuple[Selection, Reader] | None = None  # Kept for indexing, so that its files stay open.

    def _reader_for(self, selection: Selection, replaces: bool) -> Reader:
        raise NotImplementedError

    def _open_reader(self, frozen: bool) -> Reader:
        replaces = self.on_error == "replace"
        if not frozen and self._indexed:
            selection, reader = self._indexed
            if selection.is_of(self.features, self.transforms) and reader.replaces == replaces:
                return reader
        selection = Selection(self.features, self.transforms)
        reader = self._reader_for(selection, replaces)
        self._indexed = self._indexed if frozen else (selection, reader)
        return reader

    def _pictures(self) -> list[Image]:
        return [feature for feature in flatten(self.features)[0] if isinstance(feature, Image)]

    @property
    def transform(self) -> Transform | None:
        """That of the one `Image` among the features. It can be assigned, as on torchvision's datasets."""
        if "transform" in vars(self):
            return vars(self)["transform"]
        if len(pictures := self._pictures()) != 1:
            raise AttributeError(f"transform needs one dt.Image among the features, and there are {len(pictures)}.")
        return pictures[0].transform

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        if any(map(self._overrides, ("__getitem__", "__iter__"))) or not hasattr(self, "features"):
            vars(self)["transform"] = transform  # It is a subclass's own.
            return
        if len(pictures := self._pictures()) != 1:
            raise ValueError(
                f"transform needs one dt.Image among the features, and there are {len(pictures)}. Assign `features`,"
                " with dt.Image(key, transform) for each picture."
            )
        changed = replace(pictures[0], transform=transform)
        self.features = map_columns(lambda each: changed if each is pictures[0] else each, self.features)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_indexed": None}
