"""`render`, `Frame.apply` and torchvision on PIL images give the same pixels, and draw alike."""

import random

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from dali_torch.errors import BadRow
from dali_torch.images.decode import packed
from dali_torch.images.ops.geometry import Frame
from dali_torch.images.ops.sample_type import SampleType
from dali_torch.images.render import render
from dali_torch.images.window import FILTER, FLIP, FULL, OFFSET, SPAN, START, Filter, Padding, Window
from dali_torch.order.draws import Draws
from tests.formats.pictures import picture
from tests.images.cases import op_of

METHODS = [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])


def any_transform(rng, T, mode):
    def size():
        return rng.choice([rng.randint(1, 40), [rng.randint(1, 40)], (rng.randint(1, 60), rng.randint(1, 60))])

    sides = rng.choice([rng.randint(0, 5), *([rng.choice([0, 1, 3, 9]) for _ in range(n)] for n in (1, 2, 4))])
    border = {
        "fill": rng.choice([0, 77, 200.7, (1, 120, 255) if mode == "RGB" else 255]),
        "padding_mode": rng.choice(["constant", "edge", "reflect", "symmetric"]),
    }
    method = {"interpolation": rng.choice(METHODS)}
    return rng.choice(
        [
            lambda: T.RandomHorizontalFlip(1),
            lambda: T.RandomVerticalFlip(1),
            lambda: T.CenterCrop(size()),
            lambda: T.Pad(sides, **border),
            lambda: T.RandomCrop(size()),
            lambda: T.RandomCrop(size(), rng.choice([None, sides]), rng.random() < 0.5, **border),
            lambda: T.Resize(size(), **method),
            lambda: T.Resize(20, max_size=rng.randint(21, 40), **method),
            lambda: T.RandomResizedCrop(size(), **method),
        ]
    )()


def with_our_draw(transform, move, image, draws):
    """Run torchvision's own transform, with only the place of its crop taken from our draw."""
    name = type(transform).__name__
    if name not in ("RandomCrop", "RandomResizedCrop"):
        return transform(image)
    window = Window.whole(np.array([image.size[::-1]]))
    move.place(window, draws)
    fields = window.fields[0]
    if name == "RandomResizedCrop":
        box = [*fields[:, START].tolist(), *fields[:, SPAN].tolist()]
        drawn = dict(zip(("top", "left", "height", "width"), box, strict=True))
    else:
        corner = (draws.table(2, 2)[0] * (padded_size(transform, image) - np.array(move.size) + 1)).astype(int).tolist()
        box, drawn = [*corner, *move.size], {"top": corner[0], "left": corner[1]}
    if isinstance(transform, v2.Transform):
        return transform.transform(image, transform.make_params([image]) | drawn)
    transform.get_params = lambda *_: box
    return transform(image)


def padded_size(crop, image):
    """The size of the picture that torchvision's RandomCrop crops from."""
    if isinstance(crop, v2.Transform):
        left, top, right, bottom = crop.make_params([image])["padding"]
        return image.height + top + bottom, image.width + left + right
    seen = []
    crop.get_params = lambda padded, _: seen.append(padded.size[::-1]) or (0, 0, 1, 1)
    crop(image)
    return seen[0]


def mirrors_wrongly(move, image):
    """torchvision pads PIL images with NumPy, which before 2.0 loses its place in a mirror wider than the picture."""
    if not move.border or move.border.padding < Padding.REFLECT or np.__version__ >= "2":
        return False
    return move.pad_if_needed or max(*move.border.before, *move.border.after) >= min(image.size)


def rendered(image, frame, window):
    """From the window's box alone, as the decoder has it."""
    top, left, bottom, right = window.boxes()[0].tolist()
    source, layout = packed(image.crop((left, top, right, bottom)))
    layout[:2] = top, left
    fill = np.zeros(4, np.uint8)
    fill[:3] = frame.fill
    pixels = render(source, layout, window.fields[0], int(fill.view(np.uint32)[0]))
    return pixels.view(np.uint8).reshape(*window.sizes[0], 4)[..., : len(image.mode)]


@versions
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_random_chains_give_pillows_pixels(T, mode):
    rng, lengths = random.Random(mode), []
    for seed in range(600):
        expected = image = picture(*(rng.randint(1, rng.choice([6, 50, 250])) for _ in range(2)), seed, mode)
        frame, chain, draws = Frame(), [], Draws.at(seed, np.arange(1))
        for _ in range(rng.randint(1, 7)):
            transform = any_transform(rng, T, mode)
            if not (op := op_of(transform, SampleType.PIL)) or not (longer := frame.then(move := op.moves[0])):
                continue
            if mirrors_wrongly(move, expected):
                continue
            try:
                longer.place(np.array([image.size[::-1]]), draws)
            except BadRow:
                with pytest.raises((ValueError, RuntimeError)):
                    transform(expected)
                continue
            expected = with_our_draw(transform, move, expected, draws.child(len(chain)))
            frame, chain = longer, [*chain, transform]
        window = frame.place(np.array([image.size[::-1]]), draws)
        applied = frame.apply(v1.PILToTensor()(image)[None], window)[0]
        # Where Pillow may take the rows first, bilinear rounds otherwise.
        lost = window.fields[0, :, SPAN] - window.fields[0, :, FULL]
        slack = int(window.fields[0, 0, FILTER] == Filter.BILINEAR and lost[0] > max(2 * lost[1], 0))
        torch.testing.assert_close(applied, v1.PILToTensor()(expected), rtol=0, atol=slack, msg=f"{image} {chain}")
        assert np.array_equal(rendered(image, frame, window), applied.permute(1, 2, 0)), (image, chain)
        lengths.append(len(chain))
    assert np.mean(lengths) > 2


