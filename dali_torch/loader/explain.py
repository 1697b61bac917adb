"""What runs where, why anything missed the fast path, and what to change: the text of `repr(loader)`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from dali_torch.batch.deferred import Output, Target
from dali_torch.loader.batches import BatchMaker

OWN_CODE = (
    "Your own code makes each sample, on the host. If it reads JPEGs, dt.open_image(path) in place of"
    ' Image.open(path).convert("RGB") decodes only what the transform uses.'
)


def missing_for_decoding() -> str:
    """What is known to be missing before a kernel has been tried."""
    return "" if find_spec("triton") else "Triton is not installed. It comes with torch's CUDA builds for Linux."


def _why_the_host(pipeline: Any, maker: BatchMaker, wanted: Target, fallback: str) -> str:
    if not replace(wanted, decode="auto").decodes:
        return (
            "With a GPU, device='auto' decodes there."
            if wanted.device.type == "cpu"
            else "Only CUDA devices can decode."
        )
    if maker.target.output is not Output.BATCH:
        advice = "" if maker.target.unwritten else " For unequal sizes, dt.as_lists and dt.padded() are quicker."
        return f"A collate_fn needs the samples there.{advice}"
    if wanted.decode == "host":
        return "That is decode='host'. Leave it out to decode on the GPU."
    obstacle = (
        getattr(pipeline, "obstacle", "only RGB and grey pictures can be decoded on a GPU") or maker.stage.obstacle
    )
    return fallback or f"That is because {obstacle}."


def _places(pipeline: Any, maker: BatchMaker, wanted: Target, fallback: str) -> str:
    device = getattr(pipeline, "target", maker.target).device
    batched = f"Batched steps run on {'the host' if device.type == 'cpu' else device}."
    if pipeline.size:
        return f"The pictures are in memory. {batched}"
    if getattr(pipeline, "decodes", False):
        unless = ", unless a per-sample step reads their pixels" * pipeline.per_sample
        return f"Baseline JPEGs are decoded on {device}{unless}, and other files on the host. {batched}"
    return f"{batched} The host decodes. {_why_the_host(pipeline, maker, wanted, fallback)}"


def explain(maker: BatchMaker, wanted: Target, fallback: str) -> Iterator[str]:
    """For each column of pictures, how its transform is split, and under that the remarks on it."""
    datasets = list(zip(maker.stage.pipelines_by_dataset(), maker.reader.column_names(), strict=True))
    for number, (pipelines, names) in enumerate(datasets):
        prefix = f"{number}. " * (len(datasets) > 1)
        if not pipelines and maker.users_code:
            yield from (f"{prefix}per sample: your own code", f"  {OWN_CODE}")
        for pipeline in pipelines:
            for tag, own in pipeline.plans.items():
                yield f"{prefix}{f'{names[tag]}: ' if tag in names else ''}{own.summary}"
                yield from (f"  {line}" for line in (_places(pipeline, maker, wanted, fallback), *own.notes))
