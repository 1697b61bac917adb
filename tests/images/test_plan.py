"""How real Composes are split, and that the split changes nothing."""

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2

import dali_torch as dt
from tests.formats.pictures import encode, picture, pillow
from tests.images.pictures import dataset_of, one_batch

FILES = [encode(picture(*size), quality=90) for size in [(120, 160), (150, 100), (97, 97)]] + [
    encode(picture(90, 131), "PNG")
]
STATS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOAT = T.ToTensor(), T.Normalize(*STATS)
SMALL = T.Resize((24, 20))


class Mirrored(T.CenterCrop):
    def forward(self, image):
        return super().forward(image).transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)


def halve(image):
    return image.point(lambda level: level // 2)


def five(crops):
    return torch.stack([T.ToTensor()(crop) for crop in crops])


FIXED = [
    ([T.Resize(40), T.CenterCrop(32), *FLOAT], "decoder: Resize, CenterCrop | batched: ToTensor, Normalize"),
    ([T.Compose([SMALL, torch.nn.Identity()]), T.Compose(FLOAT)], "decoder: Resize | batched: ToTensor, Normalize"),
    ([T.CenterCrop(128), T.PILToTensor()], "decoder: CenterCrop | batched: PILToTensor"),
    ([SMALL, halve, *FLOAT], "decoder: Resize | per sample: halve | batched: ToTensor, Normalize"),
    ([halve, SMALL, T.ToTensor()], "per sample: halve, Resize | batched: ToTensor"),
    ([T.Resize(40), Mirrored(32), T.ToTensor()], "decoder: Resize | per sample: Mirrored | batched: ToTensor"),
    ([SMALL, T.Lambda(T.ToTensor()), T.Normalize(*STATS)], "decoder: Resize | per sample: Lambda, Normalize"),
    ([SMALL, T.Lambda(T.ToTensor()), v2.ToImage()], "decoder: Resize | per sample: Lambda | batched: ToImage"),
    ([SMALL, T.ToTensor(), T.Lambda(lambda x: (x, x.sum(0)))], "decoder: Resize | per sample: ToTensor, Lambda"),
    ([SMALL, T.ToTensor(), torch.flatten], "decoder: Resize | per sample: ToTensor, flatten"),
    (
        [SMALL, T.ToTensor(), T.Lambda(lambda x: x[:1]), T.Normalize(0.5, 2)],
        "decoder: Resize | per sample: ToTensor, Lambda | batched: Normalize",
    ),
    ([SMALL, np.array, T.ToTensor()], "decoder: Resize | per sample: array | batched: ToTensor"),
    (
        [SMALL, T.Lambda(lambda x: x.convert("L")), T.ToTensor()],
        "decoder: Resize | per sample: Lambda | batched: ToTensor",
    ),
    ([T.ToTensor(), SMALL, T.Normalize(*STATS)], "per sample: ToTensor, Resize | batched: Normalize"),
    ([SMALL, T.ToTensor(), T.Resize(12), T.Pad(2, 0.5)], "decoder: Resize | batched: ToTensor, Resize, Pad"),
    (
        [T.Resize((40, 40)), T.CenterCrop(30), T.Resize(16), T.ToTensor()],
        "decoder: Resize, CenterCrop | batched: Resize, ToTensor",
    ),
    ([T.Resize(40), T.FiveCrop(16), five], "decoder: Resize | per sample: FiveCrop, five"),
    ([T.Resize((20, 20), InterpolationMode.LANCZOS), T.ToTensor()], "per sample: Resize | batched: ToTensor"),
    (
        [SMALL, T.ColorJitter(contrast=(2, 2)), T.RandomVerticalFlip(1), T.ToTensor()],
        "decoder: Resize, RandomVerticalFlip | batched: ColorJitter, ToTensor",
    ),
    ([SMALL, T.Pad(-2), T.ToTensor()], "decoder: Resize | per sample: Pad | batched: ToTensor"),
    ([T.ToTensor(), T.Resize((9, 9), antialias=False)], "per sample: ToTensor, Resize"),
    (
        [SMALL, T.Grayscale(), T.ToTensor(), T.Normalize([0.5], [0.5])],
        "decoder: Resize | batched: Grayscale, ToTensor, Normalize",
    ),
    (
        [SMALL, T.PILToTensor(), T.ConvertImageDtype(torch.float64)],
        "decoder: Resize | per sample: PILToTensor, ConvertImageDtype",
    ),
    ([SMALL, v2.ToImage(), v2.ToDtype(torch.float32)], "decoder: Resize | batched: ToImage, ToDtype"),
    *(
        (
            [v2.ToImage(), v2.Resize(40), v2.CenterCrop(32), v2.ToDtype(dtype, scale=True), v2.Normalize(*STATS)],
            "decoder: Resize, CenterCrop | batched: ToImage, ToDtype, Normalize",
        )
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(("steps", "split"), FIXED, ids=[split for _, split in FIXED])
def test_a_compose_gives_what_torchvision_gives(tmp_path, steps, split, layout):
    transform = T.Compose(steps)
    expected = default_collate([transform(PIL.Image.fromarray(pillow(data))) for data in FILES])
    # Pillow and torch round a resize of bytes differently, by one level.
    atol = 0.06 if isinstance(steps[0], v2.ToImage) else 1e-4
    for device in ("cpu", "meta"):
        (column,), text = one_batch(dataset_of(tmp_path, FILES, transform), device=device, memory_format=layout)
        assert text.endswith(split)
        for ours, theirs in zip(*([x] if torch.is_tensor(x) else x for x in (column, expected)), strict=True):
            assert (ours.shape, ours.dtype, ours.device.type) == (theirs.shape, theirs.dtype, device)
            assert ours.ndim != 4 or ours.is_contiguous(memory_format=layout)
            if device == "cpu":
                torch.testing.assert_close(ours, theirs.as_subclass(torch.Tensor), rtol=0, atol=atol)


@pytest.mark.parametrize("V", [T, v2], ids=["v1", "v2"])
def test_augmentations_are_batched_and_the_decoder_takes_a_flip_after_colours(tmp_path, V):
    steps = V.RandomResizedCrop(80), V.ColorJitter(0.3), V.RandomHorizontalFlip(), V.AugMix(), *FLOAT, V.RandomErasing()
    split = "decoder: RandomResizedCrop, RandomHorizontalFlip | batched: ColorJitter, AugMix, ToTensor, Normalize, Ra"
    for device in ("cpu", "meta"):
        (images,), text = one_batch(dataset_of(tmp_path, FILES, V.Compose(steps)), device=device)
        assert split in text and (images.shape, images.dtype) == ((4, 3, 80, 80), torch.float32)


def test_views_share_a_decode_but_not_their_draws(tmp_path):
    crop, centre = T.RandomResizedCrop(16), T.Compose([halve, T.CenterCrop(20)])
    (first, second, third), _ = one_batch(dataset_of(tmp_path, FILES, crop, crop, centre))
    (alone,), _ = one_batch(dataset_of(tmp_path, FILES, crop))
    assert torch.equal(first, alone) and (first != second).flatten(1).any(1).all()
    assert torch.equal(third, torch.stack([T.PILToTensor()(centre(PIL.Image.fromarray(pillow(x)))) for x in FILES]))
    views, _ = one_batch(dataset_of(tmp_path, FILES, crop, centre), device="meta")
    assert [view.shape for view in views] == [(4, 3, 16, 16), (4, 3, 20, 20)]


def test_a_users_random_transform_is_seeded_for_each_sample_and_leaves_the_generators_alone(tmp_path):
    dataset = dataset_of(tmp_path, FILES, lambda _: torch.tensor([torch.rand(()), np.random.rand()]))
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    (first,), _ = one_batch(dataset)
    assert torch.equal(torch.get_rng_state(), states[0]) and (np.random.get_state()[1] == states[1]).all()
    assert torch.equal(first, one_batch(dataset)[0][0]) and len(first.unique()) == 8


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("transform", [None, T.ToTensor(), T.Resize(32), halve, T.Lambda(T.ToTensor())])
def test_unequal_sizes_give_an_error_that_says_so(tmp_path, transform, device):
    with pytest.raises(dt.DataError, match=r"pictures.tfrecord, record 1: .*unequal size.*resize or crop"):
        one_batch(dataset_of(tmp_path, FILES, transform), device=device)


def test_a_picture_smaller_than_a_random_crop_is_named(tmp_path):
    with pytest.raises(dt.DataError, match=r"record 3: .*\(90, 131\).*pad_if_needed"):
        one_batch(dataset_of(tmp_path, FILES, T.RandomCrop(95)))
