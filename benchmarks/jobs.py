"""What is measured: the data sets and the table of jobs. Every peer's environment imports this: no dependencies."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from benchmarks import environments
from benchmarks.environments import ROOT, Environment

SCRATCH = ROOT / "out" / "bench"
S3_PREFIX = "DALI_TORCH_BENCH_S3_PREFIX"  # the variable that says where the records were uploaded
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Field:
    """One feature of a record. `length` is None for a scalar, and the most values a record for a ragged one."""

    key: str
    kind: Literal["int", "float", "byte"]
    length: int | None = None
    ragged: bool = False
    sequence: bool = False  # a SequenceExample's feature list of one value a step; also ragged
    size: int = 24  # bytes in a string

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one record's value, unless it is ragged."""
        return () if self.length is None else (self.length,)


LABEL = Field("label", "int")
IMAGE = Field("image", "byte")


@dataclass(frozen=True)
class Data:
    """A data set. Pictures are kept three times, with the same bytes: as records, as a folder and as a tar."""

    name: str
    count: int
    fields: tuple[Field, ...] = (IMAGE, LABEL)  # the label comes last
    pictures: str | None = None  # a key of `pictures.SOURCES`, or "cifar"
    files: int = 8
    gzip: bool = False
    writer: str = "benchmarks.data"  # the module whose `make(data)` writes it

    @property
    def path(self) -> Path:
        return SCRATCH / f"{self.name}-{self.count}"

    @property
    def complete(self) -> Path:
        """A file that is written last."""
        return self.path / "complete"

    @property
    def records(self) -> list[str]:
        return [str(self.path / "records" / f"part-{number:05}.tfrecord") for number in range(self.files)]

    @property
    def labelled_files(self) -> list[tuple[str, int]]:
        return [(str(file), int(file.parent.name)) for file in sorted(self.path.glob("folder/*/*"))]

    @property
    def s3_records(self) -> list[str]:
        return [os.environ[S3_PREFIX] + Path(file).name for file in self.records]


@dataclass(frozen=True)
class Job:
    """A row of the results. The module docstring of `trial` says what each `start` times."""

    name: str
    data: Data
    peers: str  # contenders' names, between spaces
    recipe: str | None = None  # a key of `contenders.compose.recipe`; None for records without pictures
    batch: int = 256
    size: int = 224
    source: Literal["records", "folder", "cifar", "s3", "mix"] = "records"
    start: Literal["steady", "first", "cold"] = "steady"
    ours: str = "ours"  # our contenders; outside the grid, ratios are the first one's
    what: str = ""  # for the tables, in Markdown

    @property
    def views(self) -> int:
        return 2 if self.recipe == "simclr" else 1

    @property
    def shuffle(self) -> bool:
        return self.recipe != "validation"

    @property
    def short_side(self) -> int:
        """What the validation recipe resizes to before it crops."""
        return self.size * 8 // 7

    def check(self, batch: Sequence[Any]) -> None:
        """Raises unless a contender's batch is what the job asks for."""
        import_module("benchmarks.batches").check(batch, self)

    def serving(self) -> AbstractContextManager[tuple[dict[str, str], Callable[[], dict[str, float]]]]:
        """Runs the job's server, if it has one. Gives the contenders' environment, and the server's counters."""
        return import_module("benchmarks.bucket").serve(self.data) if self.source == "s3" else nullcontext(({}, dict))

    def tiny(self) -> "Job":
        """The same job on so little data that it only shows whether everything runs."""
        data = replace(self.data, count=40, files=min(self.data.files, 4))
        return replace(self, data=data, batch=40 if self.batch == self.data.count else min(self.batch, 4))


@dataclass(frozen=True)
class Contender:
    """`module`, in `benchmarks.contenders`, has `VERSION`, `variants(job)` and `build(job, **settings)`.

    It may have `prepare(job)`, which no clock covers. If it has a clock of its own, `measure(job, seconds)` replaces
    `build`.
    """

    module: str
    environment: Environment | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    shortcut: str = ""  # unless it reads the files unconverted, and gives full-scale antialiased pixels


