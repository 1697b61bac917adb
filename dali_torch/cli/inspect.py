"""`dali-torch inspect`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from dali_torch.batch.features import Image, Record
from dali_torch.cli.annotated import recognise
from dali_torch.cli.console import Result, counted, in_bytes, table
from dali_torch.cli.samples import contents_of
from dali_torch.cli.sources import Pictures, Tables, Tars, find_source, total_size
from dali_torch.datasets.tfrecord import TFRecordDataset
from dali_torch.formats.example.infer import Summary, Survey
from dali_torch.formats.tfrecord.framing import FRAMING
from dali_torch.storage.paths import Finder


def run(paths: list[str], index_path: str | None, split: str | None, name: str | None) -> Result:
    finder = Finder()
    source = find_source(finder, paths, split, name)
    if isinstance(source, Pictures):
        return _folder(source)
    if isinstance(source, Tars | Tables):
        return _samples(source, index_path)
    dataset = TFRecordDataset([file.uri for file in source], index_path, Record())
    records, survey = dataset.records, dataset.survey()
    sizes = np.diff(records.bounds)
    sizes = sizes[sizes > 0] - FRAMING  # The bounds go back to 0 at each file.
    spread = {"min": int(sizes.min()), "mean": float(sizes.mean()), "max": int(sizes.max())} if len(sizes) else {}
    layout, code = recognise({each.key for each in survey.summaries if each.lengths[1]}) or ("", _code(survey))
    features = list(map(_feature, survey.summaries))
    facts = {
        "files": len(source),
        "records": records.count,
        "bytes": total_size(source),
        "record_bytes": spread,
        "sampled": survey.records,
        "features": features,
        "code": code,
    }
    lines = [f"{counted(records.count, 'record')} in {counted(len(source), 'file')}, {in_bytes(total_size(source))}."]
    if spread:
        lines += [f"Record sizes: {', '.join(f'{name} {in_bytes(size)}' for name, size in spread.items())}.", ""]
        if features:
            lines += [f"In a sample of {counted(survey.records, 'record')}:"]
            lines += table([("key", "kind", "shape", "values", "missing"), *map(_row, features)])
        else:
            lines += ["The records are not Examples, or hold no features."]
        lines += ["", *filter(None, [layout, code])]
    if source and finder.get(source[0].sibling("features.json")):
        lines += ["", "TFDS wrote this folder. dt.TFDS reads it with its own shapes and types, and dt.RLDS by steps."]
    return Result(facts, lines)


def _feature(summary: Summary) -> dict[str, Any]:
    return {
        "key": summary.key,
        "kinds": [kind.__name__ for kind in summary.kinds],
        "pictures": summary.pictures,
        "sequence": summary.sequence,
        "shape": summary.shape,
        "values": summary.lengths,
        "missing": summary.missing,
    }


def _row(feature: dict[str, Any]) -> tuple[object, ...]:
    notes = "".join(f" ({note})" for note in ("pictures", "sequence") if feature[note])
    lengths = " to ".join(map(str, dict.fromkeys(feature["values"])))
    kinds = " or ".join(feature["kinds"]) or "none"
    return repr(feature["key"])[1:-1], kinds + notes, feature["shape"], lengths, f"{feature['missing']:.1%}"


def _code(survey: Survey) -> str:
    pictures = {summary.feature for summary in survey.summaries if summary.pictures and not summary.sequence}
    lines = []
    for name, feature in survey.features().items():
        if feature in pictures and feature.shape == ():  # type: ignore[attr-defined]
            lines.append(f"    {name!r}: {Image(name)!r},  # Add a transform= if the pictures differ in size.")
        else:
            lines.append(f"    {name!r}: {feature!r},")
    return "\n".join(["features={", *lines, "}"])


def _samples(source: Tars | Tables, index_path: str | None) -> Result:
    dataset, features, _, rows = contents_of(source, index_path)
    kind, size, classes = type(dataset).__name__, total_size(source.files), getattr(dataset, "class_names", {})
    code = "\n".join(["features={", *(f"    {name!r}: {each!r}," for name, each in features.items()), "}"])
    facts = {"dataset": kind, "files": len(source.files), "records": len(dataset), "bytes": size}
    lines = [
        f"{counted(len(dataset), 'sample')} in {counted(len(source.files), 'file')}, {in_bytes(size)}, for dt.{kind}.",
        "",
        *table([("key", "kind", "missing"), *map(_sample_row, rows)]),
        *(f"{key!r} has {len(names):,} classes, such as {names[:5]}." for key, names in classes.items()),
        "",
        code,
    ]
    return Result(facts | {"features": rows, "classes": classes, "code": code}, lines)


def _sample_row(row: dict[str, Any]) -> tuple[str, str, str]:
    missing = "some are empty or hold nulls" if row["missing"] is None else f"{row['missing']:.1%}"
    return repr(row["key"])[1:-1], row["kind"], missing


def _folder(pictures: Pictures) -> Result:
    counts, size = Counter(pictures.labels), total_size(pictures.files)
    classes = {name: counts[number] for number, name in enumerate(pictures.classes)}
    return Result(
        {"pictures": len(pictures.files), "bytes": size, "classes": classes},
        [
            f"An image folder of {counted(len(pictures.files), 'picture')}, {in_bytes(size)}.",
            *table([("label", "class", "pictures"), *((number, *row) for number, row in enumerate(classes.items()))]),
        ],
    )
