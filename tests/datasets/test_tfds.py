import json
from pathlib import Path

import pytest

from dali_torch.errors import DataError
from dali_torch.sources.tfrecord.shards import open_shards
from tests.records import write_records

TRAIN = ["pets-train.tfrecord-00000-of-00002", "pets-train.tfrecord-00001-of-00002"]
TEST = ["pets-test.tfrecord-00000-of-00001"]
SPLITS = [{"name": "train", "shardLengths": ["1", "1"]}, {"name": "test", "shardLengths": ["1"]}]


def names(folder, split=None, **info):
    for name in TRAIN + TEST:
        write_records(folder / name, [b"x"])
    (folder / "features.json").write_text("{}")
    (folder / "dataset_info.json").write_text(json.dumps({"name": "pets", "splits": SPLITS} | info))
    return [Path(shard.name).name for shard in open_shards(folder, split=split)]


def test_splits(tmp_path):
    assert names(tmp_path, "train") == TRAIN
    assert names(tmp_path, "test", fileFormat="tfrecord") == TEST
    assert names(tmp_path, splits=SPLITS[1:]) == TEST
    assert len(open_shards(tmp_path / "pets-train*")) == 2


def test_a_template_of_its_own(tmp_path):
    write_records(tmp_path / "all/00000.tfrecord", [])
    split = {"name": "all", "numShards": "1", "filepathTemplate": "{SPLIT}/{SHARD_INDEX}.{FILEFORMAT}"}
    assert names(tmp_path, "all", splits=[split]) == ["00000.tfrecord"]


def test_another_librarys_info_file_is_a_side_file(tmp_path):
    assert names(tmp_path, splits={"train": {}}) == TEST + TRAIN


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, r"choose a split with split=, from \['train', 'test'\]"),
        ({"split": "val"}, r"no split 'val'.*\['train', 'test'\]"),
        ({"split": "train", "fileFormat": "array_record"}, "the files are array_record"),
        ({"split": "train", "name": "cats"}, "cats-train.tfrecord-00000-of-00002: .* missing"),
        ({"splits": [3]}, "not as TFDS writes it"),
    ],
)
def test_refusals(tmp_path, arguments, message):
    with pytest.raises(DataError, match=message):
        names(tmp_path, **arguments)


def test_a_split_of_another_folder(tmp_path):
    with pytest.raises(DataError, match="needs a TFDS folder"):
        open_shards(write_records(tmp_path / "a", []).parent, split="train")
