"""The store of `https://` URIs, and the ranged read that every store whose files have links shares."""

from __future__ import annotations

import netrc
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

from dali_torch.errors import DataError
from dali_torch.storage.errors import Unlisted, Unsupported, changed
from dali_torch.storage.requests import (
    ATTEMPTS_IF_NEVER_REACHED,
    Fault,
    back_off,
    fill,
    most_attempts,
    plain_etag,
    stall_seconds,
)
from dali_torch.storage.stop import current_stop
from dali_torch.storage.store import Page, Stamp

_T = TypeVar("_T")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS, _MOST_KEPT, _KEPT_SECONDS = 10, 1 << 16, 1800
_NO_RANGES = (
    "the server does not send byte ranges of it, and samples are read by range. Download it, or use a server that does."
)
# Stands for a slash in a link's query, so that a file's name is what follows the last slash. A server may sign the
# query as it is written, so "%2F" will not do.
_QUERY_SLASH = "\N{DIVISION SLASH}"
_reached: set[str] = set()  # Servers that have answered, and so are worth waiting for.


class Link(NamedTuple):
    """Where to get a file. The headers may hold a token, so they go to that link's own host only."""

    url: str
    headers: dict[str, str]


class _Kept(NamedTuple):
    """The end of a file's redirects, with the version that it had there. Hosts limit how often they redirect."""

    link: Link
    version: str
    until: float


def is_link(uri: str) -> bool:
    return uri.startswith(("https://", "http://"))


def split_query(uri: str) -> tuple[str, str]:
    """The path, and a web link's query with its question mark. In other stores that mark is part of a name."""
    path, mark, query = uri.partition("?")
    return (path, mark + query) if is_link(uri) else (uri, "")


