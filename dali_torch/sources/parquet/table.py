"""The rows of many Parquet files under one numbering, from their footers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from dali_torch.batch.features import Bytes, Feature, is_optional
from dali_torch.cache.blocks import BlockCache
from dali_torch.errors import DataError
from dali_torch.formats.parquet import schema
from dali_torch.formats.parquet.file import Damaged, check_chunks, footer_of, reading
from dali_torch.formats.parquet.rows import Column, packed_sizes
from dali_torch.formats.parquet.schema import STRINGS, Leaf
from dali_torch.native.jit import I64
from dali_torch.order.sampling import MAX_SAMPLES
from dali_torch.sources.parquet.runs import Run, pieces_of
from dali_torch.storage.files import File
from dali_torch.storage.parallel import in_parallel
from dali_torch.storage.readahead import BLOCK_BYTES

_OPENERS = 32
_SPARE = 1.25  # Some rows of a run may be larger than its mean.
_REPEATING = 1.1  # Strings that decode to so many times their stored bytes repeat, and a footer does not say how much.
_VALUES, _BYTES, _NULLS, _SHARED = range(4)


@dataclass(frozen=True)
class _Summary:
    """One file's runs: their row groups and rows, and for each run and leaf the counts from `_VALUES` to `_SHARED`."""

    groups: list[range]
    rows: I64
    counts: I64
    leaves: list[Leaf]
    digest: bytes
    classes: dict[str, int]  # A hash of the class names of each column that has them.


def _summarise(file: File, cache: BlockCache | None) -> _Summary:
    footer = footer_of(file, cache)
    groups, rows, counts, size = [], [], [], BLOCK_BYTES
    with reading(file, "its footer"):
        check_chunks(file, footer)
        kinds = [footer.metadata.schema.column(leaf).physical_type for leaf in range(len(footer.leaves))]
        for number in range(footer.metadata.num_row_groups):
            group = footer.metadata.row_group(number)
            if group.num_columns != len(footer.leaves) or not 0 <= group.num_rows <= MAX_SAMPLES:
                raise OSError(f"row group {number} has {group.num_rows} rows of {group.num_columns} columns")
            if not group.num_rows:
                continue
            own = np.array([_counts(group.column(leaf), kind) for leaf, kind in enumerate(kinds)], np.int64).reshape(
                -1, 4
            )
            if own.min(initial=0) < 0 or own.max(initial=0) > 2**48:
                raise OSError(f"row group {number} has impossible sizes")
            if size >= BLOCK_BYTES:
                groups.append(range(number, number))
                rows.append(0)
                counts.append(np.zeros_like(own))
                size = 0
            groups[-1], size = range(groups[-1].start, number + 1), size + int(own[:, _BYTES].sum())
            rows[-1], counts[-1] = rows[-1] + group.num_rows, counts[-1] + own
    table = np.array(counts, np.int64).reshape(len(rows), len(footer.leaves), 4)
    named = schema.class_names(schema.hub_features(footer.schema))
    classes = {key: xxhash.xxh3_64_intdigest(ascii(names).encode()) for key, names in named.items()}
    digest = xxhash.xxh3_64_digest(footer.stored)
    return _Summary(groups, np.array(rows, np.int64), table, footer.leaves, digest, classes)


def _counts(chunk: Any, kind: str) -> tuple[int, int, int, bool]:
    if chunk.physical_type != kind:  # pyarrow would abort the process when asked for its statistics.
        raise OSError("a column has two types")
    statistics = chunk.statistics
    nulls = statistics.null_count if statistics is not None and statistics.has_null_count else 0
    shared = any("DICTIONARY" in each or each == "DELTA_BYTE_ARRAY" for each in chunk.encodings)
    return chunk.num_values, chunk.total_uncompressed_size, nulls, shared


def _common_leaf(feature: Feature, schemas: dict[tuple[Leaf, ...], File]) -> Leaf:
    """What a feature reads, given the first file of each schema. If nulls will do for it, some files may lack it."""
    seen: list[Leaf] = []
    lacking = []
    for leaves, file in schemas.items():
        try:
            seen.append(schema.leaf_for(feature, leaves))
        except schema.Lacking as error:
            lacking.append((str(error), file.uri))
            continue
        except ValueError as error:
            raise DataError(str(error), file.uri) from None
        key, typed = seen[-1].key, [leaf for leaf in seen if leaf.kind != "nulls"]
        forms = {(leaf.names, len(leaf.lengths)) for leaf in seen}
        if len(forms) > 1 or len({leaf.kind in STRINGS for leaf in typed}) > 1:
            raise DataError(f"its column {key!r} has another type in other files. Use Mix.", file.uri)
        if len(units := {leaf.unit or "plain numbers" for leaf in typed}) > 1:
            cause = f"its column {key!r} counts time in another unit than other files ({' and '.join(sorted(units))})"
            raise DataError(f"{cause}. Write them all with one type.", file.uri)
    if lacking and not (seen and is_optional(feature)):
        cause, uri = lacking[0]
        raise DataError(cause + " Other files have it. A default= or shape=(None,) allows for that." * bool(seen), uri)
    return max(seen, key=lambda leaf: leaf.kind != "nulls")


