"""What a transform would have been given, had the user's Compose run on one sample."""

from enum import Enum
from functools import cache

import PIL.Image


@cache
def _pillow_rounds_blends() -> bool:
    """Newer releases do. Older ones truncate."""
    return PIL.Image.blend(PIL.Image.new("L", (1, 1), 0), PIL.Image.new("L", (1, 1), 1), 0.75).getpixel((0, 0)) == 1


class SampleType(Enum):
    """torchvision treats PIL images and tensors differently. A batch of either of the first two is uint8."""

    PIL = "PIL image"
    UINT8 = "uint8 tensor"
    FLOAT = "float tensor"

    @property
    def blend_bias(self) -> float:
        """What is added to a blend of two levels before it is truncated."""
        return 0.5 if self is SampleType.PIL and _pillow_rounds_blends() else 0.0
