"""Ops are values: they compare by a transform's arguments, and stand only for transforms that nobody has altered."""

import copy
import inspect
import pickle

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.torchvision import _BUILDERS
from tests.images.cases import name_of, op_of

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

NEAREST, BILINEAR, BICUBIC = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
CHANCE = {"p": (0.3, 0.6)}
WARP = {"interpolation": (NEAREST, BILINEAR), "fill": (1, 0)}
TURN = {"degrees": ([0, 10], [0, 20]), "center": ([1, 2], [2, 1]), **WARP}
RESAMPLING = {"interpolation": (BILINEAR, BICUBIC), "antialias": (True, False)}
PADDING = {"padding": ([1, 2], [2, 1]), "fill": ([0, 0, 1], [1, 0, 0]), "padding_mode": ("constant", "edge")}
BOX = {"scale": ([0.1, 0.5], [0.2, 0.5]), "ratio": ([0.5, 2.0], [0.5, 3.0])}
SIZE = {"size": ([8, 9], [9, 8])}
POLICIES = v1.AutoAugmentPolicy.CIFAR10, v1.AutoAugmentPolicy.SVHN


def arguments(T):
    """For each class, two values of each argument that has an effect."""
    members = {"transforms": ([T.RandomInvert(0.2), T.ColorJitter(0.1)], [T.RandomInvert(0.2), T.ColorJitter(0.2)])}
    jitters = dict.fromkeys(["brightness", "contrast", "saturation", "hue"], ([0.1, 0.2], [0.1, 0.3]))
    shifts = {"translate": ([0.1, 0.2], [0.2, 0.1]), "scale": ([1, 2], [1, 3]), "shear": ([0, 1, 2, 3], [0, 1, 2, 4])}
    return {
        **dict.fromkeys(["ToTensor", "PILToTensor", "ToImage", "ToPureTensor"], {}),  # noqa: RUF024
        **dict.fromkeys(["RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale"], CHANCE),
        **dict.fromkeys(["RandomInvert", "RandomAutocontrast", "RandomEqualize"], CHANCE),
        "CenterCrop": SIZE,
        "Pad": PADDING,
        "RandomCrop": {**SIZE, **PADDING, "pad_if_needed": (False, True)},
        "Resize": {"size": ([8], [9]), "max_size": (20, 30), **RESAMPLING},
        "RandomResizedCrop": {**SIZE, **BOX, **RESAMPLING},
        "ConvertImageDtype": {"dtype": (torch.float32, torch.float16)},
        "ToDtype": {"dtype": (torch.float32, torch.float16), "scale": (True, False)},
        "Normalize": {"mean": ([0, 0, 0], [0, 0, 1]), "std": ([1, 1, 1], [1, 2, 1])},
        "ColorJitter": jitters,
        "Grayscale": {"num_output_channels": (3, 1)},
        "GaussianBlur": {"kernel_size": ([3, 5], [5, 3]), "sigma": ([0.1, 1.0], [0.1, 2.0])},
        "RandomSolarize": {"threshold": (100, 101), **CHANCE},
        "RandomPosterize": {"bits": (3, 4), **CHANCE},
        "RandomAdjustSharpness": {"sharpness_factor": (2, 3), **CHANCE},
        "RandomRotation": {**TURN, "expand": (False, True)},
        "RandomAffine": {**TURN, **shifts},
        "RandomErasing": {**BOX, **CHANCE, "value": ([0, 0, 1], [1, 0, 0])},
        "AutoAugment": {"policy": POLICIES, **WARP},
        "AugMix": {
            "severity": (3, 4),
            "mixture_width": (2, 3),
            "chain_depth": (-1, 3),
            "alpha": (1.0, 0.5),
            "all_ops": (True, False),
            **WARP,
        },
        "RandAugment": {"num_ops": (1, 2), "magnitude": (3, 4), "num_magnitude_bins": (10, 11), **WARP},
        "TrivialAugmentWide": {"num_magnitude_bins": (10, 11), **WARP},
        "Compose": members,
        "RandomApply": {**members, **CHANCE},
        "RandomChoice": {**members, "p": ([1, 2], [2, 1])},
    }


