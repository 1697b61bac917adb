"""timm's `create_loader`, which leaves it to an iterable dataset to shuffle itself. This does not import timm."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from dali_torch.integrations.frames import UnknownInternals, callers, module_of


def heed(dataset: Any) -> None:
    """For `dataset.transform = ...`, which is all that `create_loader` tells a dataset."""
    if not isinstance(dataset, IterableDataset) or not getattr(dataset, "_order_is_open", False):
        return
    for frame in callers():
        if module_of(frame).startswith("timm.") and frame.f_code.co_name.endswith("_loader"):
            if "is_training" not in frame.f_locals:
                raise UnknownInternals("timm", f"its {frame.f_code.co_name} has no is_training")
            shuffle = {"shuffle": bool(frame.f_locals["is_training"])}
            vars(dataset).update(shuffle, _given=vars(dataset)["_given"] | shuffle)
            return
