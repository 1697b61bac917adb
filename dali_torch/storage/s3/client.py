"""This process's boto3 client. Importing boto3 is slow, so this module is imported on the first request."""

import copy
import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import InvalidConfigError

from dali_torch.environment import switch
from dali_torch.storage.requests import CONNECTIONS, stall_seconds

_VARIABLES = ("AWS_", "DALI_TORCH_S3_")  # How the names of those that a client depends on begin.
_SIGNED_SECONDS = 240  # How long a signature is used. S3 takes one for 15 minutes, and some stores for 5.
_MOST_SIGNED = 4096


class Client:
    """Connections to one endpoint, with one source of credentials. Thread-safe, but not fork-safe."""

    def __init__(self, had_credentials: bool) -> None:
        self.timeout = stall_seconds()
        session = boto3.Session()
        self.anonymous = session.get_credentials() is None
        self.had_credentials = had_credentials or not self.anonymous  # whether it or a client before it found some
        self.served = False  # whether any request has succeeded
        config = Config(
            signature_version=UNSIGNED if self.anonymous else None,
            retries={"mode": "standard", "total_max_attempts": 1},  # our own retries also cover the body
            max_pool_connections=CONNECTIONS,
            connect_timeout=self.timeout,
            read_timeout=self.timeout,
            request_checksum_calculation="when_required",  # some stores refuse an upload that has checksum headers
            response_checksum_validation="when_required",  # some stores send the whole object's sum with a range
        )
        try:
            self.api = session.client("s3", config=config)
            address = urlsplit(self.api.meta.endpoint_url)
        except (ValueError, OSError):
            raise InvalidConfigError(error_msg="the endpoint is not valid") from None
        self.endpoint = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        self._signed: dict[tuple[str, str, str], tuple[Any, float]] = {}  # requests, and until when they serve
        self.api.meta.events.register("before-sign.s3.GetObject", _hide_range)
        self.api.meta.events.register_last("request-created.s3", _restore_range)
        self.api.meta.events.register("after-call.s3.GetObject", _add_exchange)
        if switch("DALI_TORCH_S3_REQUESTER_PAYS"):
            self.api.meta.events.register("before-parameter-build.s3", _agree_to_pay)

    def get(self, bucket: str, key: str, etag: str, span: str) -> Any:
        """urllib3's reply to a GET of the range `span`. Unlike boto3's, another thread can interrupt it.

        boto3 spends two thirds of a request's CPU time on building, signing and parsing. So an object's request is
        signed without its range, and sent again for other ranges. Any refusal is left to boto3 to follow or explain.
        """
        name = bucket, key, etag
        signed, until = self._signed.get(name, (None, 0))
        if time.monotonic() < until:
            request = copy.copy(signed)
            request.headers = {**signed.headers, "Range": span}
            reply = self.api._endpoint.http_session.send(request).raw
            if reply.status in (200, 206):
                return reply
            reply.close()
            reply.release_conn()
        self._signed.pop(name, None)
        until, condition = time.monotonic() + _SIGNED_SECONDS, {"IfMatch": f'"{etag}"'} if etag else {}
        request, reply = self.api.get_object(Bucket=bucket, Key=key, Range=span, **condition)["Exchange"]
        if len(self._signed) >= _MOST_SIGNED:
            self._signed.clear()
        signed = request.prepare()
        signed.headers = dict(signed.headers)
        self._signed[name] = signed, until
        return reply


def _hide_range(request: Any, **_: Any) -> None:
    if "Range" in request.headers:
        request.context["range"] = request.headers["Range"]
        del request.headers["Range"]


def _restore_range(request: Any, **_: Any) -> None:
    if "range" in request.context:
        request.headers["Range"] = request.context.pop("range")
        request.context["signed"] = request


def _add_exchange(http_response: Any, parsed: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    parsed["Exchange"] = context.pop("signed", None), http_response.raw


def _agree_to_pay(params: dict[str, Any], model: Any, **_: Any) -> None:
    if "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"


_lock = threading.Lock()
_client: Client | None = None
_settings: dict[str, str] = {}  # the variables that it was made with
_outdated = False


def current() -> Client:
    """The client for the environment as it is now."""
    global _client, _settings, _outdated
    settings = {name: os.environ.get(name, "") for name in os.environ if name.startswith(_VARIABLES)}
    with _lock:
        if _client is None or _outdated or settings != _settings:
            _client = Client(had_credentials=settings == _settings and _client is not None and _client.had_credentials)
            _settings, _outdated = settings, False
        return _client


def forget(client: Client) -> None:
    """Have the next request look for credentials afresh. Many threads may report one client: it is replaced once."""
    global _outdated
    with _lock:
        _outdated |= client is _client


def _after_fork() -> None:
    global _lock, _outdated
    _lock, _outdated = threading.Lock(), True


os.register_at_fork(after_in_child=_after_fork)
