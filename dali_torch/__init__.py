"""A fast replacement for PyTorch's DataLoader.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_torch.batch.annotations import Boxes as Boxes
    from dali_torch.batch.annotations import Keypoints as Keypoints
    from dali_torch.batch.annotations import Mask as Mask
    from dali_torch.batch.collation import as_lists as as_lists
    from dali_torch.batch.collation import padded as padded
    from dali_torch.batch.deferred import Pictures as Pictures
    from dali_torch.batch.features import Bytes as Bytes
    from dali_torch.batch.features import Float32 as Float32
    from dali_torch.batch.features import Image as Image
    from dali_torch.batch.features import Int64 as Int64
    from dali_torch.batch.features import Ragged as Ragged
    from dali_torch.batch.features import Raw as Raw
    from dali_torch.batch.features import Record as Record
    from dali_torch.batch.parsed import Json as Json
    from dali_torch.batch.parsed import Tensor as Tensor
    from dali_torch.batch.parsed import Text as Text
    from dali_torch.datasets.cifar import CIFAR10 as CIFAR10
    from dali_torch.datasets.cifar import CIFAR100 as CIFAR100
    from dali_torch.datasets.coco import CocoDetection as CocoDetection
    from dali_torch.datasets.custom import Source as Source
    from dali_torch.datasets.custom import from_dataset as from_dataset
    from dali_torch.datasets.folder import ImageFolder as ImageFolder
    from dali_torch.datasets.folder import ImageList as ImageList
    from dali_torch.datasets.mix import Mix as Mix
    from dali_torch.datasets.parquet import ParquetDataset as ParquetDataset
    from dali_torch.datasets.rlds import RLDS as RLDS
    from dali_torch.datasets.tfds import TFDS as TFDS
    from dali_torch.datasets.tfrecord import TFRecordDataset as TFRecordDataset
    from dali_torch.datasets.webdataset import WebDataset as WebDataset
    from dali_torch.datasets.weighted import Weighted as Weighted
    from dali_torch.errors import DataError as DataError
    from dali_torch.images.opening import open_image as open_image
    from dali_torch.integrations.dali import DALIClassificationIterator as DALIClassificationIterator
    from dali_torch.integrations.dali import DALIGenericIterator as DALIGenericIterator
    from dali_torch.integrations.dali import LastBatchPolicy as LastBatchPolicy
    from dali_torch.integrations.dataloader import DataLoader as DataLoader
    from dali_torch.order.ranks import get_device as get_device

_MODULES = {
    "integrations.dali": ("DALIClassificationIterator", "DALIGenericIterator", "LastBatchPolicy"),
    "datasets.cifar": ("CIFAR10", "CIFAR100"),
    "datasets.custom": ("Source", "from_dataset"),
    "datasets.folder": ("ImageFolder", "ImageList"),
    "datasets.mix": ("Mix",),
    "datasets.tfrecord": ("TFRecordDataset",),
    "datasets.weighted": ("Weighted",),
    "batch.annotations": ("Boxes", "Keypoints", "Mask"),
    "batch.collation": ("as_lists", "padded"),
    "batch.parsed": ("Json", "Tensor", "Text"),
    "datasets.coco": ("CocoDetection",),
    "datasets.parquet": ("ParquetDataset",),
    "datasets.rlds": ("RLDS",),
    "datasets.tfds": ("TFDS",),
    "datasets.webdataset": ("WebDataset",),
    "images.opening": ("open_image",),
    "errors": ("DataError",),
    "batch.deferred": ("Pictures",),
    "batch.features": ("Bytes", "Float32", "Image", "Int64", "Ragged", "Raw", "Record"),
    "integrations.dataloader": ("DataLoader",),
    "order.ranks": ("get_device",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
