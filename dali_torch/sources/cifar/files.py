"""Finds CIFAR on disk, and fetches it if it is missing and the settings allow. docs/cifar.md has the rules."""

from __future__ import annotations

import io
import os
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dali_torch.errors import DataError
from dali_torch.native.file_lock import locked
from dali_torch.sources.cifar.layouts import (
    SIZE_LIMIT,
    Cifar,
    Files,
    binary_layout,
    python_layout,
    read_archive,
    read_path,
    torchvision_class,
)
from dali_torch.sources.cifar.settings import (
    ARCHIVE_SUFFIXES,
    CifarSettings,
    download_url,
    settings_for_fetching,
    settings_for_loading,
)
from dali_torch.storage.disk import save
from dali_torch.storage.download import download as download_bytes
from dali_torch.storage.download import without_query

Name = Literal["CIFAR10", "CIFAR100"]

# With nothing kept on disk, the split that was not asked for waits here until it is: a script then downloads once.
_spare_splits: dict[tuple[str, str | None, bool], Cifar] = {}


class CifarUnavailable(DataError, RuntimeError):
    """CIFAR is missing or damaged. It is a `RuntimeError` because torchvision raises one here."""


class _CannotWrite(CifarUnavailable):
    """The folder is full, over its quota or read-only."""


def load_cifar(
    name: Name, root: str | os.PathLike[str] | None, train: bool, download: bool | None, verify: bool
) -> Cifar:
    """One split, from `<name>_DATASET_PATH`, else `root`, else the cache."""
    location = _Location(name, settings_for_loading(name, root, download), verify)
    settings = location.settings
    cifar, damage = location.search(train)
    if cifar is not None:
        if settings.repair and cifar.source == str(location.archive):
            # The data is in hand, so a folder that cannot be written, or a bad other split, is no reason to fail.
            with suppress(CifarUnavailable):
                replace(location, settings=replace(settings, no_download="the archive is there")).fill()
                damage = None
    elif settings.no_download or (damage and settings.keep and not settings.repair):
        raise location.unavailable(train, damage)
    elif not settings.keep or (location.is_waiting(train) and not settings.must_keep):
        cifar = location.stream(train)
    else:
        try:
            location.fill()
            cifar, damage = location.search(train)
        except _CannotWrite as error:
            if settings.must_keep:
                raise
            warnings.warn(f"{error} For now it is read in memory, and each run downloads it.", stacklevel=2)
            cifar = location.stream(train)
        if cifar is None:
            raise location.unavailable(train, damage)
    if damage:
        warnings.warn(f"{name} was read from {cifar.source}, because of {damage}", stacklevel=2)
    return cifar


def fetch_cifar(name: Name, folder: str | os.PathLike[str], verify: bool = True) -> Path:
    """Fills `folder` with both splits in torchvision's layout, and returns it. `<name>_OFFLINE` still holds."""
    location = _Location(name, settings_for_fetching(name, folder), verify)
    location.fill()
    return location.settings.place


