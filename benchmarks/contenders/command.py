"""`dali-torch bench`, as a process of its own, on a config that says what `ours` builds. The rate is the command's."""

import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.batches import check
from benchmarks.contenders import ours
from benchmarks.contenders.compose import recipe
from benchmarks.jobs import SCRATCH, Job
from dali_torch.config import build_loader, load_config

VERSION, variants = ours.VERSION, ours.variants


def source(job: Job) -> dict[str, Any]:
    data = job.data
    if job.source == "cifar":
        return {"type": "cifar10", "root": str(data.path), "download": False, "verify": False}
    if job.source == "folder":
        return {"type": "folder", "root": str(data.path / "folder")}
    features = [{"type": type(ours.feature(f)).__name__, "key": f.key, "shape": f.shape} for f in data.fields]
    if job.recipe:
        features[0] = {"type": "Image", "key": "image"}
    records = {"type": "tfrecord", "features": features}
    if job.source == "mix":
        halves = [records | {"path": data.records[half::2]} for half in range(2)]
        return {"type": "mix", "datasets": halves, "weights": [0.5, 0.5], "epoch_size": data.count}
    return records | {"path": data.s3_records if job.source == "s3" else data.records}


def spelt(transform: Any) -> dict[str, Any]:
    """Its name, and the arguments that are not the defaults."""
    parameters = inspect.signature(type(transform)).parameters.values()
    given = [p.name for p in parameters if getattr(transform, p.name) != p.default]
    return {type(transform).__name__: {name: getattr(transform, name) for name in given}}


def config(job: Job) -> str:
    transforms = [spelt(transform) for transform in recipe(job).transforms] if job.recipe else []
    loader = {"batch_size": job.batch, "shuffle": job.shuffle}
    return yaml.safe_dump({"data": {"train": {"source": source(job), "transforms": transforms, "loader": loader}}})


def rehearse(path: Path, job: Job) -> None:
    """An epoch that checks the config and fills the cache: the command's clock starts after only one batch."""
    samples = 0
    with build_loader(load_config(path), "train") as loader:
        for batch in loader:
            check(batch, job)
            samples += len(batch[-1])
    assert samples == job.data.count, f"an epoch had {samples} samples, not {job.data.count}"


def measure(job: Job, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        path = Path(folder) / "job.yaml"
        path.write_text(config(job))
        rehearse(path, job)
        command = [sys.executable, "-m", "dali_torch", "bench", path, f"--seconds={seconds}", "--json"]
        facts = json.loads(subprocess.check_output(command))
    notes = ["by its own clock, which starts after one batch"]
    return {
        "samples": facts["samples"],
        "seconds": facts["seconds"],
        "rate": facts["samples_per_second"],
        "notes": notes,
    }