def build(cls, **changes):
    values = arguments(v2 if issubclass(cls, v2.Transform) else v1)[cls.__name__]
    return cls(**copy.deepcopy({name: pair[name in changes] for name, pair in values.items()}))


def ops(transform):
    return [op_of(transform, sample_type) for sample_type in SampleType]


every_class = pytest.mark.parametrize("cls", _BUILDERS, ids=lambda cls: f"{cls.__module__[23:25]}.{cls.__name__}")


@every_class
def test_the_same_arguments_give_equal_ops(cls):
    transform = build(cls)
    assert any(ops(transform))
    assert ops(transform) == ops(transform) == ops(build(cls)) == pickle.loads(pickle.dumps(ops(transform)))


@every_class
def test_a_changed_argument_gives_an_unequal_op(cls):
    for name in set(inspect.signature(cls).parameters) - {"inplace", "args", "kwargs"}:
        transform, other = build(cls), build(cls, **{name: True})
        before = ops(transform)
        assert ops(other) != before, name
        for attribute, value in vars(other).items():
            if isinstance(value, list):
                vars(transform)[attribute][:] = value
            else:
                vars(transform)[attribute] = value
        assert ops(transform) == ops(other) != before, name


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
def test_a_tensor_or_a_member_changed_in_place_gives_an_unequal_op(T):
    normalize, flip = T.Normalize([0, 0, 0], [1, 1, 1]), T.RandomHorizontalFlip()
    normalize.mean, flip.p, compose = torch.zeros(3), torch.tensor(0.5), T.Compose([T.RandomInvert()])
    for transform, change in [
        (normalize, lambda: normalize.mean.add_(1)),
        (flip, lambda: flip.p.mul_(0.5)),
        (compose, lambda: compose.transforms.append(T.RandomInvert())),
        (compose, lambda: setattr(compose.transforms[0], "p", 0.1)),
    ]:
        before = ops(transform)
        change()
        assert any(before) and ops(transform) != before


def test_a_policy_with_other_magnitudes_gives_an_unequal_op():
    policy = v2.RandAugment()
    before = ops(policy)
    gentle = (lambda bins, height, width: torch.linspace(0, 5, bins), True)
    policy._AUGMENTATION_SPACE = {**policy._AUGMENTATION_SPACE, "Rotate": gentle}
    assert all(ops(policy)) and ops(policy) != before


@pytest.mark.parametrize(
    ("transform", "name", "value"),
    [
        (v2.Pad(1), "fill", 1),
        (v2.RandomRotation(10), "fill", 1),
        (v2.RandomResizedCrop(8), "ratio", (1, 2)),
        (v2.RandomErasing(), "ratio", (1, 2)),
    ],
)
def test_an_assignment_that_torchvision_would_miss_is_left_to_it(transform, name, value):
    setattr(transform, name, value)
    assert not any(ops(transform))


def hook(module, *args):
    return None


@every_class
def test_a_transform_that_runs_other_code_is_not_recognised(cls, monkeypatch):
    if issubclass(cls, torch.nn.Module):
        transform = build(cls)
        everywhere = torch.nn.modules.module.register_module_forward_hook
        for register in (transform.register_forward_hook, transform.register_forward_pre_hook, everywhere):
            with register(hook):
                assert not any(ops(transform))
        assert any(ops(transform))
        transform.forward = v1.RandomInvert().forward
        assert not any(ops(transform))
    monkeypatch.setattr(cls, "__call__", hook)
    assert not any(ops(build(cls)))


@pytest.mark.parametrize(
    ("transform", "method"),
    [(v1.RandomCrop(8), "get_params"), (v2.RandomInvert(), "transform"), (v2.ColorJitter(0.1), "make_params")],
    ids=name_of,
)
def test_a_replaced_method_is_noticed_inside_a_container_too(transform, method):
    setattr(transform, method, hook)
    assert not any(ops(transform) + ops(v2.RandomApply([transform])))
