"""A loopback proxy in front of an S3 server, which adds delay, counts requests and injects faults.

As a process of its own: `python -m tests.s3_proxy UPSTREAM --delay 0.02` prints its URL, serves its counts as JSON at
/_counts, and ends when its standard input does.
"""

import argparse
import http.client
import json
import socket
import struct
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REFUSALS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "bad-key": (403, "InvalidAccessKeyId"),
    "invalid": (400, "InvalidRequest"),
    "moved": (301, "PermanentRedirect"),
}
# "truncated" is half the bytes under a length that fits them, and "trickle" sends the second half a byte at a time.
BROKEN_BODIES = ("reset", "short", "truncated", "stall", "trickle")
DAMAGE = ("flip",)  # a bit is flipped at byte 2 of the body and at its middle
IGNORED_HEADERS = {"ignore-range": "Range", "ignore-if-match": "If-Match"}
TRANSIENT_FAULTS = ("500", "503", "expired", "reset", "short", "truncated", "stall")


def loopback(url):
    address = urlsplit(url)
    if address.scheme != "http" or address.hostname not in ("127.0.0.1", "localhost", "::1"):
        raise ValueError(f"{url} is not an http:// endpoint on loopback")
    return address


@dataclass
class Rule:
    fault: str
    times: int | None
    method: str | None
    match: str
    after: int
    every: int
    seen: int = 0
    fired: int = 0

    def fires(self, method, text):
        if self.method not in (None, method) or self.match not in text or self.fired == self.times:
            return False
        self.seen += 1
        fires = self.seen > self.after and (self.seen - self.after) % self.every == 0
        self.fired += fires
        return fires


class Proxy(ThreadingHTTPServer):
    """Serves at `url` inside `with`. Listings count under the method "LIST", and keys are "bucket/key"."""

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0):
        self.upstream, self.delay = loopback(upstream), delay
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = Counter(), Counter()  # by (method, key)
        self.clients, self.connections = set(), 0
        self.lock, self._rules = threading.Lock(), []

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self._thread.join()
        self.hang_up()
        self.server_close()

    def inject(self, fault, times=1, *, method="GET", match="", after=0, every=1):
        """Spoil `times` requests (None: no end) of `method` (None: any) that hold `match` in their URL or headers.

        The first `after` of them pass, and then one in `every` is spoilt. The result's `fired` counts those.
        """
        if fault not in (*REFUSALS, *BROKEN_BODIES, *DAMAGE, *IGNORED_HEADERS):
            raise ValueError(f"unknown fault {fault!r}")
        self._rules.append(Rule(fault, times, method, match, after, every))
        return self._rules[-1]

    def count(self, method=None, match=""):
        """Requests of `method` whose key holds `match`."""
        return self._total(self.requests, method, match)

    def bytes(self, method="GET", match=""):
        """Bytes in the bodies of the server's replies to those requests."""
        return self._total(self.sent, method, match)

    def reset(self):
        """Forget counts and faults."""
        with self.lock:
            for collection in (self.requests, self.sent, self._rules):
                collection.clear()

    def hang_up(self):
        """Close every connection, as servers do with idle ones."""
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def admit(self, method, key, text):
        """Count a request, and give its fault, if any."""
        with self.lock:
            self.requests[method, key] += 1
            return next((rule.fault for rule in self._rules if rule.fires(method, text)), None)

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)

    def _total(self, counter, method, match):
        with self.lock:
            return sum(n for (kind, key), n in counter.items() if method in (None, kind) and match in key)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
        self.server.clients.add(self.connection)
        try:
            with closing(http.client.HTTPConnection(self.server.upstream.netloc, timeout=60)) as self.upstream:
                super().handle()
        finally:
            self.server.clients.discard(self.connection)

    def log_message(self, *arguments):
        """Requests are counted, not logged."""

    def do_GET(self):
        proxy, (path, _, query) = self.server, self.path.partition("?")
        if path == "/_counts":
            with proxy.lock:
                rows = [(*name, count, proxy.sent[name]) for name, count in proxy.requests.items()]
            return self._reply(200, {}, json.dumps(rows).encode())
        is_listing = self.command == "GET" and ("list-type=" in query or "prefix=" in query)
        name = "LIST" if is_listing else self.command, unquote(path[1:])
        fault = proxy.admit(*name, f"{unquote(self.path)}\n{self.headers}")
        time.sleep(proxy.delay)
        if fault in REFUSALS:
            return self._refuse(*REFUSALS[fault])
        if fault in IGNORED_HEADERS:
            del self.headers[IGNORED_HEADERS[fault]]
        response = self._forward()
        headers, body = {key.title(): value for key, value in response.getheaders()}, response.read()
        with proxy.lock:
            proxy.sent[name] += len(body)
        if fault in DAMAGE:
            body = bytearray(body)
            body[2] ^= 1
            body[len(body) // 2] ^= 1
        if fault in BROKEN_BODIES:
            return self._break(fault, response.status, headers, body)
        self._reply(response.status, headers, body, headers.get("Content-Length") if self.command == "HEAD" else None)

    do_HEAD = do_GET

    def _forward(self):
        # Host is passed on as it came, because it is signed.
        for last in (False, True):
            try:
                self.upstream.request(self.command, self.path, headers=dict(self.headers))
                return self.upstream.getresponse()
            except ConnectionError:  # the server has closed an idle connection
                self.upstream.close()
                if last:
                    raise

    def _refuse(self, status, code):
        # S3 too quotes the request's credentials in some of its errors.
        echo = f"{unquote(self.path).replace('&', ' ')} {self.headers.get('X-Amz-Security-Token')}"
        body = f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode()
        self._reply(status, {"x-amz-bucket-region": "eu-west-1"} if status == 301 else {}, body)

    def _break(self, fault, status, headers, body):
        self._reply(status, headers, body[: len(body) // 2], None if fault == "truncated" else len(body))
        self.close_connection = True
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        elif fault == "trickle":
            for byte in body[len(body) // 2 :]:
                self.wfile.write(bytes([byte]))
                time.sleep(0.02)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def _reply(self, status, headers, body, length=None):
        self.send_response_only(status)
        for key, value in headers.items():
            if key not in ("Connection", "Content-Length", "Transfer-Encoding"):
                self.send_header(key, value)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds added to each request")
    arguments = parser.parse_args()
    with Proxy(arguments.upstream, arguments.delay) as proxy:
        print(proxy.url, flush=True)
        sys.stdin.read()
