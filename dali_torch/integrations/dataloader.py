"""The public DataLoader: torch's class and attributes, in front of our own loader or of torch's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, default_collate

from dali_torch.batch.deferred import Target
from dali_torch.integrations import accelerate, lightning, stock_trainer, torch_internals
from dali_torch.integrations.foreign import ForeignBatches, ForeignLoader
from dali_torch.integrations.frames import in_for_loop
from dali_torch.integrations.framework import Framework, ending, order_is_open, sampler_to_split
from dali_torch.integrations.hooks import Hooked
from dali_torch.integrations.lightning import EpochSampler, MapStyle
from dali_torch.loader.delivery import Delivery, Info
from dali_torch.loader.epochs import Dealing
from dali_torch.loader.loader import Batches, Loader, PassOptions
from dali_torch.loader.prefetch import EngineOptions
from dali_torch.loader.shares import Sharing
from dali_torch.loader.transfer import Transfer
from dali_torch.order.ranks import core_share, get_device, placement
from dali_torch.order.sampling import LAST_BATCH
from dali_torch.sources.readable import Readable, common, members
from dali_torch.storage.readahead import budget


@dataclass(frozen=True)
class _Unbatched:
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


class _CoreShare(int):
    """A `num_workers` that the user has left to us."""


class DataLoader(Hooked):
    """A replacement for torch's DataLoader.

    Over dali_torch's datasets it gives this rank's share of each epoch, on the device. Any other dataset is loaded as
    torch would load it, and is not sharded. Wrap it in `from_dataset` to have it sharded.

    Args:
        dataset: One of our datasets, a `Subset` or `ConcatDataset` of them, or any other.
        batch_size, sampler, batch_sampler, collate_fn, pin_memory, drop_last, timeout, worker_init_fn,
            multiprocessing_context, generator, pin_memory_device: As in torch.
        shuffle: By default the dataset's.
        num_workers: By default this rank's share of the cores. 0 works in the caller's thread.
        prefetch_factor: Batches in flight for the whole loader, and not for each worker.
        persistent_workers: By default, workers are kept from one iteration over the loader to the next only if they
            run none of your code.
        in_order: Has no effect on our datasets, whose batches always come in order.
        device: Where batches arrive: None for the CPU, or anything that `get_device` takes.
        seed: Decides order and augmentations. By default the dataset's.
        rank, world_size: By default the dataset's, else the framework's, the process group's or torchrun's.
        last_batch: How an epoch ends: "split" gives each sample once, and each rank as many steps. The others are
            "drop", "pad" and "uneven".
        batch_transform: Called with each whole batch, on the device. If it needs several arguments, as timm's `Mixup`
            does, the batch is unpacked into them.
        memory_format: `torch.channels_last` applies to every 4-D tensor.
        decode: Where JPEGs are decoded. "auto" is on the GPU if that works there, and else on the CPU, with the same
            pixels. "device" raises where "auto" would fall back, and "host" leaves the GPU alone.

    Example:
        >>> data = dt.ImageFolder("pictures", T.Compose([T.RandomResizedCrop(16), T.ToTensor()]))
        >>> loader = dt.DataLoader(data, batch_size=8, shuffle=True, device="auto")
        >>> for epoch in range(2):
        ...     loader.set_epoch(epoch)
        ...     print([len(labels) for images, labels in loader])
        [8, 4]
        [8, 4]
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
        decode: str = "auto",
    ) -> None:
        if last_batch not in LAST_BATCH or (drop_last and last_batch not in ("split", "drop")):
            raise ValueError(f"last_batch must be one of {LAST_BATCH}, and 'drop' with drop_last, not {last_batch!r}.")
        if decode not in ("auto", "host", "device"):
            raise ValueError(f"decode must be 'auto', 'host' or 'device', not {decode!r}.")
        if memory_format not in (None, torch.contiguous_format, torch.channels_last):
            raise ValueError(f"memory_format must be torch.channels_last or contiguous_format, not {memory_format!r}.")
        dataset = dataset.unwrapped if isinstance(dataset, MapStyle) else dataset
        if isinstance(own := getattr(batch_sampler, "sampler", sampler), EpochSampler):
            # A framework is building a loader from the parts of another, which dealt its own epochs.
            batch_size = getattr(batch_sampler, "batch_size", batch_size)
            shuffle, sampler, batch_sampler = own.shuffle, None, None
        ours, sampled = members(dataset), sampler is not None or batch_sampler is not None
        if (not ours or sampled) and last_batch in ("pad", "uneven"):
            raise ValueError(f"last_batch={last_batch!r} needs a dali_torch dataset, and no sampler.")
        if not ours and (rank is not None or world_size is not None or decode == "device"):
            raise ValueError("rank, world_size and decode need one of our datasets. Wrap yours in dt.from_dataset.")
        # Lightning builds a loader again from the attributes that are named like its arguments.
        self.device, self.decode, self.batch_transform = device, decode, batch_transform
        self.memory_format, self.last_batch = memory_format, last_batch
        self.seed, self.rank, self.world_size = seed if seed is None else operator.index(seed), rank, world_size
        self.shuffle, self._source, self._accelerated = shuffle, dataset, False
        self._transfer: Transfer | None = None
        self._set_up_by = None
        self._restored = False
        self._order_is_open = shuffle is None and not sampled and order_is_open(dataset)
        self._loader = Loader(dataset) if ours else ForeignLoader()

        if isinstance(self._loader, ForeignLoader):
            generator = torch.Generator().manual_seed(seed) if seed is not None and generator is None else generator
            # torch's pinning thread overlaps with training. Without workers there is none.
            pin_memory = pin_memory or bool(num_workers and self._device().type == "cuda")
        elif not sampled:
            self.shuffle = common(ours, "shuffle", "DataLoader") if shuffle is None else shuffle
            sampler, shuffle = EpochSampler(self._loader.epochs, self.shuffle), None
        # The stand-in gets torch's checks of the arguments, without its ban on samplers for iterable datasets.
        stand_in = MapStyle(dataset)
        super().__init__(
            stand_in if ours else dataset,  # type: ignore[arg-type]
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            (num_workers or 0) if not ours else 1 if num_workers is None else min(num_workers, 1),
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
        if ours:
            # Past torch's and Lightning's `__setattr__`. None stays None, so that a rebuilt loader has it too.
            vars(self).update(persistent_workers=persistent_workers)
            vars(self).update(num_workers=_CoreShare(core_share()) if num_workers is None else num_workers)
            lightning.keep_arguments(self, stand_in, sampled)
            if not (sampled and isinstance(dataset, IterableDataset)):
                vars(self).update(dataset=dataset)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self._loader, ForeignLoader):
            untouched = self.device is None and self.batch_transform is None and self.memory_format is None
            delivery, rank = (None, 0) if untouched else (self._delivery(), self.placement()[0])
            return ForeignBatches(self, delivery, self._loader.cursor, self.seed, rank)
        return self._batches()

    def _batches(self, skip: int = 0) -> Iterator[Any]:
        batches = Batches(self._ours("iter").steps(partial(self._options, skip), with_info=self._accelerated))
        if not self._accelerated:
            return batches
        dealing = self._dealing()
        dealt = dealing.batches is None or dealing.sharing.sampler is not None
        return accelerate.reported(batches, dealing.batch_size if dealt else 0)

    def with_info(self) -> Iterator[tuple[Any, Info]]:
        """Iterate as usual, and get `(batch, info)`.

        `info.ids` has each sample's index in the dataset, and `info.valid` is False for padding and for the
        replacements of bad samples.
        """
        return Batches(self._ours("with_info").steps(self._options, with_info=True))

    def __len__(self) -> int:
        """The steps of a whole epoch on this rank."""
        if isinstance(self._loader, ForeignLoader):
            return super().__len__()
        stock_trainer.meet(self)
        dealing = self._dealing()
        if dealing.sharing.sampler is not None:
            return dealing.deal(len(dealing.sharing.sampler)).steps
        return dealing.deal(self.epoch_size()).steps if dealing.batches is None else super().__len__()

    def epoch_size(self) -> int:
        """The samples of an epoch, over all ranks."""
        return len(self._source)

    def placement(self) -> tuple[int, int]:
        """This loader's rank and world size."""
        known = (found.rank, found.world_size) if (found := self._framework()) else None
        return placement(self._setting("rank"), self._setting("world_size"), known)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. On several ranks, only this moves samples between ranks.

        Args:
            epoch: Its number. Calling this again with the same number gives the same batches again.
        """
        listeners: list[Any] = [self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)]
        if not isinstance(self._source, Readable) or self._source._listens():
            listeners.append(self._source)
        for listener in {id(each): each for each in listeners if hasattr(each, "set_epoch")}.values():
            listener.restored(0) if isinstance(listener, EpochSampler) else listener.set_epoch(epoch)
        own = self._loader.cursor if isinstance(self._loader, ForeignLoader) else self._loader.epochs
        own.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The training loop's position, as a small dict that can be stored as JSON.

        One rank's state resumes all ranks. For a dataset that is not dali_torch's, it holds only the epoch.
        """
        if isinstance(self._loader, ForeignLoader):
            return self._loader.state_dict()
        return self._loader.epochs.state_dict(self._dealing())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, on any world size, batch size and worker count.

        Args:
            state: What `state_dict` gave.
        """
        if isinstance(self._loader, ForeignLoader):
            return self._loader.load_state_dict(state)
        if isinstance(state, Mapping) and state.get("shuffle") is False and self._dealing().shuffle:
            self._order_is_open = False  # A framework would now shuffle a run that began in stored order.
        self._loader.epochs.load_state_dict(state, self._dealing())
        self._restored = True
        if isinstance(self.sampler, EpochSampler):
            self.sampler.restored(int(state["epoch"]))

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made.

        In "seconds", `wait` and `deliver` are time in the training process. The other stages are summed over the
        workers.
        """
        loader = self._ours("stats")
        counts = {name: loader.counts[name] for name in ("batches", "samples", "replaced")}
        seconds = {name: value for name, value in loader.counts.items() if name not in counts}
        return {**counts, "seconds": seconds, "workers": loader.workers}

    def close(self) -> None:
        """End the workers and free their memory. Iterating again starts new ones."""
        self._loader.close() if isinstance(self._loader, Loader) else torch_internals.end_workers(self)

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_transfer": None}

    def __repr__(self) -> str:
        loader, name = self._loader, repr(self._source)
        plans = loader.explain(self._options()) if isinstance(loader, Loader) else loader.explain(self._source)
        if isinstance(loader, ForeignLoader):
            name = type(self._source).__name__
        elif type(self._source).__repr__ is object.__repr__ and plans:
            name = f"{self.epoch_size()} samples of {' and '.join(map(repr, members(self._source)))}"
        return "\n  ".join([f"DataLoader({name}, batch_size={self.batch_size}, device={self._device()})", *plans])

    def _ours(self, method: str) -> Loader:
        if isinstance(self._loader, ForeignLoader):
            raise TypeError(f"{method} needs one of our datasets. Wrap yours in dt.from_dataset.")
        return self._loader

    def _setting(self, name: str) -> Any:
        own = getattr(self, name)
        return common(ours, name, "DataLoader") if own is None and (ours := members(self._source)) else own

    def _fall_back_on(self, seed: int) -> None:
        """Take a trainer's seed for want of the user's, even if a look at a batch has drawn one."""
        if self._setting("seed") is None:
            self.seed, cursor = seed, self._ours("seed").epochs.cursor
            if not self._restored:
                cursor.seed, cursor.own_seed = seed, 0

    def _device(self) -> torch.device:
        if self.device is None:
            return torch.device("cpu")
        if (found := self._framework()) and found.device and str(self.device) in ("auto", found.device.type):
            return get_device(found.device)
        return get_device(self.device)

    def _delivery(self) -> Delivery:
        if self._transfer is None or self._transfer.device != self._device():
            self._transfer = Transfer(self._device(), pin=self.pin_memory)
        return Delivery(self._transfer, self.batch_transform, self.memory_format)

    def _dealing(self, skip: int = 0) -> Dealing:
        batches: Any = BatchSampler(self.sampler, 1, False) if self.batch_sampler is None else self.batch_sampler
        found = self._framework() or Framework(shards=False)
        dealing = Dealing(
            self._setting("seed"),
            self.generator,
            (bool(self.shuffle) or (found.shuffles and self._order_is_open)) and not found.unshuffles,
            getattr(batches, "batch_size", None) or 1,
            "drop" if getattr(batches, "drop_last", False) else self.last_batch,
            *self.placement(),
            detected=self._setting("rank") is None and self._setting("world_size") is None,
            memory=budget(),
            batches=None if isinstance(self.sampler, EpochSampler) else batches,
            sharing=Sharing(found.seed, None, found.stored_order, found.whole_batches, skip),
        )
        if dealing.batches is None or dealing.world_size == 1 or not found.shards:
            return dealing
        if (split := sampler_to_split(batches, self.epoch_size(), dealing.detected)) is None:
            return dealing
        last_batch = ending(dealing, len(split))
        return replace(dealing, last_batch=last_batch, sharing=replace(dealing.sharing, sampler=split))

    def _options(self, skip: int = 0) -> PassOptions:
        dealing, found = self._dealing(skip), self._framework()
        lightning.check_known(found, ambiguous=dealing.detected and dealing.batches is None)
        listed = dealing.batches is None and not dealing.shuffle and self.batch_sampler is not None
        if listed and found and found.stored_order and lightning.is_asking():
            lightning.note_indexes(self, dealing.deal(self.epoch_size()))
        collate = None if self.collate_fn is default_collate else self.collate_fn
        engine = EngineOptions(
            budget(),
            None if isinstance(self.num_workers, _CoreShare) else self.num_workers,
            self.prefetch_factor or 2,
            self.timeout,
            self.multiprocessing_context,
            None if lightning.only_seeds(self.worker_init_fn) else self.worker_init_fn,
            _Unbatched(self.collate_fn) if self.batch_sampler is None else collate,
        )
        target = Target(self._device(), self.memory_format is torch.channels_last, self.decode)
        looped, introduce = in_for_loop(), torch_internals.introduce_worker
        return PassOptions(dealing, engine, target, self._delivery(), self.persistent_workers, looped, introduce)
