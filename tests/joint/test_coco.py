"""CocoDetection against torchvision's wrapped class, which uses pycocotools."""

import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
import torchvision
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_torch as dt
from tests.joint.replay import assert_same_target
from tests.joint.scenes import palette_png, write_coco

coco_masks = pytest.importorskip("pycocotools.mask")
BLOTS = np.asfortranarray(np.random.default_rng(0).random((30, 40)) < 0.3).astype(np.uint8)
TEXT = {"size": [30, 40], "counts": coco_masks.encode(BLOTS)["counts"].decode()}
TRIANGLES = {
    "bbox": [2.5, 3.0, 20.0, 9.0],
    "category_id": 1,
    "segmentation": [[2, 3, 22, 3, 9, 12], [30, 20, 44, 20, 35, 33]],
}
CROWD = {
    "bbox": [0.0, 0.0, 4.0, 30.0],
    "category_id": 3,
    "iscrowd": 1,
    "segmentation": {"size": [30, 40], "counts": [0, 95, 1105]},
}
OBJECTS = [[TRIANGLES, CROWD, TRIANGLES | {"segmentation": TEXT}], [], [CROWD]]


def small(tmp_path, objects=OBJECTS):
    return tmp_path, write_coco(tmp_path, [(30, 40)] * len(objects), objects)


def wrapped(paths, keys, transforms=None):
    return torchvision.datasets.wrap_dataset_for_transforms_v2(
        torchvision.datasets.CocoDetection(*paths, transforms=transforms), keys
    )


def assert_as_torchvision(paths, keys, transforms):
    ours, theirs = dt.CocoDetection(*paths, transforms, target_keys=keys), wrapped(paths, keys, transforms)
    loaded = dt.DataLoader(ours, None, num_workers=0)
    for number, sample in enumerate(loaded):
        expected_image, expected = theirs[number]
        for image, target in (sample, ours[number]):
            assert image.tobytes() == expected_image.tobytes()
            if "boxes" in expected:
                assert_same_target(dict(sorted(target.items())), dict(sorted(expected.items())))
            else:  # torchvision leaves out the keys, which its own transforms then miss.
                assert target["boxes"].shape == (0, 4) and target["masks"].shape == (0, *image.size[::-1])
    assert ours.ids == theirs.ids


def test_polygons_crowds_and_pictures_without_objects(tmp_path):
    assert_as_torchvision(small(tmp_path), "all", None)


def test_the_public_sample(tmp_path, public_data):
    with tarfile.open(public_data / "coco-sample.tar") as tar:
        tar.extractall(tmp_path, filter="data")
    paths = tmp_path / "train2017", tmp_path / "annotations/instances_train2017.json"
    assert_as_torchvision(paths, ("boxes", "labels", "masks"), v2.Compose([v2.Resize(300), v2.RandomHorizontalFlip(1)]))
    people = dt.CocoDetection(
        paths[0], tmp_path / "annotations/person_keypoints_train2017.json", target_keys=["keypoints", "visibility"]
    )
    for number, image_id in enumerate(people.ids):
        stored = np.reshape([each["keypoints"] for each in people.coco.imgToAnns[image_id]], (-1, 17, 3))
        target = people[number][1]
        assert np.array_equal(target["keypoints"], stored[..., :2]) and np.array_equal(
            target["visibility"], stored[..., 2]
        )


def test_a_box_that_the_crop_removes_takes_all_its_entries(tmp_path):
    steps = v2.Compose([v2.CenterCrop(24), v2.SanitizeBoundingBoxes()])
    data = dt.CocoDetection(*small(tmp_path), steps, target_keys="all")
    ((_, targets),) = dt.DataLoader(data, 3, num_workers=0, collate_fn=dt.as_lists)
    for target in (targets[0], data[0][1]):
        assert target["labels"].tolist() == target["category_id"] == [1, 1] and target["iscrowd"] == [0, 0]
        assert torch.equal(target["masks"][1], F.center_crop(torch.from_numpy(BLOTS), 24))
    assert [len(target["masks"]) for target in targets] == [2, 0, 0]
    ((_, stacked),) = dt.DataLoader(data, 3, num_workers=0)
    assert stacked["image_id"].tolist() == [1, 8, 15] and stacked["area"] == [[1.5, 1.5], [], []]


