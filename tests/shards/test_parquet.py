"""Parquet files that pyarrow and `datasets` wrote. Those libraries are the oracles."""

import datetime
import decimal
import json
import math
import random
from itertools import pairwise

import numpy as np
import pytest
import torch

import dali_torch as dt
from dali_torch.storage.files import File
from tests.shards.data import opened, write_parquet
from tests.sources import flip_bit, jpeg, labels

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


def saved(tmp_path, columns, name="a.parquet", **options):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), tmp_path / name, **options)
    return tmp_path / name


def plain(column):
    """A batch's column as Python's lists."""
    if isinstance(column, dt.Ragged):
        values, offsets = plain(column.values), column.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(offsets)]
    return column.tolist() if torch.is_tensor(column) else column


def rows(dataset, batch=7, **options):
    return [row for each in dt.DataLoader(dataset, batch, num_workers=0, **options) for row in plain(each)]


@pytest.fixture
def counted(monkeypatch):
    """The sizes of the reads from files."""
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(
        File, "read_into", lambda file, at, view: sizes.append(view.nbytes) or read_into(file, at, view)
    )
    return sizes


POINTS = [[{"at": [1, 2], "name": "a"}, {"at": [3, 4], "name": "b"}], [], None]
CASES = [
    (pa.array([1, None, -3], pa.int8()), dt.Int64("x", default=9, offset=1), [2, 9, -2]),
    ([True, False, None], dt.Int64("x", (None,)), [[1], [0], []]),
    ([1, 2, 3], dt.Float32("x"), [1, 2, 3]),
    (pa.array(np.array([0.5, 1, 2], np.float16)), dt.Float32("x"), [0.5, 1, 2]),
    ([0.1, 0.2, 1e300], dt.Raw("x", "float64", ()), [0.1, 0.2, 1e300]),
    (pa.array([[1, 255], [0, 2], [3, 4]], pa.list_(pa.uint8(), 2)), dt.Raw("x", "uint8", (2,)), None),
    ([b"\1\0", b"", None], dt.Raw("x", "int16", (None,)), [[1], [], []]),
    ([decimal.Decimal("1.50"), None, decimal.Decimal("-2")], dt.Float32("x", default=0), [1.5, 0, -2]),
    ([datetime.date(1970, 1, day) for day in (1, 2, 9)], dt.Int64("x"), [0, 1, 8]),
    (pa.array([1, 2, 3], pa.timestamp("ms")), dt.Int64("x"), [1, 2, 3]),
    (["é", "", None], dt.Text("x", default="?"), ["é", "", "?"]),
    (pa.array(["a", "bb", "a"]).dictionary_encode(), dt.Text("x"), None),
    (pa.array([b"ab", b"cd", b"ef"], pa.binary(2)), dt.Bytes("x"), None),
    (pa.array([["a", ""], [], None], pa.large_list(pa.large_string())), dt.Text("x", (None,)), [["a", ""], [], []]),
    ([["a", None], None, ["b", "c"]], dt.Text("x", (2,), "-"), [["a", "-"], ["-", "-"], ["b", "c"]]),
    ([["a", None, "b"], [None], []], dt.Text("x", (None,)), None),
    ([[1, None], None, [3, 4]], dt.Int64("x", (2,), -1, offset=1), [[2, -1], [-1, -1], [4, 5]]),
    ([[1.0, None], [], None], dt.Float32("x", (None,)), [[1, math.nan], [], []]),
    ([[[1, 2], [3, 4]], [], None], dt.Float32("x", (None, 2)), [[[1, 2], [3, 4]], [], []]),
    ([[[1], [], [2, 3]], None, [[4]]], dt.Int64("x", (None,), sequence=True), [[[1], [], [2, 3]], [], [[4]]]),
    ([[["a"], ["b", "c"]], [], [[]]], dt.Text("x", (None,), sequence=True), None),
    ([[1, 2], [], [3]], dt.Int64("x", sequence=True), None),
    (POINTS, dt.Int64("x.at", (None, 2)), [[[1, 2], [3, 4]], [], []]),
    (POINTS, dt.Text("x.name", (None,)), [["a", "b"], [], []]),
    ([{"a": {"b": 1, "c": "."}}, None, {"a": None}], dt.Int64("x.a.b", default=0), [1, 0, 0]),
    (
        pa.array([[("k", 1)], [], [("m", 2)]], pa.map_(pa.string(), pa.int32())),
        dt.Int64("x.value", (None,)),
        [[1], [], [2]],
    ),
    (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 1))), dt.Float32("x", (2, 1)), [[[1], [1]]] * 3),
    ([None] * 3, dt.Int64("x", default=4), [4] * 3),
    ([None] * 3, dt.Text("x", (None,)), [[]] * 3),
]


