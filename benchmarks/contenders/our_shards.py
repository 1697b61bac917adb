"""`WebDataset` and `ParquetDataset`, with their default settings."""

import os

import dali_torch as dt
from benchmarks.batches import Run
from benchmarks.contenders import ours
from benchmarks.contenders.compose import recipe
from benchmarks.suites.shards import PREFIX, ShardJob
from dali_torch import DataLoader, ParquetDataset, WebDataset

VERSION, variants = ours.VERSION, ours.variants


def build(job: ShardJob, local: bool = False) -> Run:
    files = job.files(os.environ[PREFIX] if job.store and not local else None)
    if job.layout == "tar":
        dataset = WebDataset(files, (dt.Image("jpg", recipe(job)), dt.Text("txt") if job.captions else dt.Int64("cls")))
    else:
        dataset = ParquetDataset(files, (dt.Image("image", recipe(job)), dt.Int64("label")))
    return Run(DataLoader(dataset, job.batch, shuffle=True), fills_cache=True)
