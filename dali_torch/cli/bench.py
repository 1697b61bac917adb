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
from dali_torch.storage.stores import is_remote

_CROP_FIRST = "Put the crop or resize first among the transforms."
_ADVICE = {
    "read": "Put the data on a faster disk. For a folder of small files, `dali-torch pack` saves opening each.",
    "parse": "Ask only for the features that you use, and store large arrays as bytes, for Raw.",
    "decode": f"{_CROP_FIRST} Store pictures no larger than you need. `dali-torch index --seek` makes the first epoch"
    " as fast as later ones.",
    "transform": _CROP_FIRST,
    "deliver": "The training process's own share is the limit. Raise loader.batch_size.",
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
    reader = reader_of(loader.dataset)
    slowest = slowest_stage(stages, bool(reader.remote_bytes))
    advice = advice_for(slowest, plan, device, remote=is_remote(reader.locate(0)[0]))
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
        f"The slowest stage is {slowest}{', which the table counts under wait and read' * (slowest == 'fetch')}.",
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


def advice_for(slowest: str, plan: str, device: torch.device, remote: bool) -> list[str]:
    """`plan` is the loader's `repr`, which says where pictures are decoded."""
    if slowest == "fetch":
        where = "Set source.cache_dir to a local disk, or run nearer to the data."
        local = "Local Parquet and large compressed files are unpacked ahead, which takes CPU time."
        return [f"{where if remote else local} For Parquet, ask only for the columns that you use."]
    advice = [_ADVICE.get(slowest, "Use more cores.")]
    if device.type == "cpu" and slowest in ("decode", "transform"):
        advice.append("With a GPU, set loader.device=auto. It then takes over what it can of decoding and transforms.")
    elif slowest == "decode" and "The host decodes." in plan:
        advice.append("The plan above says what keeps decoding off the GPU.")
    elif slowest == "deliver" and "are decoded on" in plan:
        advice.append("It also starts the GPU's decoding. With cores to spare, try loader.decode=host.")
    return advice


def _endless(loader: DataLoader) -> Generator[Any, None, None]:
    while True:
        yield from loader


def _synchronised(loader: DataLoader, device: torch.device) -> tuple[dict[str, Any], float]:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return loader.stats(), time.perf_counter()
