"""Hugging Face's own `Trainer`, when it is given our dataset or our loader. This does not import transformers."""

from __future__ import annotations

from functools import partial
from typing import Any

from dali_torch.integrations.frames import UnknownInternals, callers, module_of
from dali_torch.integrations.framework import order_is_open

_MODULE = "transformers.trainer"
_TRAINING = ("get_batch_samples", "_run_epoch", "_inner_training_loop")


def seed_of(trainer: Any) -> int:
    return trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed


def shuffles(trainer: Any) -> bool:
    return getattr(trainer.args, "train_sampling_strategy", "random") != "sequential"


def _trainer_in(frame: Any) -> Any:
    trainer = frame.f_locals.get("self")
    fetch = getattr(frame.f_globals.get("Trainer"), "get_batch_samples", None)
    if not hasattr(trainer, "accelerator") or fetch is None or fetch.__code__.co_name not in _TRAINING:
        raise UnknownInternals("transformers", "its Trainer reads batches elsewhere")
    return trainer


def training_order(dataset: Any) -> tuple[bool, int] | None:
    """If a Trainer is reading an iterable dataset to train on it: whether to shuffle, and the seed.

    It shuffles only map-style datasets, and resumes by skipping batches, for which the order must be as it was.
    """
    methods = (each for each in callers() if each.f_code.co_name[0] != "<")
    frame = next((each for each in methods if module_of(each).startswith(_MODULE)), None)
    if frame is None or module_of(frame) != _MODULE:  # Such as a callback, which reads for itself.
        return None
    trainer = _trainer_in(frame)
    if frame.f_code.co_name not in _TRAINING:
        return None
    shuffle = shuffles(trainer) and order_is_open(dataset)
    if shuffle and trainer.train_dataset is not dataset:  # A wrapper may pair it with something else.
        raise ValueError(
            f"Trainer does not shuffle an iterable dataset, and would train on {dataset!r} in stored order. Give that"
            " dataset shuffle=True, or shuffle=False to keep its order."
        )
    return shuffle, seed_of(trainer)


def meet(loader: Any) -> None:
    """For `len(loader)`, which is the first that a Trainer asks of a loader."""
    caller = next(callers(), None)
    if caller and module_of(caller).startswith(_MODULE):
        frame = next((each for each in callers() if module_of(each) == _MODULE), None)
        if frame:
            adopt(_trainer_in(frame), loader)


def adopt(trainer: Any, loader: Any) -> None:
    """Give our loader the Trainer's ranks and seed, and have the Trainer gather and skip batches in our way."""
    loader._fall_back_on(seed_of(trainer))
    accelerator = trainer.accelerator
    accelerator.prepare_data_loader(loader)
    if not hasattr(trainer, "gather_function"):
        raise UnknownInternals("transformers", "its Trainer gathers predictions differently")
    gather, options = trainer.gather_function, getattr(trainer.gather_function, "keywords", {})
    if getattr(getattr(gather, "func", gather), "__self__", None) is accelerator:
        trainer.gather_function = partial(trainer.accelerator.gather_for_metrics, **options)
    if getattr(getattr(trainer, "get_resumed_dataloader", None), "__module__", None) == _MODULE:
        trainer.get_resumed_dataloader = accelerator.skip_first_batches
