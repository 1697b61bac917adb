"""Real layouts, through `inspect`, configs and `preview`."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.config import build_loader, load_config
from tests.cli.conftest import cli as cli
from tests.formats.pictures import encode
from tests.joint.scenes import CORNERS, Scene, palette_png, write_coco
from tests.records import example, write_records

SCENES = [Scene.random(number) for number in range(4)]


def detection_record(scene):
    """As TensorFlow's create_coco_tf_record.py writes them."""
    (height, width), count = scene.classes.shape, len(scene.boxes)
    shares = scene.boxes / (width, height, width, height)
    values = {f"object/bbox/{name}": shares[:, at] for at, name in enumerate(CORNERS)}
    values["object/mask"] = [encode(PIL.Image.fromarray(mask), "PNG") for mask in scene.masks] or np.array([], "S")
    values |= {"object/class/label": np.arange(count) + 1, "object/is_crowd": np.zeros(count, int), "height": height}
    return example(**{f"image/{key}": value for key, value in (values | {"encoded": scene.image}).items()})


def pasted(cli, path, **options):
    return eval(f"dt.TFRecordDataset(path, {cli('inspect', path, '--json')['code']}, **options)")


def test_inspect_prints_features_for_the_object_detection_api(tmp_path, cli):
    path = write_records(tmp_path / "a.record", map(detection_record, SCENES))
    assert "Object Detection API" in cli("inspect", path)
    ((_, targets),) = dt.DataLoader(pasted(cli, path), 4, num_workers=0, collate_fn=dt.as_lists)
    for scene, target in zip(SCENES, targets, strict=True):
        np.testing.assert_allclose(target["boxes"], scene.boxes, atol=1e-3)
        assert np.array_equal(target["masks"], scene.masks) and len(target["labels"]) == len(scene.boxes)


def test_inspect_prints_features_for_deeplab(tmp_path, cli):
    keys = "image/encoded", "image/segmentation/class/encoded"
    records = [example(**dict(zip(keys, (each.image, palette_png(each.classes)), strict=True))) for each in SCENES]
    path = write_records(tmp_path / "a.tfrecord", records)
    assert "DeepLab" in cli("inspect", path)
    ((_, masks),) = dt.DataLoader(pasted(cli, path, transforms=v2.CenterCrop(40)), 4, num_workers=0)
    assert torch.equal(masks[2], v2.CenterCrop(40)(SCENES[2].sample()[1]["classes"]))


@pytest.mark.parametrize("source", ["coco", "records", "list"])
def test_configs_transform_whole_samples_and_preview_draws_them(tmp_path, cli, source):
    """Each has one object in the middle of a picture that the transform pads."""
    if source == "coco":
        pytest.importorskip("pycocotools")
    polygon = [10, 10, 30, 10, 30, 30, 10, 30]
    annotations = write_coco(
        tmp_path, [(40, 40)], [[{"bbox": [10, 10, 20, 20], "category_id": 1, "segmentation": [polygon]}]]
    )
    (tmp_path / "0.jpg").write_bytes(black := encode(PIL.Image.new("RGB", (40, 40))))
    (tmp_path / "0.png").write_bytes(mask := palette_png(np.pad(np.ones((20, 20), np.uint8), 10)))
    records = write_records(tmp_path / "a.tfrecord", [example(image=black, mask=mask, box=[10.0, 10.0, 30.0, 30.0])])
    target = {"boxes": {"type": "Boxes", "key": "box"}, "mask": {"type": "Mask", "key": "mask"}}
    sources = {
        "coco": {"type": "coco", "root": str(tmp_path), "annFile": str(annotations), "target_keys": ["boxes", "masks"]},
        "records": {"type": "tfrecord", "path": str(records), "features": [{"type": "Image", "key": "image"}, target]},
        "list": {"type": "list", "root": str(tmp_path), "paths": ["0.jpg"], "masks": ["0.png"]},
    }
    steps = [
        {"Pad": {"padding": [0, 0, 88, 88], "fill": {"Image": [0, 0, 90], "others": 0}}},
        "ToImage",
        "ToPureTensor",
    ]
    section = {"source": sources[source], "transforms": steps, "loader": {"collate_fn": {"padded": {"multiple": 50}}}}
    (config := tmp_path / "job.yaml").write_text(json.dumps({"data": {"train": section}}))
    ((pictures, _),) = build_loader(load_config(config), "train", num_workers=0)
    assert pictures.tensors.shape == (1, 3, 150, 150) and pictures.tensors[0, :, 100, 100].tolist() == [0, 0, 90]
    cli("preview", config, "--out", tmp_path / "grid.png")
    with PIL.Image.open(tmp_path / "grid.png") as grid:
        inside, edge, outside = (grid.getpixel((4 + x, 24)) for x in (20, 10, 35))
    assert inside == (128, 0, 0) and outside == (0, 0, 0) and edge == (128 if source == "list" else 255, 0, 0)