CONTENDERS = {
    "ours": Contender("ours"),
    "ours-local": Contender("ours", settings={"local": True}),
    "ours-torch-loader": Contender("ours", settings={"interface": "torch"}),
    "ours-dali-iterator": Contender("ours", settings={"interface": "dali"}),
    "ours-image-list": Contender("ours", settings={"interface": "list"}),
    "ours-from-dataset": Contender("ours", settings={"interface": "adopted"}),
    "ours-torchrun": Contender("ranks"),
    "ours-cli": Contender("command"),
    "ours-index": Contender("indexers", settings={"tool": "dali_torch"}),
    "tf.data": Contender("tfdata", environments.TF),
    "dali": Contender("dali", environments.DALI),
    "turboloader": Contender("turbo", environments.TURBOLOADER, shortcut="reduced-scale decoding"),
    "ffcv": Contender("beton", environments.FFCV, shortcut="converted to baseline JPEG"),
    "spdl": Contender("spdl", environments.SPDL),
    "torch": Contender("pytorch"),
    "torch-ops": Contender("torch_ops"),
    "tfrecord2idx": Contender("indexers", settings={"tool": "tfrecord"}),
}


def scalars(floats: int, ints: int) -> tuple[Field, ...]:
    return (*(Field(f"I{n}", "float") for n in range(floats)), *(Field(f"C{n}", "int") for n in range(ints)), LABEL)


IMAGENET = Data("imagenet", 2048, pictures="imagenet")
IMAGENET_LONG = replace(IMAGENET, count=4096)  # where the start of an epoch would be too much of it
JPEG_160 = Data("jpeg-160", 16384, pictures="160-pixel")
CIFAR = Data("cifar", 50_000, pictures="cifar")
CRITEO = Data("criteo", 2**20, (Field("dense", "float", 13), Field("sparse", "int", 26), LABEL))
RAGGED = Data("ragged", 2**19, (Field("ids", "int", 60, ragged=True), Field("weights", "float", 20, True), LABEL))
STRINGS = Data("strings", 2**19, (Field("user", "byte"), Field("text", "byte", size=200), LABEL))
SEQUENCES = Data("sequences", 2**18, (Field("tokens", "int", 40, ragged=True, sequence=True), LABEL))
ONE_FILE = Data("one-file", 2**24, (LABEL,), files=1)
FORTY = Data("40-scalars", 2**18, scalars(13, 26))
GZIP = replace(CRITEO, name="gzip", count=2**19, gzip=True)
PNG = Data("png-32", 10240, pictures="png")
JPEG_12MP = Data("jpeg-12mp", 128, pictures="12-megapixel")
PROGRESSIVE = Data("progressive", 1024, pictures="progressive")
JPEG_420 = Data("jpeg-420", 4096, pictures="4:2:0")
SMALL_RECORDS = Data("20-bytes", 2**21, (LABEL,))
LARGE_RECORDS = Data("5-mb", 128, (Field("blob", "byte", size=5_000_000), LABEL))
MANY_FEATURES = Data("1000-features", 8192, scalars(500, 499))
MANY_FILES = replace(CRITEO, name="2000-files", count=512_000, files=2000)

FAST = "dali turboloader spdl ffcv"  # those that can be fastest on JPEGs
EVERY = f"{FAST} tf.data torch"
TABLES = "tf.data dali"
INTERFACES = {
    "ours": "Our loader",
    "ours-torch-loader": "torch's loader",
    "ours-dali-iterator": "DALI iterator",
    "ours-torchrun": "torchrun, 2 ranks",
    "ours-cli": "`dali-torch bench`",
}
grid = partial(Job, ours=" ".join(INTERFACES))

