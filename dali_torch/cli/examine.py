"""Reads every record and picture of a source, going on past the bad ones."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dali_torch.batch.features import Bytes, ValueList
from dali_torch.cache.indexes import is_compressed
from dali_torch.cli.salvage import Found, salvage
from dali_torch.cli.samples import checking_reader, contents_of, passing
from dali_torch.cli.sources import Pictures, Source, Tables, Tars, files_of, total_size
from dali_torch.errors import BadRow, DataError
from dali_torch.formats.compression import inflate
from dali_torch.formats.example.infer import survey
from dali_torch.formats.example.parser import Parser
from dali_torch.formats.tfrecord import framing as tfrecord
from dali_torch.formats.tfrecord.framing import FRAMING, HEADER
from dali_torch.formats.tfrecord.index import REMAKE, read_index
from dali_torch.native.jit import I64, U8
from dali_torch.storage.files import CHUNK_BYTES, File
from dali_torch.storage.parallel import THREADS, Chunks, current_progress, in_parallel

_SURVEYED = 64
_USUAL_KEY = "image/encoded"
_COPY_AGAIN = "Copy or download the file again."

Visit = Callable[[U8], bool]  # Given a picture, says whether to count it, or raises `BadRow`.


@dataclass
class Findings:
    records: int = 0
    pictures: int = 0
    problems: list[DataError] = field(default_factory=list)


def examine(
    label: str,
    source: Source,
    visit: Visit,
    keys: list[str] | None,
    index_of: Callable[[int], File | None] = lambda _: None,
) -> Findings:
    """`keys` name the features that hold pictures. Without them, each file's first records tell."""
    files = files_of(source)

    def work(place: int, chunks: Chunks) -> Findings:
        file, findings = files[place], Findings()
        try:
            if isinstance(source, Pictures):
                findings.pictures += visit(_array(b"".join(chunks(file))))
            elif isinstance(source, Tars | Tables):
                _check_samples(type(source)([file]), findings, visit, keys, decoders, index_of(place))
            else:
                _RecordFile(file, findings, visit, keys, decoders).read(chunks(file), lambda: index_of(place))
        except BadRow as bad:
            findings.problems.append(DataError(bad.cause, file.uri))
        except DataError as error:
            findings.problems.append(error)
        findings.problems.sort(key=lambda problem: (problem.record is None, problem.record))
        return findings

    with ThreadPoolExecutor(THREADS) as decoders:  # So that a single large file uses every core too.
        parts = in_parallel(label, work, range(len(files)), total_size(files))
    problems = [problem for part in parts for problem in part.problems]
    return Findings(sum(part.records for part in parts), sum(part.pictures for part in parts), problems)


def _array(picture: bytes) -> U8:
    return np.frombuffer(bytearray(picture), np.uint8)


def _count_pictures(
    key: str, required: bool, visit: Visit, report: Callable[[int, str], None], number: int, pictures: list[bytes]
) -> int:
    if not pictures and required:
        report(number, f"it has no picture under {key!r}. Remove the record, or check the key.")
    count = 0
    for picture in pictures:
        try:
            count += visit(_array(picture or b""))  # A list may hold a null.
        except BadRow as bad:
            report(number, f"under {key!r}, {bad.cause}")
    return count


