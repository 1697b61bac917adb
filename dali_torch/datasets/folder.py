"""Pictures that are each a file: a folder with a subfolder for each class, or any list of paths."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torchvision
from torchvision.datasets.folder import IMG_EXTENSIONS, default_loader, has_file_allowed_extension, is_image_file

from dali_torch.batch.deferred import Transform
from dali_torch.datasets.mix import Addable
from dali_torch.sources.annotated import AnnotatedReader, MaskFiles, PlainTargets
from dali_torch.sources.files import FileList, FileReader, FrozenFileList, RemotePath, stamped
from dali_torch.sources.folders import FolderMemo, folder_reader, frozen_samples, remote_classes, remote_samples
from dali_torch.sources.labels import Labels, Memo, as_rows, labels_of
from dali_torch.sources.reader import Reader
from dali_torch.storage.errors import NotFound
from dali_torch.storage.paths import Finder
from dali_torch.storage.stores import is_remote, to_uri


def local_or_remote(path: str | os.PathLike[str]) -> str:
    """A local path stays as the user wrote it, as in torchvision."""
    return uri if is_remote(uri := to_uri(path)) else os.path.expanduser(path)


class ImageFolder(Addable, torchvision.datasets.ImageFolder):
    """torchvision's class of this name, with its listing, attributes and methods, for local and remote folders.

    Args:
        root: A folder with a subfolder of pictures for each class.
        transform, target_transform, is_valid_file, allow_empty: As in torchvision.
        loader: Opens a path. With one of your own, each picture goes through it and through `transform` as they are.
        shuffle, seed, rank, world_size: As for `DataLoader`. With any of them, this is an `IterableDataset` that
            shuffles and shards itself in torch's loader too.
        on_error: "raise", or "replace" to take another sample in place of a bad one.

    Example:
        >>> data = dt.ImageFolder("pictures", T.Compose([T.CenterCrop(16), T.ToTensor()]))
        >>> len(data), data.classes, data[0][0].shape
        (12, ['cat', 'dog'], torch.Size([3, 16, 16]))
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        Addable.__init__(self, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        root = local_or_remote(root)
        try:
            torchvision.datasets.ImageFolder.__init__(
                self, root, transform, target_transform, loader, is_valid_file, allow_empty
            )
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = f"{error.strerror or error}".rstrip(".")
            raise NotFound(f"{cause}. ImageFolder needs a folder with a subfolder for each class.", root) from None
        self.fingerprint()  # Now, so that `state_dict` is always quick.

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        """The classes' names, and the number of each. A subclass may override it, as in torchvision."""
        if not is_remote(os.fspath(directory)):
            return super().find_classes(directory)
        if not (classes := remote_classes(directory)):
            raise FileNotFoundError("It has no subfolder")
        return classes, {name: number for number, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Any,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """The path and label of each sample. A subclass may override it, as in torchvision."""
        if not is_remote(os.fspath(directory)):
            listing = torchvision.datasets.ImageFolder.make_dataset
            return listing(directory, class_to_idx, extensions, is_valid_file, allow_empty)
        keep = is_valid_file or (lambda path: has_file_allowed_extension(path, extensions or IMG_EXTENSIONS))
        samples = remote_samples(directory, class_to_idx, keep)
        found = {label for _, label in samples}
        if not allow_empty and (empty := [name for name, label in class_to_idx.items() if label not in found]):
            raise FileNotFoundError(f"Found no valid file for the classes {', '.join(empty)}")
        return samples

    @cached_property
    def _memo(self) -> FolderMemo:
        return Memo()

    def _count(self) -> int:
        return len(self.samples)

    def _open_reader(self, frozen: bool) -> Reader:
        return folder_reader(self, self._memo, self.on_error == "replace", frozen)

    def fingerprint(self) -> str:
        """A hash of the files' names below `root`."""
        return frozen_samples(self, self._memo, glance=True)[0].fingerprint

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.samples)} pictures of {len(self.classes)} classes in {self.root})"


