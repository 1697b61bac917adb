"""The store of `s3://` URIs. Each request is retried while its fault may pass."""

from __future__ import annotations

import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dali_torch.environment import positive_number
from dali_torch.errors import DataError
from dali_torch.storage.errors import Denied, NotFound, Unsupported, changed
from dali_torch.storage.stop import current_stop
from dali_torch.storage.store import Page, Stamp

if TYPE_CHECKING:
    from dali_torch.storage.s3.client import Client

ATTEMPTS = 10
ATTEMPTS_IF_NEVER_REACHED = 3
LOOK_UPS_IF_NEVER_FOUND = 4  # of credentials, when an unsigned request is denied
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 8.0
_LEAST_PROGRESS = 16 << 10  # bytes of a body that must arrive within each timeout
_PIECE = 1 << 20

_T = TypeVar("_T")
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs in forked processes
_reached: set[str] = set()  # endpoints that have answered, and so are worth waiting for


class S3:
    """A file's version is its ETag, without the quotes."""

    def canonical(self, uri: str) -> str:
        bucket, key = _split(uri)
        if "@" in bucket or (":" in bucket and "@" in key):
            raise DataError("An s3:// URI cannot hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if not bucket:
            raise DataError("it names no bucket. Write s3://bucket/key.", uri)
        return f"s3://{bucket}/{key}"

    def list(self, folder: str, stem: str) -> Iterator[Page]:
        bucket, prefix = _split(folder)
        query = {"Bucket": bucket, "Prefix": prefix + stem, "Delimiter": "/"}
        while True:
            try:
                reply = _retry(folder + stem, lambda client: client.api.list_objects_v2(**query))
            except Unsupported:
                if query["Prefix"] == prefix:
                    raise
                query["Prefix"] = prefix  # S3 Express lists only whole folders.
                continue
            yield _page(reply, prefix)
            if not reply.get("IsTruncated"):
                return
            token = reply.get("NextContinuationToken")
            if token in (None, query.get("ContinuationToken")):
                raise DataError("the server does not continue its listing. It must support ListObjectsV2.", folder)
            query["ContinuationToken"] = token

    def stat(self, uri: str) -> Stamp | None:
        bucket, key = _split(uri)
        try:
            reply = _retry(uri, lambda client: client.api.head_object(Bucket=bucket, Key=key))
        except NotFound:
            return None
        if "ContentLength" not in reply:
            raise DataError("the server gave no size for it, as S3 would. Check the endpoint.", uri)
        return Stamp(reply["ContentLength"], _version(reply.get("ETag", "")))

    def read_into(self, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
        _retry(uri, partial(_read_once, uri, *stamp, offset, view))

    @contextmanager
    def writing(self, uri: str) -> Iterator[Path]:
        def upload(client: Client) -> None:
            with open(temporary.name, "rb") as file:
                client.api.upload_fileobj(file, *_split(uri))

        with tempfile.NamedTemporaryFile(prefix="dali_torch-") as temporary:
            yield Path(temporary.name)
            try:
                _retry(uri, upload)
            except Denied:
                raise PermissionError("access is denied: the credentials need s3:PutObject") from None

    def delete(self, uri: str) -> None:
        bucket, key = _split(uri)
        _retry(uri, lambda client: client.api.delete_object(Bucket=bucket, Key=key))


def _split(uri: str) -> tuple[str, str]:
    """Bucket and key. Nothing in a key is special: `?`, `#` and `%` stand for themselves."""
    return uri.removeprefix("s3://").partition("/")[::2]


def _page(reply: dict[str, Any], prefix: str) -> Page:
    objects = (entry for entry in reply.get("Contents", ()) if not entry["Key"].endswith("/"))
    return Page(
        {entry["Key"].removeprefix(prefix): Stamp(entry["Size"], _version(entry.get("ETag", ""))) for entry in objects},
        [entry["Prefix"].removeprefix(prefix)[:-1] for entry in reply.get("CommonPrefixes", ())],
        last=not reply.get("IsTruncated"),
    )


def _version(etag: str) -> str:
    """Stores quote an ETag in some replies and not in others."""
    return etag.removeprefix("W/").strip('"')


def _read_once(uri: str, size: int, version: str, offset: int, view: memoryview, client: Client) -> None:
    (bucket, key), condition = _split(uri), {"IfMatch": f'"{version}"'} if version else {}
    reply = client.api.get_object(Bucket=bucket, Key=key, Range=f"bytes={offset}-{offset + len(view) - 1}", **condition)
    with closing(reply["Stream"]) as stream, current_stop().interrupting(stream.shutdown):
        # With no Content-Range, the server has ignored our range and is sending the whole object.
        span = re.match(r"bytes (\d+)-\d+/(\d+)?", reply.get("ContentRange", ""))
        start, total = (int(span[1]), int(span[2] or size)) if span else (0, reply.get("ContentLength") or size)
        if total != size or (version and _version(reply.get("ETag") or version) != version):
            raise changed(uri)  # the server has ignored If-Match
        if start > offset:
            raise ConnectionError("another range was sent")
        for _ in _pieces(stream, offset - start, client.timeout):
            pass
        for piece in _pieces(stream, len(view), client.timeout):
            view[: len(piece)], view = piece, view[len(piece) :]


def _pieces(stream: Any, count: int, timeout: float) -> Iterator[bytes]:
    """The next `count` bytes of a body. One that only trickles counts as stalled, as a silent one does."""
    deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS
    while count:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (piece := stream.read1(min(count, _PIECE), decode_content=False)):
            raise ConnectionError("the body ended early")
        yield piece
        count, owed = count - len(piece), owed - len(piece)
        if owed <= 0:
            deadline, owed = time.monotonic() + timeout, _LEAST_PROGRESS


def _retry(uri: str, request: Callable[[Client], _T]) -> _T:
    # These import boto3, which is slow.
    from dali_torch.storage.s3 import client as s3_client
    from dali_torch.storage.s3.faults import FAULTS, diagnose

    attempts = positive_number("DALI_TORCH_S3_ATTEMPTS", ATTEMPTS)
    attempt, stop = 0, current_stop()
    while True:
        stop.pause()
        attempt += 1
        client = None
        try:
            client = s3_client.current()
            result = request(client)
            client.served = True
            _reached.add(client.endpoint)
            return result
        except FAULTS as error:
            fault = diagnose(error, client.endpoint, client.anonymous) if client else diagnose(error)
        if client and client.anonymous and fault.kind is Denied:
            # A busy metadata service looks like having no credentials.
            fault = replace(fault, expired=True)
            allowed = attempts if client.had_credentials else 1 if client.served else LOOK_UPS_IF_NEVER_FOUND
        elif fault.unreachable and not (client.endpoint in _reached if client else _reached):
            allowed = ATTEMPTS_IF_NEVER_REACHED if fault.transient else 1
        else:
            allowed = attempts if fault.transient else 1
        if attempt >= min(allowed, attempts):
            # Outside the handler, because the library's own error can quote tokens and passwords.
            raise fault.error(uri, attempt)
        if fault.expired and client:
            s3_client.forget(client)
        if attempt > 1:  # the usual first fault is an idle connection that the server has closed
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt - 2, 16), LONGEST_PAUSE_SECONDS)
            stop.pause(pause * _jitter.uniform(0.5, 1))
