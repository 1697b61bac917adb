"""This process's S3 clients, and a cheap GET.

boto3 spends Python time on every call and copies every body. So a GET goes to a URL that boto3 presigned, over
`http.client`, which reads from the socket straight into the caller's buffer and logs no URL. Where that does not work
(a proxy, a policy against presigned URLs, a redirect), boto3 makes the request.
"""

from __future__ import annotations

import http.client
import os
import re
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, InvalidConfigError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from dali_torch.environment import positive_number
from dali_torch.storage.s3.faults import is_transient
from dali_torch.storage.stop import current_stop

CONNECTIONS = 64
TIMEOUT_SECONDS = 20
# boto3 renews credentials at least ten minutes before they expire, so a URL that is signed this often stays good.
_RESIGN_SECONDS = 300
_MOST_URLS = 8192
_VARIABLES = ("AWS_", "DALI_TORCH_S3_TIMEOUT")  # How the names of those that a client depends on begin.


@dataclass(frozen=True)
class Reply:
    """A GET whose headers have arrived."""

    content_range: str | None
    length: int | None
    etag: str | None
    readinto: Callable[[memoryview], int]


class Client:
    """Connections to one endpoint and region, with one source of credentials. Thread-safe, but not fork-safe."""

    def __init__(self, region: str | None) -> None:
        self._timeout = positive_number("DALI_TORCH_S3_TIMEOUT", TIMEOUT_SECONDS)
        core = botocore.session.Session()
        session = boto3.Session(botocore_session=core, region_name=region)
        self.anonymous = session.get_credentials() is None
        self.served = False  # whether any request has succeeded
        config = Config(
            signature_version=UNSIGNED if self.anonymous else None,
            retries={"mode": "standard", "total_max_attempts": 1},  # our own retries also cover the body
            max_pool_connections=CONNECTIONS,
            connect_timeout=self._timeout,
            read_timeout=self._timeout,
            response_checksum_validation="when_required",  # some stores send the whole object's sum with a range
        )
        try:
            self.api = session.client("s3", config=config)
            # Unless told otherwise, boto3 presigns with version 2, which most stores no longer accept.
            version = Config(signature_version=UNSIGNED if self.anonymous else "s3v4")
            self._signer = session.client("s3", config=config.merge(version))
            address = urlsplit(self.api.meta.endpoint_url)
            self._tls = _tls_context(core.get_config_variable("ca_bundle")) if address.scheme == "https" else None
        except (ValueError, OSError):
            raise InvalidConfigError(error_msg="the endpoint or the CA bundle is not valid") from None
        self.endpoint = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        self._proxied = address.scheme in get_environ_proxies(self.endpoint)
        self._indirect: set[str] = set()  # buckets that only boto3 can read
        self._urls: dict[tuple[str, str], str] = {}
        self._urls_since = time.monotonic()
        self._idle: dict[str, list[http.client.HTTPConnection]] = {}
        weakref.finalize(self, _close_all, self._idle)

    @contextmanager
    def get(self, bucket: str, key: str, span: str, etag: str) -> Iterator[Reply]:
        """One attempt at a range of an object. `etag` may be empty."""
        with ExitStack() as stack:
            reply = None
            if not self._proxied and bucket not in self._indirect:
                reply = stack.enter_context(self._get_directly(bucket, key, span, etag))
            if reply is None:
                reply = stack.enter_context(self._get_with_boto3(bucket, key, span, etag))
                self._indirect.add(bucket)
            yield reply

    @contextmanager
    def _get_with_boto3(self, bucket: str, key: str, span: str, etag: str) -> Iterator[Reply]:
        response = self.api.get_object(Bucket=bucket, Key=key, Range=span, **({"IfMatch": etag} if etag else {}))

        def readinto(view: memoryview) -> int:
            data = response["Body"].read(len(view))
            view[: len(data)] = data
            return len(data)

        with closing(response["Body"]):
            yield Reply(response.get("ContentRange"), response.get("ContentLength"), response.get("ETag"), readinto)

    @contextmanager
    def _get_directly(self, bucket: str, key: str, span: str, etag: str) -> Iterator[Reply | None]:
        """Gives None for a refusal, which boto3 will either overcome or explain."""
        url = urlsplit(self._url(bucket, key))
        host = url.netloc.rpartition("@")[2].removesuffix(":443" if url.scheme == "https" else ":80")
        idle = self._idle.setdefault(host, [])
        with ExitStack() as cleanup, ExitStack() as watch:
            connection = self._connection(idle, url.scheme, host)
            cleanup.callback(connection.close)
            response = None
            try:
                headers = {"Range": span, "If-Match": etag} if etag else {"Range": span}
                connection.request("GET", f"{url.path}?{url.query}".removesuffix("?"), headers=headers)
                watch.enter_context(current_stop().watching(connection.sock))
                response = cleanup.enter_context(connection.getresponse())
            except OSError as error:
                _close(idle)  # they have waited longer than this one, and each would cost an attempt
                if not isinstance(error, ssl.SSLCertVerificationError):
                    raise
            if response is None or response.status not in (200, 206):
                if response is not None:
                    self._learn_from_refusal(bucket, response)
                yield None
                return
            header = response.getheader
            yield Reply(header("Content-Range"), response.length, header("ETag"), response.readinto)
            watch.close()
            if response.isclosed() and not response.will_close and len(idle) < CONNECTIONS:
                cleanup.pop_all()
                idle.append(connection)

    def _learn_from_refusal(self, bucket: str, response: http.client.HTTPResponse) -> None:
        match = re.search(rb"<Code>(\w+)</Code>", response.read(4096))
        code = match[1].decode() if match else ""
        if is_transient(response.status, code):
            details = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": response.status}}
            raise ClientError(details, "GetObject")
        region = response.getheader("x-amz-bucket-region")
        if region and region != self.api.meta.region_name:
            _regions[bucket] = region

    def _url(self, bucket: str, key: str) -> str:
        if time.monotonic() - self._urls_since > _RESIGN_SECONDS or len(self._urls) > _MOST_URLS:
            self._urls, self._urls_since = {}, time.monotonic()
        urls = self._urls
        if (bucket, key) not in urls:
            urls[bucket, key] = self._signer.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
        return urls[bucket, key]

    def _connection(self, idle: list[http.client.HTTPConnection], scheme: str, host: str) -> http.client.HTTPConnection:
        with suppress(IndexError):
            return idle.pop()
        if scheme == "https":
            return http.client.HTTPSConnection(host, timeout=self._timeout, context=self._tls)
        return http.client.HTTPConnection(host, timeout=self._timeout)


