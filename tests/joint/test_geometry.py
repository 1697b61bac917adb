"""The fast path against torchvision: the same results for the same parameters, and the same distributions."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_torch as dt
from tests.joint.replay import Replay, assert_same_target
from tests.joint.scenes import FEATURES, TARGET, Scene, write_scenes

SCENES = [Scene.random(number) for number in range(30)]
FILL = {PIL.Image.Image: (123, 117, 104), tv_tensors.Image: (9, 8, 7), tv_tensors.Mask: 255, "others": 0}
BICUBIC, BILINEAR, NEAREST = (v2.InterpolationMode[name] for name in ("BICUBIC", "BILINEAR", "NEAREST"))
FLIP, SANITIZE = v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()
SSD = [v2.RandomZoomOut(FILL), v2.RandomIoUCrop(), v2.Resize((30, 30)), FLIP, SANITIZE]
RECIPES = {
    "crop and flips": [v2.RandomResizedCrop(32), FLIP, v2.RandomVerticalFlip(), SANITIZE],
    "ssd": SSD,
    "ssd, enlarging": [v2.RandomZoomOut(FILL), FLIP, v2.RandomIoUCrop(), v2.Resize((150, 170), BICUBIC), SANITIZE],
    "large scale jitter": [v2.ScaleJitter((64, 48)), v2.RandomCrop(48, pad_if_needed=True, fill=FILL), FLIP, SANITIZE],
    "deeplab": [v2.RandomResize(30, 120), FLIP, v2.RandomCrop(60, 3, pad_if_needed=True, fill=FILL)],
    "detr": [
        FLIP,
        v2.RandomChoice(
            [
                v2.RandomShortestSize([48, 64], 90),
                v2.Compose([v2.RandomShortestSize([40, 50]), v2.RandomCrop(33), v2.RandomShortestSize([48, 64], 90)]),
            ]
        ),
        v2.SanitizeBoundingBoxes(min_size=3, min_area=40),
    ],
    "nearest": [FLIP, v2.Resize(57, NEAREST), v2.CenterCrop(41), v2.ClampKeyPoints(), v2.ClampBoundingBoxes()],
    "two pads": [v2.Pad((1, 2, 3, 4), FILL), v2.RandomApply([v2.Resize(50), v2.Pad(5, FILL)]), v2.Resize((20, 70))],
}
WARPS = {
    "rotation": [v2.RandomCrop(36), v2.RandomRotation(50, fill=FILL), FLIP, SANITIZE],
    "affine": [
        v2.RandomApply([v2.RandomAffine(20, (0.2, 0.1), (0.7, 1.3), (-9, 9, -5, 5), BILINEAR, FILL, [11, 23])], 0.7),
        v2.Resize((31, 45)),
        SANITIZE,
    ],
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "a.tfrecord", SCENES)


def fast_samples(records, steps, features=FEATURES):
    data = dt.TFRecordDataset(records, features=features, transforms=v2.Compose(steps))
    loader = dt.DataLoader(data, len(data), num_workers=0, seed=0, collate_fn=dt.as_lists)
    assert "per sample" not in repr(loader)
    ((images, targets),) = loader
    return zip(images, targets, strict=True)


def differences(image, expected):
    return (image.as_subclass(torch.Tensor).int() - F.to_image(expected).data.int()).abs().float()


@pytest.mark.parametrize("name", RECIPES)
def test_the_same_parameters_give_torchvisions_sample(records, monkeypatch, name):
    replay, dropped = Replay(monkeypatch, FILL), 0
    for scene, (image, target) in zip(SCENES, fast_samples(records, RECIPES[name]), strict=True):
        expected_image, expected = replay(scene.number, scene.sample())
        assert_same_target(target, expected)
        assert differences(image, expected_image).max() == 0
        dropped += len(scene.boxes) - len(target["boxes"])
    assert bool(dropped) == any(isinstance(step, v2.SanitizeBoundingBoxes) for step in RECIPES[name])


@pytest.mark.parametrize("name", WARPS)
def test_warps_move_everything_as_torchvision_does(records, monkeypatch, name):
    replay, unequal, pixels = Replay(monkeypatch, FILL), 0, 0
    for scene, (image, target) in zip(SCENES, fast_samples(records, WARPS[name]), strict=True):
        expected_image, expected = replay(scene.number, scene.sample())
        for key in ("classes", "masks"):  # A pixel exactly between two others may go to either.
            unequal += int((target.pop(key) != expected[key]).sum())
            pixels += expected.pop(key).numel()
        assert_same_target(target, expected)
        assert differences(image, expected_image).mean() < 0.5
    assert unequal < pixels * 1e-4


@pytest.mark.parametrize("start", [[], [v2.ToImage()]], ids=["pil", "tensor"])
def test_colours_are_distorted_before_the_crop(records, monkeypatch, start):
    replay = Replay(monkeypatch, FILL)
    steps = [*start, v2.RandomPhotometricDistort(), *SSD]
    for scene, (image, target) in zip(SCENES, fast_samples(records, steps), strict=True):
        expected_image, expected = replay(scene.number, v2.Compose([v2.Identity(), *start])(scene.sample()))
        assert_same_target(target, expected)
        assert differences(image, expected_image).mean() < 0.5 and differences(image, expected_image).max() <= 4


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_masks_are_mirrored_with_their_picture(records, monkeypatch, mode):
    replay, features = Replay(monkeypatch, {"others": 0}), (FEATURES[0], {"classes": TARGET["classes"]})
    steps = [v2.RandomCrop(44, 9, padding_mode=mode), FLIP, v2.Resize(50)]
    for scene, (image, target) in zip(SCENES, fast_samples(records, steps, features), strict=True):
        picture, whole = scene.sample()
        expected_image, expected = replay(scene.number, (picture, {"classes": whole["classes"]}))
        assert_same_target(target, expected)
        assert differences(image, expected_image).max() == 0


CONVERSIONS = {
    "reference": [
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
        v2.ToPureTensor(),
    ],
    "dict": [
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
        v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
    ],
    "ignore index": [v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None}), v2.Pad(2, {tv_tensors.Mask: -100})],
    "half and grey": [v2.PILToTensor(), v2.Grayscale(), v2.ToDtype(torch.float16, True), v2.RandomInvert(1)],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions_give_torchvisions_types(records, name):
    steps = [v2.Resize(35), v2.RandomHorizontalFlip(1), *CONVERSIONS[name]]
    for scene, (image, target) in zip(SCENES[:5], fast_samples(records, steps), strict=False):
        expected_image, expected = v2.Compose(steps)(scene.sample())
        assert_same_target(target, expected)
        expected_image = expected_image if torch.is_tensor(expected_image) else F.pil_to_tensor(expected_image)
        assert type(image) is type(expected_image)
        torch.testing.assert_close(image.data, expected_image.data, atol=2e-3, rtol=0)


def largest_gap(ours, theirs):
    """The Kolmogorov-Smirnov statistic."""
    points = np.concatenate([ours, theirs])
    shares = [np.searchsorted(np.sort(each), points, "right") / len(each) for each in (ours, theirs)]
    return np.abs(shares[0] - shares[1]).max()


DRAWN = [
    v2.RandomIoUCrop(),
    v2.RandomZoomOut(side_range=(1.2, 2), p=0.7),
    v2.ScaleJitter((60, 30), (0.5, 2)),
    v2.RandomShortestSize([20, 30, 50], 60),
    v2.RandomResize(20, 26),
    v2.RandomPhotometricDistort(),
    v2.RandomChoice([v2.Resize(10), v2.RandomApply([v2.Resize(20)], 0.3)], [1, 3]),
]


@pytest.mark.parametrize("transform", DRAWN, ids=lambda each: type(each).__name__)
def test_draws_have_torchvisions_distribution(tmp_path, transform):
    scene, count = Scene.random(3, (24, 36)), 700
    features = FEATURES[0], {"boxes": dt.Boxes("boxes")}
    data = dt.TFRecordDataset(write_scenes(tmp_path / "a.tfrecord", [scene]), features=features, transforms=transform)
    ((images, targets),) = dt.DataLoader(
        data, count, sampler=[0] * count, num_workers=0, seed=1, collate_fn=dt.as_lists
    )
    torch.manual_seed(0)
    picture, whole = scene.sample()

    def measures(image, target):
        pixels = F.to_image(image).numpy()
        return [
            *pixels.shape,
            *np.round(pixels.mean((1, 2))),
            round(pixels.std()),
            *target["boxes"].flatten().round().tolist(),
        ]

    ours = np.array(list(map(measures, images, targets)))
    theirs = np.array([measures(*transform(picture, {"boxes": whole["boxes"]})) for _ in range(count)])
    assert max(map(largest_gap, ours.T, theirs.T)) < 0.11  # One in 2,000 for each measure, by chance.