def test_ids_can_be_assigned_and_spawned_workers_share_the_annotations(tmp_path):
    data = dt.CocoDetection(*small(tmp_path), target_keys=("image_id", "masks"))
    data.ids = [15, 1]
    with dt.DataLoader(data, 2, num_workers=1, multiprocessing_context="spawn") as loader:
        ((_, targets),) = loader
    assert targets["image_id"].tolist() == [15, 1] and np.array_equal(targets["masks"].values[3], BLOTS)
    assert np.array_equal(pickle.loads(pickle.dumps(data))[1][1]["masks"][2], BLOTS)
    data.ids.append(2)
    with pytest.raises(ValueError, match="2, which is no picture"):
        data[0]


@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        ({"size": [30, 40], "counts": [5, 5]}, "neither polygons nor run lengths"),
        ({"size": [3, 4], "counts": [5, 7]}, r"has size \(3, 4\)"),
        ([1, 2, 3, 4, 5, 6], "neither polygons"),
        ([[0, 0, 1e9, 0, 5, 5]], "not within 100,000 pixels"),
    ],
)
def test_a_bad_segmentation_names_its_picture(tmp_path, segmentation, cause):
    paths = small(tmp_path, [[CROWD], [TRIANGLES | {"segmentation": segmentation}]])
    with pytest.raises(dt.DataError, match=f"1.jpg: .*{cause}.*picture 8 of .*instances.json"):
        list(dt.DataLoader(dt.CocoDetection(*paths, target_keys="masks"), 2, num_workers=0))


def test_files_as_people_save_them(tmp_path):
    root, path = small(tmp_path, [[TRIANGLES | {"segmentation": []}, TRIANGLES | {"segmentation": [[1, 1, 9, 9]]}]])
    content = path.read_text()
    path.write_text(json.dumps(json.loads(content), indent=1).replace("\n", "\r\n"), "utf-8-sig")
    assert dt.CocoDetection(root, path, target_keys="masks")[0][1]["masks"].sum((1, 2)).tolist() == [0, 0]
    for text, cause in [
        (content[:-9], "not JSON"),
        ("[]", "not in COCO's format"),
        (content.replace('"bbox"', '"caption"'), "annotation 0 of picture 1 has no 'bbox'"),
        (content.replace("2.5, ", ""), "not 4 numbers"),
    ]:
        path.write_text(text)
        with pytest.raises(dt.DataError, match=f"instances.json: .*{cause}"):
            dt.CocoDetection(root, path)


@pytest.mark.s3
def test_pictures_annotations_and_masks_may_be_remote(tmp_path, bucket):
    root, path = small(tmp_path)
    (root / "mask.png").write_bytes(palette_png(BLOTS))
    bucket.upload(root)
    local, remote = dt.CocoDetection(root, path), dt.CocoDetection(bucket.uri(), bucket.uri(path.name))
    ((images, targets),) = dt.DataLoader(remote, 3, num_workers=0)
    assert torch.equal(images[2], F.pil_to_tensor(local[2][0])) and targets["labels"].values.tolist() == [1, 3, 1, 3]
    assert remote.fingerprint() == local.fingerprint()
    listed = dt.ImageList(["0.jpg", "1.jpg"], ["mask.png"] * 2, root=bucket.uri(), transforms=v2.Identity())
    ((_, masks),) = dt.DataLoader(listed, 2, num_workers=0)
    assert np.array_equal(masks[1], BLOTS) and np.array_equal(listed[0][1], BLOTS)
