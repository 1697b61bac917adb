"""Whole samples as one deferred column, so that their pictures, masks, boxes and keypoints can share each draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from dali_torch.batch.columns import map_columns, samples
from dali_torch.batch.deferred import Pictures, Transform, Values
from dali_torch.errors import BadRow


class Kind(Enum):
    PICTURE = auto()  # An encoded file, or a list of frames.
    MASK = auto()  # An encoded file, or a list with a file or a COCO segmentation for each object.
    BOXES = auto()  # A float32 tensor [N, 4].
    KEYPOINTS = auto()  # A float32 tensor [N, 2] or [N, K, 2].
    VALUE = auto()  # Anything that geometry leaves alone.


@dataclass(frozen=True)
class Part:
    """One leaf of a sample."""

    kind: Kind
    name: str = field(compare=False)  # For messages.
    shape: tuple[int | None, ...] = ()  # Of a list of files.
    follows: int | None = None  # The place of the boxes for each of which it has a row.
    mode: str | None = "RGB"
    transform: Transform | None = field(default=None, compare=False)  # A picture's own.
    format: str = "XYXY"
    normalized: bool = False
    opaque: bool = False  # Whether a value is any object of the user's, and so may hold masks or boxes.
    sure_to_stack: bool = True  # Whether a value has one form in all samples, or makes a `Ragged` or a list.


@dataclass(frozen=True)
class Layout:
    """The leaves of a sample, and `template`, which is their nest with the place of each."""

    parts: tuple[Part, ...]
    template: Any
    keeps_pil: bool = False  # Whether a picture that is still a PIL image reaches a `collate_fn` as that.

    def places(self, kind: Kind) -> list[int]:
        return [place for place, part in enumerate(self.parts) if part.kind is kind]

    def nest(self, values: Sequence[Any]) -> Any:
        return map_columns(values.__getitem__, self.template)


class Row(NamedTuple):
    """A sample's leaves, and the types of the columns that they came from."""

    values: tuple[Any, ...]
    columns: tuple[type, ...]


@dataclass(frozen=True, eq=False)
class Joint(Pictures):
    """`files` has a `Row` for each sample, and `transform` takes a whole sample. The stage makes a nest of it."""

    layout: Layout = field(kw_only=True)

    @staticmethod
    def of(layout: Layout, columns: Sequence[Any], transform: Transform | None) -> Joint:
        """From a column for each part, or from none for an outline. Raises `BadRow` for lists of unequal length."""
        if transform is not None and not callable(transform):
            raise TypeError(f"transforms is a {type(transform).__name__}. Put several steps in a v2.Compose.")
        types = tuple(map(type, columns))
        leaves = [column.rows if isinstance(column, Values) else samples(column) for column in columns]
        for part, rows in zip(layout.parts, leaves, strict=False):
            if part.follows is not None:
                require_same_lengths(layout.parts[part.follows].name, leaves[part.follows], part.name, rows)
        return Joint([Row(values, types) for values in zip(*leaves, strict=True)], transform, layout=layout)


def count(value: Any) -> int | None:
    """The entries of a list or tensor, or None for a single value."""
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None


def require_same_lengths(name: str, rows: Sequence[Any], other_name: str, other_rows: Sequence[Any]) -> None:
    for row, (one, other) in enumerate(zip(rows, other_rows, strict=True)):
        if count(one) != count(other):
            found = "no list" if count(other) is None else count(other)
            raise BadRow(
                row,
                f"{name} has {count(one)} entries, but {other_name} has {found}. They need one each for every"
                " object. Repair the record, or give the dataset on_error='replace'.",
            )