@versions
@pytest.mark.parametrize("sample_type", [SampleType.UINT8, SampleType.FLOAT])
def test_tensors_are_close_to_torchvisions(T, sample_type):
    rng, compared = random.Random(0), 0
    for seed in range(150):
        transform, image = any_transform(rng, T, "RGB"), v1.PILToTensor()(picture(64, 70, seed))
        if isinstance(transform, T.RandomCrop | T.RandomResizedCrop) or not (frame := op_of(transform, sample_type)):
            continue
        if isinstance(getattr(transform, "fill", 0), tuple):  # Which torchvision mostly refuses for tensors.
            continue
        image = image / 255 if sample_type is SampleType.FLOAT else image
        ours = frame.apply(image[None], frame.draw(Draws.at(0, np.arange(1)), image.shape))[0]
        if ours.shape[2] == 1:  # torch's own antialiasing is wrong for outputs one pixel wide.
            continue
        torch.testing.assert_close(ours, transform(image), rtol=0, atol=1e-4 if sample_type is SampleType.FLOAT else 2)
        compared += 1
    assert compared > 50


@pytest.mark.parametrize("method", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
def test_a_samples_resize_does_not_depend_on_its_batch(method):
    frame = op_of(v1.RandomResizedCrop(20, interpolation=method), SampleType.PIL)
    images = torch.stack([v1.PILToTensor()(picture(40, 40, seed)) for seed in range(32)])
    window = frame.draw(Draws.at(0, np.arange(32)), (3, 40, 40))
    alone = [frame.apply(images[row : row + 1], Window(window.fields[row : row + 1])) for row in range(32)]
    assert torch.equal(frame.apply(images, window), torch.cat(alone))
    assert frame.apply(images.to("meta"), window).shape == (32, 3, 20, 20)


def assert_alike(ours, theirs):
    """A two-sample Kolmogorov-Smirnov test of each column, at a level of about one in a million."""
    for a, b in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        points = np.concatenate([a, b])
        gap = np.searchsorted(a, points, "right") / len(a) - np.searchsorted(b, points, "right") / len(b)
        assert abs(gap).max() < 2.7 * (1 / len(a) + 1 / len(b)) ** 0.5


def drawn(transform, size, count=20_000):
    return op_of(transform, SampleType.PIL).draw(Draws.at(1, np.arange(count)), (3, *size)).fields


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((375, 500), {}),
        ((8, 8), {}),
        ((40, 500), {}),
        ((300, 20), {"scale": (0.5, 1)}),
        ((90, 60), {"scale": (0.2, 1.5), "ratio": (0.3, 4)}),
    ],
)
def test_random_resized_crop_draws_as_torchvision(size, options):
    torch.manual_seed(0)
    transform, image = v1.RandomResizedCrop(16, **options), torch.empty(3, *size)
    theirs = np.array([transform.get_params(image, transform.scale, transform.ratio) for _ in range(2500)])
    fields = drawn(transform, size)
    ours = np.concatenate([fields[..., START], fields[..., SPAN]], axis=1)
    assert_alike(
        *(np.c_[box, box[:, 2] / box[:, 3], box[:, 2] * box[:, 3], box[:, 0] - box[:, 1]] for box in (ours, theirs))
    )


def test_random_crop_draws_as_torchvision():
    torch.manual_seed(0)
    theirs = np.array([v1.RandomCrop.get_params(torch.empty(3, 40, 36), (32, 32))[:2] for _ in range(4000)])
    ours = drawn(v1.RandomCrop(32, padding=(2, 4)), (32, 32))[..., OFFSET] + (4, 2)
    assert set(map(tuple, ours)) == set(map(tuple, theirs))
    assert_alike(*(np.c_[corners, corners.sum(1)] for corners in (ours, theirs)))


@versions
def test_flips_have_their_chances_and_are_independent(T):
    moves = [op_of(flip, SampleType.PIL).moves[0] for flip in (T.RandomVerticalFlip(0.2), T.RandomHorizontalFlip())]
    flips = Frame(tuple(moves)).draw(Draws.at(1, np.arange(40_000)), (3, 4, 4)).fields[..., FLIP]
    assert [*flips.mean(0), flips.all(1).mean()] == pytest.approx([0.2, 0.5, 0.1], abs=0.01)
