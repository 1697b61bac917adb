"""Writes docs/api.md from the docstrings: `python -m docs.reference`. A test checks that it is up to date."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "The loader": ["DataLoader", "as_lists", "padded", "open_image", "get_device", "DataError"],
    "Datasets": [
        "TFRecordDataset",
        "TFDS",
        "RLDS",
        "WebDataset",
        "ParquetDataset",
        "CocoDetection",
        "ImageFolder",
        "ImageList",
        "CIFAR10",
        "CIFAR100",
        "from_dataset",
        "Mix",
        "Weighted",
    ],
    "Features": [
        "Image",
        "Mask",
        "Boxes",
        "Keypoints",
        "Int64",
        "Float32",
        "Bytes",
        "Text",
        "Json",
        "Tensor",
        "Raw",
        "Record",
        "Ragged",
    ],
    "Sources of your own": ["Source", "Pictures"],
    "DALI's iterators": ["DALIGenericIterator", "DALIClassificationIterator", "LastBatchPolicy"],
    "Configs": [f"config.{name}" for name in ("load_config", "build_loader", "build_dataset", "Config", "ConfigError")],
}
HEAD = """# API reference

This page lists every public class and function, except Hugging Face's `Trainer`, which has
[its own page](transformers.md). The examples assume `import torch`, `import dali_torch as dt`, torchvision's
`transforms` as `T`, and its `v2`. `B` is the batch size.

`python -m docs.reference` makes this page from the docstrings, and the tests run every example.
"""


def public() -> Iterator[tuple[str, Any]]:
    """Each public class and function, by the name that users write."""
    for name in (name for names in SECTIONS.values() for name in names):
        module, _, own = f"dali_torch.{name}".rpartition(".")
        yield name, getattr(import_module(module), own)


def parameters(value: Any) -> list[inspect.Parameter]:
    try:
        return [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    except ValueError:  # An exception without arguments of its own.
        return []


def _call(name: str, value: Any) -> str:
    parts = []
    for each in [] if hasattr(value, "__members__") else parameters(value):
        parts += ["*"] * (each.kind is each.KEYWORD_ONLY and "*" not in parts)
        default = getattr(each.default, "__name__", repr(each.default))
        name_alone = "**" * (each.kind is each.VAR_KEYWORD) + each.name
        parts.append(name_alone if each.default is each.empty else f"{each.name}={default}")
    return textwrap.fill(f"{name}({', '.join(parts)})", 112, subsequent_indent="    ")


def _text(value: Any) -> str:
    text, _, example = inspect.cleandoc(value.__doc__).partition("\nExample:\n")
    text, _, raises = text.partition("\nRaises:\n")
    text, _, arguments = text.partition("\nArgs:\n")
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n {4}(?=\S)", arguments) if entry]
    listed = "\n".join(f"- `{names.replace(', ', '`, `')}`: {meaning}" for names, _, meaning in entries)
    example = example and f"```pycon\n{textwrap.dedent(example).strip()}\n```"
    raises = raises and "Raises `{}`: {}".format(*" ".join(raises.split()).split(": ", 1))
    return "\n\n".join(filter(None, [text.strip(), listed, raises, example]))


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    yield f"```text\n{_call(f'dali_torch.{name}' if '.' in name else f'dt.{name}', value)}\n```"
    yield _text(value)
    for own, member in vars(value).items() if inspect.isclass(value) else ():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(member, "__func__", member)
        if not own.startswith("_") and inspect.isfunction(function) and function.__doc__:
            called = inspect.isfunction(member) or isinstance(member, staticmethod)
            yield f"**`{' '.join(_call(own, function).split()) if called else own}`**: {_text(function)}"


def page() -> str:
    values, parts = dict(public()), [HEAD.strip()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names for part in _entry(name, values[name]))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
