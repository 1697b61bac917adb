"""`dali-torch preview`."""

from __future__ import annotations

import io
import math
import os
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torchvision.transforms.v2 import functional

from dali_torch.batch.features import Ragged
from dali_torch.cli.console import Result, counted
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
    config = replace(config, data=_without_normalize(config.data))
    # Batches of one, so that pictures of different sizes can be shown.
    order = {"batch_size": 1, "shuffle": True, "seed": seed, "rank": 0, "world_size": 1}
    place = {"device": None, "decode": "host", "num_workers": 0, "batch_transform": None}
    tiles, samples = [], []
    with build_loader(config, section or config.first, **order, **place) as loader:
        classes = getattr(loader.dataset, "classes", None)
        for batch, info in islice(loader.with_info(), count):
            columns = list(batch.values()) if isinstance(batch, dict) else list(batch)
            label = " ".join(text for column in columns if (text := _label(column, classes)))
            samples.append({"id": int(info.ids[0]), "label": label})
            tiles += [(_picture(column[0]), label) for column in columns if _is_picture(column)]
    if not tiles:
        raise ValueError(
            f"{path} gives no pictures. TFRecords need a feature such as {{type: Image, key: image/encoded}}."
        )
    content = io.BytesIO()
    _grid(tiles, len(tiles) // len(samples)).save(content, file_format)
    write(out, content.getvalue())
    return Result({"file": out, "samples": samples}, [f"Saved {counted(len(samples), 'sample')} in {out}."])


def _without_normalize(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _without_normalize(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [
            "Identity" if isinstance(each, dict) and "Normalize" in each else _without_normalize(each) for each in tree
        ]
    return tree


def _is_picture(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and column.ndim == 4 and column.shape[1] in (1, 3)


def _picture(pixels: torch.Tensor) -> Image.Image:
    if pixels.is_floating_point():
        pixels = pixels.float()
        pixels = (pixels if pixels.max() > 2 else pixels * 255).round().clamp(0, 255).byte()  # It may be unscaled.
    return functional.to_pil_image(functional.to_dtype(pixels, torch.uint8, scale=True)).convert("RGB")


def _label(column: Any, classes: list[str] | None) -> str:
    """Single numbers and short strings."""
    if isinstance(column, torch.Tensor) and column.numel() == 1:
        value = column.item()
        if isinstance(value, float):
            return f"{value:.3g}"
        return f"{value} {classes[value]}" if classes and 0 <= value < len(classes) else str(value)
    if not isinstance(column, torch.Tensor | Ragged) and isinstance(column[0], bytes) and len(column[0]) <= 80:
        return " ".join(column[0].decode(errors="replace").split())
    return ""


def _grid(tiles: list[tuple[Image.Image, str]], views: int) -> Image.Image:
    """A sample's views stay side by side."""
    side = min(max(_SMALLEST_TILE, *(max(picture.size) for picture, _ in tiles)), _LARGEST_TILE)
    columns = math.ceil(math.sqrt(len(tiles)) / views) * views
    width, height = side + _GAP, side + _CAPTION + _GAP
    grid = Image.new("RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "white")
    font = ImageFont.load_default(12)
    for number, (picture, label) in enumerate(tiles):
        enlarge = max(picture.size) <= side
        fitted = ImageOps.contain(
            picture, (side, side), Image.Resampling.NEAREST if enlarge else Image.Resampling.LANCZOS
        )
        tile = Image.new("RGB", (side, side + _CAPTION), "white")
        tile.paste(fitted, ((side - fitted.width) // 2, side - fitted.height))
        ImageDraw.Draw(tile).text((0, side + 1), label, "black", font)
        grid.paste(tile, (_GAP + number % columns * width, _GAP + number // columns * height))
    return grid
