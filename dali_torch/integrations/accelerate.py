"""Hugging Face Accelerate, which has no interface for other people's loaders."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dali_torch.integrations.frames import UnknownInternals, callers, module_of
from dali_torch.integrations.framework import Framework
from dali_torch.loader.loader import Batches
from dali_torch.order.state import State

_FILE = "dali_torch_loaders.json"
_LOADERS = "accelerate.data_loader"
_SHARDERS = ("DataLoaderDispatcher", "IterableDatasetShard")


def deals_samples() -> bool:
    """Whether Accelerate is reading one of our datasets, to deal the samples to ranks itself."""
    frames = [frame for frame in callers() if module_of(frame) == _LOADERS]
    if frames and not all(name in frames[0].f_globals for name in _SHARDERS):
        raise UnknownInternals("accelerate", "it shards iterable datasets with other classes")
    return any(type(frame.f_locals.get("self")).__name__ in _SHARDERS for frame in frames)


def refuse_rebuild() -> None:
    """For `loader.dataset`, which Accelerate's loader module reads only to build another loader."""
    caller = next(callers(), None)
    if caller and module_of(caller) == _LOADERS:
        name = caller.f_code.co_name
        advice = "Leave the loader out of prepare, and shard other datasets with a DistributedSampler."
        if name == "skip_first_batches":
            advice = "Prepare it and call accelerator.skip_first_batches, or use its state_dict and load_state_dict."
        raise TypeError(
            f"Accelerate's {name} would replace this loader with a plain one, and lose its order, batch_transform or"
            f" memory_format. {advice}"
        )


def preparing() -> Any:
    """The `Accelerator` that is asking whether a loader has been prepared, if one is."""
    caller = next(callers(), None)
    if caller is None or not module_of(caller).startswith("accelerate."):
        return None
    if not hasattr(accelerator := caller.f_locals.get("self"), "gather_for_metrics"):
        raise UnknownInternals("accelerate", "loaders are not prepared by the Accelerator")
    return accelerator


def framework_of(accelerator: Any) -> Framework:
    """Its data-parallel ranks depend on the backend and the mesh, so it is given a loader to shard, and we look."""
    from accelerate.data_loader import prepare_data_loader

    try:
        mesh = accelerator._prepare_device_mesh()
        sampler = prepare_data_loader(torch.utils.data.DataLoader([0]), torch_device_mesh=mesh).batch_sampler  # type: ignore[arg-type,var-annotated]
        whole = type(sampler) is torch.utils.data.BatchSampler
        rank, world_size = (0, 1) if whole else (sampler.process_index, sampler.num_processes)
        seed = accelerator.dataloader_config.data_seed
    except (AttributeError, TypeError) as error:
        raise UnknownInternals("accelerate", "it shards loaders differently") from error
    if whole and mesh is None and accelerator.num_processes > 1:
        raise UnknownInternals("accelerate", "it shards loaders differently")
    seed = 0 if seed is None and accelerator.num_processes > 1 else seed
    return Framework(rank, world_size, seed, accelerator.device, stored_order=True, whole_batches=True)


@dataclass(eq=False)
class _Progress:
    """What Accelerate reads of the loader that is running."""

    batch_size: int
    end_of_dataloader: bool = False
    remainder: int = -1
    valid: torch.Tensor | None = None

    @property
    def is_full(self) -> bool:
        """Whether every rank has a whole batch, with no padding."""
        return not self.end_of_dataloader and self.valid is not None and len(self.valid) >= self.batch_size


def reported(batches: Batches, batch_size: int) -> Iterator[Any]:
    """Accelerate steps the optimizer at an epoch's last batch, even while it accumulates gradients.

    `batch_size` is 0 where a sampler of the user's decides it.
    """
    from accelerate.state import GradientState

    state, progress = GradientState(), _Progress(batch_size)
    if not all(hasattr(state, name) for name in ("_add_dataloader", "_remove_dataloader", "active_dataloader")):
        raise UnknownInternals("accelerate", "its GradientState follows loaders differently")
    state._add_dataloader(progress)
    try:
        for batch, info in batches:
            progress.end_of_dataloader, progress.valid = batches.complete, info.valid
            yield batch
    finally:
        state._remove_dataloader(progress)


