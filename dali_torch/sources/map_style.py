"""A user's subclass of one of our datasets that overrides `__getitem__`, as one of ours."""

from __future__ import annotations

from typing import Any

from dali_torch.batch.deferred import Target
from dali_torch.batch.per_sample import call, stack
from dali_torch.batch.seeding import borrowed_generators
from dali_torch.datasets.base import Dataset
from dali_torch.sources.reader import PICTURE_GRAIN, Reader, Request


class Custom(Dataset):
    """Its ids are the subclass's indexes. Order, ranks and resume are ours, and each sample is the subclass's."""

    def __init__(self, source: Dataset) -> None:
        super().__init__(shuffle=source.shuffle, seed=source.seed, rank=source.rank, world_size=source.world_size)
        self._source, self.size = source, len(source)
        self.passes, self.parent_group, self.resharded = source.passes, source.parent_group, source.resharded

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def changeable(self) -> list[object]:
        own = {name: value for name, value in vars(self._source).items() if name not in ("passes", "_cached")}
        return [*self._source.changeable(), *(value for value in own.values() if isinstance(value, (int, float, str)))]

    def reader(self, target: Target) -> Reader:
        return _ItemReader(self._source, target)

    def __repr__(self) -> str:
        return repr(self._source)


class _ItemReader(Reader):
    replaces, per_sample, users_code, uniform, grain = False, True, True, False, PICTURE_GRAIN
    summary = "per sample: __getitem__"

    def __init__(self, source: Dataset, target: Target) -> None:
        self._source, self._target, self.size = source, target, len(source)

    def locate(self, sample: int) -> tuple[str, int | None]:
        return type(self._source).__name__, sample

    def read(self, request: Request) -> Any:
        samples = []
        with borrowed_generators() as seed:
            for row, (index, key) in enumerate(zip(request.ids.tolist(), request.draws.keys.tolist(), strict=True)):
                seed(key)
                samples.append(call([self._source.__getitem__], index, row))
        return stack(samples, self._target, request.allocate)
