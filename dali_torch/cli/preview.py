"""`dali-torch preview`."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from dali_torch.cli.console import Result, counted
from dali_torch.cli.drawing import annotate
from dali_torch.cli.output import write
from dali_torch.config import build_loader, load_config
from dali_torch.storage.paths import to_uri

_SMALLEST_TILE, _LARGEST_TILE = 128, 320
_CAPTION, _GAP = 18, 4


def run(path: str, overrides: list[str], section: str | None, out: str, count: int, seed: int) -> Result:
    out = to_uri(out)
    file_format = Image.registered_extensions().get(os.path.splitext(out)[1].lower())
    if file_format not in Image.SAVE:
        raise ValueError(f"{out} does not end as a picture's name does. Use .png or .jpg.")
    config = load_config(path, overrides)
    config = replace(config, data=_for_viewing(config.data))
    order = {"batch_size": 1, "shuffle": True, "seed": seed, "rank": 0, "world_size": 1, "collate_fn": list}
    place = {"device": None, "decode": "host", "num_workers": 0, "batch_transform": None}
    tiles, samples = [], []
    with build_loader(config, section or config.first, **order, **place) as loader:
        classes = dict(enumerate(getattr(loader.dataset, "classes", ()))) or getattr(loader.dataset, "categories", {})
        for (sample,), info in islice(loader.with_info(), count):
            named = dict(_leaves(sample))
            leaves = list(named.values())
            label = " ".join(text for leaf in leaves if (text := _label(leaf, classes)))
            samples.append({"id": int(info.ids[0]), "label": label})
            objects = _object_names(named, classes)
            tiles += [_Tile(_picture(leaf), label, leaves, objects) for leaf in leaves if _is_picture(leaf)]
    if not tiles:
        raise ValueError(
            f"{path} gives no pictures. TFRecords need a feature such as {{type: Image, key: image/encoded}}."
        )
    content = io.BytesIO()
    _grid(tiles, len(tiles) // len(samples)).save(content, file_format)
    write(out, content.getvalue())
    return Result({"file": out, "samples": samples}, [f"Saved {counted(len(samples), 'sample')} in {out}."])


class _Tile(NamedTuple):
    picture: Image.Image
    label: str
    leaves: list[Any]  # Of its sample.
    objects: list[str]  # A name for each box.


def _for_viewing(tree: Any) -> Any:
    """Without the steps that hide the colours, or which tensors are boxes and masks."""
    if isinstance(tree, dict):
        return {key: _for_viewing(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return ["Identity" if _hides(each) else _for_viewing(each) for each in tree]
    return tree


def _hides(step: Any) -> bool:
    return any(name in step if isinstance(step, dict) else step == name for name in ("Normalize", "ToPureTensor"))


def _leaves(sample: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """With the keys that lead to each. A list inside the sample is one leaf."""
    if isinstance(sample, dict | tuple) or (isinstance(sample, list) and not path):
        for key, part in sample.items() if isinstance(sample, dict) else enumerate(sample):
            yield from _leaves(part, (*path, key))
    else:
        yield path, sample


def _is_picture(leaf: Any) -> bool:
    """A list of frames counts, and is shown by its first."""
    if not isinstance(leaf, torch.Tensor) or isinstance(leaf, tv_tensors.Mask | tv_tensors.KeyPoints):
        return isinstance(leaf, Image.Image)
    return leaf.ndim in (3, 4) and leaf.shape[-3] in (1, 3, 4) and leaf.numel() > 0


def _picture(pixels: Any) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels.convert("RGB")
    pixels = (pixels[0] if pixels.ndim == 4 else pixels).as_subclass(torch.Tensor)
    if pixels.is_floating_point():
        pixels = pixels.float()
        pixels = (pixels if pixels.max() > 2 else pixels * 255).round().clamp(0, 255).byte()  # It may be unscaled.
    return functional.to_pil_image(functional.to_dtype(pixels, torch.uint8, scale=True)).convert("RGB")


def _label(leaf: Any, classes: dict[int, str]) -> str:
    """Single numbers and short strings."""
    value = leaf.item() if isinstance(leaf, torch.Tensor | np.generic) and not leaf.ndim else leaf
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, int):
        return f"{value} {classes[value]}" if value in classes else str(value)
    if isinstance(value, bytes | str) and len(value) <= 80:
        return " ".join((value if isinstance(value, str) else value.decode(errors="replace")).split())
    return ""


def _object_names(named: dict[tuple[Any, ...], Any], classes: dict[int, str]) -> list[str]:
    """From the first list whose key speaks of labels or names."""
    for path, leaf in named.items():
        listed = isinstance(leaf, list) or getattr(leaf, "ndim", 0) == 1
        if listed and any(word in str(path[-1:]).lower() for word in ("label", "name")):
            return [_label(each, classes) for each in leaf]
    return []


def _grid(tiles: list[_Tile], views: int) -> Image.Image:
    """A sample's views stay side by side."""
    side = min(max(_SMALLEST_TILE, *(max(tile.picture.size) for tile in tiles)), _LARGEST_TILE)
    columns = math.ceil(math.sqrt(len(tiles)) / views) * views
    width, height = side + _GAP, side + _CAPTION + _GAP
    grid = Image.new("RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "white")
    font = ImageFont.load_default(12)
    for number, (picture, label, leaves, objects) in enumerate(tiles):
        enlarge = max(picture.size) <= side
        fitted = ImageOps.contain(
            picture, (side, side), Image.Resampling.NEAREST if enlarge else Image.Resampling.LANCZOS
        )
        annotate(fitted, leaves, objects)
        tile = Image.new("RGB", (side, side + _CAPTION), "white")
        tile.paste(fitted, ((side - fitted.width) // 2, side - fitted.height))
        ImageDraw.Draw(tile).text((0, side + 1), label, "black", font)
        grid.paste(tile, (_GAP + number % columns * width, _GAP + number // columns * height))
    return grid
