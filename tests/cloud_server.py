"""One folder on loopback, as a web server, Google Cloud Storage, Azure and the Hugging Face hub would serve it.

Like the hub, it redirects large files to expiring links on another host, here a second port. As a process of its own:
`python -m tests.cloud_server FOLDER --delay 0.02` prints its URL, serves counts at /_counts, and ends with its input.
"""

import argparse
import base64
import hashlib
import json
import re
import sys
import threading
import time
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

ACCOUNT, ACCOUNT_KEY = "account", base64.b64encode(b"testing-secret").decode()
SMALL = 1000  # The hub keeps smaller files in git, and serves them itself.


class Seen(NamedTuple):
    port: int
    path: str
    headers: dict
    target: str  # The path as it came.


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


class Server(ExitStack):
    """`faults` spoil the next requests for a file's bytes: a status, "short", "stall" or "flip".

    `longest` caps the bytes of a range, and `page` is sent in place of a missing file.
    """

    def __init__(self, folder, delay=0.0, tls=None):
        super().__init__()
        self.folder, self.delay, self.tls = Path(folder), delay, tls
        self.seen, self.faults, self.sent, self.lock = [], [], 0, threading.Lock()
        self.longest, self.page = sys.maxsize, None
        self.ranges, self.token, self.signature = True, None, 0  # Raising `signature` expires the links given so far.

    def __enter__(self):
        self.url, self.other_url = self._listen(), self._listen()
        return self

    def _listen(self):
        listener = self.enter_context(_Listener(("127.0.0.1", 0), _Handler))
        listener.owner = self
        if self.tls:
            listener.socket = self.tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=(0.005,), daemon=True).start()
        self.callback(listener.shutdown)
        return f"http{'s' * bool(self.tls)}://127.0.0.1:{listener.server_port}"

    def uri(self, scheme, name=""):
        return f"{root(scheme, self.url)}/{name}"

    def count(self, part):
        return sum(part in each.path for each in self.seen)


def root(scheme, url):
    return {"gs": "gs://bucket", "az": "az://container", "hf": "hf://datasets/me/set"}.get(scheme, f"{url}/files")


def link(uri, url):
    """Where the server at `url` gives the file that a gs://, az:// or hf:// URI names."""
    scheme = uri.partition("://")[0]
    name = quote(uri.removeprefix(f"{root(scheme, url)}/"), safe="")
    return {
        "gs": f"{url}/download/storage/v1/b/bucket/o/{name}?alt=media",
        "az": f"{url}/{ACCOUNT}/container/{name}?sig=testing",
        "hf": f"{url}/datasets/me/set/resolve/main/{name}",
    }[scheme]


def _generation(file):
    return str(file.stat().st_mtime_ns)