@pytest.mark.parametrize(("stored", "feature", "expected"), CASES, ids=[str(case[1]) for case in CASES])
def test_types_lists_and_nulls(tmp_path, stored, feature, expected):
    stored = pa.concat_arrays([pa.array(stored)] * 5)
    path = saved(tmp_path, {"before": ["."] * 15, "x": stored}, row_group_size=4)
    expected = expected * 5 if expected else stored.to_pylist()
    np.testing.assert_equal(rows(dt.ParquetDataset(path, feature)), expected)
    inferred = dt.ParquetDataset(path)  # Whatever is inferred reads every row.
    if "None" not in str(stored.flatten().to_pylist() if pa.types.is_list(stored.type) else ""):
        assert sum(len(batch["before"]) for batch in dt.DataLoader(inferred, 4, num_workers=0)) == 15


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_shuffled_table_has_pyarrows_rows(tmp_path, monkeypatch, codec, version):
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "0.1")
    monkeypatch.setattr("dali_torch.sources.parquet.table.BLOCK_BYTES", 3000)
    monkeypatch.setattr("dali_torch.sources.parquet.runs._PIECE_BYTES", 5000)
    rng = random.Random(codec)
    table = {
        "id": list(range(900)),
        "tokens": [[rng.randrange(9)] * rng.randrange(20) for _ in range(900)],
        "text": [rng.choice(["", "repeated" * 30, "rare" * 2000 * (n % 50 == 0)]) for n in range(900)],
    }
    options = {"compression": codec, "data_page_version": version, "data_page_size": 500}
    for name, part in (("a", slice(0, 500)), ("b", slice(0, 0)), ("c", slice(500, None))):
        saved(tmp_path, pa.table(table)[part], f"{name}.parquet", row_group_size=rng.choice([30, 500]), **options)
    batches = list(dt.DataLoader(dt.ParquetDataset(tmp_path), 64, True, num_workers=0))
    seen = {key: [row for batch in batches for row in plain(batch[key])] for key in table}
    assert seen["id"] != table["id"] and pa.table(seen).sort_by("id").to_pydict() == table


@pytest.mark.parametrize(
    ("stored", "feature", "message"),
    [
        ([1, None], dt.Int64("x"), r"record 1: 'x' is null\. Give it a default="),
        ([[1], [2, None]], dt.Int64("x", (None,)), "record 1: 'x' has a null inside its list"),
        ([[1], [2, 3]], dt.Int64("x", (1,)), "record 1: 'x' holds 2 values"),
        ([[[1, 2]], [[3], [4]]], dt.Int64("x", (None, 2)), "record 1: 'x' has an inner list of 1 values"),
        (pa.array([1, 2**63], pa.uint64()), dt.Int64("x"), "record 1: .*does not fit"),
        ([1, 300], dt.Raw("x", "uint8", ()), "record 1: .*does not fit"),
        ([0.5], dt.Int64("x"), r"'x' holds floats, which cannot be read as Int64\. Write dt.Float32\('x'\)"),
        ([1], dt.Image("x"), "cannot be read as a picture"),
        (["a.jpg"], dt.Image("x"), "holds text, which cannot be read as a picture.*ImageList"),
        ([1], dt.Text("x"), "cannot be read as text or bytes"),
        ([1], dt.Int64("xx"), r"no column of values named 'xx'.*Did you mean 'x'"),
        (pa.array([{"bytes": None, "path": "a.jpg"}]), dt.Image("x"), "record 0: 'x' is null.*only paths"),
    ],
)
def test_values_that_do_not_fit(tmp_path, stored, feature, message):
    with pytest.raises(dt.DataError, match=rf"a\.parquet.*{message}"):
        rows(dt.ParquetDataset(saved(tmp_path, {"x": stored}), feature))


