"""All that we use of torch's private names and of its loader's workings. `check` tries them first."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate
from torch.utils.data._utils import fetch, worker
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map

from dali_torch.integrations.frames import UnknownInternals, callers


class Fetch(NamedTuple):
    """A batch that torch's or torchdata's loader is filling."""

    fetcher: Any  # There is one for each epoch of each worker.
    slots: list[Any] | None  # It takes a sample for each, so cutting the list ends the batch early.
    drop_last: bool
    stacks: bool  # Whether the samples go to `default_collate`.

    def reads(self, iterator: object) -> bool:
        """Whether the samples come straight from `iterator`, and not through a wrapper."""
        return getattr(self.fetcher, "dataset_iter", None) is iterator


def _fetch_in(frame: Any) -> Fetch | None:
    if frame.f_globals is not vars(fetch):
        return None
    fetcher, slots = frame.f_locals["self"], frame.f_locals.get("possibly_batched_index")
    return Fetch(
        fetcher, slots if fetcher.auto_collation else None, fetcher.drop_last, fetcher.collate_fn is default_collate
    )


def iterable_fetch() -> Fetch | None:
    """The innermost fetch, if that is from an iterable dataset."""
    found = next(filter(None, map(_fetch_in, callers())), None)
    return found if found and isinstance(found.fetcher.dataset, IterableDataset) else None


def map_style_fetch() -> Fetch | None:
    """The fetch that is calling `__getitems__`, directly or through `Subset`s."""
    caller = next((each for each in callers() if each.f_code is not Subset.__getitems__.__code__), None)
    return _fetch_in(caller) if caller else None


def measuring_loader() -> Any:
    """The loader over an iterable dataset whose `len` is being worked out, maybe through wrappers and subclasses."""
    for frame in callers():
        if frame.f_code is DataLoader.__len__.__code__:
            loader = frame.f_locals["self"]
            return loader if isinstance(loader.dataset, IterableDataset) else None
        if frame.f_code.co_name not in ("__len__", "<genexpr>", "<listcomp>"):
            break
    return None


class _Probe(IterableDataset[Any]):
    def __len__(self) -> int:
        return 0 if measuring_loader() is None else 6

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> bool:
        found = iterable_fetch()
        assert found and found.slots
        del found.slots[2:]
        return found.reads(self) and found.stacks


@cache
def check() -> None:
    try:
        loader = DataLoader(_Probe(), 3, generator=torch.Generator(), pin_memory=False)
        sound = len(loader) == 2 and next(iter(loader)).tolist() == [True, True] and hasattr(worker, "_worker_info")
    except (AssertionError, AttributeError, KeyError):
        sound = False
    if not sound:
        raise UnknownInternals("torch", "its DataLoader fetches batches differently")


def introduce_worker(number: int, workers: int, seed: int, dataset: Any) -> None:
    """Makes `get_worker_info` answer in one of our own worker processes."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)
    if torch.utils.data.get_worker_info() is not worker._worker_info:
        raise UnknownInternals("torch", "get_worker_info has moved")


def base_seed(batches: Any) -> int:
    """What one of torch's iterators drew from its generator."""
    return int(batches._base_seed)


def end_workers(loader: DataLoader[Any]) -> None:
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
        loader._iterator = None


def storage_of_file(descriptor: int, size: int) -> torch.UntypedStorage:
    """A mapping that torch passes to another process as a copy of this descriptor."""
    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]


def shared_storage(size: int) -> torch.UntypedStorage:
    """Memory that torch passes to another process without a copy. `share_memory_` would first copy what is in it."""
    return torch.UntypedStorage._new_shared(size)
