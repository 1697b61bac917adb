"""The parameters that are drawn, against torchvision's own draws."""

from collections import Counter

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import AutoAugmentPolicy, autoaugment, v2
from torchvision.transforms.functional import _get_inverse_affine_matrix

from dali_torch.batch.op import run
from dali_torch.images.ops.policies import OPERATIONS
from dali_torch.images.ops.sample_type import SampleType
from tests.images.cases import distance, draws_for, name_of, op_of

COUNT = 2000
SHAPE = (3, 24, 40)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_columns(ours, theirs):
    for a, b in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert distance(a, b, slack=1e-6) < 0.06


def assert_same_counts(ours, theirs):
    """Two equally long lists of outcomes agree, each count within four standard deviations."""
    ours, theirs = Counter(ours), Counter(theirs)
    for outcome in ours | theirs:
        assert abs(ours[outcome] - theirs[outcome]) < 4 * (ours[outcome] + theirs[outcome]) ** 0.5, outcome


def test_colour_jitter():
    source = v1.ColorJitter(0.4, (0.5, 0.7), 1.5, 0.1)
    orders, amounts = np.zeros((COUNT, 4), int), np.zeros((COUNT, 4))
    for step, (routes, drawn) in enumerate(op_of(source, SampleType.PIL).draw(draws_for(COUNT), SHAPE)):
        for choice, span in routes.spans.items():
            orders[routes.rows[span], step], amounts[routes.rows[span], choice] = choice, drawn[span]
    theirs = [source.get_params(source.brightness, source.contrast, source.saturation, source.hue) for _ in orders]
    assert_same_counts(map(tuple, orders.tolist()), [tuple(order.tolist()) for order, *_ in theirs])
    assert_same_columns(amounts, [drawn for _, *drawn in theirs])
    assert np.abs(np.corrcoef(np.hstack([amounts, orders[:, :1]]).T) - np.eye(5)).max() < 0.08


@pytest.mark.parametrize(
    "source",
    [v1.RandomAffine((-5, 40), (0.1, 0.4), (0.5, 1.2), (0, 20, -30, 5)), v1.RandomAffine(0, (0.06, 0.1))],
    ids=["everything", "shift"],
)
def test_affine(source):
    ranges = (source.degrees, source.translate, source.scale, source.shear, [40, 24])
    theirs = np.reshape(
        [_get_inverse_affine_matrix([20, 12], *source.get_params(*ranges)) for _ in range(COUNT)], (-1, 3)
    )
    theirs[:, 2] += (theirs[:, 0] + theirs[:, 1]) / 2
    ours = op_of(source, SampleType.PIL).draw(draws_for(COUNT), SHAPE)
    assert_same_columns(ours.reshape(-1, 6), theirs.reshape(-1, 6))


@pytest.mark.parametrize("ranges", [((0.02, 0.33), (0.3, 3.3)), ((0.5, 1.0), (0.6, 3.0))])
def test_erased_boxes(ranges):
    source, image = v2.RandomErasing(1, *ranges), torch.zeros(SHAPE)
    boxes = (source.make_params([image]) for _ in range(COUNT))
    theirs = np.array([[box[name] for name in "ijhw"] for box in boxes if box["v"] is not None])
    ours = op_of(source, SampleType.FLOAT).ops[0].draw(draws_for(COUNT), SHAPE)[:, :4]
    ours[:, 2:] -= ours[:, :2]
    ours = ours[ours[:, 2] > 0]
    assert abs(len(ours) - len(theirs)) < 0.04 * COUNT
    assert_same_columns(ours, theirs)


def test_erasing_noise_is_white_and_leaves_the_global_generator_alone():
    op = op_of(v2.RandomErasing(1, value="random"), SampleType.FLOAT).ops[0]
    boxes, state = op.draw(draws_for(32), (3, 64, 64)), torch.get_rng_state()
    boxes[:, :4] = 0, 0, 64, 64
    noise = op.apply(torch.zeros(32, 3, 64, 64), boxes)
    assert torch.equal(torch.get_rng_state(), state)
    assert distance(noise.flatten().numpy(), torch.randn(noise.numel()).numpy(), slack=0) < 0.005
    for dim in range(4):
        assert (noise * noise.roll(1, dim)).mean().abs() < 0.007


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
def test_choice_weights_and_independent_children(T):
    branches = [T.RandomPosterize(1, 1), T.RandomPosterize(2, 1), T.Compose([T.RandomInvert(0.5), T.RandomInvert(0.5)])]
    op = op_of(T.RandomApply([T.RandomChoice(branches, [1, 0, 3])], 0.8), SampleType.UINT8)
    results = run(op, torch.full((COUNT, 1, 1, 1), 200, dtype=torch.uint8), draws_for(COUNT))
    assert_same_counts(results.flatten().tolist(), [128] * 400 + [55] * 600 + [200] * 1000)


@pytest.mark.parametrize(
    "source",
    [
        *(T.AutoAugment(policy) for T in (v1, v2) for policy in AutoAugmentPolicy),
        *(T.RandAugment(2, 5, 12) for T in (v1, v2)),
        *(T.TrivialAugmentWide(4) for T in (v1, v2)),
    ],
    ids=name_of,
)
def test_policies(source, monkeypatch):
    """Each sample's sequence of operations, and each operation's magnitudes and signs."""
    theirs, policy, draws = [], op_of(source, SampleType.UINT8), draws_for(COUNT)

    def record(image, name, magnitude, **_):
        theirs[-1].append((name, int(magnitude) if name.startswith("Translate") else magnitude))
        return image

    monkeypatch.setattr(autoaugment, "_apply_op", record)
    monkeypatch.setattr(source, "_apply_image_or_video_transform", record, raising=False)
    for _ in range(COUNT):
        theirs.append([])
        source(torch.zeros(SHAPE))

    ours = [[] for _ in range(COUNT)]
    for (operations, _), step in zip(policy.steps.pick(draws.child(0)), policy.draw(draws, SHAPE), strict=True):
        for row, amount in zip(step.routes.rows, step.amounts, strict=True):
            name = OPERATIONS[operations[row]]
            amount -= name in ("Brightness", "Color", "Contrast", "Sharpness")
            ours[row].append(
                (name, amount / 255 if name == "Solarize" and isinstance(source, v2.Transform) else amount)
            )

    theirs = [[call for call in calls if call[0] != "Identity"] for calls in theirs]
    assert_same_counts(*([tuple(name for name, _ in calls) for calls in side] for side in (ours, theirs)))
    assert_same_counts(
        *([(name, round(amount, 3)) for calls in side for name, amount in calls] for side in (ours, theirs))
    )
