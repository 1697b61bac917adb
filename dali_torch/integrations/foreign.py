"""Other people's datasets in our loader. torch's own machinery makes their batches, and we only deliver them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader

from dali_torch.integrations import torch_internals
from dali_torch.loader.delivery import Delivery
from dali_torch.order.cursor import Cursor, Pass
from dali_torch.order.sampling import Epoch
from dali_torch.sources.loaders import LazyLoading


class ForeignLoader:
    """Its state holds the epoch alone, since torch does not say which samples it has loaded."""

    def __init__(self) -> None:
        self.cursor = Cursor()
        self.cursor.seed = 0

    def explain(self, dataset: Any) -> list[str]:
        return [
            "per sample: your own code",
            f"  It is not one of our datasets, so it gives torch's very batches. {LazyLoading(dataset).remark()}",
            "  dt.from_dataset(dataset) is faster, and has other random draws.",
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "epoch": self.cursor.upcoming()[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("position"):
            raise ValueError("This state is from inside an epoch of a dali_torch dataset, and this is not one.")
        self.cursor.set_epoch(operator.index(state["epoch"]))


class ForeignBatches(Iterator[Any]):
    """Batches from torch's own iterator. On an accelerator, one is being copied while the one before is in use."""

    def __init__(
        self, loader: DataLoader[Any], delivery: Delivery | None, cursor: Cursor, seed: int | None, rank: int
    ) -> None:
        lazily = LazyLoading(vars(loader)["dataset"])
        if loader.num_workers:
            lazily.warm()
        with lazily:
            batches = DataLoader.__iter__(loader)
        self._batches, self._delivery, self._cursor = batches, delivery, cursor
        self._reading = nullcontext() if loader.num_workers else lazily
        self._key = torch_internals.base_seed(batches) if seed is None else seed, rank  # Drawing would change torch's.
        self._pass: Pass | None = None
        self._ahead: list[Any] = []

    def __len__(self) -> int:
        return len(self._batches)

    def _fetch(self) -> Any:
        try:
            with self._reading:
                batch = next(self._batches)
            return [self._delivery.transfer.send(batch) if self._delivery else batch]
        except Exception as error:  # The caller gets it in its turn, after the batch before.
            return error

    def __next__(self) -> Any:
        if (current := self._pass) is None:
            current = self._pass = self._cursor.begin(Epoch(0, 0, False), 1, 0)
            self._cursor.lead(current)
            weakref.finalize(self, self._cursor.close, current).atexit = False
        fetched = self._ahead.pop() if self._ahead else self._fetch()
        if isinstance(fetched, Exception):
            current.complete = isinstance(fetched, StopIteration)
            try:
                raise fetched
            finally:
                del fetched  # Its traceback holds this frame, and the cycle would keep torch's workers alive.
        current.steps += 1
        if (delivery := self._delivery) is None:
            return fetched[0]
        if delivery.transfer.device.type != "cpu":
            self._ahead.append(self._fetch())
        return delivery.last_touch(
            delivery.transfer.receive(fetched[0]), *self._key, current.order.number, current.steps
        )