def _tls_context(bundle: str | None) -> ssl.SSLContext:
    """Trusts the authorities that boto3 trusts."""
    path = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or get_cert_path(True)
    return ssl.create_default_context(capath=path) if os.path.isdir(path) else ssl.create_default_context(cafile=path)


def _close(connections: list[http.client.HTTPConnection]) -> None:
    with suppress(IndexError):  # other threads take from the list too
        while True:
            connections.pop().close()


def _close_all(idle: dict[str, list[http.client.HTTPConnection]]) -> None:
    for connections in idle.values():
        _close(connections)


_lock = threading.Lock()
_clients: dict[tuple[str | None, ...], Client] = {}
_regions: dict[str, str] = {}  # of the buckets that have turned out to be outside the configured region


def for_bucket(bucket: str) -> Client:
    """The client for the environment as it is now."""
    region = _regions.get(bucket)
    key = (region, *(f"{name}={os.environ[name]}" for name in list(os.environ) if name.startswith(_VARIABLES)))
    with _lock:
        if key not in _clients:
            # Clients of earlier environments would only hold connections open.
            for stale in [other for other in _clients if other[1:] != key[1:]]:
                del _clients[stale]
            _clients[key] = Client(region)
        return _clients[key]


def forget(client: Client) -> None:
    """Have the next request look for credentials afresh. Many threads may report one client: it is replaced once."""
    with _lock:
        for key in [key for key, other in _clients.items() if other is client]:
            del _clients[key]


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_after_fork)
