"""The store of `s3://` URIs. Each request is retried while its fault may pass."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dali_torch.errors import DataError
from dali_torch.storage.errors import Denied, NotFound, Unsupported, changed
from dali_torch.storage.requests import ATTEMPTS_IF_NEVER_REACHED, back_off, fill, most_attempts, plain_etag, skip
from dali_torch.storage.stop import current_stop
from dali_torch.storage.store import Page, Stamp

if TYPE_CHECKING:
    from dali_torch.storage.s3.client import Client

LOOK_UPS_IF_NEVER_FOUND = 4  # of credentials, when an unsigned request is denied

_T = TypeVar("_T")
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
        return Stamp(reply["ContentLength"], plain_etag(reply.get("ETag", "")))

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
        {
            entry["Key"].removeprefix(prefix): Stamp(entry["Size"], plain_etag(entry.get("ETag", "")))
            for entry in objects
        },
        [entry["Prefix"].removeprefix(prefix)[:-1] for entry in reply.get("CommonPrefixes", ())],
        last=not reply.get("IsTruncated"),
    )


def _read_once(uri: str, size: int, version: str, offset: int, view: memoryview, client: Client) -> None:
    reply = client.get(*_split(uri), version, f"bytes={offset}-{offset + len(view) - 1}")
    with closing(reply) as stream, current_stop().interrupting(stream.shutdown):
        # With no Content-Range, the server has ignored our range and is sending the whole object.
        span = re.match(r"bytes (\d+)-\d+/(\d+)?", reply.headers.get("Content-Range", ""))
        start, total = (int(span[1]), int(span[2] or size)) if span else (0, reply.length_remaining or size)
        if total != size or (version and plain_etag(reply.headers.get("ETag") or version) != version):
            raise changed(uri)  # the server has ignored If-Match
        if start > offset:
            raise ConnectionError("another range was sent")
        skip(offset - start, stream, client.timeout)
        fill(view, stream, client.timeout)


def _retry(uri: str, request: Callable[[Client], _T]) -> _T:
    # These import boto3, which is slow.
    from dali_torch.storage.s3 import client as s3_client
    from dali_torch.storage.s3.faults import FAULTS, diagnose

    attempts = most_attempts()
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
        back_off(attempt)
