"""A data set on loopback, with each request delayed and counted. S3 is a real server behind a proxy."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import psutil

from benchmarks.environments import ROOT, UnavailableError
from benchmarks.jobs import S3_PREFIX, Data
from benchmarks.runner import Counters
from benchmarks.suites.shards import PREFIX, ShardJob
from tests import cloud_server, clouds, s3

DELAY = 0.020


@contextmanager
def server() -> Iterator[tuple[str, int]]:
    """Its URL and process id. It lives until the standard input of `cat` closes."""
    command = [ROOT / ".ci" / "s3-server", "sh", "-c", "echo $DALI_TORCH_TEST_S3 $DALI_TORCH_TEST_S3_PID; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        if not (line := script.stdout.readline()):
            raise UnavailableError(".ci/s3-server did not start")
        url, pid = line.split()
        yield url, int(pid)


@contextmanager
def serve(data: Data, folder: str = "records") -> Iterator[tuple[dict[str, str], Counters]]:
    """Gives the variables that lead a contender to the data, and the counters of the server and the proxy."""
    with server() as (url, pid), s3.Bucket(url) as bucket, s3.proxy_process(url, DELAY) as proxy:
        prefix = bucket.upload(data.path / folder, f"{folder}/")
        os.sync()

        def counters() -> dict[str, float]:
            gets, size = (sum(n for (method, _), n in c.items() if method == "GET") for c in proxy.counts())
            return {"gets": gets, "bytes": size, "server_cpu": cpu_seconds(pid) + cpu_seconds(proxy.pid)}

        places = {S3_PREFIX: prefix, PREFIX: f"s3://{bucket.name}", "DALI_TORCH_TEST_S3": url}
        yield s3.environment(proxy.url) | places, counters


@contextmanager
def serve_layouts(job: ShardJob) -> Iterator[tuple[dict[str, str], Counters]]:
    """`serve`, for any store. Those other than S3 are played by the tests' own server."""
    if job.store == "s3":
        with serve(job.data, job.layout) as served:
            yield served
        return
    command = [sys.executable, "-I", cloud_server.__file__, job.data.path, f"--delay={DELAY}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        url = process.stdout.readline().strip()

        def counters() -> dict[str, float]:
            with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request("GET", "/_counts")
                return json.load(connection.getresponse()) | {"server_cpu": cpu_seconds(process.pid)}

        yield clouds.environment(url) | {PREFIX: cloud_server.root(job.store, url), "HF_HUB_OFFLINE": "0"}, counters


def cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system