def _hash(file):
    return hashlib.sha256(f"{file.name} {_generation(file)}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        """Requests are noted, not logged."""

    def do_GET(self):
        self.owner = owner = self.server.owner
        path, _, query = self.path.partition("?")
        self.query, self.body = dict(parse_qsl(query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/_counts":
            return self.json({"gets": len(owner.seen), "bytes": owner.sent})
        owner.seen.append(Seen(self.server.server_port, unquote(self.path), dict(self.headers), self.path))
        time.sleep(owner.delay)
        if owner.token and not path.startswith("/signed/") and owner.token not in self.headers.get("Authorization", ""):
            return self.reply(401 if "datasets" in path else 403, {"X-Error-Code": "GatedRepo"})
        for pattern, method in _ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return method(self, unquote(match[1] or "").strip("/"))
        self.reply(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers=None, body=b"", length=None):
        self.send_response_only(status)
        for name, value in {**(headers or {}), "Content-Length": len(body) if length is None else length}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def json(self, value):
        self.reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def file(self, name, headers=None):
        file, owner = self.owner.folder / name, self.owner
        file = file if file.is_file() else owner.page or file
        if not file.is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "x-ms-error-code": "BlobNotFound"})
        with owner.lock:
            fault = owner.faults.pop(0) if owner.faults else None
        if isinstance(fault, int):
            return self.reply(fault, {"Retry-After": "0"})
        size = stop = file.stat().st_size
        status, start = 200, 0
        headers = {"ETag": f'"{_generation(file)}"', "Last-Modified": formatdate(0, usegmt=True), **(headers or {})}
        if owner.ranges and (
            span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["x-ms-range"] or self.headers["Range"] or "")
        ):
            status, start, stop = 206, int(span[1]), min(int(span[2] or size) + 1, size, int(span[1]) + owner.longest)
            if start >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.reply(status, headers, length=stop - start)
        if self.command == "HEAD":
            return
        with owner.lock:
            owner.sent += stop - start
        with file.open("rb") as stream:
            if fault == "flip":
                self.wfile.write(bytes(byte ^ 1 for byte in stream.read()[start:stop]))
            elif count := (stop - start) // (2 if fault else 1):
                self.connection.sendfile(stream, start, count)
        self.close_connection |= fault in ("short", "stall")
        if fault == "stall":
            self.rfile.read(1)  # Until the client gives up.

    def moved(self, name, headers=None):
        link = f"{self.owner.other_url}/signed/{quote(name)}?signature=secret{self.owner.signature}"
        self.reply(302, {"Location": link, **(headers or {})})

    def signed(self, name):
        self.file(name) if self.query.get("signature") == f"secret{self.owner.signature}" else self.reply(403)

    def circle(self, name):
        self.reply(302, {"Location": f"/circle/{name}"})

    def listed(self, prefix):
        """The files and folders whose names go on from a prefix, up to the next slash."""
        folder, slash, stem = prefix.rpartition("/")
        paths = sorted((self.owner.folder / folder).iterdir()) if (self.owner.folder / folder).is_dir() else []
        return [(folder + slash + path.name, path) for path in paths if path.name.startswith(stem)]

    def google_media(self, name):
        file = self.owner.folder / name
        if not file.is_file() or self.query.get("generation", _generation(file)) != _generation(file):
            return self.reply(404)
        self.file(name, {"X-Goog-Generation": _generation(file), "ETag": "other"})

    def google_objects(self, name):
        def described(key, file):
            return {"name": key, "bucket": "bucket", "size": str(file.stat().st_size), "generation": _generation(file)}

        if name:
            file = self.owner.folder / name
            return self.json(described(name, file)) if file.is_file() else self.reply(404)
        found = self.listed(self.query.get("prefix", ""))
        items = [described(key, path) for key, path in found if path.is_file()]
        self.json({"kind": "storage#objects", "items": items, "prefixes": [f"{k}/" for k, p in found if p.is_dir()]})

    def azure(self, name):
        if not ("sig" in self.query or self.headers.get("Authorization")):
            return self.reply(409)
        if name:
            return self.file(name, {"x-ms-blob-type": "BlockBlob"})
        prefix = self.query.get("prefix", "")
        entries = "".join(
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{_generation(path)}</Etag><BlobType>BlockBlob"
            f"</BlobType><Content-Length>{path.stat().st_size}</Content-Length></Properties></Blob>"
            if path.is_file()
            else f"<BlobPrefix><Name>{escape(key)}/</Name></BlobPrefix>"
            for key, path in self.listed(prefix)
        )
        text = f"<Prefix>{escape(prefix)}</Prefix><Delimiter>/</Delimiter><Blobs>{entries}</Blobs><NextMarker/>"
        text = f'<?xml version="1.0"?><EnumerationResults ContainerName="container">{text}</EnumerationResults>'
        self.reply(200, {"Content-Type": "application/xml"}, text.encode())

    def hub_repository(self, _):
        self.json({"id": "me/set", "sha": "0" * 40})

    def hub_entry(self, key, path):
        if path.is_dir():
            return {"type": "directory", "path": key, "oid": "tree"}
        size = path.stat().st_size
        large = {"oid": "pointer", "lfs": {"oid": _hash(path), "size": size, "pointerSize": 130}}
        return {"type": "file", "path": key, "size": size, **(large if size >= SMALL else {"oid": _hash(path)})}

    def hub_tree(self, name):
        if not (self.owner.folder / name).is_dir():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        self.json([self.hub_entry(*each) for each in self.listed(f"{name}/" if name else "")])

    def hub_paths(self, _):
        keys = [value for key, value in parse_qsl(self.body.decode()) if key == "paths"]
        self.json([self.hub_entry(key, self.owner.folder / key) for key in keys if (self.owner.folder / key).exists()])

    def hub_file(self, name):
        if not (file := self.owner.folder / name).is_file():
            return self.file(name)
        tags = {"X-Linked-ETag": f'"{_hash(file)}"', "X-Linked-Size": file.stat().st_size, "X-Repo-Commit": "0" * 40}
        self.moved(name, tags) if file.stat().st_size >= SMALL else self.file(name, {"ETag": f'W/"{_hash(file)}"'})

    def hub_upload(self, _):
        self.json(
            {
                "files": [
                    {**each, "uploadMode": "regular", "shouldIgnore": False} for each in json.loads(self.body)["files"]
                ]
            }
        )

    def hub_commit(self, _):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                (self.owner.folder / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
        self.json({"commitUrl": f"{self.owner.url}/datasets/me/set/commit/0", "commitOid": "0" * 40})


_ROUTES = {
    r"/files/(.*)": _Handler.file,
    r"/moved/(.*)": _Handler.moved,
    r"/signed/(.*)": _Handler.signed,
    r"/circle/(.*)": _Handler.circle,
    r"/download/storage/v1/b/bucket/o/(.*)": _Handler.google_media,
    r"/storage/v1/b/bucket/o(/.*)?": _Handler.google_objects,
    rf"/{ACCOUNT}/container(/.*)?": _Handler.azure,
    r"/api/datasets/me/set(/revision/.*)?": _Handler.hub_repository,
    r"/api/datasets/me/set/tree/[^/]+(/.*)?": _Handler.hub_tree,
    r"/api/datasets/me/set/paths-info/(.*)": _Handler.hub_paths,
    r"/api/datasets/me/set/preupload/(.*)": _Handler.hub_upload,
    r"/api/datasets/me/set/commit/(.*)": _Handler.hub_commit,
    r"/datasets/me/set/resolve/[^/]+/(.*)": _Handler.hub_file,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds added to each request")
    arguments = parser.parse_args()
    with Server(arguments.folder, arguments.delay) as server:
        print(server.url, flush=True)
        sys.stdin.read()
