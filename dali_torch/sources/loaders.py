"""Lazy pictures for other people's datasets that read files with torchvision's default `loader`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

_OPENING = "dali_torch.images.opening"


def lazy_loader(path: Any) -> Any:
    from torchvision.datasets.folder import pil_loader

    from dali_torch.images.endings import shorten_in_worker
    from dali_torch.images.lazy import LazyImage

    shorten_in_worker()
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    return LazyImage.of_file(np.frombuffer(data, np.uint8).copy(), "RGB") or pil_loader(path)


def _within(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """A dataset, and those that it wraps as torch's wrappers do."""
    if id(dataset) not in seen and hasattr(dataset, "__dict__"):
        seen.add(id(dataset))
        yield dataset
        several = vars(dataset).get("datasets")
        for part in [vars(dataset).get("dataset"), *(several if isinstance(several, (list, tuple)) else ())]:
            yield from _within(part, seen)


class LazyLoading:
    """While it is entered, those datasets read lazily. Workers that start meanwhile go on doing so."""

    def __init__(self, dataset: Any) -> None:
        folder, self._all = sys.modules.get("torchvision.datasets.folder"), list(_within(dataset, set()))
        usual = []
        if folder and sys.modules["torchvision"].get_image_backend() == "PIL":
            usual = [folder.default_loader, folder.pil_loader]
        loaders = [(each, vars(each).get("loader")) for each in self._all]
        self.readers = [(each, loader) for each, loader in loaders if any(loader is known for known in usual)]

    def __enter__(self) -> None:
        for dataset, loader in self.readers:
            if vars(dataset).get("loader") is loader:
                vars(dataset)["loader"] = lazy_loader

    def __exit__(self, *_: object) -> None:
        for dataset, loader in self.readers:
            if vars(dataset).get("loader") is lazy_loader:
                vars(dataset)["loader"] = loader

    @property
    def _seems_lazy(self) -> bool:
        """Only speed and advice depend on this."""
        methods = (method for each in self._all for kind in type(each).__mro__ for method in vars(kind).values())
        names = {name for each in methods for name in getattr(getattr(each, "__code__", None), "co_names", ())}
        opener = getattr(sys.modules.get(_OPENING), "open_image", lazy_loader)
        held = (value for each in self._all for value in vars(each).values())
        return bool(self.readers) or "open_image" in names or any(value is opener for value in held)

    def remark(self) -> str:
        if self._seems_lazy:
            return "Of a JPEG, only what the transform uses is decoded."
        return 'If it reads JPEGs, dt.open_image(path) is quicker than Image.open(path).convert("RGB").'

    def warm(self) -> None:
        """Compile the kernels if they seem to be needed, so that forked workers need not each do so."""
        if _OPENING in sys.modules or self._seems_lazy:
            import_module(_OPENING).warm()
