"""NVIDIA DALI's PyTorch iterators, over loaders in place of pipelines. docs/from-dali.md lists the differences."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from dali_torch.batch.features import Ragged
from dali_torch.integrations.dataloader import DataLoader
from dali_torch.integrations.lightning import EpochSampler


class LastBatchPolicy(enum.Enum):
    """What DALI's iterators do at the end of an epoch: pad with repeats, leave samples out, or give a short batch.

    Example:
        >>> loader = dt.DataLoader(dt.TFRecordDataset("train.tfrecord", features=dt.Int64("label")), 5)
        >>> [len(dt.DALIGenericIterator(loader, ["label"], last_batch_policy=dt.LastBatchPolicy.DROP))]
        [2]
    """

    FILL = 0
    DROP = 1
    PARTIAL = 2


_LAST_BATCH = {"FILL": "pad", "DROP": "drop", "PARTIAL": "split"}


def _apply(policy: LastBatchPolicy | None, loader: DataLoader) -> None:
    if policy is None:
        return
    if not (wanted := _LAST_BATCH.get(getattr(policy, "name", ""))):  # By name, so DALI's own enum serves.
        raise ValueError(f"last_batch_policy must be a LastBatchPolicy, not {policy!r}.")
    if _deals(loader) and loader.last_batch == "split" and not loader.drop_last:
        loader.last_batch = wanted
    elif wanted != (settled := "drop" if loader.drop_last else loader.last_batch):
        raise ValueError(
            f"{policy} needs last_batch={wanted!r}, but a loader's drop_last, last_batch, sampler or dataset has"
            f" settled on {settled!r}. Leave last_batch_policy out."
        )


def _deals(loader: DataLoader) -> bool:
    """Whether order and sharding are the loader's own."""
    return isinstance(loader.sampler, EpochSampler)


def _is_strings(batch: Sequence[Any]) -> bool:
    return isinstance(batch[0], (bytes, str))


