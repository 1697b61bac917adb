"""litData, on the same JPEG bytes in its own chunks, which it downloads to local disk."""

import io
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import litdata
from litdata.streaming.cache import Cache
from PIL import Image

from benchmarks.batches import CONVERTED, Run
from benchmarks.contenders.compose import recipe
from benchmarks.suites.shards import PREFIX, ShardJob

VERSION = f"litData {version('litdata')}"


class Pictures(litdata.StreamingDataset):
    recipe: Any

    def __getitem__(self, index: Any) -> tuple[Any, int]:
        content, label = super().__getitem__(index)
        return self.recipe(Image.open(io.BytesIO(content)).convert("RGB")), label


def prepare(job: ShardJob) -> None:
    """Writes the chunks once, and uploads them past the proxy."""
    import boto3

    if not ((folder := job.data.path / "litdata") / "index.json").exists():
        folder.mkdir(exist_ok=True)
        cache = Cache(str(folder), chunk_bytes="64MB")
        for number, (file, label) in enumerate(job.data.labelled_files):
            cache[number] = Path(file).read_bytes(), label
        cache.done()
        cache.merge()
    client = boto3.client("s3", endpoint_url=os.environ["DALI_TORCH_TEST_S3"])
    bucket = os.environ[PREFIX].removeprefix("s3://")
    for file in [] if client.list_objects_v2(Bucket=bucket, Prefix="litdata/")["KeyCount"] else folder.iterdir():
        client.put_object(Bucket=bucket, Key=f"litdata/{file.name}", Body=file.read_bytes())


def variants(job: ShardJob) -> list[dict[str, Any]]:
    return [{}]


def build(job: ShardJob) -> Run:
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = (
        True  # It has no setting for a loopback server.
    )
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    cache = tempfile.mkdtemp(dir=os.environ["DALI_TORCH_CACHE"])
    dataset = Pictures(f"{os.environ[PREFIX]}/litdata", cache_dir=cache, shuffle=True, storage_options=options)
    dataset.recipe = recipe(job)
    loader = litdata.StreamingDataLoader(dataset, batch_size=job.batch, num_workers=2, persistent_workers=True)
    return Run(loader, [CONVERTED], fills_cache=True)
