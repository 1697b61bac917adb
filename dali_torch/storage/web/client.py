"""One GET through urllib3, and what a failed one means.

Messages hold a status or an error's class and never its text, which can quote a signed link.
"""

from __future__ import annotations

import http.client
import os
import re
import ssl
import urllib.request
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from dali_torch.storage.errors import Denied, NotFound
from dali_torch.storage.requests import CONNECTIONS, Fault, is_transient, stall_seconds

FAULTS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)
_HOSTS = 32
_LONGEST_WAIT = 300  # Seconds. The hub counts requests in windows of this length.
_SETTINGS = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY", "SSL_CERT_FILE")


class Refused(Exception):
    """A request failed, and the server has asked for a `wait` of so many seconds before the next."""

    def __init__(self, fault: Fault, wait: float = 0) -> None:
        self.fault, self.wait = fault, wait


def origin_of(url: str) -> str:
    address = urlsplit(url)
    return f"{address.scheme}://{address.netloc.rpartition('@')[2]}".lower()


def get(url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    """The reply, with its body unread. It is neither retried nor redirected."""
    pool = _pool(origin_of(url), os.getpid(), *map(os.environ.get, _SETTINGS))
    headers = {"User-Agent": "dali_torch", "Accept-Encoding": "identity", **headers}
    options: dict[str, Any] = {"retries": False, "redirect": False, "preload_content": False, "decode_content": False}
    return pool.urlopen("GET", url, headers=headers, timeout=stall_seconds(), **options)


@lru_cache(_HOSTS)
def _pool(origin: str, *settings: object) -> urllib3.PoolManager:
    """`settings` are what else it depends on: a forked process must not use its parent's connections."""
    scheme, _, host = origin.partition("://")
    # One context for all connections, since loading the certificates takes tens of milliseconds.
    context = ssl.create_default_context() if scheme == "https" else None
    options: dict[str, Any] = {"maxsize": CONNECTIONS, "ssl_context": context}
    if not (proxy := urllib.request.getproxies().get(scheme)) or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(**options)
    address = urlsplit(proxy := proxy if "://" in proxy else f"http://{proxy}")
    login = address.username and unquote(f"{address.username}:{address.password or ''}")
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login), **options)


def discard(reply: urllib3.BaseHTTPResponse) -> None:
    """A short body is read, so that the connection can be used again."""
    if (left := reply.length_remaining) is not None and left <= 64 << 10:
        reply.drain_conn()
    else:
        reply.close()
    reply.release_conn()


def refusal(status: int, headers: Any, server: str, advice: str) -> Refused:
    """`advice` says how to get access."""
    answer = f"{server} answered {status}"
    if is_transient(status):
        asked = re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
        asked = asked or (re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", "")) if status == 429 else None)
        fault = Fault(f"{answer}: it is failing or overloaded. Try again later.", transient=True)
        return Refused(fault, min(int(asked[1]), _LONGEST_WAIT) if asked else 0)
    if status in (400, 401, 403, 409):  # Signatures that do not fit get a 400, and Azure's private accounts a 409.
        return Refused(Fault(f"{answer}: access is denied. {advice}", Denied, expired=True))
    if status in (404, 410):
        return Refused(Fault(f"{answer}: there is no such file. Check the name.", NotFound))
    return Refused(Fault(f"{answer}, which a server of files should not. Check the address."))


def diagnose(error: BaseException, server: str) -> Fault:
    name, errors = type(error).__name__, urllib3.exceptions
    if isinstance(error, errors.SSLError | ssl.SSLError):
        cause = f"TLS with {server} failed. Check its scheme, and set SSL_CERT_FILE if its certificate is private."
        return Fault(cause, transient=True, unreachable=True)
    if isinstance(error, errors.ConnectTimeoutError | errors.ProxyError):
        cause = f"{server} cannot be reached ({name}). Check the address, the network and any proxy."
        return Fault(cause, transient=True, unreachable=True)
    if isinstance(error, TimeoutError | errors.ReadTimeoutError):
        return Fault(f"{server} stalled. Check the network, or raise DALI_TORCH_S3_TIMEOUT.", transient=True)
    if isinstance(error, errors.LocationValueError):
        return Fault("it is not a valid address, or leads to one that is not. Check it.")
    return Fault(f"the reply from {server} was cut short ({name}). Check the network.", transient=True)
