"""A place in a run, and its stored form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from dali_torch.errors import DataError
from dali_torch.order.sampling import Epoch, Lanes

if TYPE_CHECKING:
    from dali_torch.datasets.base import Dataset

VERSION = 1


@dataclass(frozen=True)
class State:
    epoch: Epoch
    position: int

    def to_dict(self, dataset: Dataset) -> dict[str, Any]:
        return {
            "version": VERSION,
            "data": dataset.fingerprint(),
            "size": len(dataset),
            "seed": str(self.epoch.seed),  # As text, because some JSON readers round large numbers.
            "shuffle": self.epoch.shuffle,
            "lanes": self.epoch.lanes and list(astuple(self.epoch.lanes)),
            "epoch": self.epoch.number,
            "position": self.position,
        }

    @staticmethod
    def from_dict(saved: Mapping[str, Any], dataset: Dataset, shuffle: bool) -> State:
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise ValueError("This is not a loader's state. Pass what `state_dict()` returned.")
        if saved["version"] != VERSION:
            raise ValueError(f"This state has format {saved['version']!r}, not {VERSION}. Upgrade dali_torch.")
        try:
            lanes = saved["lanes"] and Lanes(*map(int, saved["lanes"]))
            state = State(
                Epoch(int(saved["seed"]), int(saved["epoch"]), bool(saved["shuffle"]), lanes), int(saved["position"])
            )
            data = saved["size"], saved["data"]
            overrun = state.position > int(saved["size"]) and not saved.get("sampler_ranks")  # Samplers may repeat.
            if state.position < 0 or overrun or (lanes and min(astuple(lanes)) < 1):
                raise ValueError("a count is out of range")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"This state is damaged ({error!r}). Pass what `state_dict()` returned.") from None
        if data != (len(dataset), dataset.fingerprint()):
            raise DataError(
                f"This state is of other data: {data[0]} samples with fingerprint {data[1]}, where the dataset has"
                f" {len(dataset)} with {dataset.fingerprint()}. Use the same files in the same order, or call"
                " set_epoch instead to start an epoch afresh."
            )
        if state.epoch.shuffle != shuffle:
            raise ValueError(f"This state was saved with shuffle={state.epoch.shuffle}. Resume with the same setting.")
        return state