def test_files_may_differ_in_the_order_and_width_of_columns_only(tmp_path):
    first = saved(tmp_path, {"x": pa.array([1], pa.int32()), "y": ["a"]})
    second = saved(tmp_path, {"y": [None], "z": [0], "x": [2.5]}, "b.parquet")
    (batch,) = dt.DataLoader(dt.ParquetDataset([first, second]), 2, num_workers=0)
    assert batch["x"].tolist() == [1, 2.5] and batch["y"] == [["a"], []]
    assert dt.ParquetDataset([second, first]).features["z"] == dt.Int64("z", (None,))
    with pytest.raises(dt.DataError, match=r"c\.parquet: its column 'x' has another type"):
        dt.ParquetDataset([first, saved(tmp_path, {"x": [[1]]}, "c.parquet")], dt.Int64("x"))


def test_files_that_mean_other_things_by_their_numbers_are_refused(tmp_path):
    def labelled(name, classes):
        described = {"info": {"features": {"label": {"_type": "ClassLabel", "names": classes}}}}
        table = pa.table({"label": [0, 1], "id": [0, 1]}, metadata={"huggingface": json.dumps(described)})
        return saved(tmp_path, table, name)

    files = [labelled("a.parquet", ["cat", "dog"]), labelled("b.parquet", ["dog", "cat"])]
    with pytest.raises(dt.DataError, match=r"b\.parquet: its column 'label' has other class names than in .*a\.parq"):
        dt.ParquetDataset(files, dt.Int64("label"))
    assert rows(dt.ParquetDataset(files, dt.Int64("id"))) == [0, 1, 0, 1]
    files = [saved(tmp_path, {"t": pa.array([1], pa.timestamp(unit))}, f"{unit}.parquet") for unit in ("ms", "us")]
    with pytest.raises(dt.DataError, match=r"us\.parquet: its column 't' counts time in another unit.*ms and us"):
        dt.ParquetDataset(files)


@pytest.mark.parametrize("scheme", [None, "http"])
def test_a_column_that_some_files_lack_is_null_there(cloud, scheme):
    saved(cloud.folder, {"id": [0, 1], "s": [{"a": 1}] * 2}, "0.parquet")
    saved(cloud.folder, {"id": [2], "s": [{"a": 2, "b": 5}], "new": [7], "words": [["w"]]}, "1.parquet")
    path = cloud.uri(scheme, "{0,1}.parquet") if scheme else cloud.folder
    assert rows(dt.ParquetDataset(path, dt.Int64("new", default=-1))) == [-1, -1, 7]
    features = dt.Int64("s.a"), dt.Int64("s.b", default=0), dt.Text("words", (None,))
    (batch,) = dt.DataLoader(dt.ParquetDataset(path, features), 3, num_workers=0)
    assert list(map(plain, batch)) == [[1, 1, 2], [0, 0, 5], [[], [], ["w"]]]
    for feature, message in [(dt.Int64("new"), "Other files have it"), (dt.Int64("now", default=0), "named 'now'")]:
        with pytest.raises(dt.DataError, match=message):
            dt.ParquetDataset(path, feature)


