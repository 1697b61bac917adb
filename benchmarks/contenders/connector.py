"""s3torchconnector's client, under `webdataset`'s reader of tars."""

import os
from importlib.metadata import version
from typing import Any

from s3torchconnector import S3ClientConfig
from s3torchconnector._s3client import S3Client

from benchmarks.batches import Run
from benchmarks.contenders import wds
from benchmarks.suites.shards import ShardJob

VERSION = f"s3torchconnector {version('s3torchconnector')}"


def variants(job: ShardJob) -> list[dict[str, Any]]:
    return [{}]


def build(job: ShardJob) -> Run:
    settings = S3ClientConfig(force_path_style=True)
    client = S3Client(
        os.environ["AWS_DEFAULT_REGION"], endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=settings
    )
    return wds.run(job, lambda uri: client.get_object(*uri.removeprefix("s3://").split("/", 1)))
