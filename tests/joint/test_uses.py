"""Joint samples with everything else: workers, collation, the user's own code, wrappers, ranks and the device."""

import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_torch as dt
from dali_torch.images.joint.colours import distort
from dali_torch.images.ops.distort import Distort
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.order.draws import Draws
from tests.formats.pictures import encode, picture
from tests.joint.replay import assert_same_target, sanitize
from tests.joint.scenes import FEATURES, TARGET, Scene, palette_png, write_scenes
from tests.records import example, write_records
from tests.shards.data import tar_bytes

SCENES = [Scene.random(number) for number in range(20)]
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
FIXED = [v2.Resize(60), v2.CenterCrop(30), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(), *TO_FLOAT]
RANDOM = v2.Compose([v2.RandomIoUCrop(), v2.Resize((24, 28)), v2.SanitizeBoundingBoxes(), *TO_FLOAT])


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "a.tfrecord", SCENES)


def dataset(records, transforms, features=FEATURES, **options):
    return dt.TFRecordDataset(records, features=features, transforms=transforms, **options)


def by_torchvision(steps, scene):
    steps = [sanitize(step) if isinstance(step, v2.SanitizeBoundingBoxes) else step for step in steps]
    return v2.Compose(steps)(*scene.sample())


def assert_equal(ours, theirs):
    for one, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert torch.equal(one, other) if torch.is_tensor(one) else one == other


def untouched(*sample):
    return sample


def flipped(image, target):
    return v2.RandomHorizontalFlip(1)(image, target)


