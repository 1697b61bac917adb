"""A sample's masks, boxes and keypoints, drawn on its picture."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

_NAMES = "red", "lime", "dodgerblue", "yellow", "magenta", "cyan", "orange", "blueviolet", "pink", "springgreen", "gold"
COLOURS = [ImageColor.getrgb(name) for name in _NAMES]
_IGNORED = 255  # The class that marks borders and padding. It is drawn white, and class 0 is not drawn.


def _tint(picture: Image.Image, where: torch.Tensor, colour: Any) -> None:
    half = Image.fromarray(where.numpy().astype(np.uint8) * 128).resize(picture.size, Image.Resampling.NEAREST)
    picture.paste(colour, mask=half)


def _draw_mask(picture: Image.Image, mask: torch.Tensor) -> None:
    if mask.ndim == 3:
        for each, colour in zip(mask, cycle(COLOURS)):
            _tint(picture, each != 0, colour)
        return
    for number in set(mask.long().unique().tolist()) - {0}:
        _tint(picture, mask == number, "white" if number == _IGNORED else COLOURS[(number - 1) % len(COLOURS)])


def _scaled(points: torch.Tensor, size: Sequence[int], picture: Image.Image) -> list[Any]:
    return (points.reshape(-1, 2) * torch.tensor([picture.width / size[1], picture.height / size[0]])).tolist()


def annotate(picture: Image.Image, leaves: Sequence[Any], labels: Sequence[str]) -> None:
    """Draw the annotations among a sample's leaves, whatever size the picture now has. `labels` name the boxes."""
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(11)
    for mask in (leaf for leaf in leaves if isinstance(leaf, tv_tensors.Mask)):
        _draw_mask(picture, mask)
    for leaf in leaves:
        if isinstance(leaf, tv_tensors.BoundingBoxes):
            boxes = functional.convert_bounding_box_format(leaf, new_format=tv_tensors.BoundingBoxFormat.XYXY)
            for number, (box, colour) in enumerate(zip(boxes, cycle(COLOURS))):
                (left, right), (top, bottom) = map(sorted, zip(*_scaled(box, leaf.canvas_size, picture), strict=True))
                pen.rectangle((left, top, right, bottom), outline=colour, width=2)
                if len(labels) == len(boxes):
                    pen.text((left + 3, top + 1), labels[number], "white", font, stroke_width=1, stroke_fill="black")
        elif isinstance(leaf, tv_tensors.KeyPoints):
            for x, y in _scaled(leaf, leaf.canvas_size, picture):
                pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white", "black")
