"""The reader of a `Source` that a user has written."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dali_torch.batch.columns import Ragged, map_columns
from dali_torch.batch.deferred import Pictures, Values
from dali_torch.batch.features import IMAGE_MODES
from dali_torch.errors import BadRow, DataError
from dali_torch.native.jit import I64
from dali_torch.sources.reader import Reader, Request

_PROBES = 8  # The first samples may be bad.


class SourceReader(Reader):
    users_code, takes_gil, grain = True, True, 64

    def __init__(self, source: Any, frozen: bool) -> None:
        self._source, self._name, self._frozen = source, type(source).__name__, frozen
        self.size, self.replaces = len(source), source.on_error == "replace"

    def read(self, request: Request) -> Any:
        with request.timing("read"):
            try:
                batch = self._source.read(request.ids.copy())
            except DataError as error:
                for row in np.flatnonzero(request.ids == error.record).tolist():
                    raise BadRow(row, error.cause) from None
                raise
        return map_columns(lambda column: self._checked(column, request.ids), batch, stop=list)

    def _checked(self, column: Any, ids: I64) -> Any:
        if not isinstance(column, (Pictures, Ragged, torch.Tensor, np.ndarray, list)):
            raise TypeError(
                f"{self._name}.read gave a {type(column).__name__}. Return a column, or a tuple or dict of them. A"
                " column is a tensor, an array, a list, a Ragged or Pictures, with a row for each id."
            )
        rows = column.files if isinstance(column, Pictures) else column.lengths if type(column) is Ragged else column
        if getattr(rows, "ndim", 1) == 0 or len(rows) != len(ids):
            raise ValueError(
                f"{self._name}.read was asked for {len(ids)} samples, and gave a column of another length."
            )
        if isinstance(column, Pictures) and column.mode not in IMAGE_MODES:
            raise ValueError(f"The mode of Pictures must be one of {IMAGE_MODES}, not {column.mode!r}.")
        if isinstance(column, np.ndarray):
            return Values(np.array(column) if column.dtype.kind in "biuf" else column.tolist())
        return Values(column) if isinstance(column, list) else column

    @cached_property
    def _outline(self) -> Any:
        for sample in range(min(self.size, _PROBES) if self._frozen else 0):
            with suppress(BadRow):
                return self.read(Request(np.array([sample])))
        return Values([])

    def outlines(self) -> list[Any]:
        return [self._outline]

    def fingerprint(self) -> str:
        return str(self._source.fingerprint())

    def key(self) -> object:
        return id(self._source), self.size, self.replaces

    def locate(self, sample: int) -> tuple[str, int | None]:
        return self._name, sample
