"""What a transform would have been given, had the user's Compose run on one sample."""

from enum import Enum


class SampleType(Enum):
    """torchvision treats PIL images and tensors differently. A batch of either of the first two is uint8."""

    PIL = "PIL image"
    UINT8 = "uint8 tensor"
    FLOAT = "float tensor"
