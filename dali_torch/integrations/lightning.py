"""Lightning and Fabric, which add a `DistributedSampler` by building a loader again from its parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from dali_torch.integrations.frames import UnknownInternals, callers, module_of
from dali_torch.loader.epochs import Epochs

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


class EpochSampler(DistributedSampler[int]):
    """Frameworks announce epochs to `loader.sampler.set_epoch`, and add no sharding to a sampler of this type."""

    def __init__(self, epochs: Epochs, shuffle: bool) -> None:
        self._epochs, self.shuffle = epochs, shuffle
        self._restored = self._offset = 0

    def restored(self, epoch: int) -> None:
        self._restored, self._offset = epoch, 0

    def set_epoch(self, epoch: int) -> None:
        if epoch == 0 and self._restored:  # Fabric counts from 0 in each run, whatever has been restored.
            self._offset = self._restored
        self._restored = 0
        self._epochs.set_epoch(epoch + self._offset)

    def __len__(self) -> int:
        raise TypeError("A dali_torch DataLoader has no sampler of its own. Use len(loader) or loader.epoch_size().")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[int]:
        raise TypeError(
            "A dali_torch DataLoader decides its own order, so another loader cannot be built from its sampler."
            " Iterate the loader itself. To resume, use its state_dict and load_state_dict."
        )


class MapStyle:
    """One of our datasets, for those who would refuse or drop a sampler if they saw that it is iterable."""

    def __init__(self, dataset: Any) -> None:
        self.unwrapped = dataset

    def __len__(self) -> int:
        return len(self.unwrapped)

    def __getitem__(self, index: int) -> Any:
        return self.unwrapped[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "unwrapped":
            raise AttributeError(name)
        return getattr(self.unwrapped, name)


def is_asking() -> bool:
    caller = next(callers(), None)
    return caller is not None and module_of(caller).partition(".")[0] in _PACKAGES


def keep_sampler(loader: Any, stand_in: MapStyle) -> None:
    """Inside its hooks, Lightning notes a loader's arguments. It would drop the sampler of an iterable dataset."""
    if is_asking() and hasattr(type(loader).__init__, "__wrapped__"):
        if "__pl_saved_kwargs" not in vars(loader):
            raise UnknownInternals("Lightning", "it notes a loader's arguments elsewhere")
        if "dataset" in (arguments := vars(loader)["__pl_saved_kwargs"]):
            arguments["dataset"] = stand_in


def only_seeds(worker_init: Any) -> bool:
    """Whether this is the `worker_init_fn` that `seed_everything` adds. We seed users' code for each sample anyway."""
    function = getattr(worker_init, "func", None)
    return getattr(function, "__name__", "") == "pl_worker_init_function"
