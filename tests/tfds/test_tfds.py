"""`TFDS` against what TFDS itself read from folders that it wrote."""

import json
import pickle
import shutil

import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.formats.tfds.splits import stretches
from tests.records import example, write_records
from tests.tfds.recorded import PETS, RECORDED, ROBOT, all_samples, assert_same, plain


@pytest.fixture
def pets(tmp_path):
    return shutil.copytree(PETS, tmp_path / "pets" / "1.0.0")


def ids(data, **options):
    return [each["id"] for each in all_samples(data, num_workers=0, **options)]


@pytest.mark.parametrize("way", ["in this process", "in workers", "indexed", "collated", "old features.json"])
def test_every_kind_of_feature(pets, way):
    if way == "old features.json":
        (pets / "features.json").write_text(json.dumps(RECORDED["old features"]))
    data = pickle.loads(pickle.dumps(dt.TFDS(pets, "train")))
    if way == "indexed":
        given = [plain(data[number]) for number in range(len(data))]
    elif way == "collated":
        given = [plain(sample) for batch in dt.DataLoader(data, 4, collate_fn=list, num_workers=0) for sample in batch]
    else:
        given = all_samples(data, num_workers=2 * (way == "in workers"))
    for sample, expected in zip(given, RECORDED["pets"], strict=True):
        assert_same(sample, expected)


def test_types_are_those_of_tfds():
    batch = next(iter(dt.DataLoader(dt.TFDS(PETS, "train"), 10, num_workers=0)))
    for key, name in RECORDED["dtypes"].items():
        column = batch[key]
        while isinstance(column, dt.Ragged):
            column = column.values
        assert isinstance(name, dict) or name == "string" or column.dtype == getattr(torch, name), key
    assert (type(batch["text"][0]), type(batch["blob"][0][0])) == (str, bytes)


def test_the_oldest_features_json_and_features_of_unknown_classes(pets):
    def old(name, **content):
        return {"type": f"tensorflow_datasets.core.features.x.{name}", "content": content}

    objects = old("Sequence", feature=old("FeaturesDict", bbox=old("BBoxFeature")), length=None)
    features = {"objects": objects, "label": old("ClassLabel", num_classes=2), "text": old("Mine")}
    features |= {"grey": old("Image", shape=[2, 3, 1], dtype="uint8"), "id": old("Tensor", shape=[], dtype="int64")}
    (pets / "features.json").write_text(json.dumps(old("FeaturesDict", **features)))
    data = dt.TFDS(pets, "train")
    for sample, expected in zip(all_samples(data, num_workers=0), RECORDED["pets"], strict=True):
        assert sample == {key: expected[key] for key in features} | {"objects": {"bbox": expected["objects"]["bbox"]}}
    assert isinstance(data[0]["text"], bytes)


def test_episodes_come_whole():
    given = all_samples(dt.TFDS(ROBOT, "train", ["steps/action", "steps/observation/seen", "steps/words"]))
    for episode, expected in zip(given, RECORDED["robot"], strict=True):
        assert episode["steps"]["action"] == [step["action"] for step in expected["steps"]]
        assert episode["steps"]["words"] == [step["words"] for step in expected["steps"]]
        assert episode["steps"]["observation"]["seen"] == [step["observation"]["seen"] for step in expected["steps"]]


@pytest.mark.parametrize("split", RECORDED["splits"])
def test_splits(split):
    data, expected = dt.TFDS(PETS, split, "id"), RECORDED["splits"][split]
    assert ids(data) == expected and len(data) == len(expected) and data[-1]["id"] == expected[-1]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("val", r"Choose from \['train'\]"),
        ("train[:11]", "past the 10 records"),
        ("train[:101%]x", "is no split"),
        ("train[3]", "is no split"),
        ("train[1.5:]", "is no split"),
        ("train[1%:2shard]", "is no split"),
        ("train[:1%]", "no records"),
    ],
)
def test_bad_splits(split, message):
    with pytest.raises(ValueError, match=message):
        stretches(split, {"train": [4, 6]})


def test_keys_classes_and_targets():
    data = dt.TFDS(PETS.parent, "train", {"x": {"y": "objects/label"}, "z": "pair"})
    assert plain(data[0]).keys() == {"x", "z"} and data.classes == ["a", "b", "c"]
    data = dt.TFDS(PETS, "train[2:]", ["label", "objects/bbox"])
    assert data[0].keys() == {"label", "objects"} and data[0]["objects"].keys() == {"bbox"}
    assert data.classes == ["cat", "dog"] and data.targets == [each["label"] for each in RECORDED["pets"][2:]]
    assert data.class_names["a/b"] == ["0", "1", "2"] and data.class_names["mask"] == ["sky", "road"]
    assert len(list(dt.DataLoader(dt.Weighted(data, "balanced"), 4))) == 2
    with pytest.raises(ValueError, match="Did you mean 'objects/bbox'"):
        dt.TFDS(PETS, "train", ["objects/box"])