def _named(batch: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        if all(name in batch for name in names):
            return {name: batch[name] for name in names}
        if any(name != key and name in batch for name, key in zip(names, batch, strict=False)):
            raise ValueError(f"output_map {names} would mislabel the features {list(batch)}. Put them in its order.")
        batch = list(batch.values())
    elif not isinstance(batch, (tuple, list)) or isinstance(batch, Ragged) or _is_strings(batch):
        batch = [batch]
    if len(batch) != len(names):
        raise ValueError(f"output_map has {len(names)} names, but a batch has {len(batch)} outputs. Name each once.")
    return dict(zip(names, batch, strict=True))


class DALIGenericIterator(Iterator[list[dict[str, Any]]]):
    """Each step is a list with one dict for each loader, keyed by `output_map`.

    Args:
        pipelines: A `DataLoader`, or one for each device.
        output_map: A name for each output of a batch.
        size: The samples of an epoch. If given, it must agree with the loaders.
        reader_name: Has no effect, since a loader has one reader and knows its size.
        auto_reset: Whether the next epoch begins without a call of `reset`.
        fill_last_batch: DALI's older way to choose `FILL` or `PARTIAL`.
        dynamic_shape: Has no effect.
        last_batch_padded: Has no effect.
        last_batch_policy: Sets the loaders' `last_batch`. Without it they keep their own.
        prepare_first_batch: Has no effect.

    Example:
        >>> data = dt.TFRecordDataset("train.tfrecord", features=(dt.Int64("label"), dt.Float32("weight")))
        >>> (batch,) = next(dt.DALIGenericIterator(dt.DataLoader(data, 3), ["label", "weight"]))
        >>> batch["label"]
        tensor([0, 1, 2])
    """

    def __init__(
        self,
        pipelines: DataLoader | Sequence[DataLoader],
        output_map: Sequence[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy | None = None,
        prepare_first_batch: bool = True,
    ) -> None:
        self.loaders: list[DataLoader] = list(pipelines) if isinstance(pipelines, Sequence) else [pipelines]
        if not self.loaders or not all(isinstance(loader, DataLoader) for loader in self.loaders):
            raise TypeError(f"pipelines must be a dali_torch DataLoader, or a list of them, not {pipelines!r}.")
        if isinstance(output_map, str) or len(set(output_map)) != len(output_map):
            raise ValueError(f"output_map must be a list of distinct names, not {output_map!r}.")
        if auto_reset not in (True, False, None, "yes", "no"):
            raise ValueError(f"auto_reset must be True, False, 'yes' or 'no', not {auto_reset!r}.")
        if fill_last_batch is not None:
            last_batch_policy = LastBatchPolicy.FILL if fill_last_batch else LastBatchPolicy.PARTIAL
        self.output_map, self._auto_reset = list(output_map), auto_reset in (True, "yes")
        self._agreed("epoch_size()", [loader.epoch_size() for loader in self.loaders])
        self.batch_size = self._agreed("batch_size", [loader.batch_size for loader in self.loaders])
        self._agreed("world_size", [loader.placement()[1] for loader in self.loaders])
        for loader in self.loaders:
            _apply(last_batch_policy, loader)
        steps = self._agreed("the number of steps", [len(loader) for loader in self.loaders])
        self._size, self._drops = int(size), self.loaders[0].drop_last or self.loaders[0].last_batch == "drop"
        whole, rest = divmod(self._size, len(self.loaders) * (self.batch_size or 1))
        if self._size >= 0 and whole + (rest > 0 and not self._drops) != steps:
            raise ValueError(
                f"size={size} does not match the loaders' epoch of {steps} steps. Leave it out, or choose the length of"
                " an epoch with Mix(..., epoch_size=)."
            )
        self._batches: list[Iterator[Any]] = []
        self._steps, self._ended = 0, False

    @staticmethod
    def _agreed(what: str, values: list[Any]) -> Any:
        if len(set(values)) > 1:
            raise ValueError(
                f"The loaders disagree on {what}: {values}. Give them the same data and settings, apart from rank and"
                " device. To read several sources, join them with Mix."
            )
        return values[0]

    @property
    def size(self) -> int:
        """The samples of one shard, unless `size` was given."""
        if self._size >= 0:
            return self._size
        loader = self.loaders[0]
        if not _deals(loader):
            return len(loader.sampler)  # type: ignore[arg-type]
        whole, rest = divmod(loader.epoch_size(), loader.placement()[1])
        return whole + (rest > 0 and not self._drops)

    def __len__(self) -> int:
        return len(self.loaders[0])

    def __iter__(self) -> DALIGenericIterator:
        if self._at_end():
            self.reset()
        return self

    def __next__(self) -> list[dict[str, Any]]:
        self._batches = self._batches or [iter(loader) for loader in self.loaders]
        step = [_named(batch, self.output_map) for batches in self._batches for batch in islice(batches, 1)]
        if len(step) == len(self.loaders):
            self._steps += 1
            return step
        if step:
            raise RuntimeError("Some loaders have ended before the others. Restore all of them, or none, from a state.")
        self._ended = True
        if self._auto_reset:
            self.reset()
        raise StopIteration

    next = __next__

    def _at_end(self) -> bool:
        return (
            self._ended or self._steps >= len(self) or any(getattr(each, "complete", False) for each in self._batches)
        )

    def reset(self) -> None:
        """Begin the next epoch. As in DALI, this is ignored inside an epoch."""
        if self._at_end():
            self._batches, self._steps, self._ended = [], 0, False
        elif self._steps:
            warnings.warn("reset() is ignored, because the epoch has not ended.", stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {"loaders": [loader.state_dict() for loader in self.loaders]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The shards of one dataset have equal states, so their number may change."""
        states = state["loaders"]
        if all(each == states[0] for each in states):
            states = states[:1] * len(self.loaders)
        if len(states) != len(self.loaders):
            raise ValueError(f"This state is of {len(states)} different loaders, not {len(self.loaders)}.")
        for loader, each in zip(self.loaders, states, strict=True):
            loader.load_state_dict(each)
        self._batches, self._steps, self._ended = [], 0, False


class DALIClassificationIterator(DALIGenericIterator):
    """`DALIGenericIterator` with the outputs "data" and "label".

    Args:
        pipelines, size, reader_name, auto_reset, fill_last_batch, dynamic_shape, last_batch_padded, last_batch_policy,
            prepare_first_batch: As for `DALIGenericIterator`.

    Example:
        >>> loader = dt.DataLoader(dt.ImageFolder("pictures", T.CenterCrop(16)), 4)
        >>> (batch,) = next(dt.DALIClassificationIterator(loader))
        >>> batch["data"].shape, batch["label"].shape
        (torch.Size([4, 3, 16, 16]), torch.Size([4]))
    """

    def __init__(
        self,
        pipelines: DataLoader | Sequence[DataLoader],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: bool | str | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy | None = None,
        prepare_first_batch: bool = True,
    ) -> None:
        chosen = size, reader_name, auto_reset, fill_last_batch
        super().__init__(pipelines, ["data", "label"], *chosen, last_batch_policy=last_batch_policy)
