"""The user's features, between a source that reads stored values and the batch that mirrors their nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dali_torch.batch.features import Derived, Feature, Image, flatten


class Selection:
    """A source reads a column for each of `stored`: `Int64`, `Float32`, `Bytes`, `Raw`, `Blob` or `Record`."""

    def __init__(self, features: Any, transforms: Any = None) -> None:
        self.features, self._structure = flatten(features)
        self.transforms = transforms
        self.stored: list[Feature] = []
        shared: dict[Feature, int] = {}  # Two `Image`s of one key get the same column, and so share the decoding.
        self._places: list[list[int]] = []
        for feature in self.features:
            parts, known = (feature.stored(), shared) if isinstance(feature, Derived) else ((feature,), {})
            for part in parts:
                if known.setdefault(part, len(self.stored)) == len(self.stored):
                    self.stored.append(part)
            self._places.append([known[part] for part in parts])
        self._derived = {tag: each for tag, each in enumerate(self.features) if isinstance(each, Derived)}
        #: Whether making a batch takes the GIL for each sample.
        self.takes_gil = bool(self._derived)

    def batch(self, columns: Sequence[Any]) -> Any:
        """What `Reader.read` gives. Raises `BadRow` about a sample."""
        return self._nest(columns, "column")

    def outline(self) -> Any:
        return self._nest([object() for _ in self.stored], "outline")

    def _nest(self, columns: Sequence[Any], method: str) -> Any:
        made = [columns[places[0]] for places in self._places]
        for tag, feature in self._derived.items():
            made[tag] = getattr(feature, method)(*(columns[place] for place in self._places[tag]))
        return self._structure.rebuild(made)

    def column_names(self) -> dict[int, str]:
        return {tag: each.key for tag, each in self._derived.items() if isinstance(each, Image)}

    def key(self) -> object:
        """Equal for selections that give the same columns. The stage compares the transforms."""
        plain = [replace(each, transform=None) if isinstance(each, Image) else each for each in self.features]
        return plain, repr(self._structure)

    def is_of(self, features: Any, transforms: Any) -> bool:
        """Whether it was made from these very objects."""
        flat, structure = flatten(features)
        same = list(map(id, flat)) == list(map(id, self.features)) and repr(structure) == repr(self._structure)
        return same and transforms is self.transforms
