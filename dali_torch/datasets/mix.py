"""Several datasets with one batch structure, joined end to end or mixed by weight."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import xxhash

from dali_torch.batch.columns import Items, Mismatch, concatenate, map_columns, samples, take
from dali_torch.batch.deferred import Target
from dali_torch.batch.per_sample import private
from dali_torch.datasets.base import Dataset
from dali_torch.errors import RowError
from dali_torch.native.jit import I64, Mask
from dali_torch.native.scratch import PrivateMemory, Scratch
from dali_torch.order.draws import hash_of
from dali_torch.order.sampling import Epoch, Lanes, interleave
from dali_torch.sources.reader import Reader, Request
from dali_torch.sources.subset import as_ours
from dali_torch.storage.readahead import ByteRange


class Mix(Dataset):
    """Without `weights`, each sample of each dataset once an epoch.

    With them, each dataset gives its share of `epoch_size` samples, which defaults to their total size. One that has
    too few repeats them evenly, and one that has too many goes on in the next epoch from where it stopped.

    Ids count through the datasets in order. The `shuffle`, `seed`, `rank` and `world_size` that apply are the mix's.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.datasets = [source for dataset in datasets if (source := as_ours(dataset)) is not None]
        if not self.datasets or len(self.datasets) != len(datasets):
            raise TypeError("Mix takes a list of dali_torch datasets, or of Subsets of them.")
        for name in ("shuffle", "seed", "rank", "world_size"):
            if len(values := {getattr(source, name) for source in self.datasets}) == 1:
                options.setdefault(name, values.pop())
            elif name not in options:
                raise ValueError(f"The datasets differ in {name}. Pass {name}= to Mix, which decides for all of them.")
        super().__init__(**options)
        lengths = [len(source) for source in self.datasets]
        self._sizes = [(len(source), source.size) for source in self.datasets]
        self.weighted = weights is not None or epoch_size is not None
        total = sum(lengths) if epoch_size is None else operator.index(epoch_size)
        self.counts = (
            _shares(lengths if weights is None else list(weights), lengths, total) if self.weighted else lengths
        )
        self.bases = np.array([0, *accumulate(source.size for source in self.datasets)])
        self.size = int(self.bases[-1])
        fetched = sum(source.remote_bytes * count for source, count in zip(self.datasets, self.counts, strict=True))
        self.remote_bytes = fetched / max(total, 1)

    def epoch_size(self) -> int:
        return sum(self.counts)

    def lanes(self, shuffle: bool, world_size: int, memory: int) -> Lanes | None:
        # Dealt in turn, an unshuffled mix of period 2 would show each of 2 ranks one dataset. A lane holds them all.
        unshuffled = Lanes(world_size, 1) if self.weighted and not shuffle else None
        return super().lanes(shuffle, world_size, memory) or unshuffled

    def _turns(self, epoch: Epoch, places: I64) -> Iterator[tuple[int, Mask, I64]]:
        """For each dataset that has some of the places: its number, their rows, and their places in its own stream."""
        if not epoch.lanes:
            places = epoch.places(places, len(self))
        if self.weighted or epoch.shuffle:
            sources, items = interleave(places, self.counts)
        else:
            sources = np.searchsorted(np.cumsum(self.counts), places, "right")
            items = places - np.cumsum([0, *self.counts])[sources]
        for number in np.unique(sources).tolist():
            rows, length = sources == number, len(self.datasets[number])
            yield number, rows, (epoch.number * self.counts[number] % length + items[rows]) % length

    def stream(self, epoch: Epoch, places: I64) -> I64:
        ids = np.empty_like(places)
        for number, rows, turns in self._turns(epoch, places):
            source = self.datasets[number]
            # A dataset that an epoch does not use up keeps one order, so that all its samples come equally often.
            order = 0 if self.counts[number] % len(source) else epoch.number
            own = Epoch(hash_of(epoch.seed, number), order, epoch.shuffle, epoch.lanes)
            ids[rows] = self.bases[number] + source.stream(own, turns)
        return ids

    def ids_of(self, indexes: I64) -> I64:
        ids = np.empty_like(indexes)
        for number, rows, turns in self._turns(Epoch(0, 0, False), super().ids_of(indexes)):
            ids[rows] = self.bases[number] + self.datasets[number].ids_of(turns)
        return ids

    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(
            repr((self.counts, [source.fingerprint() for source in self.datasets])).encode()
        )

    def changeable(self) -> list[object]:
        return [self.on_error, *(part for source in self.datasets for part in source.changeable())]

    def remote_sizes(self, ids: I64) -> I64:
        sizes = np.zeros_like(ids)
        for number, rows, own in _by_source(self.bases, ids):
            sizes[rows] = self.datasets[number].remote_sizes(own)
        return sizes

    def ranges(self, ids: I64) -> list[ByteRange]:
        return [part for number, _, own in _by_source(self.bases, ids) for part in self.datasets[number].ranges(own)]

    def reader(self, target: Target) -> Reader:
        if self._sizes != [(len(source), source.size) for source in self.datasets]:
            raise ValueError("A dataset has changed its size since this Mix was made. Make the Mix again.")
        return _MixReader(self, target)

    def __repr__(self) -> str:
        parts = (f"{count} from {source!r}" for count, source in zip(self.counts, self.datasets, strict=True))
        return f"Mix({', '.join(parts)})"


