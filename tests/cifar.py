"""Look-alikes of the official CIFAR archives, and a loopback server for them. Nothing here needs pytest.

archive = write_archive(folder, "CIFAR10", (train_pictures, train_labels), (test_pictures, test_labels))
trust(monkeypatch.setattr, archive)     # torchvision's md5s, and so ours, now are the look-alike's
"""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath

import numpy as np
import torchvision

CLASS_COUNTS = {"CIFAR10": 10, "CIFAR100": 100}
BINARY_FOLDERS = {"CIFAR10": "cifar-10-batches-bin", "CIFAR100": "cifar-100-binary"}


def random_split(name, count, seed=0):
    """Pictures, uint8 `[count, 32, 32, 3]`, and their labels."""
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (count, 32, 32, 3), np.uint8), random.integers(
        CLASS_COUNTS[name], size=count
    ).tolist()


def write_archive(folder, name, train=None, test=None, classes=None, *, binary=False, unpack=False):
    """Writes an archive with the official name into `folder`, and returns its path.

    `train` and `test` are `(pictures, labels)`; 50 and 20 random ones by default. `unpack` adds the unpacked folder.
    """
    files = cifar_files(name, train, test, classes, binary=binary)
    filename = getattr(torchvision.datasets, name).filename
    archive = Path(folder) / (filename.replace("python", "binary") if binary else filename)
    for path, content in {archive.name: pack(files), **(files if unpack else {})}.items():
        (archive.parent / path).parent.mkdir(parents=True, exist_ok=True)
        (archive.parent / path).write_bytes(content)
    return archive


def trust(set_attribute, archive):
    """Gives torchvision's class the md5s of a Python archive. Pass `monkeypatch.setattr`, or `setattr` in a script."""
    with tarfile.open(archive) as tar:
        md5s = {PurePosixPath(m.name).name: md5(tar.extractfile(m).read()) for m in tar if m.isfile()}
    known = torchvision.datasets.CIFAR10 if "batches.meta" in md5s else torchvision.datasets.CIFAR100
    set_attribute(known, "tgz_md5", md5(Path(archive).read_bytes()))
    set_attribute(known, "train_list", [[file, md5s[file]] for file, _ in known.train_list])
    set_attribute(known, "test_list", [[file, md5s[file]] for file, _ in known.test_list])
    set_attribute(known, "meta", {**known.meta, "md5": md5s[known.meta["filename"]]})


def md5(content):
    return hashlib.md5(content).hexdigest()


def cifar_files(name, train=None, test=None, classes=None, *, binary=False):
    """The contents of an archive, by path."""
    known = getattr(torchvision.datasets, name)
    classes = list(classes or (f"class_{number}" for number in range(CLASS_COUNTS[name])))
    splits = train or random_split(name, 50, seed=1), test or random_split(name, 20, seed=2)
    files = {}
    for (pictures, labels), listed in zip(splits, (known.train_list, known.test_list), strict=True):
        rows = np.asarray(pictures).transpose(0, 3, 1, 2).reshape(-1, 3072)
        parts = zip(listed, np.array_split(rows, len(listed)), np.array_split(labels, len(listed)), strict=True)
        for (file, _), data, fine in parts:
            columns = {"labels": fine} if name == "CIFAR10" else {"coarse_labels": fine // 5, "fine_labels": fine}
            if binary:
                files[f"{file}.bin"] = np.column_stack(
                    [*(c.astype(np.uint8) for c in columns.values()), data]
                ).tobytes()
            else:
                entries = {key: column.tolist() for key, column in columns.items()}
                filenames = [f"picture_{number}.png" for number in range(len(data))]
                files[file] = python2_pickle({"data": data, **entries, "batch_label": file, "filenames": filenames})
    if binary:
        files["batches.meta.txt" if name == "CIFAR10" else "fine_label_names.txt"] = "\n".join(
            [*classes, "\n"]
        ).encode()
    else:
        files[known.meta["filename"]] = python2_pickle({known.meta["key"]: classes})
    return {f"{BINARY_FOLDERS[name] if binary else known.base_folder}/{file}": data for file, data in files.items()}


def pack(files):
    """A .tar.gz of contents by path. The same files give the same bytes."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(stream.getvalue(), compresslevel=1, mtime=0)


def python2_pickle(value):
    """What Python 2's cPickle writes with protocol 2: strings are 8-bit, and arrays come from `numpy.core`."""
    memo = 0

    def put():
        nonlocal memo
        memo += 1
        return pickle.BINPUT + bytes([memo]) if memo < 256 else pickle.LONG_BINPUT + struct.pack("<I", memo)

    def named(module, name):
        return pickle.GLOBAL + f"{module}\n{name}\n".encode() + put()

    def each(items):
        return b"".join(map(dump, items))

    def dump(item):
        if item is None:
            return pickle.NONE
        if isinstance(item, int):
            return pickle.dumps(item, protocol=2)[2:-1]
        if isinstance(item, str | bytes):
            raw = item.encode("latin1") if isinstance(item, str) else item
            if len(raw) < 256:
                return pickle.SHORT_BINSTRING + bytes([len(raw)]) + raw + put()
            return pickle.BINSTRING + struct.pack("<i", len(raw)) + raw + put()
        if isinstance(item, tuple):
            if 1 <= len(item) <= 3:
                return each(item) + (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)[len(item) - 1]
            return pickle.MARK + each(item) + pickle.TUPLE
        if isinstance(item, list):
            groups = (pickle.MARK + each(item[at : at + 1000]) + pickle.APPENDS for at in range(0, len(item), 1000))
            return pickle.EMPTY_LIST + put() + b"".join(groups)
        if isinstance(item, dict):
            return pickle.EMPTY_DICT + put() + pickle.MARK + b"".join(map(each, item.items())) + pickle.SETITEMS
        if isinstance(item, np.dtype):
            call = named("numpy", "dtype") + dump((item.str[1:], 0, 1)) + pickle.REDUCE + put()
            return call + dump((3, item.str[0], None, None, None, -1, -1, 0)) + pickle.BUILD
        call = named("numpy.core.multiarray", "_reconstruct") + named("numpy", "ndarray") + each([(0,), "b"])
        call += pickle.TUPLE3 + pickle.REDUCE + put()
        return call + dump((1, item.shape, item.dtype, False, item.tobytes())) + pickle.BUILD

    return pickle.PROTO + b"\x02" + dump(value) + pickle.STOP


class Server(ThreadingHTTPServer):
    """Serves `content` at any path under `url`, on loopback, within a `with` block.

    Each request takes the next of `faults`: a status code; "stall" (half of the body, then silence until `release` is
    set); "cut" (half, then the connection closes); "corrupt"; "no-range"; or "no-length".
    """

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.content, self.faults, self.requests = content, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stalled, self.release = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
            return
        start = int(self.headers["Range"][len("bytes=") : -1]) if self.headers["Range"] and fault != "no-range" else 0
        body = server.content[start:][:: -1 if fault == "corrupt" else 1]
        self.send_response(206 if start else 200)
        if fault != "no-length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        try:
            self.wfile.write(body[: len(body) // 2])
            if fault == "stall":
                server.stalled.set()
                server.release.wait()
            if fault != "cut":
                self.wfile.write(body[len(body) // 2 :])
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *arguments):
        """Keeps the output of tests clean."""