class ImageList(Addable):
    """Pictures by their paths, local or remote, as a CSV lists them. A sample is `(picture, target)`.

    Args:
        paths: A sequence of paths, a glob, or a folder that holds the pictures themselves. The last two are sorted.
        targets: Anything with a row for each path: a list, an array, a tensor, or pandas columns. Without it, a
            sample's target is its path.
        transform, target_transform: As in torchvision.
        root: The folder that relative paths start from.
        transforms: In place of those two, a torchvision v2 transform or a function of the picture and its target.
            Targets that are paths of pictures are then read as `Mask` reads them, and follow their images.
        shuffle, seed, rank, world_size, on_error: As for `ImageFolder`.

    Example:
        >>> data = dt.ImageList(["cat/0.jpg", "dog/0.jpg"], [[1.0, 0.0], [0.0, 1.0]], T.CenterCrop(16), root="pictures")
        >>> images, targets = next(iter(dt.DataLoader(data, 2)))
        >>> images.shape, targets.shape
        (torch.Size([2, 3, 16, 16]), torch.Size([2, 2]))
    """

    transforms: Any = None
    _owns_transforms = False  # A subclass with its own `__getitem__` may use the name for itself.

    def __init__(
        self,
        paths: Any,
        targets: Any = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        transforms: Any = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, on_error=on_error)
        self.root = None if root is None else local_or_remote(root)
        if isinstance(paths, (str, os.PathLike)):
            files = Finder().find(self._joined(0, paths), is_image_file)
            self.paths = [RemotePath.of(file) if file.remote else file.uri for file in files]
        else:
            self.paths = stamped([self._joined(row, path) for row, path in enumerate(as_rows(paths))])
        self.targets, self.transform, self.target_transform = _table(targets), transform, target_transform
        self._paths_memo: Memo[FrozenFileList] = Memo()
        self._labels_memo: Memo[Labels] = Memo()
        self._owns_transforms = transforms is not None or not self._overrides("__getitem__")
        if transforms is not None:
            self.transforms = transforms
        self._open_reader(frozen=True)

    def _joined(self, row: int, path: Any, name: str = "paths") -> str:
        text = os.fsdecode(path).rstrip("\r\n") if isinstance(path, (str, bytes, os.PathLike)) else ""
        if not text.strip():
            other = "target" if name == "paths" else "picture"
            raise ValueError(f"Row {row} of {name} is {path!r}, which is no path. Remove it, and its {other}.")
        return local_or_remote(text) if "://" in text else os.path.join(self.root or "", os.path.expanduser(text))

    def _files(self, glance: bool = False) -> FrozenFileList:
        def freeze(paths: list[Any]) -> FrozenFileList:
            texts = [path if isinstance(path, str) else os.fsdecode(path) for path in paths]
            prefix = os.path.commonprefix(texts)  # noqa: RUF071 - `commonpath` would mangle a URI.
            return FrozenFileList(texts, prefix.rpartition("/")[0])

        return self._paths_memo.get(self.paths, freeze, glance)

    def _count(self) -> int:
        return len(self.paths)

    def _open_reader(self, frozen: bool) -> Reader:
        if self.targets is not None and len(self.targets) != len(self.paths):
            raise ValueError(f"There are {len(self.paths)} paths but {len(self.targets)} targets. Give one for each.")
        files = self._files() if frozen else FileList(self.paths)
        joint = self.transforms is not None and self._owns_transforms
        if joint and self.targets is not None and len(self.paths) and _is_picture_path(as_rows(self.targets)[0]):
            return AnnotatedReader(files, MaskFiles(self._masks(frozen)), self)
        labels = None if self.targets is None else labels_of(self.targets, self._labels_memo, frozen)
        if joint:
            return AnnotatedReader(files, PlainTargets(labels or Labels(files.paths)), self, labels)
        return FileReader(files, labels, self, None, self.on_error == "replace")

    @cached_property
    def _masks_memo(self) -> Memo[FrozenFileList]:
        return Memo()

    def _masks(self, frozen: bool) -> FileList:
        def freeze(rows: list[Any]) -> FrozenFileList:
            return FrozenFileList([self._joined(row, path, "targets") for row, path in enumerate(rows)], "")

        rows = as_rows(self.targets)
        return self._masks_memo.get(rows, freeze) if frozen else FileList(_Joined(rows, self._joined))

    def fingerprint(self) -> str:
        """A hash of the files' names below the folder that they have in common."""
        return self._files(glance=True).fingerprint

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.paths)} pictures)"


def _is_picture_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and is_image_file(os.fspath(value).rstrip("\r\n"))


@dataclass(frozen=True)
class _Joined(Sequence[str]):
    """The targets' paths, each joined to the root when it is asked for."""

    rows: Any
    join: Callable[[int, Any, str], str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.join(row, self.rows[row], "targets")


def _table(targets: Any) -> Any:
    """Rows of numbers in equal lists make one tensor a batch, where torch would collate each column apart."""
    rows = as_rows(targets)
    if isinstance(rows, (str, bytes, dict, set)) or (rows is not None and not hasattr(rows, "__getitem__")):
        raise TypeError(f"targets must have a row for each path, by position. A {type(targets).__name__} has not.")
    if isinstance(rows, np.ndarray) and not rows.flags.writeable and not isinstance(rows, np.memmap):
        return rows.copy()  # As pandas gives them.
    if rows is not None and len(rows) and isinstance(rows[0], list):
        with suppress(ValueError):
            return array if (array := np.array(rows)).dtype.kind in "biuf" else rows
    return rows
