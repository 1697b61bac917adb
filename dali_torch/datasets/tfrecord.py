"""TFRecord files, local or on S3."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from dali_torch.batch.deferred import Target
from dali_torch.batch.features import Image, Keyed, flatten
from dali_torch.cache.blocks import BlockCache, block_cache_limit
from dali_torch.datasets.base import Dataset
from dali_torch.errors import DataError
from dali_torch.formats.example.explain import list_keys
from dali_torch.formats.example.infer import Survey, resolve, survey
from dali_torch.formats.example.parser import Parser
from dali_torch.native.jit import I64
from dali_torch.sources.reader import PICTURE_GRAIN, Reader, Request
from dali_torch.sources.records import Records
from dali_torch.sources.tfrecord.shards import open_shards
from dali_torch.storage.local import OpenFiles
from dali_torch.storage.paths import Paths
from dali_torch.storage.readahead import ByteRange

if TYPE_CHECKING:
    from dali_torch.images.views import Views

_SURVEY_RECORDS, _SURVEY_BYTES, _SURVEY_RUNS = 1000, 32 << 20, 16
_GLANCE_RECORDS = 8  # Saved states depend on it.
_GRAIN_RECORDS, _GRAIN_BYTES = 16_384, 8 << 20


class TFRecordDataset(Dataset):
    """The records of TFRecord files, plain or compressed, local or on S3.

    `path` is a file, glob, folder, `name@N` or a list of these; `split` picks the files of a TFDS folder. `index_path`
    is a file, list, glob, folder or `{name}` pattern; without it an index beside the data is used, else one is built
    and cached. A batch mirrors `features`, which None infers. `cache_dir` keeps bytes fetched from S3 on local disk.

    Also takes `shuffle`, `seed`, `rank`, `world_size` and `on_error`.
    """

    def __init__(
        self,
        path: Paths,
        index_path: Paths | None = None,
        features: Any = None,
        *,
        split: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        cache = BlockCache(cache_dir, block_cache_limit()) if cache_dir else None
        self.records = Records(open_shards(path, index_path, split), cache)
        self.size, self.block, self.remote_bytes = self.records.count, self.records.block, self.records.remote_bytes
        self.features = resolve(features, self._sample)
        flat = flatten(self.features)[0]
        if features is not None:
            self._check_keys([feature for feature in flat if isinstance(feature, Keyed) and _varies(feature)])
        self._fingerprint = ""

    def _check_keys(self, features: list[Keyed]) -> None:
        """A variable-length feature that a record lacks is an empty row, so reading never reveals a mistyped key."""
        for most in (_GLANCE_RECORDS, _SURVEY_RECORDS):
            if not features:
                return
            sample = survey(self._sample(most))
            present = {(summary.key, summary.sequence) for summary in sample.summaries}
            features = [each for each in features if (each.key, getattr(each, "sequence", False)) not in present]
        keys = {key for key, _ in present}
        for feature in features if keys else ():  # Reading says best what is wrong with records that are no Examples.
            advice = list_keys(feature.key, keys)
            if feature.key in keys:
                stored = "a feature list: pass" if (feature.key, True) in present else "not a feature list: remove"
                advice = f"{feature.key!r} is {stored} sequence=True."
            if sample.records == self.size:
                raise DataError(f"no record has {feature}. {advice}", self._name())
            warnings.warn(
                f"{self._name()}: none of the {sample.records} records sampled has {feature}, and those without it"
                f" give empty rows. {advice}",
                stacklevel=3,
            )

    def _name(self) -> str:
        names = self.records.names
        return f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}"

    def _sample(self, most: int = _SURVEY_RECORDS) -> list[bytes]:
        count = max(min(most, int(_SURVEY_BYTES / max(self.records.mean_size, 1))), 1)
        return self.records.payloads(self.records.spread(count, min(count, _SURVEY_RUNS)))

    def survey(self) -> Survey:
        """What a sample of the records holds."""
        return survey(self._sample())

    def fingerprint(self) -> str:
        if not self._fingerprint:
            digest = xxhash.xxh3_64(self.records.bounds.data)
            for payload in self._sample(_GLANCE_RECORDS):
                digest.update(payload)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def changeable(self) -> list[object]:
        return [self.on_error, *flatten(self.features)[0]]

    def remote_sizes(self, ids: I64) -> I64:
        return self.records.remote_sizes(ids)

    def ranges(self, ids: I64) -> list[ByteRange]:
        return self.records.ranges(ids)

    def reader(self, target: Target) -> Reader:
        return _RecordReader(self, target)

    def __repr__(self) -> str:
        return f"TFRecordDataset({self.size} records in {self._name()})"


def _varies(feature: Keyed) -> bool:
    return None in getattr(feature, "shape", ()) or getattr(feature, "sequence", False)


class _RecordReader(Reader):
    def __init__(self, dataset: TFRecordDataset, target: Target) -> None:
        features, self._structure = flatten(dataset.features)
        self._records, self._files, self._parser = (
            dataset.records,
            OpenFiles(dataset.records.files, dataset.records.mean_size),
            Parser(features),
        )
        self.size, self.replaces = dataset.size, dataset.on_error == "replace"
        groups: dict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
        for column, feature in enumerate(features):
            if isinstance(feature, Image):
                groups[feature.key, feature.mode][column] = feature.transform
        self._views: list[Views] = []
        for (_, mode), transforms in groups.items():
            from dali_torch.images import views as pictures  # It imports torchvision, which takes seconds.

            self._views.append(pictures.Views(transforms, mode, None, target))
        self.programs = [program for views in self._views for program in views.programs]
        self.per_sample = bool(self._views)
        self.users_code = any(views.users_code for views in self._views)
        self.uniform = all(views.uniform for views in self._views)
        self.summary = "\n".join(
            f"{key}: {plan.summary}"
            for (key, _), views in zip(groups, self._views, strict=True)
            for plan in views.plans.values()
        )
        most = PICTURE_GRAIN if self._views else _GRAIN_RECORDS
        self.grain = int(np.clip(_GRAIN_BYTES / max(dataset.records.mean_size, 1), 1, most))

    def locate(self, sample: int) -> tuple[str, int | None]:
        return self._records.locate(sample)

    def warm(self) -> None:
        nothing = np.empty(0, np.int64)
        self._parser.parse(np.zeros(8, np.uint8), nothing, nothing)
        self._records.warm()
        for views in self._views:
            views.warm()

    def read(self, request: Request) -> Any:
        with request.timing("read"):
            payloads = self._records.read(request, self._files)
        with request.timing("parse"):
            columns = self._parser.parse(*payloads)
        for views in self._views:
            with request.timing("decode"):
                pictures = views.encoded(columns[next(iter(views.plans))])
                for number, column in views.load(pictures, request.draws, request.allocate).items():
                    columns[number] = column
        return self._structure.rebuild(columns)
