"""`dali-torch bench`."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch

from dali_torch.cli.console import Result, counted, progress, table
from dali_torch.config import build_loader, load_config
from dali_torch.integrations.dataloader import DataLoader
from dali_torch.order.ranks import core_share, get_device
from dali_torch.sources.readable import reader_of

_ADVICE = {
    "fetch": "The workers wait for bytes. For remote data, set source.cache_dir to a local disk, or run nearer to it."
    " For Parquet, ask only for the columns that you use.",
    "read": "Put the data on a faster disk. For a folder of small files, `dali-torch pack` saves opening each.",
    "parse": "Ask only for the features that you use, and store large arrays as bytes, for Raw.",
    "decode": "With a GPU, set loader.device: the plan above says what keeps decoding on the host."
    " `dali-torch index --seek` makes the first epoch as fast as later ones. Put the crop or resize first among the"
    " transforms, and store pictures no larger than you need.",
    "transform": "Put the crop or resize first among the transforms. With loader.device set, more of them run there.",
    "deliver": "The training process's own share is the limit. Raise loader.batch_size, or set loader.device.",
}


def run(path: str, overrides: list[str], section: str | None, seconds: float) -> Result:
    config = load_config(path, overrides)
    began = time.perf_counter()
    with build_loader(config, section or config.first) as loader, closing(_endless(loader)) as batches:
        if not len(loader):
            raise ValueError("An epoch has no batch. Lower loader.batch_size, or check the source.")
        device = get_device(loader.device or "cpu")
        next(batches)
        first = time.perf_counter()
        while time.perf_counter() - first < seconds / 4:  # New batch memory is slow the first time that it is written.
            next(batches)
        before, start = _synchronised(loader, device)
        with progress("Measuring", seconds, "s") as bar:
            for _ in batches:
                if (elapsed := time.perf_counter() - start) >= seconds:
                    break
                bar.update(elapsed - bar.n)
        after, end = _synchronised(loader, device)
        plan = repr(loader)
    samples = after["samples"] - before["samples"]
    stages = {name: total - before["seconds"].get(name, 0) for name, total in after["seconds"].items()}
    slowest = slowest_stage(stages, bool(reader_of(loader.dataset).remote_bytes))
    advice = [_ADVICE.get(slowest, "Use more cores.")]
    if slowest != "deliver" and loader.num_workers < core_share():
        advice.append(f"Leave loader.num_workers out: it is {loader.num_workers}, with {core_share()} cores to use.")
    rate, epochs = samples / (end - start), samples / loader.epoch_size()
    facts = {
        "plan": plan,
        "samples_per_second": rate,
        "samples": samples,
        "seconds": end - start,
        "epochs": epochs,
        "first_batch_seconds": first - began,
        "workers": after["workers"],
        "stage_seconds": stages,
        "slowest": slowest,
        "advice": advice,
    }
    rows = [(name, f"{total / samples * 1e6:,.2f}") for name, total in stages.items()]
    lines = [
        plan,
        "",
        f"{rate:,.0f} samples a second: {counted(samples, 'sample')}, {epochs:.2f} epochs, with {after['workers']}.",
        f"The first batch, which is not counted, took {first - began:.1f} s.",
        "",
        *table([("stage", "microseconds a sample"), *rows]),
        "",
        f"The slowest stage is {slowest}.",
        *advice,
    ]
    return Result(facts, lines)


def slowest_stage(seconds: dict[str, float], remote: bool) -> str:
    """`wait` and `deliver` are the caller's, and the other stages are summed over the workers."""
    working = {name: total for name, total in seconds.items() if name not in ("wait", "deliver")}
    if not working or seconds["deliver"] > seconds["wait"]:
        return "deliver"
    if remote and (sum(working.values()) < seconds["wait"] / 2 or working.get("read") == max(working.values())):
        return "fetch"  # Read-ahead has no stage of its own: it shows as waiting that no work explains.
    return max(working, key=working.__getitem__)


def _endless(loader: DataLoader) -> Generator[Any, None, None]:
    while True:
        yield from loader


def _synchronised(loader: DataLoader, device: torch.device) -> tuple[dict[str, Any], float]:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return loader.stats(), time.perf_counter()
