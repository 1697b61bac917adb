"""The user's features, between a source that reads stored values and the batch that mirrors their nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dali_torch.batch.annotations import Annotation, with_followers
from dali_torch.batch.deferred import Pictures, Values
from dali_torch.batch.features import Derived, Feature, Image, flatten
from dali_torch.batch.joint import Joint, Kind, Layout, Part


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
        annotated = any(isinstance(feature, Annotation) for feature in self.features)
        joint = annotated or transforms is not None
        self._layout = _layout(self.features, self._structure.template, transforms) if joint else None

    def batch(self, columns: Sequence[Any]) -> Any:
        """What `Reader.read` gives. Raises `BadRow` about a sample."""
        made = self._derive(columns, "column")
        if self._layout is None:
            return self._structure.rebuild(made)
        return Joint.of(
            self._layout, [each.files if isinstance(each, Pictures) else each for each in made], self.transforms
        )

    def outline(self) -> Any:
        if self._layout:
            return Joint.of(self._layout, [], self.transforms)
        return self._structure.rebuild(self._derive([object() for _ in self.stored], "outline"))

    def _derive(self, columns: Sequence[Any], method: str) -> list[Any]:
        made = [columns[places[0]] for places in self._places]
        for tag, feature in self._derived.items():
            made[tag] = getattr(feature, method)(*(columns[place] for place in self._places[tag]))
        return made

    def column_names(self) -> dict[int, str]:
        if self._layout:
            return {}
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


def _part(feature: Feature) -> Part:
    if isinstance(feature, Annotation):
        return feature.part()
    name = repr(getattr(feature, "key", "the record"))
    if isinstance(feature, Image):
        return Part(Kind.PICTURE, name, feature.shape, mode=feature.mode, transform=feature.transform)
    outline = feature.outline(*(object() for _ in feature.stored())) if isinstance(feature, Derived) else None
    return Part(Kind.VALUE, name, sure_to_stack=not isinstance(outline, Values))


def _names(template: Any) -> dict[str, int]:
    """The places of the features that have a name in a dict."""
    if isinstance(template, int):
        return {}
    items = list(template.items() if isinstance(template, dict) else enumerate(template))
    inner = {name: place for _, part in items for name, place in _names(part).items()}
    return inner | {name: part for name, part in items if isinstance(name, str) and isinstance(part, int)}


def _layout(features: list[Feature], template: Any, transforms: Any) -> Layout | None:
    """None for boxes and keypoints in pixels without a picture, which are columns like any other."""
    layout = Layout(with_followers(list(map(_part, features)), features, _names(template)), template)
    if transforms is not None and any(part.transform is not None for part in layout.parts):
        raise ValueError("There is both transforms= and a dt.Image with a transform. Put all steps in transforms=.")
    if layout.places(Kind.PICTURE) or layout.places(Kind.MASK):
        return layout
    if transforms is not None or any(part.normalized for part in layout.parts):
        raise ValueError("transforms= and normalized=True need the picture's size. Add a dt.Image to the features.")
    return None