class Rest:
    """What `accelerator.skip_first_batches` gives: the loader without its first steps, which are never read."""

    def __init__(self, loader: Any, steps: int) -> None:
        self._whole, self._steps = loader, steps

    def __len__(self) -> int:
        return max(len(self._whole) - self._steps, 0)

    def __iter__(self) -> Iterator[Any]:
        return self._whole._batches(self._steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_whole"), name)


def adopt(accelerator: Any) -> None:
    """Three things that it does for its own loaders would be wrong for ours: gathering, skipping and saving."""
    if not hasattr(accelerator, "_dataloaders"):
        raise UnknownInternals("accelerate", "it keeps its loaders elsewhere")
    if "skip_first_batches" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
        accelerator.skip_first_batches = partial(_skip_first_batches, accelerator.skip_first_batches)
        if not accelerator.use_stateful_dataloader:
            accelerator.register_save_state_pre_hook(partial(_save, accelerator))
            accelerator.register_load_state_pre_hook(partial(_load, accelerator))


def _is_ours(loader: Any) -> bool:
    return getattr(loader, "_accelerated", False)


def _skip_first_batches(usual: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    return Rest(dataloader, num_batches) if _is_ours(dataloader) else usual(dataloader, num_batches)


def _save(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    states = [_epoch_start(loader.state_dict()) for loader in filter(_is_ours, accelerator._dataloaders)]
    everywhere = accelerator.project_configuration.save_on_each_node
    if accelerator.is_local_main_process if everywhere else accelerator.is_main_process:
        Path(folder, _FILE).write_text(json.dumps(states))


def _load(accelerator: Any, models: Any, folder: str) -> None:
    """A script that only evaluates has other loaders than the one that saved, so they are paired by their data."""
    states = json.loads(path.read_text()) if (path := Path(folder, _FILE)).exists() else []
    for loader in filter(_is_ours, accelerator._dataloaders):
        own = loader.state_dict()
        for state in states:
            if all(state[key] == own[key] for key in ("data", "size", "shuffle")):
                loader.load_state_dict(state)
                states.remove(state)
                break


def _epoch_start(saved: dict[str, Any]) -> dict[str, Any]:
    """Without `use_stateful_dataloader`, scripts skip the steps that they have taken themselves."""
    state = State.from_dict(saved, saved["size"], saved["data"], saved["shuffle"])
    if not state.position:
        return saved
    if state.position >= saved["size"] and not saved["sampler_ranks"]:
        state = replace(state, epoch=state.epoch + 1)
    else:
        state = replace(state, counts=next((each.counts for each in state.order.repeats if not each.start), (0,)))
    state = replace(state, position=0, order=replace(state.order, lanes=None, repeats=()))
    return {**state.to_dict(saved["size"], saved["data"]), "sampler_ranks": saved["sampler_ranks"]}


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Its own needs equal batches, with all padding on the last ranks. The last two of ours may be short."""
    from accelerate.utils import gather_object, recursively_apply

    progress = accelerator.gradient_state.active_dataloader
    if not isinstance(progress, _Progress) or progress.valid is None or progress.is_full:
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    valid = progress.valid.cpu()

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.detach().cpu())
        if tensor.ndim and len(rows) in (len(valid), progress.batch_size):  # Such as `loss.repeat(batch_size)`.
            rows = rows[: len(valid)][valid]
        return torch.cat(gather_object([rows])).to(tensor.device)

    try:
        recursively_apply(id, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return recursively_apply(gathered, input_data)
    if len(input_data) in (len(valid), progress.batch_size):
        input_data = [item for item, keep in zip(input_data, valid, strict=False) if keep]
    return gather_object(input_data)
