"""Hugging Face Accelerate, which has no interface for other people's loaders."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from dali_torch.integrations.frames import UnknownInternals, callers, module_of
from dali_torch.loader.loader import Batches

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
            advice = "To resume, use the loader's state_dict and load_state_dict, which also read nothing twice."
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


def refuse_unsharded(sampler: Any) -> None:
    if type(sampler) in (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        raise ValueError(
            "This sampler gives each rank a whole epoch, and Accelerate does not shard it over a dali_torch dataset."
            " Use shuffle=, a Mix with weights or a sampler that shards, or world_size=1 if each rank is to see all."
        )


@dataclass(eq=False)
class _Progress:
    """What Accelerate reads of the loader that is running."""

    end_of_dataloader: bool = False
    remainder: int = -1
    valid: torch.Tensor | None = None


def reported(batches: Batches) -> Iterator[Any]:
    """Accelerate steps the optimizer at an epoch's last batch, even while it accumulates gradients."""
    from accelerate.state import GradientState

    state, progress = GradientState(), _Progress()
    if not all(hasattr(state, name) for name in ("_add_dataloader", "_remove_dataloader", "active_dataloader")):
        raise UnknownInternals("accelerate", "its GradientState follows loaders differently")
    state._add_dataloader(progress)
    try:
        for batch, info in batches:
            progress.end_of_dataloader, progress.valid = batches.complete, info.valid
            yield batch
    finally:
        state._remove_dataloader(progress)


def adopt(accelerator: Any) -> None:
    """Its `gather_for_metrics` needs equal batches with all padding on the last ranks, and ours are neither."""
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import gather_object, recursively_apply

    progress = accelerator.gradient_state.active_dataloader
    if not isinstance(progress, _Progress) or not progress.end_of_dataloader or progress.valid is None:
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    valid = progress.valid.cpu()

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.detach().cpu())
        return torch.cat(gather_object([rows[valid] if tensor.shape[:1] == valid.shape else rows])).to(tensor.device)

    try:
        recursively_apply(id, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return recursively_apply(gathered, input_data)
    if len(input_data) == len(valid):
        input_data = [item for item, keep in zip(input_data, valid, strict=True) if keep]
    return gather_object(input_data)
