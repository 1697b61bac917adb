"""A data set in a real S3 server on loopback, behind a proxy that delays and counts the requests."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.environments import ROOT, UnavailableError
from benchmarks.jobs import S3_PREFIX, Data
from benchmarks.runner import Counters
from tests import s3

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
def serve(data: Data) -> Iterator[tuple[dict[str, str], Counters]]:
    """Gives the variables that lead a contender to the data, and the counters of the server and the proxy."""
    with server() as (url, pid), s3.Bucket(url) as bucket, s3.proxy_process(url, DELAY) as proxy:
        prefix = bucket.upload(data.path / "records", "records/")
        os.sync()

        def counters() -> dict[str, float]:
            gets, size = (sum(n for (method, _), n in c.items() if method == "GET") for c in proxy.counts())
            times = [psutil.Process(process).cpu_times() for process in (pid, proxy.pid)]
            return {"gets": gets, "bytes": size, "server_cpu": sum(t.user + t.system for t in times)}

        yield s3.environment(proxy.url) | {S3_PREFIX: prefix}, counters