GROUPS = {
    "headline": [
        Job("train", IMAGENET, EVERY, "train", what="RandomResizedCrop(224), flip, normalise; second epoch on"),
        Job("first-epoch", IMAGENET_LONG, EVERY, "train", start="first", what="`train` with an empty cache"),
        Job(
            "validation",
            IMAGENET,
            "dali spdl ffcv tf.data torch",
            "validation",
            what="Resize(256), CenterCrop(224), normalise",
        ),
        Job(
            "tabular",
            CRITEO,
            f"{TABLES} torch",
            batch=4096,
            what="13 floats, 26 ints and a label as three features, shuffled, batch 4,096",
        ),
        Job("tabular-40", FORTY, f"{TABLES} torch", batch=4096, what="`tabular` as 40 features"),
    ],
    "datasets": [
        Job(
            "folder",
            IMAGENET,
            f"{FAST} torch",
            "train",
            source="folder",
            ours="ours ours-image-list ours-from-dataset",
            what="`ImageFolder`, train recipe",
        ),
        Job(
            "cifar",
            CIFAR,
            "torch-ops dali torch",
            "cifar",
            512,
            32,
            "cifar",
            what="RandomCrop(32, padding=4), flip, normalise, batch 512",
        ),
    ],
    "augment": [
        Job("trivial-augment", IMAGENET, "torch", "trivial-augment", what="`train`, TrivialAugmentWide, RandomErasing"),
        Job("simclr", replace(IMAGENET, count=512), "torch", "simclr", batch=64, what="SimCLR's two views"),
        Job("auto-augment", CIFAR, "torch", "auto-augment", 512, 32, "cifar", what="CIFAR with AutoAugment"),
    ],
    "records": [
        Job("ragged", RAGGED, "tf.data", batch=4096, what="Ragged ints and floats"),
        Job("strings", STRINGS, "tf.data", batch=4096, what="Two strings"),
        Job("sequences", SEQUENCES, "tf.data", batch=4096, what="SequenceExamples"),
        Job("gzip", GZIP, "tf.data", batch=4096, what="`tabular` as gzip, second epoch on"),
        Job(
            "index",
            ONE_FILE,
            "tfrecord2idx",
            batch=ONE_FILE.count,
            start="first",
            ours="ours-index",
            what="`dali-torch index` on small records, start-up included",
        ),
    ],
    # DALI makes a request for each record, one at a time: in batches of 256 a trial would take it most of a minute.
    "s3": [
        Job(
            "s3-train",
            IMAGENET_LONG,
            "dali",
            "train",
            batch=64,
            source="s3",
            ours="ours ours-local",
            what="Train recipe from SeaweedFS at 20 ms a request",
        )
    ],
    # Of the peers that read records, these have only those that come near the fastest.
    "wide": [
        Job("png-32", PNG, "dali spdl ffcv", "train", size=32, what="32-pixel PNGs"),
        Job("jpeg-160", JPEG_160, FAST, "train", size=128, what="160-pixel JPEGs to 128 pixels"),
        Job("jpeg-12mp", JPEG_12MP, FAST, "train", batch=16, what="12-megapixel JPEGs, batch 16"),
        Job("progressive", PROGRESSIVE, FAST, "train", what="Progressive JPEGs"),
        Job("jpeg-420", JPEG_420, FAST, "train", what="4:2:0 at quality 75"),
        Job("20-bytes", SMALL_RECORDS, "tf.data", batch=4096, what="Records of 20 bytes"),
        Job("5-mb", LARGE_RECORDS, TABLES, batch=8, what="Records of 5 MB"),
        Job("1000-features", MANY_FEATURES, "tf.data", what="1,000 features a record"),
        Job("2000-files", MANY_FILES, "tf.data", batch=4096, what="2,000 small files"),
        Job("batch-1", IMAGENET, FAST, "train", batch=1, what="Train recipe, batch 1"),
        Job("batch-32", IMAGENET, FAST, "train", batch=32, what="Train recipe, batch 32"),
        Job("batch-4096", JPEG_160, FAST, "train", 4096, 64, what="160-pixel JPEGs to 64 pixels, batch 4,096"),
        Job("tabular-32", CRITEO, "tf.data", batch=32, what="`tabular`, batch 32"),
        Job("cold", IMAGENET_LONG, FAST, "train", start="cold", what="First epoch, cold page cache"),
        Job("tabular-cold", CRITEO, "tf.data", batch=4096, start="cold", what="`tabular`, cold page cache"),
    ],
    # Each source has its fastest peer, and the fastest that takes no shortcut. To the peers, a mix is one source.
    "grid": [
        grid("grid-train", IMAGENET, "ffcv dali", "train", what="TFRecord, train recipe"),
        grid("grid-tabular", CRITEO, "tf.data", batch=4096, what="TFRecord, tabular"),
        grid("grid-gzip", GZIP, "tf.data", batch=4096, what="gzip TFRecord, tabular"),
        grid("grid-s3", IMAGENET, "dali", "train", batch=64, source="s3", what="S3 at 20 ms, train recipe, batch 64"),
        grid("grid-folder", IMAGENET, "turboloader dali", "train", source="folder", what="Folder, train recipe"),
        grid("grid-cifar", CIFAR, "torch-ops", "cifar", 512, 32, "cifar", what="CIFAR, crop and flip"),
        grid("grid-mix", IMAGENET, "turboloader dali", "train", source="mix", what="`Mix` of two, train recipe"),
    ],
}
