"""A folder of pictures, with one subfolder for each class."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash
from torchvision.datasets.folder import IMG_EXTENSIONS, find_classes, make_dataset

from dali_torch.batch.deferred import Target
from dali_torch.batch.per_sample import Transform
from dali_torch.datasets.labelled import Labelled, LabelledReader
from dali_torch.errors import BadRow
from dali_torch.native.jit import U8
from dali_torch.sources.reader import PICTURE_GRAIN, Reader, Request
from dali_torch.storage.errors import NotFound

_MAX_FILE_BYTES = 2**31


class ImageFolder(Labelled):
    """torchvision's class of this name, with its listing, which is sorted and so the same on every rank.

    Also takes `shuffle`, `seed`, `rank`, `world_size` and `on_error`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(transform, target_transform, **options)
        self.root = os.path.expanduser(root)
        self.extensions = None if is_valid_file else IMG_EXTENSIONS
        try:
            self.classes, self.class_to_idx = find_classes(self.root)
            self.samples = make_dataset(self.root, self.class_to_idx, self.extensions, is_valid_file, allow_empty)
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = f"{error.strerror or error}".rstrip(".")
            raise NotFound(
                f"{cause}. ImageFolder needs a local folder with a subfolder of pictures a class.", self.root
            ) from None
        self.imgs = self.samples
        self.targets = [label for _, label in self.samples]

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.samples)

    def fingerprint(self) -> str:
        names = "\0".join(os.fspath(path).removeprefix(self.root).lstrip(os.sep) for path, _ in self.samples)
        return xxhash.xxh3_64_hexdigest(os.fsencode(names))

    def changeable(self) -> list[object]:
        return [*super().changeable(), self.samples]

    def reader(self, target: Target) -> Reader:
        return _FolderReader(self, target)

    def __repr__(self) -> str:
        return f"ImageFolder({self.size} pictures of {len(self.classes)} classes in {self.root})"


class _FolderReader(LabelledReader):
    per_sample = True
    grain = PICTURE_GRAIN

    def __init__(self, dataset: ImageFolder, target: Target) -> None:
        super().__init__(dataset, [label for _, label in dataset.samples], None, target)
        # One string: reading a list of them would copy its pages into every forked worker.
        paths = [os.fsencode(path) for path, _ in dataset.samples]
        self._paths, self._bounds = b"".join(paths), np.array([0, *accumulate(map(len, paths))])

    def _path(self, sample: int) -> bytes:
        return self._paths[self._bounds[sample] : self._bounds[sample + 1]]

    def locate(self, sample: int) -> tuple[str, int | None]:
        return os.fsdecode(self._path(sample)), None

    def _contents(self, row: int, sample: int) -> U8:
        try:
            with open(self._path(sample), "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                if size >= _MAX_FILE_BYTES:
                    raise BadRow(row, "it is over the limit of 2 GiB a picture. Shrink or remove it.")
                data = np.empty(size, np.uint8)
                return data[: file.readinto(data.data)]
        except OSError as error:
            raise BadRow(row, f"it cannot be read ({error.strerror}). Restore it, or check its permissions.") from None

    def pictures(self, request: Request) -> Any:
        with request.timing("read"):
            contents = [self._contents(row, sample) for row, sample in enumerate(request.ids.tolist())]
        with request.timing("decode"):
            return self.views.load(self.views.encoded(contents), request.draws, request.allocate)[0]
