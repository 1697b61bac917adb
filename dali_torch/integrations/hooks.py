"""The attributes of our DataLoader that frameworks ask for, and from which it learns what is about to run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dali_torch.integrations import accelerate, lightning
from dali_torch.integrations.foreign import ForeignLoader
from dali_torch.integrations.frames import asker
from dali_torch.integrations.framework import Framework
from dali_torch.integrations.lightning import EpochSampler, SelfSharding
from dali_torch.loader.loader import Loader


class Hooked(torch.utils.data.DataLoader[Any]):
    """The base of `DataLoader`, which sets these."""

    device: str | int | torch.device | None
    batch_transform: Callable[[Any], Any] | None
    memory_format: torch.memory_format | None
    _source: Any
    _loader: Loader | ForeignLoader
    _set_up_by: Framework | None
    _accelerated: bool

    def _framework(self) -> Framework | None:
        return lightning.running(self) or self._set_up_by

    @property
    def dataset(self) -> Any:
        if isinstance(self._loader, Loader) or self.batch_transform is not None or self.memory_format is not None:
            accelerate.refuse_rebuild()
        if lightning.owns(asker()) and isinstance(self._loader, Loader) and not isinstance(self.sampler, EpochSampler):
            return SelfSharding(self._source)
        return self._source

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def sampler(self) -> Any:
        if lightning.owns(asker()):  # It asks before it announces an epoch.
            lightning.finish_restoring()
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    @property
    def worker_init_fn(self) -> Any:
        if lightning.owns(asker()):  # Fabric asks this of every loader that it sets up.
            vars(self)["_set_up_by"] = lightning.setting_up() or self._set_up_by
        return vars(self)["worker_init_fn"]

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        vars(self)["worker_init_fn"] = function

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this of a loader that it is to prepare, and would otherwise shard it a second time."""
        if isinstance(self._loader, Loader) and (accelerator := accelerate.preparing()):
            self._set_up_by = accelerate.framework_of(accelerator)
            accelerate.adopt(accelerator)
            self._accelerated, self.use_stateful_dataloader = True, accelerator.use_stateful_dataloader
            if self.device is None and accelerator.device_placement:
                self.device = accelerator.device
        return isinstance(self._loader, Loader)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Accelerate marks all that it has prepared."""
