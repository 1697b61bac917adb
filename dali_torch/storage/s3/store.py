"""What we ask of S3: a listing, an object's size and version, a range of its bytes, and to store or delete it."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from dali_torch.environment import positive_number
from dali_torch.errors import DataError
from dali_torch.storage.errors import Denied, changed
from dali_torch.storage.stop import current_stop

if TYPE_CHECKING:
    from dali_torch.storage.s3.client import Client, Reply

SCHEME = "s3://"
ATTEMPTS = 10
ATTEMPTS_IF_NEVER_REACHED = 3
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 8.0

_T = TypeVar("_T")
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs in forked processes
_reached: set[str] = set()  # endpoints that have answered, and so are worth waiting for


@dataclass(frozen=True)
class Page:
    """Part of a listing. Names are relative to the folder."""

    files: list[tuple[str, int, str]]  # name, size, version
    folders: list[str]
    last: bool


def split(uri: str) -> tuple[str, str]:
    """Bucket and key. Nothing in a key is special: `?`, `#` and `%` stand for themselves."""
    bucket, _, key = uri.removeprefix(SCHEME).partition("/")
    if "@" in bucket or (":" in bucket and "@" in key):
        raise DataError("An s3:// URI cannot hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if not bucket:
        raise DataError("it names no bucket. Write s3://bucket/key.", uri)
    return bucket, key


def head(uri: str) -> tuple[int, str]:
    """The size and version of an object."""
    bucket, key = split(uri)
    reply = _retry(uri, lambda client: client.api.head_object(Bucket=bucket, Key=key))
    if "ContentLength" not in reply:
        raise DataError("the server gave no size for it, as S3 would. Check the endpoint.", uri)
    return reply["ContentLength"], _version(reply.get("ETag", ""))


def list_pages(folder: str, stem: str) -> Iterator[Page]:
    """What lies directly in `folder`, which ends with a slash, and begins with `stem`. In no particular order."""
    bucket, prefix = split(folder)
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


def read_into(uri: str, size: int, version: str, offset: int, view: memoryview) -> None:
    """Fill a non-empty `view` of bytes from `offset` of the object, which must still have this size and version."""
    _retry(uri, partial(_read_once, uri, size, version, offset, view))


def upload(path: str, uri: str) -> None:
    def attempt(client: Client) -> None:
        with open(path, "rb") as file:
            client.api.upload_fileobj(file, *split(uri))

    _retry(uri, attempt)


def delete(uri: str) -> None:
    bucket, key = split(uri)
    _retry(uri, lambda client: client.api.delete_object(Bucket=bucket, Key=key))


def _page(reply: dict[str, Any], prefix: str) -> Page:
    objects = (entry for entry in reply.get("Contents", ()) if not entry["Key"].endswith("/"))
    return Page(
        [(entry["Key"].removeprefix(prefix), entry["Size"], _version(entry.get("ETag", ""))) for entry in objects],
        [entry["Prefix"].removeprefix(prefix)[:-1] for entry in reply.get("CommonPrefixes", ())],
        last=not reply.get("IsTruncated"),
    )


def _version(etag: str) -> str:
    """Stores quote an ETag in some replies and not in others."""
    return etag.removeprefix("W/").strip('"')


def _read_once(uri: str, size: int, version: str, offset: int, view: memoryview, client: Client) -> None:
    with client.get(*split(uri), f"bytes={offset}-{offset + len(view) - 1}", version and f'"{version}"') as reply:
        # With no Content-ByteRange, the server has ignored our range and is sending the whole object.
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

    bucket, attempts = split(uri)[0], positive_number("DALI_TORCH_S3_ATTEMPTS", ATTEMPTS)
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
