"""Reading records by number, with no loader."""

from types import SimpleNamespace

import numpy as np

from dali_torch.sources.records import Records
from dali_torch.sources.tfrecord.shards import open_shards
from dali_torch.storage.local import OpenFiles


class Reading:
    def __init__(self, path, cache=None):
        self.records = Records(open_shards(path), cache)
        self.files = OpenFiles(self.records.files, self.records.mean_size)

    def __call__(self, ids=None):
        """The payloads of some records, or of all."""
        ids = np.arange(self.records.count) if ids is None else np.array(ids)
        buffer, starts, sizes = self.records.read(SimpleNamespace(ids=ids, staged=None, staging=None), self.files)
        return [buffer[start : start + size].tobytes() for start, size in zip(starts, sizes, strict=True)]
