"""What a dataset gives the loader: a picklable way from sample ids to a batch."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dali_torch.batch.columns import Mismatch
from dali_torch.batch.deferred import Program
from dali_torch.batch.per_sample import Allocate, TransformFailed, private
from dali_torch.errors import BadRow, DataError
from dali_torch.native.jit import I64, Mask
from dali_torch.native.shared import SharedMemory
from dali_torch.order.draws import Draws

PICTURE_GRAIN = 64
_SUBSTITUTE_TAG = 1 << 32  # Columns use tags from 0.
_SUBSTITUTES = 20
_PIECE = 256  # Each bad sample costs another read of this many at most.


@dataclass(frozen=True)
class Request:
    ids: I64
    draws: Draws
    allocate: Allocate = private
    # Where read-ahead has put each sample's record in `staging`, or -1.
    staged: I64 | None = None
    staging: SharedMemory | None = None
    seconds: Counter[str] = field(default_factory=Counter)

    def part(self, rows: I64, ids: I64, allocate: Allocate = private) -> Request:
        """Some rows, under other ids, for memory of their own."""
        staged = None if self.staged is None else self.staged[rows]
        return replace(self, ids=ids, draws=self.draws[rows], allocate=allocate, staged=staged)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]


class Loaded(NamedTuple):
    batch: Any
    ids: I64
    valid: Mask
    replaced: list[DataError]


class Reader:
    """A dataset as it was at one moment, set up for one target. Several threads may use it at once."""

    size: int
    replaces: bool  # Whether bad samples are replaced.
    per_sample: bool = False  # Whether it takes the GIL for each sample, and so belongs in processes.
    users_code: bool = False  # Whether it borrows the global generators, and so must not run in threads.
    grain: int  # The samples that make a call worth its fixed cost.
    uniform: bool = True  # Whether any samples can be stacked, so that small batches may be read together.
    programs: Sequence[Program] = ()  # What it leaves for the device to do.
    candidates: I64 | None = None  # The ids that may replace a bad sample, if not all may.
    summary: str = ""

    def read(self, request: Request) -> Any:
        """The batch, maybe with `Unfinished` columns. Raises `BadRow`, `Mismatch` or `TransformFailed` about a row."""
        raise NotImplementedError

    def locate(self, sample: int) -> tuple[str, int | None]:
        """The file and record of a sample."""
        raise NotImplementedError

    def may_replace(self, sample: int) -> bool:
        return self.replaces

    def substitute(self, sample: int, fraction: float) -> int:
        """The id to try in place of `sample`, given a number in [0, 1)."""
        if self.candidates is None:
            return int(fraction * self.size)
        return int(self.candidates[int(fraction * len(self.candidates))])

    def warm(self) -> None:
        """Compile the kernels, so that forked workers need not each do so."""

    def error(self, sample: int, cause: object) -> DataError:
        return DataError(str(cause), *self.locate(int(sample)))

    def load(self, request: Request, before_retry: Callable[[], None] = lambda: None) -> Loaded:
        """`read`, with errors that name file and record, or with substitutes that depend on the draws alone."""
        tries = np.zeros(len(request.ids), np.int64)
        replaced: dict[int, DataError] = {}
        settled = len(tries) <= _PIECE
        while True:
            try:
                return Loaded(self.read(request), request.ids, tries == 0, [replaced[row] for row in sorted(replaced)])
            except Mismatch as mismatch:
                raise self.error(request.ids[mismatch.row], mismatch) from None
            except TransformFailed as failed:
                cause = failed.__cause__
                assert isinstance(cause, Exception)
                note = str(self.error(request.ids[failed.row], "its transform raised this."))
                cause.__notes__ = [*getattr(cause, "__notes__", []), note]  # type: ignore[attr-defined]
                raise cause from cause.__cause__
            except BadRow as bad:
                row = bad.row
                first = replaced.setdefault(row, self.error(request.ids[row], bad.cause))
                if not self.may_replace(int(request.ids[row])) or tries[row] == _SUBSTITUTES:
                    raise first from None
            ids, staged = request.ids.copy(), request.staged
            if settled:
                fraction = request.draws[row : row + 1].uniform(_SUBSTITUTE_TAG + int(tries[row]))[0]
                ids[row] = self.substitute(int(ids[row]), fraction)
                tries[row] += 1
            else:
                for rows in np.split(np.arange(len(ids)), range(_PIECE, len(ids), _PIECE)):
                    piece = self.load(request.part(rows, ids[rows]))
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
            warnings.warn(f"Replaced a bad sample. {error}", stacklevel=2)
