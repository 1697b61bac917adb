"""What runs where, why anything missed the fast path, and what to change: the text of `repr(loader)`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from dali_torch.batch.deferred import Output, Target, Values
from dali_torch.images.stage import leaves
from dali_torch.loader.batches import BatchMaker
from dali_torch.sources.map_style import GetItem

_UNLESS = ", unless a per-sample step reads the pixels"


def missing_for_decoding() -> str:
    """What is known to be missing before a kernel has been tried."""
    return "" if find_spec("triton") else "Triton is not installed. It comes with torch's CUDA builds for Linux."


def _why_the_host(pipeline: Any, maker: BatchMaker, wanted: Target, fallback: str) -> str:
    if maker.target.output is not Output.BATCH:
        advice = "" if maker.target.unwritten else " For unequal sizes, dt.as_lists and dt.padded() are quicker."
        return f"A collate_fn needs the samples there.{advice}"
    if pipeline.obstacle:
        return f"A GPU cannot, because {pipeline.obstacle}."
    if not replace(wanted, decode="auto").decodes:
        return f"With a GPU, device='auto' decodes there{_UNLESS * pipeline.per_sample}."
    if wanted.decode == "host":
        return "That is decode='host'. Leave it out to decode on the GPU."
    return fallback or f"That is because {maker.stage.obstacle}."


def _places(pipeline: Any, own: Any, maker: BatchMaker, wanted: Target, fallback: str) -> str:
    device = pipeline.target.device
    batched = f"Batched steps run on {'the host' if device.type == 'cpu' else device}. " * ("batched" in own.summary)
    if pipeline.size:
        return f"{batched}The pictures are in memory."
    if pipeline.decodes:
        return f"{batched}Baseline JPEGs are decoded on {device}{_UNLESS * pipeline.per_sample}. The host does others."
    return f"{batched}The host decodes. {_why_the_host(pipeline, maker, wanted, fallback)}"


def _own_code(outline: Any) -> Iterator[str]:
    """For a dataset whose samples the user's code makes."""
    functions = [column.function for column in leaves(outline) if isinstance(column, Values) and column.function]
    for function in (getattr(each, "function", each) for each in functions[:1]):
        if isinstance(function, GetItem):
            yield f"Its own __getitem__ makes each sample, on the host. {function.loading.remark()}"
        elif hasattr(function, "loader"):
            yield "Its loader= opens each file, so the transform runs as it is. Leave loader= out for full speed."


def explain(maker: BatchMaker, wanted: Target, fallback: str) -> Iterator[str]:
    """For each column of pictures, how its transform is split, and under that the remarks on it."""
    datasets = list(zip(maker.stage.pipelines_by_dataset(), maker.reader.column_names(), maker.outlines, strict=True))
    for number, (pipelines, names, outline) in enumerate(datasets):
        prefix = f"{number}. " * (len(datasets) > 1)
        if not pipelines and maker.users_code:
            yield from (f"{prefix}per sample: your own code", *(f"  {line}" for line in _own_code(outline)))
        for pipeline in pipelines:
            for tag, own in pipeline.plans.items():
                yield f"{prefix}{f'{names[tag]}: ' if tag in names else ''}{own.summary}"
                yield from (f"  {line}" for line in (_places(pipeline, own, maker, wanted, fallback), *own.notes))