@dataclass(frozen=True)
class _Location:
    """One data set at one place, which is an archive, an unpacked folder or the parent of both."""

    name: str
    settings: CifarSettings
    verify: bool
    _downloaded: list[tuple[bytes, Files]] = field(default_factory=list)  # So that a failed write costs no second one.

    @property
    def archive(self) -> Path | None:
        """Where a download is kept."""
        place, layout = self.settings.place, python_layout(self.name)
        if self._is_archive():
            return place
        return None if place.name == layout.folder else place / layout.archive

    @property
    def folder(self) -> Path | None:
        """Where a download is unpacked."""
        place, layout = self.settings.place, python_layout(self.name)
        if self._is_archive():
            return None
        return place if place.name == layout.folder else place / layout.folder

    def search(self, train: bool) -> tuple[Cifar | None, DataError | None]:
        """The first sound copy, and what was wrong with the first damaged one before it."""
        layouts = [python_layout(self.name), binary_layout(self.name)]
        damage = None
        for path in self._candidates():
            try:
                if files := read_path(path, layouts, train):
                    return files.parse(train, self.verify), damage
            except DataError as error:
                damage = damage or error
        return None, damage

    def is_waiting(self, train: bool) -> bool:
        """Whether this split is in memory, from a download for the other one."""
        return (self._url(), self._md5(), train) in _spare_splits

    def stream(self, train: bool) -> Cifar:
        """One split of a download that never touches the disk."""
        origin = self._url(), self._md5()
        cifar = _spare_splits.pop((*origin, train), None)
        if cifar is None:
            _, files = self._download()
            cifar = files.parse(train, self.verify)
            _spare_splits[(*origin, not train)] = files.parse(not train, self.verify)
        return cifar

    def fill(self) -> None:
        """Makes the Python version complete. Files appear whole, so readers need no lock."""
        place = self.settings.place
        archive = self.archive or place / python_layout(self.name).archive
        try:
            with locked(archive.with_name(f".{archive.name}.lock")):
                self._fill_under_lock()
        except OSError as error:
            if self._read_whole(self.folder or place)[0] is None:
                raise _CannotWrite(
                    f"{self.name} cannot be written there ({error}). Choose another folder with "
                    f"{self.name}_DATASET_PATH and STORE_{self.name}=1, or keep nothing with STORE_{self.name}=0.",
                    str(place),
                ) from error

    def unavailable(self, train: bool | None, damage: DataError | None) -> CifarUnavailable:
        name, place, layout = self.name, self.settings.place, python_layout(self.name)
        refusal = f"Nothing was downloaded, because {self.settings.no_download}. " if self.settings.no_download else ""
        if damage:
            advice = f"{refusal}With a connection, STORE_{name}=1 replaces damaged files."
            return CifarUnavailable(f"{damage.cause} {advice}", damage.file, damage.record)
        searched = ", ".join(map(str, self._candidates()))
        return CifarUnavailable(
            f"{name} was not found, or is incomplete. Searched {searched} for {', '.join(layout.files(train))}, or "
            f"their binary version. {refusal}Copy {torchvision_class(name).url} to {self.archive or place}"
            f"{'' if self.archive else ' (its unpacked files)'}, point {name}_DATASET_PATH at a copy, "
            f"or run once with a connection and STORE_{name}=1.",
            str(place),
        )

    def _fill_under_lock(self) -> None:
        archive, folder, layout = self.archive, self.folder, python_layout(self.name)
        files, damage = self._read_whole(folder)
        if files:  # Perhaps by the process that held the lock before.
            return
        # Unverified files that can be read may be the user's own data.
        overwrite = self.settings.repair and (self.verify or damage is not None)
        files, archive_damage = self._read_whole(archive)
        if files is None:
            if self.settings.no_download:
                raise self.unavailable(None, damage or archive_damage)
            if archive_damage and archive and not (self.settings.repair and archive.name == layout.archive):
                raise CifarUnavailable(archive_damage.cause, archive_damage.file, archive_damage.record)
            target = archive.parent if archive else self.settings.place
            target.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target).close()  # To fail before the download, which can take long.
            content, files = self._download()
            files.check(self.verify)
            if archive:
                save(archive, content)
        if folder:
            for name, content in files.contents.items():
                if overwrite or not (folder / name).exists():
                    save(folder / name, content)

    def _read_whole(self, path: Path | None) -> tuple[Files | None, DataError | None]:
        """Both splits of the Python version if they are sound, else the damage; neither if they are missing."""
        try:
            files = read_path(path, [python_layout(self.name)], None) if path else None
            return (files.check(self.verify) if files else None), None
        except DataError as error:
            return None, error

    def _download(self) -> tuple[bytes, Files]:
        name, url = self.name, self._url()
        advice = f"Set {name}_MIRROR to another server, or {name}_DATASET_PATH to a copy of the archive."
        if not self._downloaded:
            content = download_bytes(url, self._md5(), SIZE_LIMIT, advice)
            files = read_archive(io.BytesIO(content), without_query(url), [python_layout(name)], None)
            self._downloaded.append((content, files))
        return self._downloaded[0]

    def _url(self) -> str:
        return download_url(self.name, torchvision_class(self.name).url)

    def _md5(self) -> str | None:
        layout = python_layout(self.name)
        return layout.md5s[layout.archive] if self.verify else None

    def _is_archive(self) -> bool:
        place = self.settings.place
        return os.path.isfile(place) or (place.name.endswith(ARCHIVE_SUFFIXES) and not os.path.isdir(place))

    def _candidates(self) -> list[Path]:
        place = self.settings.place
        if self._is_archive():
            return [place]
        layouts = python_layout(self.name), binary_layout(self.name)
        return [*(place / each.folder for each in layouts), place, *(place / each.archive for each in layouts)]
