"""Moments and quantiles of a reader's columns, in bounded memory."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch

from dali_torch.errors import BadRow
from dali_torch.native.jit import F64, I64
from dali_torch.order.sampling import permute
from dali_torch.sources.reader import Reader, Request

MOST_VALUES = 1 << 25  # Of one feature. Quantiles of more than these are those of a random sample.
_QUANTILES = {"q01": 0.01, "median": 0.5, "q99": 0.99}


class _Summary:
    def __init__(self) -> None:
        self._count, self._kept = 0, []  # type: ignore[var-annotated]
        self._mean = self._squares = np.zeros(())
        self._least, self._most = np.array(np.inf), np.array(-np.inf)

    def add(self, values: F64, ranks: I64) -> None:
        """`ranks` are the rows' places in a shuffle of all the samples."""
        mean, total = values.mean(0), self._count + len(values)
        step = mean - self._mean
        self._squares = self._squares + ((values - mean) ** 2).sum(0) + step**2 * self._count * len(values) / total
        self._mean, self._count = self._mean + step * len(values) / total, total
        self._least, self._most = np.minimum(self._least, values.min(0)), np.maximum(self._most, values.max(0))
        self._kept.append(values[ranks < max(MOST_VALUES // values[0].size, 1)].astype(np.float32))

    def result(self) -> dict[str, torch.Tensor]:
        found = {"mean": self._mean, "std": np.sqrt(self._squares / self._count), "min": self._least, "max": self._most}
        quantiles = np.quantile(np.concatenate(self._kept), list(_QUANTILES.values()), axis=0, overwrite_input=True)
        found |= zip(_QUANTILES, quantiles, strict=True)
        return {name: torch.tensor(value, dtype=torch.float32) for name, value in found.items()}


def statistics(reader: Reader, skipped: I64) -> dict[str, dict[str, torch.Tensor]]:
    """For a reader that gives a dict of tensors. The `skipped` samples do not count."""
    summaries: dict[str, _Summary] = defaultdict(_Summary)
    for first in range(0, reader.size, reader.grain):
        ids = np.setdiff1d(np.arange(first, min(first + reader.grain, reader.size)), skipped)
        try:
            columns = reader.read(Request(ids)) if len(ids) else {}
        except BadRow as bad:
            raise reader.error(ids[bad.row], bad.cause) from None
        for key, column in columns.items():
            summaries[key].add(column.double().numpy(), permute(ids, reader.size, 0))
    return {key: summary.result() for key, summary in summaries.items()}
