"""The DataLoader."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, default_collate

from dali_torch.batch.deferred import Target
from dali_torch.datasets.base import Dataset, draw_seed
from dali_torch.integrations import accelerate
from dali_torch.loader.delivery import Delivered, Delivery
from dali_torch.loader.epochs import Batches, Feed, Info, Layout
from dali_torch.loader.prefetch import Settings
from dali_torch.loader.samplers import EpochSampler, Sampled, ignores_ranks, sample_count
from dali_torch.loader.transfer import Transfer
from dali_torch.order.cursor import Cursor, Place
from dali_torch.order.ranks import core_share, get_device, placement
from dali_torch.order.sampling import LAST_BATCH, Deal, Epoch
from dali_torch.order.state import VERSION, State
from dali_torch.sources.map_style import Custom
from dali_torch.sources.subset import as_ours

_UNSHARDED = (
    "This sampler gives each rank a whole epoch, and frameworks do not shard it over a dali_torch dataset. Use"
    " shuffle=, a Mix with weights or a sampler that shards, or pass world_size=1 if each rank is meant to see all."
)


@dataclass(frozen=True)
class _Unbatched:
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's DataLoader, with all its arguments. Over our datasets it gives this rank's share of each epoch.

    `device` is where batches arrive: None for the CPU, or anything that `get_device` takes. `num_workers=None` uses
    this rank's share of the cores. `seed`, `rank` and `world_size` override the dataset's. `last_batch` is "split",
    "drop", "pad" or "uneven". `batch_transform` is called with each whole batch, on the device. `memory_format`
    applies to 4-D tensors. `decode="device"` decodes JPEGs on the device.

    Other people's datasets go through torch's own machinery, and are never sharded.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: str | int | torch.device | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        last_batch: str = "split",
        batch_transform: Callable[[Any], Any] | None = None,
        memory_format: torch.memory_format | None = None,
        decode: str = "host",
    ) -> None:
        if last_batch not in LAST_BATCH or (drop_last and last_batch not in ("split", "drop")):
            raise ValueError(f"last_batch must be one of {LAST_BATCH}, and 'drop' with drop_last, not {last_batch!r}.")
        if decode not in ("host", "device"):
            raise ValueError(f"decode must be 'host' or 'device', not {decode!r}.")
        if memory_format not in (None, torch.contiguous_format, torch.channels_last):
            raise ValueError(f"memory_format must be torch.channels_last or contiguous_format, not {memory_format!r}.")
        if isinstance(shuffle, Sampled):
            sampler, batch_sampler, shuffle = shuffle.sampler, shuffle.batch_sampler, None
            batch_size = batch_size if batch_sampler is None else 1
        elif isinstance(own := getattr(batch_sampler, "sampler", sampler), EpochSampler):
            # A framework is rebuilding a loader from the parts of another, which dealt its own epochs.
            batch_size = getattr(batch_sampler, "batch_size", batch_size)
            shuffle, sampler, batch_sampler = own.shuffle, None, None
        ours, self._cursor = as_ours(dataset), Cursor()
        if ours is None and isinstance(dataset, Dataset) and type(dataset).__iter__ is Dataset.__iter__:
            ours = Custom(dataset)
        self._sampled = sampler is not None or batch_sampler is not None
        if (ours is None or self._sampled) and last_batch in ("pad", "uneven"):
            raise ValueError(f"last_batch={last_batch!r} needs a dali_torch dataset, and no sampler.")
        if ours is None and (rank is not None or world_size is not None or decode != "host"):
            raise ValueError("rank, world_size and decode need a dali_torch dataset. Shard others with a sampler.")
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.device, self.decode, self.batch_transform = device, decode, batch_transform
        self.memory_format, self.last_batch = memory_format, last_batch
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.shuffle: Any = shuffle
        self._accelerated = False
        self._seed = None if seed is None else operator.index(seed)
        self._transfer: Transfer | None = None
        self._feed: Feed | None = None

        if ours is None:
            generator = torch.Generator().manual_seed(seed) if seed is not None and generator is None else generator
            # torch's pinning thread overlaps with training. Without workers there is none.
            pin_memory = pin_memory or bool(num_workers and self._device().type == "cuda")
        elif self._sampled:
            self.shuffle = Sampled(sampler, batch_sampler)
        else:
            self.shuffle = ours.shuffle if shuffle is None else shuffle
            sampler, shuffle = EpochSampler(self._cursor, self.shuffle), None
        # A map-style stand-in gets torch's checks of the arguments, without its ban on samplers for iterable datasets.
        super().__init__(
            dataset if ours is None else range(len(ours)),  # type: ignore[arg-type]
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            (num_workers or 0) if ours is None else 1 if num_workers is None else min(num_workers, 1),
            collate_fn,
            pin_memory,
            drop_last or last_batch == "drop",
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=bool(persistent_workers),
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if ours is not None:
            object.__setattr__(self, "dataset", dataset)
            if "__pl_saved_kwargs" in vars(self):  # Lightning has noted the stand-in, to rebuild this loader from.
                vars(self)["__dataset"] = dataset if self._sampled else ours
                vars(self)["__pl_saved_kwargs"].update({"shuffle": self.shuffle} if self._sampled else {})
            self.num_workers = core_share() if num_workers is None else num_workers
            collate = None if self.collate_fn is default_collate else self.collate_fn
            settings = Settings(
                self.batch_size or getattr(batch_sampler, "batch_size", None) or (1 if batch_sampler is None else None),
                num_workers,
                self.prefetch_factor or 0,
                timeout,
                self.multiprocessing_context,
                worker_init_fn,
                _Unbatched(self.collate_fn) if self.batch_sampler is None else collate,
            )
            self._feed = Feed(ours, self._cursor, settings, persistent_workers)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._feed and self._accelerated:
            return Batches(accelerate.reported(self.with_info(), self._all_delivered))  # type: ignore[arg-type]
        if self._feed:
            return self._epoch(self._feed, with_info=False)
        batches = super().__iter__()
        if self.device is None and self.batch_transform is None and self.memory_format is None:
            return batches
        # Drawing a seed would change torch's batches.
        seed = int(batches._base_seed) if self._seed is None else self._seed
        return Delivered(batches, self._delivery(), self._cursor, seed, self._placement()[0])

    def with_info(self) -> Iterator[tuple[Any, Info]]:
        """Iterate as usual, and get `(batch, info)`."""
        if not self._feed:
            raise TypeError("with_info needs a dali_torch dataset: torch does not say which samples it loads.")
        return self._epoch(self._feed, with_info=True)

    def __len__(self) -> int:
        """The steps of a whole epoch on this rank."""
        if not self._feed or self._sampled:
            return super().__len__()
        return Deal(self.epoch_size(), 0, self.batch_size or 1, *self._placement(), self._last_batch).steps

    def epoch_size(self) -> int:
        """The samples of an epoch, over all ranks."""
        return len(self.dataset)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Without this call, epochs count up by themselves."""
        if isinstance(self.sampler, EpochSampler):
            self.sampler.restored(0)
        self._cursor.set_epoch(operator.index(epoch))
        listeners: list[Any] = [
            self.sampler,
            self.batch_sampler,
            getattr(self.batch_sampler, "sampler", None),
            self.dataset,
        ]
        for listener in {id(each): each for each in listeners if hasattr(each, "set_epoch")}.values():
            listener.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the run is, as a small JSON-able dict that is equal on all ranks. It counts delivered samples.

        For other people's datasets it holds the epoch alone.
        """
        place = self._cursor.delivered()
        if not self._feed:
            return {"version": VERSION, "epoch": place.epoch}
        if self._sampled and self._all_delivered():  # Frameworks announce the next epoch to the sampler, not to us.
            place = Place(place.epoch + 1)
        epoch = Epoch(
            self._chosen_seed(self._feed), place.epoch, bool(self.shuffle), place.lanes if place.position else None
        )
        return {**State(epoch, place.position).to_dict(self._feed.dataset), "sampler_ranks": self._sampler_ranks()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, on any world size, batch size and worker count."""
        if not self._feed:
            if state.get("position"):
                raise ValueError("This state is from inside an epoch of a dali_torch dataset, and this is not one.")
            return self._cursor.move(Place(operator.index(state["epoch"])))
        restored = State.from_dict(state, self._feed.dataset, bool(self.shuffle))
        if restored.position and state.get("sampler_ranks") != self._sampler_ranks():
            raise ValueError(
                "A sampler decides what each rank gets, so an epoch that was begun with one must be ended with it, on"
                " as many ranks. Resume from the end of an epoch, or use shuffle=True and no sampler throughout."
            )
        self._seed = restored.epoch.seed
        self._cursor.move(Place(restored.epoch.number, restored.position, restored.epoch.lanes))
        if isinstance(self.sampler, EpochSampler):
            self.sampler.restored(restored.epoch.number)

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made.

        Of the "seconds", `wait` and `deliver` are the caller's. The other stages are summed over the workers.
        """
        if not self._feed:
            raise TypeError("stats needs a dali_torch dataset: torch does not say where its time goes.")
        counts = {name: self._feed.counts[name] for name in ("batches", "samples", "replaced")}
        seconds = {name: value for name, value in self._feed.counts.items() if name not in counts}
        return {**counts, "seconds": seconds, "workers": self._feed.workers}

    def close(self) -> None:
        """End the workers and free their memory. Iterating again starts new ones."""
        if self._feed:
            self._feed.close()
        elif self._iterator is not None:
            self._iterator._shutdown_workers()  # type: ignore[attr-defined]
            self._iterator = None

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_transfer": None}

    def __repr__(self) -> str:
        dataset = self._feed.dataset if self._feed else self.dataset
        plans = self._feed.dataset.reader(self._target()).summary if self._feed else ""
        head = f"DataLoader({dataset!r}, batch_size={self.batch_size}, device={self._device()})"
        return "\n  ".join([head, *plans.splitlines()])

    @property
    def dataset(self) -> Any:
        if self._feed or self.batch_transform is not None or self.memory_format is not None:
            accelerate.refuse_rebuild(sys._getframe(1))
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this of a loader that it is to prepare, and would otherwise shard it a second time."""
        caller = sys._getframe(1)
        if self._feed and caller.f_code.co_name == "prepare_data_loader":
            if ignores_ranks(self._batches()) and self._placement()[1] > 1:
                raise ValueError(_UNSHARDED)
            accelerator = caller.f_locals["self"]
            accelerate.adopt(accelerator)
            self._accelerated, self.use_stateful_dataloader = True, accelerator.use_stateful_dataloader
            if self.device is None and accelerator.device_placement:
                self.device = accelerator.device
        return self._feed is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Accelerate marks all that it has prepared."""

    @property
    def _deals(self) -> bool:
        """Whether order and sharding are ours."""
        return self._feed is not None and not self._sampled

    @property
    def _last_batch(self) -> str:
        return "drop" if self.drop_last else self.last_batch

    def _batches(self) -> Any:
        """The user's sampler, as a batch sampler."""
        if not self._sampled:
            return None
        return BatchSampler(self.sampler, 1, False) if self.batch_sampler is None else self.batch_sampler

    def _all_delivered(self) -> bool:
        """Whether the epoch's last batch has been delivered, though its iterator has not yet ended."""
        total = self.epoch_size() if self._deals else sample_count(self._batches())
        return total is not None and self._cursor.delivered().position >= total > 0

    def _device(self) -> torch.device:
        return torch.device("cpu") if self.device is None else get_device(self.device)

    def _target(self) -> Target:
        return Target(self._device(), self.memory_format is torch.channels_last, self.decode)

    def _delivery(self) -> Delivery:
        if self._transfer is None or self._transfer.device != self._device():
            self._transfer = Transfer(self._device(), pin=self.pin_memory)
        return Delivery(self._transfer, self.batch_transform, self.memory_format)

    def _placement(self) -> tuple[int, int]:
        dataset = self._feed.dataset if self._feed else self
        rank = dataset.rank if self.rank is None else self.rank
        return placement(rank, dataset.world_size if self.world_size is None else self.world_size)

    def _sampler_ranks(self) -> int | None:
        return self._placement()[1] if self._sampled else None

    def _chosen_seed(self, feed: Feed) -> int:
        if self._seed is None:
            self._seed = feed.dataset.seed
        if self._seed is None:  # Scripts often seed each rank differently, so ranks cannot draw a common seed.
            self._seed = 0 if self._placement()[1] > 1 else draw_seed(self.generator)
        return self._seed

    def _epoch(self, feed: Feed, with_info: bool) -> Iterator[Any]:
        def layout() -> Layout:
            batches = self._batches()
            if ignores_ranks(batches) and self._placement()[1] > 1:
                warnings.warn(_UNSHARDED, stacklevel=2)
            dealing = bool(self.shuffle), self.batch_size or 1, self._last_batch
            return Layout(self._chosen_seed(feed), *dealing, *self._placement(), batches)

        return Batches(feed.epoch(layout, self._target(), self._delivery(), with_info))
