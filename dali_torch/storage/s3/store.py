"""The store of `s3://` URIs. Each request is retried while its fault may pass."""

from __future__ import annotations

import random
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dali_torch.environment import positive_number
from dali_torch.errors import DataError
from dali_torch.storage.errors import Denied, NotFound, changed
from dali_torch.storage.stop import current_stop
from dali_torch.storage.store import Page, Stamp

if TYPE_CHECKING:
    from dali_torch.storage.s3.client import Client, Reply

ATTEMPTS = 10
ATTEMPTS_IF_NEVER_REACHED = 3
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 8.0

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
            reply = _retry(folder + stem, lambda client: client.api.list_objects_v2(**query))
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
    with client.get(*_split(uri), f"bytes={offset}-{offset + len(view) - 1}", version and f'"{version}"') as reply:
        # With no Content-Range, the server has ignored our range and is sending the whole object.
        span = re.match(r"bytes (\d+)-\d+/(\d+)?", reply.content_range or "")
        start, total = (int(span[1]), int(span[2] or size)) if span else (0, reply.length or size)
        if total != size or (version and reply.etag and _version(reply.etag) != version):
            raise changed(uri)  # the server has ignored If-Match
        if start > offset:
            raise ConnectionError("another range was sent")
        if start < offset:
            spare = memoryview(bytearray(min(offset - start, 1 << 20)))
            for position in range(start, offset, len(spare)):
                _fill(spare[: offset - position], reply)
        _fill(view, reply)


def _fill(view: memoryview, reply: Reply) -> None:
    while view:
        if not (count := reply.readinto(view)):
            raise ConnectionError("the body ended early")
        view = view[count:]


def _retry(uri: str, request: Callable[[Client], _T]) -> _T:
    # These import boto3, which is slow.
    from dali_torch.storage.s3 import client as s3_client
    from dali_torch.storage.s3.faults import FAULTS, diagnose

    bucket, attempts = _split(uri)[0], positive_number("DALI_TORCH_S3_ATTEMPTS", ATTEMPTS)
    attempt, stop = 0, current_stop()
    while True:
        stop.pause()
        attempt += 1
        client = None
        try:
            client = s3_client.for_bucket(bucket)
            result = request(client)
            client.served = True
            _reached.add(client.endpoint)
            return result
        except FAULTS as error:
            fault = diagnose(error, client.endpoint, client.anonymous) if client else diagnose(error)
        reached = client.endpoint in _reached if client else bool(_reached)
        if client and client.anonymous and fault.kind is Denied and attempt == 1 and not client.served:
            s3_client.forget(client)  # a busy metadata service looks like having no credentials
            continue
        hopeless = fault.unreachable and not reached and attempt >= ATTEMPTS_IF_NEVER_REACHED
        if not fault.transient or hopeless or attempt >= attempts:
            # Outside the handler, because the library's own error can quote tokens and passwords.
            raise fault.error(uri, attempt)
        if fault.expired and client:
            s3_client.forget(client)
        if attempt > 1:  # the usual first fault is an idle connection that the server has closed
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt - 2, 16), LONGEST_PAUSE_SECONDS)
            stop.pause(pause * _jitter.uniform(0.5, 1))