def test_inference_keeps_declared_shapes_and_flattens_nothing(tmp_path):
    tensors = np.arange(12).reshape(2, 2, 3)
    columns = {"hub": tensors.tolist(), "arrow": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)}
    described = {"info": {"features": {"hub": {"_type": "Array2D", "shape": [2, 3], "dtype": "int64"}}}}
    table = pa.table(columns | {"deep": [[[[1], [2, 3]]]] * 2}, metadata={"huggingface": json.dumps(described)})
    with pytest.warns(UserWarning, match="'deep' is left out"):
        (batch,) = dt.DataLoader(dt.ParquetDataset(saved(tmp_path, table)), 2, num_workers=0)
    assert {key: column.tolist() for key, column in batch.items()} == dict.fromkeys(columns, tensors.tolist())


def test_damage(tmp_path):
    write_parquet(path := tmp_path / "a.parquet", range(100), row_group_size=5, write_page_checksum=True)
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(19).column(0)
    flip_bit(path, chunk.dictionary_page_offset + 2000)
    with pytest.raises(dt.DataError, match=r"a\.parquet, record 95: its row group is damaged.*CRC"):
        list(dt.DataLoader(opened(path, None), 100, num_workers=0))
    with pytest.warns(UserWarning, match="row group is damaged"):
        assert max(labels(dt.DataLoader(opened(path, None, on_error="replace"), 100, num_workers=0))) == 94
    for damaged, message in [
        (content[:-1], "cut short"),
        (b"", "not a Parquet file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (content[:-8] + b"\1\1\0\0PAR1", "its footer is damaged"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(dt.DataError, match=message):
            dt.ParquetDataset(path)


@pytest.mark.parametrize("group", [100, 12_000], ids=["small groups", "one group of ten windows"])
def test_only_wanted_columns_are_read_and_each_group_about_once(tmp_path, monkeypatch, counted, group):
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "8")
    monkeypatch.setattr("dali_torch.formats.parquet.file.READ_WHOLE", 1 << 20)
    monkeypatch.setattr("dali_torch.sources.parquet.reader._GRAIN_BYTES", 1 << 16)
    monkeypatch.setattr("dali_torch.sources.parquet.table.BLOCK_BYTES", 1)
    rng = random.Random(0)
    table = {"id": range(12_000), **{name: [rng.randbytes(2000) for _ in range(12_000)] for name in ("blob", "other")}}
    path = saved(tmp_path, table, row_group_size=group, use_dictionary=False, write_batch_size=50)
    pool = pa.proxy_memory_pool(previous := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        dataset = dt.ParquetDataset(path, (dt.Bytes("blob"), dt.Int64("id")))
        batches = list(dt.DataLoader(dataset, 50, True, num_workers=0))
    finally:
        pa.set_memory_pool(previous)
        POOLS.append(pool)
    assert sorted(labels(batches)) == list(range(12_000)) and batches[9][0][0] == table["blob"][batches[9][1][0]]
    assert 24e6 < sum(counted) < 1.3 * 24e6
    assert pool.max_memory() < 16e6  # The one group has 24 MB.


POOLS = []  # A pool must outlive what was taken from it.


def test_a_remote_group_takes_one_request_and_damage_in_transit_is_not_kept(cloud, tmp_path):
    saved(cloud.folder, {f"c{n}": range(5000) for n in range(20)}, write_page_checksum=True, compression="none")
    dataset = dt.ParquetDataset(cloud.uri("http", "a.parquet"), cache_dir=tmp_path / "blocks")
    before = len(cloud.seen)
    cloud.faults.append("flip")
    for _ in range(2):
        assert torch.cat([each["c7"] for each in dt.DataLoader(dataset, 999, num_workers=0)]).tolist() == [*range(5000)]
    assert len(cloud.seen) == before + 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets`, which reads a local folder as it would the hub's."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    return datasets


def test_what_datasets_writes(hub, cloud):
    objects = {"bbox": hub.List(hub.List(hub.Value("float32"), 4)), "kind": hub.List(hub.ClassLabel(names=["x", "y"]))}
    features = {"image": hub.Image(), "label": hub.ClassLabel(names=["cat", "dog", "eel"]), "objects": objects}
    for split, numbers in (("train", range(9)), ("test", range(9, 11))):
        columns = {
            "image": [{"bytes": jpeg(n), "path": None} for n in numbers],
            "label": [n % 3 for n in numbers],
            "objects": [{"bbox": [[1, 2, 3 + n, 4]] * (n % 3), "kind": [1] * (n % 3)} for n in numbers],
        }
        path = cloud.folder / "data" / f"{split}-00000-of-00001.parquet"
        hub.Dataset.from_dict(columns, hub.Features(features)).to_parquet(path, batch_size=4)
    expected = list(hub.load_dataset(str(cloud.folder), split="train", streaming=True))
    dataset = dt.ParquetDataset(cloud.uri("hf"), split="train")
    (batch,) = dt.DataLoader(dataset, 9, num_workers=0)
    np.testing.assert_equal(batch["image"].permute(0, 2, 3, 1).numpy(), [np.array(each["image"]) for each in expected])
    assert plain(batch["objects.bbox"]) == [each["objects"]["bbox"] for each in expected]
    assert dataset.class_names == {"label": ["cat", "dog", "eel"], "objects.kind": ["x", "y"]}
    boxes = dt.Boxes("objects.bbox")
    dataset = dt.ParquetDataset("hf://datasets/me/set", (dt.Image("image"), dt.Int64("label"), boxes), split="train")
    assert dataset.classes == ["cat", "dog", "eel"] and dataset.targets == [each["label"] for each in expected]
    assert dataset[2][2].tolist() == expected[2]["objects"]["bbox"]
    with pytest.raises(dt.DataError, match="choose one of its splits with split=: test, train"):
        dt.ParquetDataset(cloud.uri("hf"))


CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: a/first-*}
  - {split: extra, path: [b/x.parquet, a/first-1.parquet]}
- config_name: other
  data_files: b/*.parquet
dataset_info:
- config_name: small
  features: [{name: id, dtype: {class_label: {names: {'0': a, '1': b, '2': c}}}}]
---
"""


@pytest.mark.parametrize(
    ("names", "card", "choices"),
    [
        ("data/train-00000-of-00002 data/train-00001-of-00002 data/odd-00000-of-00001", "", ["train", "odd"]),
        ("train/0000 train/0001 dev/0000 my_test/a", "", ["train", "validation", "test"]),
        ("x-training x-val contest", "", ["train", "validation"]),
        ("day=1/part-0 day=2/part-0", "", ["train"]),
        ("a/first-0 a/first-1 b/x", CARD, ["train", "extra", "other:train"]),
    ],
)
def test_splits_are_those_of_datasets(hub, tmp_path, names, card, choices):
    for number, name in enumerate(names.split()):
        saved(tmp_path, {"id": [number]}, f"set/{name}.parquet")
    (tmp_path / "set" / "README.md").write_text(card, newline="\r\n")
    for name, _, split in (choice.rpartition(":") for choice in choices):
        expected = hub.load_dataset(str(tmp_path / "set"), name or None, split=split, streaming=True)
        dataset = dt.ParquetDataset(tmp_path / "set", dt.Int64("id"), split=split, name=name or None)
        assert rows(dataset) == [each["id"] for each in expected]
        assert getattr(dataset, "classes", None) == getattr(expected.features["id"], "names", None)
    with pytest.raises(dt.DataError, match="it has no split 'absent'"):
        dt.ParquetDataset(tmp_path / "set", split="absent")


def test_folders_that_would_give_other_rows_than_were_meant(tmp_path):
    saved(tmp_path, {"id": [0]}, "a/data/train-00000-of-00002.parquet")
    with pytest.raises(dt.DataError, match=r"train-00001-of-00002\.parquet: this shard is missing"):
        dt.ParquetDataset(tmp_path / "a")
    for name in ("b/part-0.parquet", "b/_temporary/0/part-1.parquet"):
        saved(tmp_path, {"id": [0]}, name)
    assert len(dt.ParquetDataset(tmp_path / "b")) == 1
    (tmp_path / "b" / "_delta_log").mkdir()
    with pytest.raises(dt.DataError, match="Delta table"):
        dt.ParquetDataset(tmp_path / "b")
