"""Hugging Face's `Trainer` with our loader. Only this module imports transformers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from dali_torch.integrations import accelerate, stock_trainer
from dali_torch.integrations.dataloader import DataLoader
from dali_torch.integrations.frames import UnknownInternals
from dali_torch.integrations.framework import ending, order_is_open
from dali_torch.sources.readable import common, members, reader_of

_NEEDED = ("get_resumed_dataloader", "_get_collator_with_removed_columns", "_get_train_sampler")


@dataclass(frozen=True)
class _AsInputs:
    """Does to a whole batch what the default collator does to its samples, so that they need not be taken apart."""

    first: str  # The argument that takes the first of a pair.
    used: frozenset[str] | None

    def __call__(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            return {self.first: batch[0], "labels": batch[1]}
        if not isinstance(batch, Mapping):
            raise TypeError("Trainer needs samples that are dicts or (input, label) pairs, or else a data_collator.")
        inputs = {key: value for key, value in batch.items() if self.used is None or key in self.used}
        for key in ("label_ids", "label"):
            if torch.is_tensor(labels := inputs.pop(key, None)):
                labels = labels.reshape(len(labels)) if key == "label" and labels.shape[1:] == (1,) else labels
                inputs["labels"] = labels.float() if labels.is_floating_point() else labels.long()
        return {key: value for key, value in inputs.items() if not _is_text(value)}


def _is_text(column: Any) -> bool:
    return isinstance(column, list) and all(isinstance(value, (str, bytes)) for value in column)


class Trainer(transformers.Trainer):
    """Hugging Face's `Trainer`, which reads our datasets through our loader, and any other as usual.

    It shuffles by `data_seed` or `seed`, predicts in dataset order, and resumes exactly without reading again what it
    has trained on. A sample is a dict of the model's arguments, or an `(input, label)` pair.

    Args:
        model, args, train_dataset, eval_dataset: As for `transformers.Trainer`, like all other arguments. With
            `dataloader_num_workers=0`, its default, the loader takes this rank's share of the cores.
        data_collator: Without one, batches are made whole, which is fastest.

    Example:
        >>> import transformers
        >>> from dali_torch.integrations.transformers import Trainer
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, weight, labels):
        ...         guess = super().forward(weight.reshape(-1, 1))[:, 0]
        ...         return {"loss": (guess - labels).square().mean(), "logits": guess}
        >>> features = {"weight": dt.Float32("weight"), "labels": dt.Int64("label")}
        >>> data = dt.TFRecordDataset("train.tfrecord", features=features)
        >>> args = transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, report_to=[])
        >>> trainer = Trainer(Model(1, 1), args, train_dataset=data)
        >>> trainer.remove_callback(transformers.PrinterCallback)
        >>> trainer.train().global_step
        6
        >>> trainer.predict(data).label_ids.tolist()
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
    """

    def get_train_dataloader(self) -> Any:
        dataset, strategy = self.train_dataset, getattr(self.args, "train_sampling_strategy", "random")
        if not (ours := members(dataset)) or strategy == "batch_rebalance":
            return super().get_train_dataloader()
        self._check()
        if strategy == "group_by_length" or type(self)._get_train_sampler is not Trainer._get_train_sampler:
            order: dict[str, Any] = {"sampler": self._get_train_sampler()}
        else:
            shuffle = stock_trainer.shuffles(self) if order_is_open(dataset) else common(ours, "shuffle", "Trainer")
            order = {"shuffle": shuffle}
        return self._our_loader(dataset, self._train_batch_size, "Training", **order)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None or isinstance(eval_dataset, str) else eval_dataset
        dataset = dataset[eval_dataset] if isinstance(eval_dataset, str) else dataset
        if not members(dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self._our_loader(dataset, self.args.eval_batch_size, "Evaluation", shuffle=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not members(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._our_loader(test_dataset, self.args.eval_batch_size, "test", shuffle=False)

    def _check(self) -> None:
        if missing := [name for name in _NEEDED if not hasattr(transformers.Trainer, name)]:
            raise UnknownInternals("transformers", f"its Trainer has no {missing[0]}")

    def _our_loader(self, dataset: Any, batch_size: int, description: str, **options: Any) -> DataLoader:
        self._check()
        args = self.args
        if self.accelerator.split_batches:
            batch_size, rest = divmod(batch_size, ranks := accelerate.framework_of(self.accelerator).world_size)
            if rest:
                raise ValueError(f"With split_batches, the batch size must be a multiple of the {ranks} ranks.")
        loader = DataLoader(
            dataset,
            batch_size,
            num_workers=args.dataloader_num_workers or None,
            drop_last=args.dataloader_drop_last,
            prefetch_factor=args.dataloader_prefetch_factor,
            # Each evaluation has a new loader, and the accelerator keeps them all.
            persistent_workers=(args.dataloader_persistent_workers or None) if description == "Training" else False,
            **self._collation(dataset, description),
            **options,
        )
        stock_trainer.adopt(self, loader)
        if "sampler" not in options:
            loader.last_batch = ending(loader._dealing(), len(dataset))
        return loader

    def _collation(self, dataset: Any, description: str) -> dict[str, Any]:
        collate = self._get_collator_with_removed_columns(self.data_collator, description)
        if self.data_collator is not transformers.default_data_collator:
            return {"collate_fn": collate}
        if reader_of(dataset).users_code and not isinstance(dataset[0], (tuple, list)):
            return {"collate_fn": collate}  # Their samples may hold anything that it takes.
        if self.args.remove_unused_columns and not hasattr(collate, "signature_columns"):
            raise UnknownInternals("transformers", "its Trainer removes unused columns differently")
        used = frozenset(collate.signature_columns) if self.args.remove_unused_columns else None  # type: ignore[attr-defined]
        model: Any = self.model
        first = getattr(model, "main_input_name", None) or next(iter(inspect.signature(model.forward).parameters))
        return {"batch_transform": _AsInputs(first, used)}
