"""timm's transforms as ops, against timm's own."""

import random

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import dali_torch as dt
from dali_torch.batch.op import run
from dali_torch.images.ops import host
from dali_torch.images.ops.sample_type import SampleType
from tests.gpu.photos import encode, photo
from tests.images.cases import distance, draws_for, op_of, pictures
from tests.images.pictures import dataset_of, one_batch

data = pytest.importorskip("timm.data")
policies = pytest.importorskip("timm.data.auto_augment")
erasing = pytest.importorskip("timm.data.random_erasing")

COUNT, PIL = 2500, SampleType.PIL
SAME = 0.06  # Two samples of COUNT from one distribution are further apart about once in 4,000 times.
FILES = [encode(photo(number, 90 + 9 * number, 130)) for number in range(5)] + [encode(photo(0, 70, 70), "PNG")]
SETTINGS = {"img_mean": (124, 116, 104), "translate_const": 9}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def assert_same_distribution(ours, theirs, slack):
    """Of some sums over each picture."""
    ours, theirs = (each.float() for each in (ours, theirs))
    weights = torch.rand(3, *ours.shape[1:], generator=torch.Generator().manual_seed(0)) ** 8
    measures = [lambda x, own=own: (x * own).sum((1, 2, 3)) / own.sum() for own in weights]
    measures += [lambda x: x.std((1, 2, 3)), lambda x: x.diff().abs().mean((1, 2, 3)), lambda x: x[:, 0, 0].mean(1)]
    assert max(distance(measure(ours).numpy(), measure(theirs).numpy(), slack) for measure in measures) < SAME


@pytest.mark.parametrize("name", policies.NAME_TO_OP)
@pytest.mark.parametrize("kernels", [True, False])
def test_each_operation_gives_timms_pixels(name, kernels, monkeypatch):
    source = policies.AugmentOp(name, 1.0, 7, {**SETTINGS, "interpolation": 3})
    op, image = op_of(policies.AutoAugment([[source]]), PIL), pictures(PIL, 1, height=33, width=40)
    monkeypatch.setattr(host, "takes", host.takes if kernels else lambda images: False)
    ours = run(op, image.repeat(8, 1, 1, 1), draws_for(8))
    theirs = torch.stack([F.pil_to_tensor(source(F.to_pil_image(image[0]))) for _ in range(200)])
    errors = (ours[:, None].int() - theirs).abs().flatten(2)
    assert errors.amax(2).amin(1).max() <= (3 if name == "GaussianBlurRand" else 1)  # Its radius is drawn.


@pytest.mark.parametrize(
    "config",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-m12-n3-p0.8-mmax15-mstd4",
        "rand-m8-n2-mstd101-tweights",
        "rand-m6-t3aw",
        "v0",
        "originalr-mstd2",
        "3a",
        "augmix-m5-w2",
        "augmix-m3-w3-d1-a0.5",
    ],
)
def test_policies_have_timms_distribution(config):
    makers = {"rand": policies.rand_augment_transform, "augmix": policies.augment_and_mix_transform}
    source = makers.get(config.split("-")[0], policies.auto_augment_transform)(config, dict(SETTINGS))
    image = pictures(PIL, 1, height=18, width=20)
    picture = F.to_pil_image(image[0])
    theirs = torch.stack([F.pil_to_tensor(source(picture)) for _ in range(COUNT)])
    assert_same_distribution(run(op_of(source, PIL), image.repeat(COUNT, 1, 1, 1), draws_for(COUNT)), theirs, 0.3)


@pytest.mark.parametrize(("mode", "most"), [("const", 1), ("rand", 1), ("pixel", 3)])
def test_erasing_has_timms_distribution(mode, most):
    source = erasing.RandomErasing(0.7, 0.1, 0.6, mode=mode, max_count=most, device="cpu")
    images = torch.full((COUNT, 3, 12, 20), 3.0)
    ours = run(op_of(source, SampleType.FLOAT), images.clone(), draws_for(COUNT))
    assert_same_distribution(ours, torch.stack([source(image) for image in images]), 1e-5)


def test_the_crop_has_timms_distribution():
    source = data.RandomResizedCropAndInterpolation((30, 34), (0.1, 0.9), (0.5, 1.5), "random")
    image = pictures(PIL, 1, height=16, width=24)
    theirs = torch.stack([F.pil_to_tensor(source(F.to_pil_image(image[0]))) for _ in range(COUNT)])
    assert_same_distribution(run(op_of(source, PIL), image.repeat(COUNT, 1, 1, 1), draws_for(COUNT)), theirs, 0.01)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_training_transform_is_all_batched(tmp_path, device):
    transform = data.create_transform(80, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel")
    (images,), text = one_batch(dataset_of(tmp_path, FILES, transform), device=device)
    assert (images.shape, images.dtype, images.device.type) == ((6, 3, 80, 80), torch.float32, device)
    assert text.endswith(
        "decoder: RandomResizedCropAndInterpolation, RandomHorizontalFlip"
        " | batched: RandAugment, MaybeToTensor, Normalize, RandomErasing"
    )


@pytest.mark.parametrize("options", [{}, {"crop_mode": "border"}, {"crop_mode": "squash", "use_prefetcher": True}])
def test_evaluation_gives_timms_pixels(tmp_path, options):
    transform = data.create_transform(48, interpolation="bicubic", **options)
    (images,), _ = one_batch(dataset_of(tmp_path, FILES, transform))
    theirs = torch.stack([transform(dt.open_image(file).copy().rotate(0)) for file in FILES])
    torch.testing.assert_close(images, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, policy: patch.setattr(policies, "_LEVEL_DENOM", 20.0),
        lambda patch, policy: patch.setattr(policies, "_randomly_negate", abs),
        lambda patch, policy: patch.setattr(policies.RandAugment, "__call__", lambda self, image: image),
        lambda patch, policy: patch.setattr(policies, "ImageEnhance", None),
        lambda patch, policy: setattr(policy, "a_new_option", True),
        lambda patch, policy: setattr(policy.ops[3], "aug_fn", policies.invert),
        lambda patch, policy: policy.ops[3].hparams.update(a_new_option=True),
    ],
)
def test_a_timm_that_has_changed_is_left_to_itself(change, monkeypatch):
    policy = policies.rand_augment_transform("rand-m9", dict(SETTINGS))
    assert op_of(policy, PIL)
    change(monkeypatch, policy)
    assert op_of(policy, PIL) is None


def test_the_checks_leave_the_generators_alone(monkeypatch):
    monkeypatch.setattr(policies, "so_that_it_is_checked_again", object(), raising=False)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert op_of(policies.rand_augment_transform("rand-m9", dict(SETTINGS)), PIL)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_mixup_is_a_batch_transform():
    dataset = dt.from_dataset([(torch.full((3, 4, 4), float(number)), number) for number in range(8)])
    mixup = data.Mixup(1.0, num_classes=8, label_smoothing=0)
    first, again = (list(dt.DataLoader(dataset, 4, batch_transform=mixup, seed=1)) for _ in range(2))
    torch.testing.assert_close(first, again)
    for images, targets in first:
        torch.testing.assert_close(images[:, 0, 0, 0], targets @ torch.arange(8.0))
        assert targets.max() < 1