def _check_samples(
    source: Tars | Tables, findings: Findings, visit: Visit, keys: list[str] | None, pool: Executor, index: File | None
) -> None:
    """One file. A tar is read by its index, so that a wrong one shows."""
    (file,), progress = source.files, current_progress()
    reader, pictures = checking_reader(contents_of(source, [index.uri] if index else None), keys)

    def report(number: int, cause: str) -> None:
        findings.problems.append(DataError(cause, file.uri, int(number)))

    findings.records = reader.size
    for ids, columns in passing(reader, np.arange(reader.size), findings.problems.append):
        progress(file.size * len(ids) // reader.size)
        for key, required in pictures.items():
            findings.pictures += sum(
                pool.map(partial(_count_pictures, key, required, visit, report), ids, columns[key])
            )


class _RecordFile:
    def __init__(self, file: File, findings: Findings, visit: Visit, keys: list[str] | None, pool: Executor) -> None:
        self._file, self._findings, self._visit, self._keys, self._pool = file, findings, visit, keys, pool
        self._bounds = [np.zeros(1, np.int64)]
        self._seen, self._broken = 0, ""
        self._whole = True  # Whether every byte so far lies in a record.
        self._features: list[ValueList] | None = None
        self._picture_columns: dict[int, bool] = {}  # Whether each must have a picture.

    def read(self, chunks: Iterator[bytes], index: Callable[[], File | None]) -> None:
        try:
            compressed, refusal = is_compressed(self._file, tfrecord.TFRecord()), None
        except DataError as error:  # It may be only the first header that is damaged.
            compressed, refusal = False, error
        plain = inflate(chunks, self._file.uri) if compressed else chunks
        for found in salvage(self._counted(plain), CHUNK_BYTES):  # The features are inferred from the first chunk.
            self._check(found)
        if self._broken:
            cause = f"the compressed stream is damaged at or before this record ({self._broken}). {_COPY_AGAIN}"
            raise DataError(cause, self._file.uri, self._findings.records)
        if refusal and not self._findings.records:
            raise refusal
        if (end := int(self._bounds[-1][-1])) < self._seen:
            cause = f"from byte {end} on, the file is cut short or damaged. {_COPY_AGAIN}"
            raise DataError(cause, self._file.uri, self._findings.records)
        if self._whole and not compressed and (stored := index()):
            listed = read_index(stored.read(), stored.uri, self._file.uri, self._file.size)
            if not np.array_equal(listed, np.concatenate(self._bounds)):
                raise DataError(f"the index {stored.uri} is another file's. {REMAKE}", self._file.uri)

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                self._seen += len(chunk)
                yield chunk
        except zlib.error as error:  # What came before it is still checked.
            self._broken = str(error)

    def _report(self, record: int, cause: str) -> None:
        self._findings.problems.append(DataError(cause, self._file.uri, int(record)))

    def _number(self, found: Found) -> I64:
        """The records' numbers in the file. A damaged stretch is reported, and counts as one record."""
        firsts = found.offset + found.starts
        self._bounds.append(firsts + found.sizes)
        expected = np.concatenate([self._bounds[-2][-1:], self._bounds[-1][:-1]])
        gaps = firsts != expected
        numbers = self._findings.records + np.arange(len(firsts)) + gaps.cumsum()
        for row in np.flatnonzero(gaps):
            self._whole = False
            cause = f"its length is damaged, and bytes {expected[row]} to {firsts[row]} hold no record. {_COPY_AGAIN}"
            self._report(numbers[row] - 1, cause)
        self._findings.records = int(numbers[-1]) + 1
        return numbers

    def _passing(self, rows: I64, numbers: I64, check: Callable[[I64], Any]) -> Iterator[tuple[I64, Any]]:
        """Runs of rows that pass, with what `check` gives for each run. The other rows are reported."""
        runs = [rows]
        while runs:
            if len(run := runs.pop()):
                try:
                    yield run, check(run)
                except BadRow as bad:
                    self._report(numbers[run[bad.row]], bad.cause)
                    runs += [run[bad.row + 1 :], run[: bad.row]]

    def _check(self, found: Found) -> None:
        buffer, _, starts, sizes = found
        numbers = self._number(found)
        runs = self._passing(
            np.arange(len(starts)), numbers, lambda run: tfrecord.verify(buffer, starts[run], sizes[run])
        )
        sound = np.concatenate([starts[:0], *(run for run, _ in runs)])
        firsts, lengths = starts + HEADER, sizes - FRAMING
        if self._features is None and len(sound):
            self._infer_features([buffer[firsts[row] :][: lengths[row]].tobytes() for row in sound[:_SURVEYED]])
        if self._features:
            parser = Parser(self._features)
            for run, columns in self._passing(
                sound, numbers, lambda run: parser.parse(buffer, firsts[run], lengths[run])
            ):
                for column in self._picture_columns:
                    self._check_pictures(column, numbers[run], columns[column])

    def _infer_features(self, payloads: list[bytes]) -> None:
        """Any length is accepted for any feature, so that only malformed records and wrong kinds are refused."""
        summaries = [summary for summary in survey(payloads).summaries if summary.kinds]
        self._features = [summary.kinds[0](summary.key, (None,), sequence=summary.sequence) for summary in summaries]
        pictures = dict.fromkeys(self._keys or (), True) or {
            summary.key: summary.missing < 0.5
            for summary in summaries
            if summary.kinds[0] is Bytes and not summary.sequence and (summary.pictures or summary.key == _USUAL_KEY)
        }
        for key, required in pictures.items():
            if (feature := Bytes(key, (None,))) not in self._features:
                self._features.append(feature)
            self._picture_columns[self._features.index(feature)] = required

    def _check_pictures(self, column: int, numbers: I64, rows: list[list[bytes]]) -> None:
        assert self._features
        key, required = self._features[column].key, self._picture_columns[column]
        count = partial(_count_pictures, key, required, self._visit, self._report)
        self._findings.pictures += sum(self._pool.map(count, numbers, rows))
