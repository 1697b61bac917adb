"""An S3 server on loopback, and buckets in it, for tests and benchmarks.

The server is moto's, unless DALI_TORCH_TEST_S3 names one that is running (see .ci/s3-server). The fixtures `bucket` and
`proxy` come with `pytest_plugins = ["tests.s3"]`.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import s3_proxy
from tests.s3_proxy import Proxy, loopback

ACCESS_KEY, SECRET_KEY, REGION = "testing", "testing-secret", "us-east-1"


def environment(endpoint):
    """The variables that send boto3 to `endpoint`, with the dummy keys, and nowhere else."""
    loopback(endpoint)
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost,::1",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server():
    """Gives the URL of an S3 server."""
    if endpoint := os.environ.get("DALI_TORCH_TEST_S3"):
        loopback(endpoint)
        yield endpoint
        return
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_for(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _wait_for(port, process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise RuntimeError(f"The S3 server did not start. Run `{' '.join(process.args)}` to see why.")


class Bucket:
    """A new bucket, which exists inside `with`. Its own requests go straight to `endpoint`, past any proxy."""

    def __init__(self, endpoint):
        import boto3
        from botocore.config import Config

        loopback(endpoint)
        self.endpoint, self.name = endpoint, f"test-{uuid.uuid4().hex[:12]}"
        self.client = boto3.client(
            "s3",
            REGION,
            endpoint_url=endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(proxies={}, request_checksum_calculation="when_required"),
        )

    def __enter__(self):
        self.client.create_bucket(Bucket=self.name)
        return self

    def __exit__(self, *error):
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name):
            if objects := [{"Key": entry["Key"]} for entry in page.get("Contents", ())]:
                self.client.delete_objects(Bucket=self.name, Delete={"Objects": objects})
        self.client.delete_bucket(Bucket=self.name)
        self.client.close()

    def uri(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        """Store bytes, and give their URI."""
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return self.uri(key)

    def upload(self, folder, prefix=""):
        """Copy a folder's files to keys that begin with `prefix`, such as "train/", and give the prefix's URI."""
        paths = {
            prefix + path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()
        }
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda key: self.put(key, paths[key].read_bytes()), paths))
        return self.uri(prefix)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def make_public(self):
        """Let anybody read and list it."""
        resources = [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.client.put_bucket_policy(Bucket=self.name, Policy=policy)


@dataclass(frozen=True)
class ProxyProcess:
    url: str
    pid: int

    def counts(self):
        """Requests and bytes so far: two Counters by (method, "bucket/key")."""
        with closing(http.client.HTTPConnection(loopback(self.url).netloc)) as connection:
            connection.request("GET", "/_counts")
            rows = json.load(connection.getresponse())
        return tuple(Counter({(row[0], row[1]): row[column] for row in rows}) for column in (2, 3))


@contextmanager
def proxy_process(upstream, delay=0.0):
    """A proxy that shares no GIL with the code being measured."""
    command = [sys.executable, "-I", s3_proxy.__file__, upstream, "--delay", str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield ProxyProcess(process.stdout.readline().strip(), process.pid)
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3_server():
    with server() as endpoint:
        yield endpoint


@pytest.fixture
def proxy(s3_server, isolated, monkeypatch):
    """The code under test reaches the server through this."""
    with Proxy(s3_server) as proxy:
        for name, value in environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def bucket(s3_server, proxy):
    with Bucket(s3_server) as bucket:
        yield bucket