class Web:
    """A file's version is its ETag, else its time. A subclass gives other links, and may add listing and writing."""

    version_headers: tuple[str, ...] = ("ETag", "Last-Modified")  # The first that a reply has counts.
    advice = "If the link is signed, it may have expired. A password for its host goes in ~/.netrc."

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Stamp], _Kept] = {}

    def link(self, uri: str, version: str) -> Link:
        """`version` is empty if any will do."""
        import urllib3

        path, query = split_query(uri)
        uri = path + query.replace(_QUERY_SLASH, "/")
        with suppress(OSError, netrc.NetrcParseError):
            if login := netrc.netrc(os.environ.get("NETRC")).hosts.get(urlsplit(uri).hostname or ""):
                return Link(uri, urllib3.make_headers(basic_auth=f"{login[0]}:{login[2]}"))
        return Link(uri, {})

    def renew(self) -> None:
        """Access was denied, so the next link should have fresh credentials."""

    def version_of(self, versions: Sequence[str]) -> str:
        """From those that each reply on the way to a file has named."""
        return versions[-1]

    def canonical(self, uri: str) -> str:
        path, query = split_query(uri.partition("#")[0])
        try:
            address = urlsplit(path)
        except ValueError:
            raise DataError("It is not a valid address. Write https://host/path.") from None
        if "@" in address.netloc:
            raise DataError("A link cannot hold a password. Put it in ~/.netrc.")
        if not address.netloc:
            raise DataError("it names no host. Write https://host/path.", path)
        return path + ("" if address.path else "/") + query.replace("/", _QUERY_SLASH)

    def list(self, folder: str, stem: str) -> Iterator[Page]:
        cause = "there is no such file, and a web server's folders cannot be listed. Check the name"
        raise Unlisted(f"{cause}; for several, write a list or braces, as in part-{{000..127}}.tar.", folder[:-1])

    def stat(self, uri: str) -> Stamp | None:
        """By a GET, which is all that a signed link allows."""

        def ask() -> Stamp | None:
            with self._reply(uri, None, 0, 1) as (reply, versions):
                size = 0 if reply.status == 416 else _span(reply)[2]
                if reply.status != 404 and size is None:
                    raise Unsupported(_NO_RANGES, uri)
                return None if reply.status == 404 else Stamp(size or 0, self.version_of(versions))

        return self.retrying(uri, ask)

    def read_into(self, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
        while view:  # A server may send less than was asked for.
            count = self.retrying(uri, partial(self._read_once, uri, stamp, offset, view))
            offset, view = offset + count, view[count:]

    def writing(self, uri: str) -> AbstractContextManager[Path]:
        raise PermissionError("a web server can only be read")

    def delete(self, uri: str) -> None:
        """Nothing can have been written."""

    def _read_once(self, uri: str, stamp: Stamp, offset: int, view: memoryview) -> int:
        with self._reply(uri, stamp, offset, len(view)) as (reply, _):
            start, stop, size = _span(reply)
            if reply.status not in (200, 206) or size not in (None, stamp.size):
                raise changed(uri)
            if reply.status == 200 and len(view) < stamp.size:
                raise Unsupported(_NO_RANGES, uri)
            if start != offset or stop <= start:
                raise ConnectionError("another range was sent")
            with current_stop().interrupting(reply.shutdown):
                fill(view[: stop - start], reply, stall_seconds())
            return min(stop - start, len(view))

    @contextmanager
    def _reply(self, uri: str, stamp: Stamp | None, offset: int, size: int) -> Iterator[tuple[Any, Sequence[str]]]:
        """The reply at the end of the redirects, with a status of 200, 206, 404 or 416, and each reply's version."""
        from dali_torch.storage.web import client  # It imports urllib3, which local data does without.

        wanted, kept = {"Range": f"bytes={offset}-{offset + size - 1}"}, stamp and self._kept.get((uri, stamp))
        if kept and time.monotonic() > kept.until:
            kept = None
        link, versions = kept.link if kept else self.link(uri, stamp.version if stamp else ""), []
        home, reply = client.origin_of(link.url), None
        try:
            while True:
                reply = client.get(link.url, link.headers | wanted)
                _reached.add(_server(uri))
                versions.append(plain_etag(next(filter(None, map(reply.headers.get, self.version_headers)), "")))
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    break
                client.discard(reply)
                url = _redirected(uri, link.url, reply.headers["Location"], len(versions))
                link = Link(url, link.headers if client.origin_of(url) == home else {})
            if reply.status not in (200, 206, 404, 416) or (kept and reply.status == 404):
                refused = client.refusal(reply.status, reply.headers, client.origin_of(link.url), self.advice)
                if kept and not refused.fault.transient:
                    raise client.Refused(Fault("its link has expired again and again.", transient=True))
                raise refused
            if stamp and reply.status in (200, 206):
                named, expected = (versions[-1], kept.version) if kept else (self.version_of(versions), stamp.version)
                if named and expected and named != expected:
                    raise changed(uri)
                if not kept:
                    self._keep(uri, stamp, _Kept(link, versions[-1], time.monotonic() + _KEPT_SECONDS))
            yield reply, versions
            client.discard(reply)
        except BaseException as error:
            self._kept.pop((uri, stamp), None)  # type: ignore[arg-type]
            if reply is not None:
                reply.close()
                reply.release_conn()
            if isinstance(error, client.FAULTS) and not isinstance(error, DataError):
                raise client.Refused(client.diagnose(error, client.origin_of(link.url))) from None
            raise

    def _keep(self, uri: str, stamp: Stamp, kept: _Kept) -> None:
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[uri, stamp] = kept

    def retrying(self, uri: str, request: Callable[[], _T]) -> _T:
        """`request` raises `Refused` for what may pass."""
        from dali_torch.storage.web.client import Refused

        attempt, renewed = 0, False
        while True:
            current_stop().pause()
            attempt += 1
            try:
                return request()
            except Refused as refused:
                fault, wait = refused.fault, refused.wait
            if fault.expired and not renewed:
                self.renew()
                renewed = True
                continue
            hopeless = fault.unreachable and _server(uri) not in _reached and attempt >= ATTEMPTS_IF_NEVER_REACHED
            if not fault.transient or hopeless or attempt >= most_attempts():
                raise fault.error(uri, attempt)  # Outside the handler: a library's own error can quote a token.
            current_stop().pause(wait)
            back_off(attempt)


def _server(uri: str) -> str:
    return "/".join(uri.split("/", 3)[:3])


def _span(reply: Any) -> tuple[int, int, int | None]:
    """Where a reply's bytes begin and at most end, and the size of the whole file if it says."""
    if span := re.match(r"bytes (\d+)-(\d+)/(\d+)?", reply.headers.get("Content-Range", "")):
        return int(span[1]), int(span[2]) + 1, int(span[3]) if span[3] else None
    return 0, sys.maxsize, reply.length_remaining if reply.status == 200 else None


def _redirected(uri: str, url: str, location: str, count: int) -> str:
    with suppress(ValueError):
        target = urljoin(url, location)
        if count <= _MOST_REDIRECTS and urlsplit(target).scheme in ("https", urlsplit(url).scheme):
            return target
    raise Unsupported("the server redirects it in a circle, or from https to another scheme. Check the address.", uri)