class Table:
    """Rows are numbered through the files in turn. Neighbouring row groups are joined into runs of at least a block.

    A run is what is read and shuffled as one. `firsts` has each run's first row.
    """

    def __init__(self, files: list[File], cache: BlockCache | None) -> None:
        self.files, self.cache = files, cache
        self._summaries = in_parallel("Opening", lambda file, _: _summarise(file, cache), files, 0, _OPENERS)
        self._file_runs = np.cumsum([0, *(len(each.rows) for each in self._summaries)])
        self.firsts = np.concatenate([[0], *(each.rows for each in self._summaries)]).cumsum()
        self.count = int(self.firsts[-1])
        self.fingerprint = xxhash.xxh3_64_hexdigest(b"".join(each.digest for each in self._summaries))
        self.described = schema.hub_features(footer_of(files[0], cache).schema)
        self._string_sizes: dict[tuple[str, ...], float] = {}

    def runs_of(self, ids: I64) -> I64:
        return np.searchsorted(self.firsts, ids, "right") - 1

    def locate(self, sample: int) -> tuple[str, int]:
        place = self._place(int(self.runs_of(np.array(sample))))
        return self.files[place].uri, sample - int(self.firsts[self._file_runs[place]])

    def _place(self, run: int) -> int:
        return int(np.searchsorted(self._file_runs, run, "right")) - 1

    def run(self, number: int, columns: tuple[Column, ...], size: float) -> Run:
        """`size` is about that of one of its rows."""
        place, rows = self._place(number), int(self.firsts[number + 1] - self.firsts[number])
        groups = self._summaries[place].groups[number - self._file_runs[place]]
        return Run(self.files[place], self.cache, groups, columns, rows, max(int(size), 1))

    def columns(self, features: Sequence[Feature]) -> tuple[Column, ...]:
        """Raises unless the files agree on what they read."""
        schemas: dict[tuple[Leaf, ...], File] = {}
        for file, summary in zip(self.files, self._summaries, strict=True):
            schemas.setdefault(tuple(summary.leaves), file)
        columns = tuple(Column(feature, _common_leaf(feature, schemas)) for feature in features)  # type: ignore[arg-type]
        for column in columns:
            self._check_classes(column.leaf.key)
        return columns

    def _check_classes(self, key: str) -> None:
        files: dict[int, File] = {}
        for file, summary in zip(self.files, self._summaries, strict=True):
            if key in summary.classes:
                files.setdefault(summary.classes[key], file)
        if len(files) > 1:
            first, other, *_ = files.values()
            cause = f"its column {key!r} has other class names than in {first.uri}, so a number means another class."
            raise DataError(f"{cause} Write all files with one ClassLabel.", other.uri)

    def leaves(self) -> list[tuple[Leaf, int]]:
        """The first file's, each with its type and its count of nulls in all files. A file without it has nulls."""
        found = []
        for leaf in self._summaries[0].leaves:
            alike = [(other, each) for each in self._summaries for other in each.leaves if other.names == leaf.names]
            typed = max(
                (other for other, _ in alike), key=lambda other: (other.kind != "nulls", other.kind == "floats")
            )
            untyped = self.count - sum(int(each.rows.sum()) for other, each in alike if other.kind != "nulls")
            found.append((typed, max(int(self._counts(leaf)[:, _NULLS].sum()), untyped)))
        return found

    def infer(self) -> dict[str, Feature]:
        return schema.infer(self.leaves(), self.described)

    def _counts(self, leaf: Leaf) -> I64:
        """For each run. A file without the leaf gives zeros."""
        return np.concatenate(
            [each.counts[:, [other.names == leaf.names for other in each.leaves]].sum(1) for each in self._summaries]
        )

    def row_sizes(self, columns: Sequence[Column]) -> I64:
        """For each run, the mean bytes of a packed row, with some to spare."""
        rows, total = np.diff(self.firsts), np.zeros(len(self.firsts) - 1)
        for column in columns:
            counts = self._counts(column.leaf)
            size = counts[:, _VALUES] * float(column.width)
            if not column.numeric:
                size += np.maximum(counts[:, _BYTES], counts[:, _VALUES] * self._string_size(column.leaf, counts))
            total += size * (_SPARE if column.leaf.lengths or not column.numeric else 1) + rows * column.overhead
        return np.ceil(total / rows).astype(np.int64)

    def _string_size(self, leaf: Leaf, counts: I64) -> float:
        """The mean size of strings that repeat, from the start of up to three runs. 0 if they do not."""
        if leaf.names not in self._string_sizes:
            shared, column, most = np.flatnonzero(counts[:, _SHARED] * counts[:, _VALUES]), Column(Bytes(""), leaf), 0.0
            for number in dict.fromkeys(shared[[len(shared) // 2, 0, -1]].tolist() if len(shared) else ()):
                count, stored = counts[number, [_VALUES, _BYTES]].tolist()
                run = self.run(number, (column,), stored / (self.firsts[number + 1] - self.firsts[number]))
                run = replace(run, row_size=max(run.row_size, 1024))  # Its rows may be far larger than they are stored.
                try:
                    first, *_ = pieces_of(run, np.arange(min(run.rows, run.piece_rows)))
                except Damaged:  # An epoch reports it.
                    continue
                decoded = (packed_sizes(*first).mean() - column.overhead) * run.rows - column.width * count
                if not most and decoded < _REPEATING * stored:
                    break
                most = max(most, decoded / count)
            self._string_sizes[leaf.names] = most
        return self._string_sizes[leaf.names]
