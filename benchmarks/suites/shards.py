"""Tar shards and Parquet, local and from each store, and indexing tars."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.environments import Environment
from benchmarks.jobs import Contender, Data, Job

PREFIX = "DALI_TORCH_BENCH_PREFIX"  # the variable that says where the data set's folder is served
STREAMERS = Environment("streamers", ("litdata", "s3torchconnector"), borrows_torch=True)


@dataclass(frozen=True)
class ShardJob(Job):
    layout: str = "tar"  # a folder of the data set: "tar", "parquet" or "parquet-snappy"
    store: str = ""  # a scheme, or none for local files
    captions: bool = False  # a batch ends with them, in place of labels
    links: int = 1  # for indexing: how many names each tar has

    def files(self, root: str | Path | None = None) -> list[str]:
        ending = self.layout.partition("-")[0]
        return [f"{root or self.data.path}/{self.layout}/train-{n:05}.{ending}" for n in range(self.data.files)]

    def check(self, batch: Sequence[Any]) -> None:
        if self.captions and not hasattr(batch[-1], "dtype"):
            assert all(caption.startswith("A photograph") for caption in batch[-1]), "other captions"
        if self.captions:
            import_module("benchmarks.batches").check_pictures(
                import_module("numpy").asarray(batch[0]), len(batch[-1]), self.size
            )
        else:
            super().check(batch)

    def serving(self) -> Any:
        return import_module("benchmarks.bucket").serve_layouts(self) if self.store else super().serving()


data = partial(Data, writer="benchmarks.shards")
IMAGENET = data("shards-imagenet", 4096, pictures="imagenet")
CAPTIONED = data("shards-captioned", 8192, pictures="256-pixel")
ONE_TAR = data("one-tar", 2**19, files=1)

job = partial(ShardJob, recipe="train", ours="ours-shards")
remote = partial(job, data=IMAGENET, ours="ours-shards ours-shards-local")
indexing = partial(ShardJob, peers="wds2idx", start="first", ours="ours-tar-index")

GROUPS = {
    "shards": [
        job("tar", IMAGENET, "dali-tar turboloader webdataset", ours="ours-shards ours", what="ImageNet pictures"),
        job("tar-captions", CAPTIONED, "dali-tar turboloader webdataset", captions=True, what="256 pixels, captions"),
        job("parquet", IMAGENET, "datasets", layout="parquet", what="ImageNet pictures, as `datasets` writes them"),
        job("parquet-snappy", IMAGENET, "datasets", layout="parquet-snappy", what="The same with pyarrow's defaults"),
        indexing("tar-index", ONE_TAR, what="One tar of small samples, start-up included"),
        indexing("tar-index-shards", IMAGENET, links=32, what="256 shards of ImageNet pictures, start-up included"),
    ],
    "stores": [
        remote("tar-s3", peers="webdataset s3torchconnector litdata", store="s3", what="Tar, SeaweedFS"),
        *(
            remote(f"tar-{store}", peers="webdataset", store=store, what=f"Tar, {store}://")
            for store in ("gs", "az", "http", "hf")
        ),
        remote("parquet-hf", peers="datasets", layout="parquet", store="hf", what="Parquet, hf://"),
    ],
}
CONTENDERS = {
    "ours-shards": Contender("our_shards"),
    "ours-shards-local": Contender("our_shards", settings={"local": True}),
    "ours-tar-index": Contender("tar_indexers", settings={"tool": "dali_torch"}),
    "wds2idx": Contender("tar_indexers", settings={"tool": "wds2idx"}),
    "dali-tar": Contender("dali_tar", environments.DALI),
    "webdataset": Contender("wds"),
    "datasets": Contender("hub"),
    "s3torchconnector": Contender("connector", STREAMERS),
    "litdata": Contender("lit", STREAMERS, shortcut="converted, and kept on local disk"),
}