def test_transform_is_for_every_picture_or_by_key():
    data = dt.TFDS(PETS, "train", ["image", "grey", "video"], T.CenterCrop(2))
    batch = next(iter(dt.DataLoader(data, 3, num_workers=0)))
    assert {each.shape[-2:] for each in (batch["image"], batch["grey"], batch["video"].values)} == {(2, 2)}
    data.transform = {"image": T.CenterCrop(4)}
    batch = next(iter(dt.DataLoader(data, 3, num_workers=0)))
    assert (batch["image"].shape, batch["grey"].shape) == ((3, 3, 4, 4), (3, 1, 2, 3))
    for keys, transform, message in [
        (["image", "mask"], T.CenterCrop(2), "Pass transforms="),
        (["distance"], T.CenterCrop(2), "no transform can take it"),
        (["image", "id"], {"id": T.CenterCrop(2)}, "none of the chosen pictures"),
        (["id"], T.CenterCrop(2), "is for pictures"),
    ]:
        with pytest.raises(ValueError, match=message):
            dt.TFDS(PETS, "train", keys, transform)


def test_transforms_move_label_maps_and_boxes_with_the_picture():
    data = dt.TFDS(PETS, "train", ["image", "mask", "objects", "three"], transforms=v2.RandomHorizontalFlip(1))
    (batch,) = dt.DataLoader(data, 10, num_workers=0)
    assert batch["mask"].flip(-1)[..., None].tolist() == [each["mask"] for each in RECORDED["pets"]]
    top, left, bottom, right = (
        16 * torch.tensor([box for each in RECORDED["pets"] for box in each["objects"]["bbox"]]).T
    )
    assert batch["objects"]["bbox"].values.tolist() == torch.stack([16 - right, top, 16 - left, bottom], 1).tolist()
    assert batch["objects"]["name"] == [each["objects"]["name"] for each in RECORDED["pets"]]


def test_a_part_of_a_split_is_dealt_and_resumed_and_needs_no_other_shard(pets):
    (pets / "pets-train.tfrecord-00000-of-00003").unlink()
    data = dt.TFDS(pets, "train[4:]+test[:2]", "id")
    loader = dt.DataLoader(data, 2, shuffle=True)
    batches = iter(loader)
    seen, state = [number for _ in range(2) for number in next(batches)["id"].tolist()], loader.state_dict()
    for rank in range(2):
        (resumed := dt.DataLoader(data, 3, shuffle=True, rank=rank, world_size=2)).load_state_dict(state)
        seen += [number for batch in resumed for number in batch["id"].tolist()]
    assert sorted(seen) == sorted(ids(data)) and len(seen) == 8
    with pytest.raises(dt.DataError, match="other data"):
        dt.DataLoader(dt.TFDS(pets, "train[4:]+test[1:]", "id"), 2, shuffle=True).load_state_dict(state)


def test_folders_that_are_not_whole(pets):
    write_records(pets / "pets-test.tfrecord-00001-of-00003", [example(id=1)] * 2)
    with pytest.raises(dt.DataError, match=r"00001-of-00003: it has 2 records, but dataset_info\.json says 1"):
        dt.TFDS(pets, "test")
    shutil.copytree(pets, pets.parent / "2.0.0")
    with pytest.raises(ValueError, match=r"several.*2\.0\.0"):
        dt.TFDS(pets.parent, "train")
    (pets / "features.json").write_text("[]")
    with pytest.raises(dt.DataError, match=r"features\.json: it is not as TFDS writes it"):
        dt.TFDS(pets, "train")
    with pytest.raises(FileNotFoundError, match="no TFDS folder"):
        dt.TFDS(pets / "nothing", "train")


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("three", {"three": [1, 2, 3]}, {"three": [1]}),
        ("lists", {}, {"lists/ragged_flat_values": [1], "lists/ragged_row_lengths_0": [2]}),
        ("lists", {}, {"lists/ragged_flat_values": [1], "lists/ragged_row_lengths_0": [2, -1]}),
        ("packed_list", {}, {"packed_list": [b"ab", b"abc"]}),
        ("float64-bytes", {"float64-bytes": bytes(16)}, {"float64-bytes": bytes(8)}),
        ("columns", {"columns": [1, 2]}, {"columns": [1, 2, 3]}),
    ],
)
def test_values_that_do_not_fit_their_feature_name_the_record_in_its_file(pets, key, good, bad):
    write_records(pets / "pets-train.tfrecord-00000-of-00003", [example(**each) for each in (good, good, bad)])
    with pytest.raises(dt.DataError, match=f"00000-of-00003, record 2: .*'{key}'"):
        all_samples(dt.TFDS(pets, "train[1:3]", key), num_workers=0)


@pytest.mark.s3
def test_remote(bucket):
    data = dt.TFDS(bucket.upload(PETS, "pets/"), "train[2:5]+test", ["id", "label"])
    assert ids(data) == RECORDED["splits"]["train[2:5]+test"] and data.classes == ["cat", "dog"]