WAYS = {
    "known": FIXED,
    "own code first": [untouched, *FIXED],
    "own code between": [*FIXED[:2], flipped, *FIXED[3:]],
    "own code last": [*FIXED, untouched],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_read_gives_torchvisions_samples(records, way):
    data, expected = dataset(records, v2.Compose(WAYS[way])), [by_torchvision(FIXED, scene) for scene in SCENES]
    assert sum(len(target["boxes"]) for _, target in expected) < sum(len(scene.boxes) for scene in SCENES)
    theirs = torch.utils.data.DataLoader
    for samples in (
        [data[number] for number in range(20)],
        next(iter(dt.DataLoader(data, 20, num_workers=0, collate_fn=list))),
        zip(*next(iter(dt.DataLoader(data, 20, num_workers=0, collate_fn=dt.as_lists))), strict=True),
        zip(*next(iter(theirs(data, 20, collate_fn=dt.as_lists))), strict=True),
    ):
        for (image, target), (expected_image, expected_target) in zip(samples, expected, strict=True):
            assert_same_target(target, expected_target)
            torch.testing.assert_close(image, expected_image)
    for images, targets in (next(iter(dt.DataLoader(data, 20, num_workers=0))), next(iter(theirs(data, 20)))):
        torch.testing.assert_close(images, torch.stack([image for image, _ in expected]))
        for key, column in targets.items():
            rows = [target[key] for _, target in expected]
            if key in ("classes", "number"):
                assert torch.equal(column, torch.stack(rows))
            else:
                assert column.lengths.tolist() == list(map(len, rows))
                torch.testing.assert_close(column.values, torch.cat(rows), atol=0.01, rtol=0)


@pytest.mark.parametrize("transforms", [v2.RandomResizedCrop(20, (0.2, 0.5)), lambda sample: v2.RandomCrop(20)(sample)])
def test_a_picture_and_its_mask_share_one_crop(tmp_path, transforms):
    """The picture's red channel shows the mask's classes, in blocks."""
    classes = np.kron(np.random.default_rng(0).integers(0, 4, (8, 8), np.uint8), np.ones((12, 12), np.uint8))
    record = example(
        image=encode(PIL.Image.fromarray(classes * 80).convert("RGB"), quality=95), mask=palette_png(classes)
    )
    features = {"image": dt.Image("image"), "mask": dt.Mask("mask")}
    (batch,) = dt.DataLoader(
        dataset(write_records(tmp_path / "a", [record] * 16), transforms, features), 16, num_workers=0
    )
    agreement = ((batch["image"][:, 0] / 80).round() == batch["mask"]).float().mean((1, 2))
    assert agreement.min() > 0.6 and len(batch["mask"].flatten(1).unique(dim=0)) > 12


def test_several_pictures_and_frames_share_the_draw(tmp_path):
    data = encode(picture(40, 50))
    path = write_records(tmp_path / "a", [example(left=data, right=data, frames=[data] * 3)] * 4)
    features = dt.Image("left"), dt.Image("right"), dt.Image("frames", shape=(3,))
    ((left, right, frames),) = dt.DataLoader(dataset(path, v2.RandomCrop(9), features), 4, num_workers=0)
    assert torch.equal(left, right) and torch.equal(frames, left[:, None].expand_as(frames))
    assert not torch.equal(left[0], left[1])


@pytest.mark.parametrize("own", [v2.PILToTensor(), F.pil_to_tensor], ids=["known", "unknown"])
def test_a_picture_may_keep_a_transform_that_moves_nothing(records, own):
    data = dataset(records, None, (dt.Image("image", own), dt.Mask("mask")))
    for image, mask in (data[1], [column[0] for column in list(dt.DataLoader(data, num_workers=0))[1]]):
        assert torch.equal(image, F.pil_to_tensor(SCENES[1].sample()[0])) and np.array_equal(mask, SCENES[1].classes)


@pytest.mark.parametrize("form", ["XYWH", "CXCYWH", "YXYX"])
def test_boxes_come_in_their_format(tmp_path, form):
    scene, delivered = SCENES[3], form.replace("YXYX", "XYXY")
    boxes = F.convert_bounding_box_format(
        scene.sample()[1]["boxes"], new_format=tv_tensors.BoundingBoxFormat[delivered]
    )
    stored = (boxes.numpy() / (scene.classes.shape[::-1] * 2))[:, [1, 0, 3, 2] if form == "YXYX" else slice(None)]
    features = dt.Image("image"), dt.Boxes("boxes", form, normalized=True)
    data = dataset(write_records(tmp_path / "a", [scene.record(boxes=stored)]), v2.Compose(FIXED[:3]), features)
    ((_, (ours,)),) = dt.DataLoader(data, num_workers=0, collate_fn=dt.as_lists)
    assert_same_target({"boxes": ours}, {"boxes": v2.Compose(FIXED[:3])(boxes)})


@pytest.mark.parametrize("collate", [None, dt.as_lists, dt.padded(8)], ids=["stacked", "lists", "padded"])
def test_workers_give_the_same_batches(records, collate):
    transforms = RANDOM if collate is None else v2.Compose([v2.RandomIoUCrop(), v2.Resize(300), *TO_FLOAT])
    alone, shared = (
        list(dt.DataLoader(dataset(records, transforms), 3, True, num_workers=workers, collate_fn=collate, seed=5))
        for workers in (0, 2)
    )
    assert_equal(alone, shared)
    assert list(map(type, tree_leaves(alone))) == list(map(type, tree_leaves(shared)))
    if collate:
        assert shared[0][1][0]["boxes"].canvas_size == shared[0][1][0]["classes"].shape


@pytest.mark.parametrize("loader", [dt.DataLoader, torch.utils.data.DataLoader])
def test_padded_puts_each_picture_and_mask_in_a_corner(records, loader):
    steps = v2.Compose([v2.Resize(70), *TO_FLOAT, v2.Normalize([0.5] * 3, [0.2] * 3)])
    data = dataset(records, steps, (dt.Image("image"), dt.Mask("mask"), dt.Int64("number"), {"masks": TARGET["masks"]}))
    (images, sizes), masks, numbers, targets = next(iter(loader(data, 6, num_workers=0, collate_fn=dt.padded(16, -3))))
    assert images.shape[2:] == masks.shape[1:] == tuple(-(-max(sides) // 16) * 16 for sides in zip(*sizes, strict=True))
    assert numbers.tolist() == list(range(6))
    for row, (height, width) in enumerate(sizes):
        image, target = steps(*SCENES[row].sample())
        room = [0, 0, images.shape[3] - width, images.shape[2] - height]
        torch.testing.assert_close(images[row], F.pad(image, room, -3).data)
        assert torch.equal(masks[row], F.pad(target["classes"], room, 255))
        assert torch.equal(targets[row]["masks"], target["masks"])


def test_plain_pictures_are_padded_too(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.png").write_bytes(encode(picture(20 + number, 30 - number), "PNG"))
    data = dt.ImageList(tmp_path, [7, 8, 9], v2.Compose([v2.Resize(10), *TO_FLOAT]))
    loader = dt.DataLoader(data, 3, num_workers=0, collate_fn=dt.padded(1))
    (((images, sizes), labels),) = loader
    assert "per sample" not in repr(loader) and labels.tolist() == [7, 8, 9] and sizes == [(10, 15), (10, 13), (10, 12)]
    torch.testing.assert_close(images[2, :, :, :12], data[2][0].data)


def by_number(batches):
    pairs = (pair for images, targets in batches for pair in zip(images, targets, strict=True))
    return {int(target["number"]): (image, target) for image, target in pairs}


def test_ranks_and_resuming_change_no_sample(records):
    def loader(batch, **place):
        return dt.DataLoader(
            dataset(records, RANDOM), batch, True, num_workers=0, collate_fn=dt.as_lists, seed=2, **place
        )

    whole, first = by_number(loader(20)), loader(3)
    seen = by_number([next(iter(first))])
    for rank in range(2):
        resumed = pickle.loads(pickle.dumps(loader(2, rank=rank, world_size=2)))
        resumed.load_state_dict(first.state_dict())
        seen |= by_number(resumed)
    assert_equal([seen[number] for number in range(20)], [whole[number] for number in range(20)])


@pytest.mark.parametrize("collate", [None, dt.as_lists], ids=["stacked", "lists"])
@pytest.mark.parametrize("other", [FIXED, [*FIXED, untouched]], ids=["same", "different"])
def test_a_mix_keeps_each_target_with_its_picture(records, collate, other):
    parts = [dataset(records, v2.Compose(FIXED)), torch.utils.data.Subset(dataset(records, v2.Compose(other)), [4, 9])]
    ((images, targets),) = dt.DataLoader(dt.Mix(parts), 22, True, num_workers=0, collate_fn=collate, seed=0)
    for row, image in enumerate(images):
        number = (targets[row]["number"] if collate else targets["number"][row]).item()
        boxes = targets[row]["boxes"] if collate else targets["boxes"].to_padded()[row, : targets["boxes"].lengths[row]]
        expected_image, expected = by_torchvision(FIXED, SCENES[number])
        torch.testing.assert_close((image.data, boxes.data), (expected_image.data, expected["boxes"].data))


def test_a_changed_transform_holds_from_the_next_pass(records):
    data = dataset(records, v2.Compose([resize := v2.Resize((8, 8))]))
    with dt.DataLoader(data, 20, num_workers=1) as loader:
        assert [target["classes"].shape for _, target in loader] == [(20, 8, 8)]
        resize.size = [9, 9]
        assert [target["classes"].shape for _, target in loader] == [(20, 9, 9)]


def test_an_image_list_reads_its_targets_as_masks(tmp_path):
    for scene in SCENES[:3]:
        (tmp_path / f"{scene.number}.jpg").write_bytes(scene.image)
        (tmp_path / f"{scene.number}.PNG").write_bytes(palette_png(scene.classes))
    paths, masks, crop = ["0.jpg", "1.jpg", "2.jpg"], ["0.PNG", "1.PNG\r\n", tmp_path / "2.PNG"], v2.CenterCrop(40)
    data = dt.ImageList(paths, masks, root=tmp_path, transforms=crop)
    ((_, batch),) = dt.DataLoader(data, 3, num_workers=0)
    assert torch.equal(batch, torch.stack([crop(scene.sample()[1]["classes"]) for scene in SCENES[:3]]))
    assert torch.equal(data[1][1], batch[1]) and data[1][0].size == (40, 40)
    ((_, labels),) = dt.DataLoader(dt.ImageList(paths, [4, 5, 6], root=tmp_path, transforms=crop), 3, num_workers=0)
    assert labels.tolist() == [4, 5, 6]
    for wrong, cause in (("0.PNG", "has size .* Its mask is .*0.PNG"), ("gone.png", "its mask cannot be read")):
        data.targets[2] = wrong
        with pytest.raises(dt.DataError, match=f"2.jpg: .*{cause}"):
            list(dt.DataLoader(data, 3, num_workers=0))


@pytest.mark.parametrize("sample_type", [SampleType.PIL, SampleType.UINT8])
def test_the_fused_distortion_agrees_with_the_op(sample_type):
    op = Distort(((0.8, 1.2), (0.5, 1.5), (0.5, 1.5), (-0.1, 0.1)), 0.5, sample_type)
    pixels = np.array(picture(70, 90).convert("RGBX"))
    params = op.draw(Draws.at(0, np.arange(40)), (3, 70, 90))
    expected = op.apply(torch.from_numpy(pixels[..., :3]).permute(2, 0, 1).repeat(40, 1, 1, 1), params)
    for row, image in zip(params, expected, strict=True):
        distort(
            (changed := pixels.copy()).reshape(-1).view(np.uint32),
            row,
            sample_type is SampleType.PIL,
            sample_type.blend_bias,
        )
        assert np.array_equal(changed[..., :3], image.permute(1, 2, 0))


def test_targets_of_torchvisions_types_follow_the_picture(tmp_path):
    (tmp_path / "a.jpg").write_bytes(SCENES[2].image)
    flip = v2.RandomHorizontalFlip(1)
    data = dt.ImageList([tmp_path / "a.jpg"], [SCENES[2].sample()[1]], transforms=flip)
    for loader in (dt.DataLoader, torch.utils.data.DataLoader):
        ((_, (target,)),) = loader(data, num_workers=0, collate_fn=dt.as_lists)
        assert_same_target(target, flip(*SCENES[2].sample())[1])


@pytest.mark.parametrize("collate", [None, dt.as_lists, dt.padded()], ids=["stacked", "lists", "padded"])
def test_all_of_a_batch_reaches_the_device(records, collate):
    batch = next(iter(dt.DataLoader(dataset(records, RANDOM), 5, num_workers=0, collate_fn=collate, device="meta")))
    assert {leaf.device.type for leaf in tree_leaves(batch) if torch.is_tensor(leaf)} == {"meta"}


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_other_sources_give_the_same_samples(tmp_path, kind):
    scenes, steps = SCENES[:5], v2.Compose(FIXED)
    rows = [
        {
            "jpg": each.image,
            "png": palette_png(each.classes),
            "boxes": each.boxes,
            "labels": each.sample()[1]["labels"].numpy(),
        }
        for each in scenes
    ]
    target = {"boxes": dt.Boxes("boxes"), "labels": dt.Int64("labels", (None,)), "classes": dt.Mask("png")}
    if kind == "tar":
        target |= {"boxes": dt.Boxes(dt.Tensor("boxes")), "labels": dt.Tensor("labels", ragged=True)}
        members = [(f"{n}.{key}", saved(value)) for n, row in enumerate(rows) for key, value in row.items()]
        (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    else:
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        lists = [row | {key: row[key].tolist() for key in ("boxes", "labels")} for row in rows]
        parquet.write_table(arrow.Table.from_pylist(lists), path := tmp_path / "a.parquet")
    data = (dt.WebDataset if kind == "tar" else dt.ParquetDataset)(path, (dt.Image("jpg"), target), transforms=steps)
    ((_, targets),) = dt.DataLoader(data, 5, num_workers=0, collate_fn=dt.as_lists)
    for scene, ours in zip(scenes, targets, strict=True):
        assert_same_target(ours, {key: by_torchvision(FIXED, scene)[1][key] for key in target})


def saved(value):
    if isinstance(value, bytes):
        return value
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def test_boxes_that_the_users_code_drops_leave_no_list_behind(records):
    data = dataset(
        records, lambda *sample: v2.Compose(FIXED)(*sample), (FEATURES[0], TARGET | {"classes": TARGET["number"]})
    )
    with pytest.raises(ValueError, match=r"entries in 'crowd'.*straight in the v2\.Compose"):
        list(dt.DataLoader(data, 20, num_workers=0))


def test_a_fill_is_never_wrapped_round(records):
    data = dataset(records, None, (dt.Image("image"), dt.Mask("mask")))
    _, masks = next(iter(dt.DataLoader(data, 2, num_workers=0, collate_fn=dt.padded(128, mask_fill=-100))))
    height, width = SCENES[0].classes.shape
    assert masks[0, -1, -1] == -100 and np.array_equal(masks[0, :height, :width], SCENES[0].classes)
    with pytest.raises(ValueError, match="cannot hold fill=-1"):
        list(dt.DataLoader(data, 2, num_workers=0, collate_fn=dt.padded(fill=-1)))
