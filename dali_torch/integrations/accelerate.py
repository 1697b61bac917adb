"""Hugging Face Accelerate, which has no interface for other people's loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from dali_torch.loader.epochs import Info

_REBUILDS = {
    "skip_first_batches": "To resume, use the loader's state_dict and load_state_dict, which also read nothing twice.",
    "prepare_data_loader": "Leave the loader out of prepare, and shard other datasets with a DistributedSampler.",
}


def refuse_rebuild(caller: FrameType) -> None:
    name = caller.f_code.co_name
    if name in _REBUILDS and caller.f_globals.get("__name__") == "accelerate.data_loader":
        raise TypeError(
            f"Accelerate's {name} would replace this loader with a plain one, and lose its order, batch_transform or"
            f" memory_format. {_REBUILDS[name]}"
        )


@dataclass(eq=False)
class _Progress:
    """What Accelerate reads of the loader that is running."""

    end_of_dataloader: bool = False
    remainder: int = -1
    valid: torch.Tensor | None = None


def reported(batches: Iterator[tuple[Any, Info]], is_last: Callable[[], bool]) -> Iterator[Any]:
    """Accelerate steps the optimizer at an epoch's last batch, even while it accumulates gradients."""
    from accelerate.state import GradientState

    state, progress = GradientState(), _Progress()
    state._add_dataloader(progress)
    try:
        for batch, info in batches:
            progress.end_of_dataloader, progress.valid = is_last(), info.valid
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
