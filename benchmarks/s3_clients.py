"""Whole epochs from S3 with different clients making the GETs, and all else the same.

    pip install awscrt obstore
    .ci/s3-server python -m benchmarks.s3_clients pictures
    .ci/s3-server python -m benchmarks.s3_clients small_records

Requests go through a proxy that adds 20 ms. The clients take turns, an epoch each, and the table has their medians.
CPU time is that of the loader's processes: it leaves out the server's and the proxy's. Run one section at
a time: in a process forked for a second one, the CRT client hangs.
"""

import os
import statistics
import time
from collections import defaultdict
from functools import cache
from typing import Any
from unittest.mock import patch

import psutil
from awscrt import auth, http, s3
from obstore.store import S3Store

import dali_torch as dt
from benchmarks import data, script
from benchmarks.contenders import ours
from benchmarks.jobs import CRITEO, Job
from benchmarks.s3_costs import served
from dali_torch.storage.s3.store import S3
from dali_torch.storage.store import Stamp
from tests.s3 import ACCESS_KEY, REGION, SECRET_KEY

ROUNDS = 5


@cache
def crt_client(pid: int) -> Any:
    signing = s3.create_default_s3_signing_config(
        region=REGION, credential_provider=auth.AwsCredentialsProvider.new_static(ACCESS_KEY, SECRET_KEY)
    )
    return s3.S3Client(region=REGION, signing_config=signing, tls_mode=s3.S3RequestTlsMode.DISABLED)


def with_crt(_: S3, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
    """The client that boto3 uses for whole downloads. boto3 gives no way to ask it for a range."""
    headers = {
        "Host": os.environ["AWS_ENDPOINT_URL_S3"].removeprefix("http://"),
        "Range": f"bytes={offset}-{offset + len(view) - 1}",
        "If-Match": f'"{stamp.version}"',
    }
    request = http.HttpRequest("GET", uri.removeprefix("s3:/"), http.HttpHeaders(list(headers.items())))
    filled = 0

    def on_body(chunk: bytes, **_: Any) -> None:
        nonlocal filled
        view[filled : filled + len(chunk)] = chunk
        filled += len(chunk)

    client = crt_client(os.getpid())
    client.make_request(type=s3.S3RequestType.GET_OBJECT, request=request, on_body=on_body).finished_future.result()


@cache
def obstore_client(pid: int, bucket: str) -> Any:
    return S3Store(bucket, endpoint=os.environ["AWS_ENDPOINT_URL_S3"], client_options={"allow_http": True})


def with_obstore(_: S3, uri: str, stamp: Stamp, offset: int, view: memoryview) -> None:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    options = {"range": (offset, offset + len(view)), "if_match": f'"{stamp.version}"'}
    view[:] = memoryview(obstore_client(os.getpid(), bucket).get(key, options=options).bytes())


CLIENTS = {"boto3": S3.read_into, "AWS CRT": with_crt, "obstore": with_obstore}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def compare(job: Job) -> script.Table:
    with served(job.data.path / "records"):
        dataset, loaders, results = ours.dataset(job), {}, defaultdict(list)
        this = psutil.Process()
        for name, read_into in CLIENTS.items():
            others, loader = set(this.children()), dt.DataLoader(dataset, job.batch, shuffle=True)
            with patch.object(S3, "read_into", read_into):  # The processes that fetch are forked here, and keep it.
                sum(1 for _ in loader)
            loaders[name] = loader, [this, *set(this.children()) - others]
        for _ in range(ROUNDS):
            for name, (loader, processes) in loaders.items():
                start, cpu = time.perf_counter(), cpu_seconds(processes)
                sum(1 for _ in loader)
                results[name].append((len(dataset) / (time.perf_counter() - start), cpu_seconds(processes) - cpu))
        for loader, _ in loaders.values():
            loader.close()
    rows = []
    for name, epochs in results.items():
        rates, cpu = zip(*epochs, strict=True)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        rows.append([name, f"{statistics.median(rates):,.0f}", spread, f"{statistics.median(cpu):.2f}"])
    return [job.name, "Samples a second", "Range", "CPU seconds an epoch"], rows


def pictures(smoke: bool) -> script.Table:
    return compare(script.prepared("s3-train", smoke))


def small_records(smoke: bool) -> script.Table:
    job = Job("s3-criteo", CRITEO, "", batch=4096, source="s3")
    job = job.tiny() if smoke else job
    if not job.data.complete.exists():
        data.make(job.data)
    return compare(job)


if __name__ == "__main__":
    script.main(__doc__, pictures, small_records)
