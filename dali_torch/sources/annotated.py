"""Picture files with masks, boxes or other targets that share their draws."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from dali_torch.batch.columns import Items
from dali_torch.batch.deferred import Values
from dali_torch.batch.joint import Joint, Kind, Layout, Part
from dali_torch.errors import BadRow, DataError
from dali_torch.native.jit import I64, U8
from dali_torch.sources.files import FileList, FileReader, read_file
from dali_torch.sources.labels import IMMUTABLE, Labels
from dali_torch.storage.readahead import FETCH_THREADS
from dali_torch.storage.stop import current_stop

PICTURE = Part(Kind.PICTURE, "the picture")


class Targets(Protocol):
    layout: Layout  # Of a whole sample, whose first part is the picture.

    @property
    def key(self) -> object:
        """Equal for targets that give the same columns."""

    def columns(self, ids: I64) -> Sequence[Any]:
        """One for each of the layout's other parts. Raises `BadRow`."""

    def place(self, sample: int) -> str:
        """A sentence that says where a sample's target is kept, or nothing."""


class MaskFiles:
    layout = Layout((PICTURE, Part(Kind.MASK, "its mask")), (0, 1), keeps_pil=True)

    def __init__(self, files: FileList) -> None:
        self._files, self.key = files, id(files)

    def columns(self, ids: I64) -> Sequence[Any]:
        paths, remote = [self._files.paths[at] for at in ids.tolist()], list(map(self._files.remote, ids.tolist()))
        try:
            if not any(remote):
                return [Items(map(read_file, paths, remote, range(len(ids))))]
            with ThreadPoolExecutor(FETCH_THREADS, initializer=current_stop().obey) as pool:
                return [Items(pool.map(read_file, paths, remote, range(len(ids))))]
        except BadRow as bad:
            raise BadRow(bad.row, f"its mask{bad.cause.removeprefix('it')}") from None

    def place(self, sample: int) -> str:
        return f" Its mask is {os.fspath(self._files.paths[sample])}."


class PlainTargets:
    def __init__(self, labels: Labels) -> None:
        numbers = str(getattr(labels.rows, "dtype", "object")) != "object"
        opaque = not numbers and not set(map(type, labels.rows)) <= IMMUTABLE
        target = Part(Kind.VALUE, "its target", opaque=opaque, sure_to_stack=numbers)
        self.layout, self._labels = Layout((PICTURE, target), (0, 1), keeps_pil=True), labels

    @property
    def key(self) -> object:
        return self._labels.key

    def columns(self, ids: I64) -> Sequence[Any]:
        column = self._labels.column(ids, None)
        integers = isinstance(column, Values) and isinstance(column.rows, np.ndarray) and column.rows.ndim == 1
        return [Values(column.rows.tolist()) if integers and column.rows.dtype == np.int64 else column]

    def place(self, sample: int) -> str:
        return ""


class AnnotatedReader(FileReader):
    def __init__(self, files: FileList, targets: Targets, dataset: Any, labels: Labels | None = None) -> None:
        """`labels` are those behind `targets`, if the user could change them."""
        if dataset.transform is not None or dataset.target_transform is not None:
            raise ValueError(
                "This dataset takes all its steps in transforms=. Move transform and target_transform there."
            )
        super().__init__(files, labels or Labels(np.empty(0)), dataset, None, dataset.on_error == "replace")
        self._targets, self._transforms = targets, dataset.transforms

    def _columns(self, ids: I64, contents: list[U8]) -> Any:
        columns = [Items(contents), *self._targets.columns(ids)] if len(ids) else []
        return Joint.of(self._targets.layout, columns, self._transforms)

    def key(self) -> object:
        return super().key(), self._targets.key

    def error(self, sample: int, cause: object) -> DataError:
        return super().error(sample, f"{cause}{self._targets.place(int(sample))}")
