"""The one way to make a batch: read some ids, run the stage, and name or replace what is bad."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dali_torch.batch.columns import Mismatch
from dali_torch.batch.deferred import ArrayRows, Target
from dali_torch.batch.memory import Allocate, private
from dali_torch.batch.per_sample import TransformFailed
from dali_torch.errors import BadRow, DataError
from dali_torch.images.stage import Stage, leaves
from dali_torch.native.background import compiling
from dali_torch.native.jit import I64, Mask
from dali_torch.order.draws import Draws
from dali_torch.sources.reader import Reader, Request

_SUBSTITUTE_TAG = 1 << 32  # Columns use tags from 0.
_SUBSTITUTES = 20
_WARMED = 4  # Pipelines. The many of a large Mix are mostly alike.
_PIECE = 256  # Each bad sample costs another read of this many at most.


class Made(NamedTuple):
    batch: Any
    ids: I64
    valid: Mask
    replaced: list[DataError]


class BatchMaker:
    """A reader and the stage for it. Several threads may use it at once."""

    def __init__(self, reader: Reader, target: Target, resident: bool = False) -> None:
        self.reader, self.target, self.outlines = reader, target, reader.outlines()
        self.stage = stage = Stage(self.outlines, target, resident)
        self.users_code = reader.users_code or stage.users_code
        self.takes_gil = reader.takes_gil or any(pipeline.per_sample for pipeline in stage.pipelines)
        self.grain = min([reader.grain, *(pipeline.grain for pipeline in stage.pipelines)])
        self._timed_as = "decode" if any(not each.size for each in stage.pipelines) else "transform"

    def key(self, copied: bool) -> object:
        """Equal for makers that give the same batches. Arrays of pictures count by value if they are to be `copied`."""
        files = [getattr(column, "files", None) for outline in self.outlines for column in leaves(outline)]
        arrays = [xxhash.xxh3_128_digest(each.data.data) for each in files if copied and isinstance(each, ArrayRows)]
        return self.reader.key(), [pipeline.key for pipeline in self.stage.pipelines], self.target, arrays

    def warm(self) -> None:
        """Compile or load the kernels, so that forked workers need not each do so."""
        pipelines = self.stage.pipelines[:_WARMED]
        if pipelines and compiling():
            pipelines = []
        self.reader.warm()
        for pipeline in pipelines:
            pipeline.warm()

    def _once(self, request: Request, draws: Draws, allocate: Allocate) -> Any:
        batch = self.reader.read(request)
        if not (self.stage.pipelines or self.users_code):
            return self.stage.run(batch, draws, allocate)
        with request.timing(self._timed_as):
            return self.stage.run(batch, draws, allocate)

    def _cause(self, bad: BadRow) -> str:
        """With the key of the picture, where a sample has several and all datasets agree on their keys."""
        names, *others = self.reader.column_names()
        if bad.tag in names and len(set(names.values())) > 1 and all(other == names for other in others):
            return f"under {names[bad.tag]!r}, {bad.cause}"
        return bad.cause

    def make(
        self,
        request: Request,
        draws: Draws,
        allocate: Allocate = private,
        before_retry: Callable[[], None] = lambda: None,
        finish: Callable[[Any], Any] = lambda batch: batch,
    ) -> Made:
        """With errors that name file and record, or with substitutes that depend on the draws alone."""
        reader, tries = self.reader, np.zeros(len(request.ids), np.int64)
        replaced: dict[int, DataError] = {}
        settled = len(tries) <= _PIECE
        while True:
            try:
                batch = finish(self._once(request, draws, allocate))
                return Made(batch, request.ids, tries == 0, [replaced[row] for row in sorted(replaced)])
            except Mismatch as mismatch:
                raise reader.error(request.ids[mismatch.row], mismatch) from None
            except TransformFailed as failed:
                cause = failed.__cause__
                assert isinstance(cause, Exception)
                note = str(reader.error(request.ids[failed.row], "its transform raised this."))
                cause.__notes__ = [*getattr(cause, "__notes__", []), note]  # type: ignore[attr-defined]
                raise cause from cause.__cause__
            except BadRow as bad:
                row = bad.row
                first = replaced.setdefault(row, reader.error(request.ids[row], self._cause(bad)))
                if not reader.may_replace(int(request.ids[row])) or tries[row] == _SUBSTITUTES:
                    raise first from None
            ids, staged = request.ids.copy(), request.staged
            if settled:
                fraction = draws[row : row + 1].uniform(_SUBSTITUTE_TAG + int(tries[row]))[0]
                ids[row] = reader.substitute(int(ids[row]), fraction)
                tries[row] += 1
            else:
                for rows in np.split(np.arange(len(ids)), range(_PIECE, len(ids), _PIECE)):
                    piece = self.make(request.part(rows, ids[rows]), draws[rows])
                    ids[rows], tries[rows] = piece.ids, ~piece.valid
                    replaced.update(zip(rows[~piece.valid].tolist(), piece.replaced, strict=True))
                settled = True
            before_retry()
            request = replace(request, ids=ids, staged=None if staged is None else np.where(tries, -1, staged))


class Replacements:
    """Reports replaced samples, and stops an epoch that has too many: over 1% of a rank's share, and over 10."""

    def __init__(self, share: int) -> None:
        self._left = self._limit = max(share // 100, 10)

    def report(self, errors: list[DataError]) -> None:
        for error in errors:
            self._left -= 1
            if self._left < 0:
                cause = f"{error.cause} More than {self._limit} samples of this epoch are bad, too many to replace."
                raise DataError(cause, error.file, error.record)
            message = str(error).replace(", or give the dataset on_error='replace'", "")
            warnings.warn(f"Replaced a bad sample. {message}", stacklevel=2)
