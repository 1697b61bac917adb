"""A place in a run, and its stored form. docs/architecture.md describes the format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from dali_torch.errors import DataError
from dali_torch.order.sampling import Epoch, Lanes, Repeat

VERSION = 4


@dataclass(frozen=True)
class State:
    """`counts` and `seeds` have a value for each rank, or one for all."""

    epoch: int  # The training loop's. Extra passes can set it apart from `order.number`.
    order: Epoch
    position: int
    counts: tuple[int, ...]  # The passes begun over `order.number`.
    seeds: tuple[int, ...] = (0,)  # What the ranks drew for their augmentations, for want of a common seed.
    chosen: tuple[int, bool] | None = None  # `Cursor.chosen`, where what follows depends on it.

    def to_dict(self, size: int, fingerprint: str) -> dict[str, Any]:
        """In the oldest format that can say it all, so that older releases can read it too."""
        order = self.order
        saved = {
            "version": 1,
            "data": fingerprint,
            "size": size,
            "seed": str(order.seed),  # As text, because some JSON readers round large numbers.
            "shuffle": order.shuffle,
            "lanes": order.lanes and [order.lanes.count, order.lanes.window],
            "epoch": self.epoch,
            "position": self.position,
        }
        repeats = [
            [each.start, len(each.counts), _packed(each.counts), _packed(each.salts)]
            for each in order.repeats
            if any(each.counts) or any(each.salts)
        ]
        passes = {
            "split": order.number,
            "repeats": repeats,
            "counts": _packed(self.counts),
            "seeds": _packed(self.seeds),
            "chosen": self.chosen and list(self.chosen),
        }
        if order.lanes and order.lanes.block > 1:
            return {**saved, "version": 4, "lanes": list(astuple(order.lanes)), "passes": passes}
        if order.lanes and order.lanes.run > 1:
            return {**saved, "version": 3, "lanes": list(astuple(order.lanes)[:3]), "passes": passes}
        return saved if passes == _implied(saved) else {**saved, "version": 2, "passes": passes}

    @staticmethod
    def from_dict(saved: Mapping[str, Any], size: int, fingerprint: str, shuffle: bool) -> State:
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise ValueError("This is not a loader's state. Pass what `state_dict()` returned.")
        if saved["version"] not in range(1, VERSION + 1):
            raise ValueError(f"This state has format {saved['version']!r}, not 1 to {VERSION}. Upgrade dali_torch.")
        try:
            state, data = _parsed(saved), (saved["size"], saved["data"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"This state is damaged ({error!r}). Pass what `state_dict()` returned.") from None
        if data != (size, fingerprint):
            raise DataError(
                f"This state is of other data: {data[0]} samples with fingerprint {data[1]}, where the dataset has"
                f" {size} with {fingerprint}. Use the same files in the same order, or call set_epoch instead to start"
                " an epoch afresh."
            )
        if state.order.shuffle != shuffle:
            raise ValueError(f"This state was saved with shuffle={state.order.shuffle}. Resume with the same setting.")
        return state


def _implied(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What format 1 leaves unsaid: every pass was an epoch, on every rank."""
    counts = "1" if saved["position"] else "0"
    return {"split": saved["epoch"], "repeats": [], "counts": counts, "seeds": "0", "chosen": None}


def _packed(values: Sequence[int]) -> str:
    return " ".join(map(str, values if len(set(values)) > 1 else values[:1]))


def _unpacked(text: str, count: int = 1) -> tuple[int, ...]:
    values = tuple(map(int, str(text).split()))
    if not values or not 0 <= min(values) <= max(values) < 2**64:
        raise ValueError("a count is out of range")
    return values * count if len(values) == 1 else values


def _parsed(saved: Mapping[str, Any]) -> State:
    passes = _implied(saved) if saved["version"] == 1 else saved["passes"]
    lanes, position = saved["lanes"] and Lanes(*map(int, saved["lanes"])), int(saved["position"])
    repeats = []
    for start, ranks, counts, salts in passes["repeats"]:
        repeats.append(repeat := Repeat(int(start), _unpacked(counts, ranks), _unpacked(salts, ranks)))
        if not (0 <= repeat.start <= position and len(repeat.counts) == len(repeat.salts) == ranks > 0):
            raise ValueError("its ranks do not add up")
    overrun = position > int(saved["size"]) and not saved.get("sampler_ranks")  # Samplers may repeat.
    if position < 0 or overrun or (lanes and (min(astuple(lanes)) < 1 or lanes.window % lanes.block)):
        raise ValueError("a count is out of range")
    order = Epoch(int(saved["seed"]), int(passes["split"]), bool(saved["shuffle"]), lanes, tuple(repeats))
    chosen = passes["chosen"] and (int(passes["chosen"][0]), bool(passes["chosen"][1]))
    return State(int(saved["epoch"]), order, position, _unpacked(passes["counts"]), _unpacked(passes["seeds"]), chosen)
