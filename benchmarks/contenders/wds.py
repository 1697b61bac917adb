"""`webdataset` in torch's DataLoader. It gets remote shards through curl, or the store's own Python library."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from typing import Any

import torch
import webdataset
from PIL import Image

from benchmarks.batches import Run, buffered, shuffle_buffer
from benchmarks.contenders.compose import recipe
from benchmarks.suites.shards import PREFIX, ShardJob
from tests.cloud_server import link

VERSION = f"webdataset {version('webdataset')}"


class Samples(torch.utils.data.IterableDataset):
    """Endless, with the shards dealt to the workers."""

    def __init__(self, job: ShardJob, files: list[str], open_shard: Callable[[str], Any]) -> None:
        self.job, self.files, self.open_shard = job, files, open_shard

    def streams(self) -> Iterable[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        while True:
            yield from ({"url": f, "stream": self.open_shard(f)} for f in self.files[worker.id :: worker.num_workers])

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        samples = webdataset.tariterators.group_by_keys(webdataset.tariterators.tar_file_expander(self.streams()))
        transform = recipe(self.job)
        for sample in webdataset.shuffle(shuffle_buffer(self.job))(samples):
            picture = transform(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))
            yield picture, sample["txt"].decode() if self.job.captions else int(sample["cls"])


def run(job: ShardJob, open_shard: Callable[[str], Any]) -> Run:
    samples = Samples(job, job.files(os.environ[PREFIX] if job.store else None), open_shard)
    return Run(torch.utils.data.DataLoader(samples, job.batch, num_workers=2), [buffered(shuffle_buffer(job))])


def with_library(uri: str) -> Any:
    """For clouds it would run their command-line tools, which cost more than these libraries."""
    scheme, _, path = uri.rpartition("://")
    if scheme == "s3":
        import boto3

        bucket, _, key = path.partition("/")
        return boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"]
    import fsspec

    return fsspec.filesystem(scheme).open(uri, block_size=16 << 20, cache_type="readahead")


def with_curl(uri: str) -> Any:
    """One request for the whole shard, from a signed or public link. Another process fetches while this one decodes."""
    if uri.startswith("s3://"):
        import boto3

        bucket, _, key = uri.removeprefix("s3://").partition("/")
        client = boto3.client("s3", config=boto3.session.Config(signature_version="s3v4"))
        uri = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    elif "://" in uri and not uri.startswith("http"):
        uri = link(uri, os.environ["HF_ENDPOINT"])  # One server stands for all these stores.
    return webdataset.gopen(f"pipe:curl --silent --fail --location '{uri}'" if "://" in uri else uri)


def variants(job: ShardJob) -> list[dict[str, Any]]:
    return [{"curl": True}] + [{"curl": False}] * (job.store not in ("", "http"))


def build(job: ShardJob, curl: bool) -> Run:
    return run(job, with_curl if curl else with_library)
