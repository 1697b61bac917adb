"""Records, parsed into the columns that a nest of features asks for."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from dali_torch.batch.selection import Selection
from dali_torch.formats.example.parser import Parser
from dali_torch.sources.reader import Reader, Request
from dali_torch.sources.records import Records
from dali_torch.storage.local import OpenFiles

_GRAIN_RECORDS, _GRAIN_BYTES = 16_384, 8 << 20
_FEWEST_TASKS, _FEWEST_PICTURES = 16, 64
SURVEY_RECORDS, _SURVEY_BYTES, _SURVEY_RUNS = 1000, 32 << 20, 16
GLANCE_RECORDS = 8  # Saved states depend on it.


class Examples:
    """What a few of the records tell about them all."""

    def __init__(self, records: Records) -> None:
        self.records = records

    def sample(self, most: int = SURVEY_RECORDS) -> list[bytes]:
        count = max(min(most, int(_SURVEY_BYTES / max(self.records.mean_size, 1))), 1)
        return self.records.payloads(self.records.spread(count, min(count, _SURVEY_RUNS)))

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(self.records.bounds.data)
        for payload in self.sample(GLANCE_RECORDS):
            digest.update(payload)
        return digest.hexdigest()


class RecordReader(Reader):
    pinned = constant = True  # A file that has changed is an error.

    def __init__(self, examples: Examples, selection: Selection, replaces: bool) -> None:
        self._examples, self._selection, records = examples, selection, examples.records
        self._records, self._files = records, OpenFiles(records.files, records.mean_size)
        self.size, self.block, self.remote_bytes = records.count, records.block, records.remote_bytes
        self.turn_block = records.block
        self.replaces, self.takes_gil, self.inflation = replaces, selection.takes_gil, records.inflation
        self.grain = int(np.clip(_GRAIN_BYTES / max(records.mean_size, 1), 1, _GRAIN_RECORDS))
        if selection.column_names():  # Pictures take long enough that even a small epoch is worth sharing out.
            self.grain = min(self.grain, max(self.size // _FEWEST_TASKS, _FEWEST_PICTURES))
        self.locate, self.remote_sizes, self.ranges = records.locate, records.remote_sizes, records.ranges  # type: ignore[method-assign]

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self._selection.stored)

    def read(self, request: Request) -> Any:
        with request.timing("read"):
            payloads = self._records.read(request, self._files)
        with request.timing("parse"):
            return self._selection.batch(self._parser.parse(*payloads))

    def outlines(self) -> list[Any]:
        return [self._selection.outline()]

    def column_names(self) -> list[dict[int, str]]:
        return [self._selection.column_names()]

    def fingerprint(self) -> str:
        return self._examples.fingerprint

    def key(self) -> object:
        return id(self._records), self._selection.key(), self.replaces

    def warm(self) -> None:
        nothing = np.empty(0, np.int64)
        self._parser.parse(np.zeros(8, np.uint8), nothing, nothing)
        self._records.warm()
