"""A cloud's fsspec library as a store. The library finds credentials, lists, writes, and says where a file's link is.

Ranges are read from that link, since fsspec's own reads cannot be pinned to a version, interrupted, or kept from
asking for a redirect each time.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dali_torch.errors import DataError
from dali_torch.native.locks import ProcessLock
from dali_torch.storage.errors import Denied
from dali_torch.storage.requests import Fault
from dali_torch.storage.store import Page, Stamp
from dali_torch.storage.web.store import Link, Web

_T = TypeVar("_T")
_RENEWAL_SECONDS = 5  # Many threads may be denied at once.


class Fsspec(Web):
    """A subclass gives the attributes, `connect`, `link_in` and `version_in`."""

    name: str  # Of the service, for errors.
    form: str  # How its paths are written.
    variables: tuple[str, ...]  # How the names of those that its credentials depend on begin.

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._settings, self._since = ProcessLock(), None, 0.0
        self._systems: list[Any] = []  # Old ones stay: in a forked process, closing one would disturb the parent's.

    def connect(self) -> Any:
        """A new file system that keeps no listing."""
        raise NotImplementedError

    def link_in(self, system: Any, path: str, version: str) -> Link:
        raise NotImplementedError

    def version_in(self, entry: dict[str, Any]) -> str:
        """From a file's entry in a listing. It must agree with `version_headers`."""
        raise NotImplementedError

    def entries(self, system: Any, folder: str, stem: str) -> Any:
        return system.ls(folder, detail=True)

    def canonical(self, uri: str) -> str:
        scheme, _, path = uri.partition("://")
        top, _, rest = path.partition("/")
        if not top or "@" in top or ":" in top:
            raise DataError(f"A path in {self.name} is written {self.form}, with no account or credentials in it.")
        return f"{scheme}://{top}/{rest}"

    def link(self, uri: str, version: str) -> Link:
        return self._call(lambda system: self.link_in(system, _path(uri), version))

    def renew(self) -> None:
        if time.monotonic() > self._since + _RENEWAL_SECONDS:
            self._settings = None

    def list(self, folder: str, stem: str) -> Iterator[Page]:
        path, page = _path(folder), Page({}, [], last=True)
        for entry in self._ask(folder, lambda system: self.entries(system, path, stem)) or ():
            parent, _, name = entry["name"].rstrip("/").rpartition("/")
            if parent.count("/") != path.count("/") or not parent:  # The folder's own marker, or a file of its name.
                continue
            if entry["type"] == "file":
                page.files[name] = Stamp(entry["size"], self.version_in(entry))
            else:
                page.folders.append(name)
        yield page

    def stat(self, uri: str) -> Stamp | None:
        stamp = super().stat(uri)
        if stamp and not stamp.size:  # Some stores keep an empty file for each folder.
            entry = self._ask(uri, lambda system: system.info(_path(uri)))
            return Stamp(0, self.version_in(entry)) if entry and entry["type"] == "file" else None
        return stamp

    @contextmanager
    def writing(self, uri: str) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile(prefix="dali_torch-") as temporary:
            yield Path(temporary.name)
            try:
                if not self._ask(uri, lambda system: system.put_file(temporary.name, _path(uri)) or True):
                    raise FileNotFoundError("there is no such bucket, container or repository")
            except Denied:
                raise PermissionError("access is denied: the credentials must allow writing") from None

    def delete(self, uri: str) -> None:
        self._ask(uri, lambda system: system.rm(_path(uri)))

    def _ask(self, uri: str, request: Callable[[Any], _T]) -> _T | None:
        """None if there is nothing at `uri`."""

        def unless_missing(system: Any) -> _T | None:
            try:
                return request(system)
            except FileNotFoundError as error:
                if isinstance(error, DataError):
                    raise
                return None

        return self.retrying(uri, lambda: self._call(unless_missing))

    def _call(self, request: Callable[[Any], _T]) -> _T:
        try:
            return request(self._system())
        except (DataError, ImportError):
            raise
        except Exception as error:  # Each library has errors of its own.
            raise self._refusal(error) from None

    def _system(self) -> Any:
        settings: Any = os.getpid(), {name: os.environ[name] for name in os.environ if name.startswith(self.variables)}
        with self._lock.own:
            if settings != self._settings:
                self._systems.append(self.connect())
                self._settings, self._since = settings, time.monotonic()
            return self._systems[-1]

    def _refusal(self, error: Exception) -> Exception:
        from dali_torch.storage.web.client import Refused, refusal

        name, reply = type(error).__name__, getattr(error, "response", None)
        status = getattr(reply, "status_code", None) or getattr(error, "code", None)
        if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
            status = 403
        with suppress(TypeError, ValueError):
            return refusal(int(status), getattr(reply, "headers", {}), self.name, self.advice)  # type: ignore[arg-type]
        if any(word in name for word in ("Connect", "Timeout", "Protocol", "ReadError", "Transport", "Service")):
            cause = f"{self.name} cannot be reached ({name}). Check the endpoint, the network and any proxy."
            return Refused(Fault(cause, transient=True, unreachable=True))
        return Refused(Fault(f"the settings for {self.name} do not work ({name}). {self.advice}"))


def _path(uri: str) -> str:
    return uri.partition("://")[2].removesuffix("/")
