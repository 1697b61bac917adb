"""Lightning and Fabric, which add a `DistributedSampler` by building a loader again from its parts."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from dali_torch.integrations.frames import UnknownInternals, callers, module_of
from dali_torch.integrations.framework import Framework
from dali_torch.loader.epochs import Epochs
from dali_torch.order.ranks import process_group
from dali_torch.order.sampling import Deal

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_FABRIC_WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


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


class SelfSharding(MapStyle, IterableDataset[Any]):
    """One of our datasets, for those who would wrap its sampler if they saw that it is map-style."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unwrapped)


def owns(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES


def is_asking() -> bool:
    caller = next(callers(), None)
    return caller is not None and owns(module_of(caller))


def _internal(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        raise UnknownInternals("Lightning", f"its {type(owner).__name__} has no {path}") from None


def _trainer() -> Any:
    """The innermost Trainer that is running in this thread."""
    looping = False
    for frame in callers():
        if module_of(frame) in _TRAINERS and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
        looping |= module_of(frame).startswith(_LOOPS)
    if looping:
        raise UnknownInternals("Lightning", "its loops run without a Trainer")
    return None


def _of_strategy(strategy: Any) -> Framework:
    device = _internal(strategy, "root_device")
    if not hasattr(strategy, "parallel_devices"):
        return Framework(device=device)
    if (ranks := _internal(strategy, "distributed_sampler_kwargs")) is None:  # One process feeds all devices.
        return Framework(device=device)
    if not {"rank", "num_replicas"} <= set(ranks):
        raise UnknownInternals("Lightning", "its strategies describe their ranks differently")
    return Framework(ranks["rank"], ranks["num_replicas"], int(os.environ.get("PL_GLOBAL_SEED", 0)), device)


def running(loader: Any = None) -> Framework | None:
    """What the Trainer that is running would do to `loader`."""
    if (trainer := _trainer()) is None:
        # Its launcher gives the processes that it starts no RANK. Until `fit`, each is alone, as the first one is.
        started = "NODE_RANK" in os.environ and "RANK" not in os.environ and process_group() is None
        imported = any(name in sys.modules for name in _PACKAGES)
        return Framework() if started and imported and get_worker_info() is None else None
    found, stage = _of_strategy(_internal(trainer, "strategy")), _internal(trainer, "state.fn")
    shards, training = _internal(trainer, "_accelerator_connector.use_distributed_sampler"), _training(trainer)
    return replace(
        found,
        shards=shards,
        shuffles=shards and found.seed is not None and stage == "fit" and any(each is loader for each in training),
        unshuffles=stage == "fit" and _internal(trainer, "overfit_batches") > 0,
        stored_order=stage == "predict",
    )


def _training(trainer: Any) -> list[Any]:
    combined = _internal(trainer, "fit_loop._combined_loader")
    return [] if combined is None else _internal(combined, "flattened")


def setting_up() -> Framework | None:
    """What the Fabric that is setting up a loader would do to it. Nothing leads back to the Fabric later."""
    frame = next((each for each in callers() if module_of(each) in _FABRICS or not owns(module_of(each))), None)
    if frame is None or module_of(frame) not in _FABRICS or "use_distributed_sampler" not in frame.f_locals:
        return None
    found = _of_strategy(_internal(frame.f_locals.get("self"), "strategy"))
    return replace(found, shards=frame.f_locals["use_distributed_sampler"])


def check_known(framework: Framework | None, ambiguous: bool) -> None:
    """For a loader that Lightning itself reads. It is `ambiguous` if it has neither a sampler nor ranks of its own."""
    caller = next(callers(), None)
    if caller is None or not owns(module_of(caller)):
        return
    if framework is None and module_of(caller) in _FABRIC_WRAPPERS:
        raise UnknownInternals("Lightning", "Fabric sets loaders up differently")
    if framework and framework.world_size > 1 and not framework.shards and ambiguous:
        raise ValueError(
            "use_distributed_sampler=False gives each rank all of torch's loader, but this loader shards by itself."
            " Say which you mean: pass it world_size=1 for all samples on each rank, or rank= and world_size= for a"
            " share. Or leave use_distributed_sampler on, which shards nothing twice."
        )


def finish_restoring() -> None:
    """`estimated_stepping_batches` sets the loaders up before the checkpoint is read, and their states go unused."""
    if (trainer := _trainer()) is not None and _training(trainer) and _internal(trainer, "fit_loop.restarting"):
        _internal(trainer, "fit_loop._load_combined_loader_states")()


def keep_arguments(loader: Any, stand_in: MapStyle, sampled: bool) -> None:
    """Inside its hooks, Lightning notes a loader's arguments, to build it again with some of them replaced by name."""
    noted = vars(loader)
    if not any(name.startswith("__pl_") for name in noted):
        return
    if not {"__pl_saved_args", "__pl_saved_arg_names", "__pl_saved_kwargs"} <= set(noted):
        raise UnknownInternals("Lightning", "it notes a loader's arguments elsewhere")
    arguments = noted["__pl_saved_kwargs"] = dict(noted["__pl_saved_kwargs"])
    if len(noted["__pl_saved_args"]) == len(noted["__pl_saved_arg_names"]):
        arguments.update(zip(noted["__pl_saved_arg_names"], noted["__pl_saved_args"], strict=True))
        noted.update({"__pl_saved_args": (), "__pl_saved_arg_names": ()})
    if sampled and "dataset" in arguments:  # It would drop the sampler of an iterable dataset.
        arguments["dataset"] = stand_in


def note_indexes(loader: Any, deal: Deal) -> None:
    """Before predicting in stored order. A `BasePredictionWriter` is told which samples each batch holds."""
    package = type(_trainer().predict_loop).__module__.partition(".loops.")[0]
    wrapper = _internal(import_module(f"{package}.overrides.distributed"), "_IndexBatchSamplerWrapper")
    if not isinstance(loader.batch_sampler, wrapper):
        vars(loader)["batch_sampler"] = wrapper(loader.batch_sampler)
    indexes = (deal.positions(np.arange(deal.share)) % max(deal.size, 1)).tolist()
    steps = [indexes[deal.bound(step) : deal.bound(step + 1)] for step in range(deal.steps)]
    loader.batch_sampler.seen_batch_indices = steps


def only_seeds(worker_init: Any) -> bool:
    """Whether this is the `worker_init_fn` that `seed_everything` adds. We seed users' code for each sample anyway."""
    function = getattr(worker_init, "func", None)
    return getattr(function, "__name__", "") == "pl_worker_init_function"