def _shares(weights: Sequence[float], lengths: list[int], total: int) -> list[int]:
    if len(weights) != len(lengths) or not all(0 <= weight < math.inf for weight in weights) or not sum(weights) > 0:
        raise ValueError(f"Mix needs {len(lengths)} weights, none negative and not all 0, not {weights}.")
    if total < 1:
        raise ValueError(f"The epoch_size of a Mix must be positive, not {total}.")
    sums = [0.0, *accumulate(map(float, weights))]
    counts = [stop - start for start, stop in pairwise(round(total * (part / sums[-1])) for part in sums)]
    for number, (weight, count, length) in enumerate(zip(weights, counts, lengths, strict=True)):
        if weight and not (count and length):
            problem = f"gets none of the {total} samples of an epoch. Raise epoch_size" if length else "is empty"
            raise ValueError(f"Dataset {number} of the Mix has weight {weight} but {problem}.")
    return counts


def _by_source(bases: I64, ids: I64) -> Iterator[tuple[int, I64, I64]]:
    """For each dataset that has some of the ids: its number, their rows, and its own ids for them."""
    sources = np.searchsorted(bases, ids, "right") - 1
    for number in np.unique(sources).tolist():
        rows = np.flatnonzero(sources == number)
        yield number, rows, ids[rows] - bases[number]


class _Reused(threading.local):
    """Memory for the sources' pictures until they are merged. Faults on fresh pages would cost more than the merge."""

    def __init__(self) -> None:
        self._scratches: list[Scratch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reused, ()

    def __call__(
        self, rows: int, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, sparse: bool = False
    ) -> torch.Tensor:
        size = rows * math.prod(shape) * dtype.itemsize
        if not size:
            return private(rows, shape, dtype, channels_last)
        if all(scratch.in_use for scratch in self._scratches):
            self._scratches.append(Scratch(PrivateMemory))
        flat = torch.from_numpy(next(each for each in self._scratches if not each.in_use).take(size)).view(dtype)
        return flat.view(rows, *shape[1:], shape[0]).movedim(-1, 1) if channels_last else flat.view(rows, *shape)


class _MixReader(Reader):
    def __init__(self, mix: Mix, target: Target) -> None:
        readers = [source.reader(replace(target, alone=False)) for source in mix.datasets]
        if any(reader.programs != readers[0].programs for reader in readers):
            # Rows can only be joined before the device's transforms if those are the same for all.
            on_host = replace(target, alone=False, device=torch.device("cpu"), decode="host")
            readers = [source.reader(on_host) for source in mix.datasets]
        self._readers, self._bases, self._target, self._reused = readers, mix.bases, target, _Reused()
        self.size, self.replaces, self.programs = mix.size, mix.on_error == "replace", readers[0].programs
        self.per_sample = any(reader.per_sample for reader in readers)
        self.users_code = any(reader.users_code for reader in readers)
        self.uniform = False
        self.grain = min(reader.grain for reader in readers)
        self.summary = "\n".join(
            f"{number}. {reader.summary}" for number, reader in enumerate(readers) if reader.summary
        )

    def _owner(self, sample: int) -> tuple[Reader, int]:
        number, _, own = next(_by_source(self._bases, np.array([sample])))
        return self._readers[number], int(own[0])

    def locate(self, sample: int) -> tuple[str, int | None]:
        reader, own = self._owner(sample)
        return reader.locate(own)

    def may_replace(self, sample: int) -> bool:
        reader, own = self._owner(sample)
        return self.replaces or reader.may_replace(own)

    def substitute(self, sample: int, fraction: float) -> int:
        if self.candidates is not None:
            return super().substitute(sample, fraction)
        reader, own = self._owner(sample)
        return sample - own + reader.substitute(own, fraction)

    def warm(self) -> None:
        for reader in self._readers:
            reader.warm()

    def read(self, request: Request) -> Any:
        batches, groups, stacked = [], [], self._target.stacked
        for number, rows, own in _by_source(self._bases, request.ids):
            try:
                batches.append(
                    self._readers[number].read(request.part(rows, own, self._reused if stacked else private))
                )
            except RowError as error:
                error.row = int(rows[error.row])
                raise
            groups.append(rows)
        order = np.concatenate(groups).argsort()

        def merge(*parts: Any) -> Any:
            pictures = isinstance(parts[0], torch.Tensor) and parts[0].ndim == 4
            if not stacked and (pictures or any(isinstance(part, Items) for part in parts)):
                # Samples that are wanted one by one may differ, and one source may have stacked what another has not.
                return take(Items(sample for part in parts for sample in samples(part)), order)
            if not pictures:
                return take(concatenate(*parts), order)
            concatenate(*(part[:0] if isinstance(part, torch.Tensor) else part for part in parts))  # Checks the forms.
            out = request.allocate(len(order), tuple(parts[0].shape[1:]), parts[0].dtype, self._target.channels_last)
            for rows, part in zip(groups, parts, strict=True):
                for row, picture in zip(rows.tolist(), part, strict=True):
                    out[row] = picture
            return out

        try:
            return map_columns(merge, *batches)
        except Mismatch as mismatch:
            mismatch.row = int(groups[mismatch.row][0])
            raise
