"""Other people's transforms and datasets: the same pixels, with less decoding, and a `repr` that explains."""

import io
import pickle
import random

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets.folder import default_loader
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.formats.jpeg import crop
from dali_torch.images import endings
from dali_torch.images.tiles import Tiles
from tests.gpu.photos import encode, odd_files, photo, sound_files, write_folder
from tests.images.pictures import dataset_of, one_batch

FILES = [*sound_files()[:-1], *odd_files()]
TRAIN = T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()])


@pytest.fixture
def decoded(monkeypatch):
    """The pixels of each box that this process has decoded."""
    areas, decode = [], crop.decode

    def counting(data, header, table, box, buffer):
        areas.extend([(box[2] - box[0]) * (box[3] - box[1])] * (len(buffer) > 0))
        return decode(data, header, table, box, buffer)

    monkeypatch.setattr(crop, "decode", counting)
    np.asarray(dt.open_image(FILES[0]).crop((0, 0, 1, 1)))  # So that no earlier transform's habit counts.
    areas.clear()
    return areas


def assert_as_with_pillow(tmp_path, transform, **options):
    """Both get the same seeds, and one a plain image in place of the lazy one."""

    def with_pillow(picture):
        return transform(PIL.Image.fromarray(np.asarray(picture)))

    ours, theirs = (
        one_batch(dataset_of(tmp_path, FILES, each), **options)[0] for each in (lambda x: transform(x), with_pillow)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("resize_mode", ["shortest", "longest"])
def test_open_clip(tmp_path, training, resize_mode):
    open_clip = pytest.importorskip("open_clip")
    transform = open_clip.image_transform(32, training, resize_mode=resize_mode)
    assert_as_with_pillow(tmp_path, transform)
    (images,), text = one_batch(dataset_of(tmp_path, FILES, transform))
    assert "batched: " in text and text.endswith("Normalize")
    if not training:
        theirs = [transform(PIL.Image.open(io.BytesIO(file)).convert("RGB")) for file in FILES]
        torch.testing.assert_close(images, torch.stack(theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["SimCLRTransform", "DINOTransform", "MAETransform"])
def test_lightly(tmp_path, name):
    sizes = {"global_crop_size": 32, "local_crop_size": 16} if name == "DINOTransform" else {"input_size": 32}
    assert_as_with_pillow(tmp_path, getattr(pytest.importorskip("lightly.transforms"), name)(**sizes))


def test_an_unknown_crop_is_all_that_is_decoded_and_the_picture_keeps_its_exif(tmp_path, decoded):
    turns = []

    def corner(picture):
        turns.append(picture.getexif().get(0x0112))
        return picture.crop((0, 0, 20, 10))

    (images,), _ = one_batch(dataset_of(tmp_path, FILES[:5], T.Compose([corner, T.ColorJitter(0.2), T.ToTensor()])))
    assert images.shape == (5, 3, 10, 20) and decoded == [200] * 5 and turns == [None] * 4 + [6]


def test_a_picture_that_is_kept_outlives_its_batch(tmp_path):
    kept = []
    with dt.DataLoader(dataset_of(tmp_path, FILES * 30, lambda x: kept.append(x) or 0), 5, num_workers=0) as loader:
        list(loader)
    assert kept == [PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in FILES] * 30


def test_frames_that_the_decoder_has_padded_and_flipped_go_on_lazily(tmp_path):
    known = [T.Resize((30, 40)), T.RandomVerticalFlip(1), T.Pad(5, fill=(9, 80, 200))]
    for step in (T.Lambda(T.CenterCrop((38, 44))), T.Lambda(T.Resize((17, 23))), T.Lambda(T.Grayscale())):
        transform = T.Compose([*known, step, T.PILToTensor()])
        theirs = [transform(PIL.Image.open(io.BytesIO(file)).convert("RGB")) for file in FILES]
        assert torch.equal(one_batch(dataset_of(tmp_path, FILES, transform))[0][0], torch.stack(theirs))


class Own(torch.utils.data.Dataset):
    def __init__(self, opener):
        self.opener, self.reused = opener, torch.zeros(200)

    def __len__(self):
        return len(FILES) * 8

    def __getitem__(self, index):
        picture = self.opener(FILES[index % len(FILES)])
        return {
            "image": TRAIN(picture),
            "small": picture.resize((9, 7)),
            "meta": (index, str(index), self.reused.fill_(index)),
        }


def with_pillow(data):
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_calls_open_image(workers):
    ours, theirs = (
        next(iter(dt.DataLoader(dt.from_dataset(Own(opener)), 72, num_workers=workers, seed=0)))
        for opener in (dt.open_image, with_pillow)
    )
    assert torch.equal(ours["image"], theirs["image"]) and torch.equal(ours["small"], theirs["small"])
    numbers, names, reused = ours["meta"]
    assert numbers.tolist() == reused[:, 0].tolist() == list(map(int, names)) == list(range(72))


@pytest.mark.parametrize("second", [(1, 2), {"b": 1}, {"a": [1]}, 5, {"a": torch.zeros(2)}, {"a": None}])
def test_samples_of_another_shape_are_named(second):
    with pytest.raises(dt.DataError, match="record 1: it gives"):
        list(dt.DataLoader(dt.from_dataset([{"a": torch.zeros(1)}, second]), 2))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_torchvisions_datasets_give_torchs_very_batches(tmp_path, options, decoded):
    folder = torchvision.datasets.ImageFolder(write_folder(tmp_path, FILES), TRAIN)
    dataset, passes = ConcatDataset([Subset(folder, [3, 0, 1]), folder]), []
    for kind in (DataLoader, dt.DataLoader):
        torch.manual_seed(0)
        passes.append([])
        for batch in kind(
            dataset,
            4,
            shuffle=True,
            **options if kind is dt.DataLoader else {"num_workers": options.get("num_workers", 0)},
        ):
            passes[-1].append((batch, torch.rand(1)))
            assert folder.loader is default_loader
    torch.testing.assert_close(*passes, rtol=0, atol=0)
    assert options or len(decoded) == 9


def hooked():
    normalize = T.Normalize(0.5, 0.2)
    normalize.register_forward_hook(lambda module, given, made: made.flip(-1))
    return normalize


STATS = (0.485, 0.456, 0.406), torch.tensor([0.229, 0.224, 0.225])
ENDINGS = [
    [T.ToTensor(), T.Normalize(*STATS, inplace=True)],
    [T.PILToTensor(), T.ConvertImageDtype(torch.float32)],
    [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(STATS[0], [1, 2, 3])],
    [v2.ToImage(), v2.ToDtype(torch.float32), v2.ToPureTensor()],
    [v2.ToImage(), v2.ToDtype(torch.float16, True)],
    [T.Grayscale(), T.ToTensor()],
    [T.ToTensor(), hooked()],
    [T.PILToTensor()],
    [],
]


def test_the_ends_of_composes_in_workers_are_torchvisions_to_the_bit():
    class Endings(torch.utils.data.Dataset):
        def __len__(self):
            return 2 * len(ENDINGS)

        def __getitem__(self, index):
            compose = (T, v2)[index % 2].Compose([T.CenterCrop((30, 41)), *ENDINGS[index // 2]])
            ours, theirs = (compose(opener(FILES[0])) for opener in (dt.open_image, with_pillow))
            if not torch.is_tensor(theirs):
                return ours == theirs, 0
            same = (type(ours), ours.stride(), ours.dtype) == (type(theirs), theirs.stride(), theirs.dtype)
            return same and torch.equal(ours, theirs), sum(table is not None for table in endings._tables.values())

    call = T.Compose.__call__
    same, tables = zip(*DataLoader(Endings(), None, num_workers=1), strict=True)
    assert all(same) and tables[7] == 4 and T.Compose.__call__ is call


def test_torchs_workers_read_lazily_and_give_plain_pictures(tmp_path):
    folder = torchvision.datasets.ImageFolder(write_folder(tmp_path, FILES[:2]))
    collate = lambda samples: (isinstance(samples[0][0].source, Tiles), samples[0][0])  # noqa: E731
    for (lazy, picture), file in zip(dt.DataLoader(folder, num_workers=1, collate_fn=collate), FILES, strict=False):
        assert lazy and type(picture) is PIL.Image.Image and picture == with_pillow(file)
    assert pickle.loads(pickle.dumps(folder)).loader is default_loader


def test_a_bad_file_of_torchvisions_dataset_raises_as_in_torch(tmp_path):
    folder = torchvision.datasets.ImageFolder(write_folder(tmp_path, [FILES[0][:-200]]), TRAIN)
    with pytest.raises(OSError, match="truncated"):
        list(dt.DataLoader(folder))
    assert folder.loader is default_loader


def albumentations_recipes(A):
    ending = [A.Normalize(), A.pytorch.ToTensorV2()]
    return {
        "train": [A.RandomResizedCrop((20, 24)), A.HorizontalFlip(), A.ColorJitter(p=0.8), *ending],
        "crop": [A.RandomCrop(30, 40), A.pytorch.ToTensorV2()],
        "padded": [A.RandomCrop(100, 100, pad_if_needed=True), *ending],
        "resize": [A.SmallestMaxSize(30), A.CenterCrop(24, 24), *ending],
        "arrays": [A.CenterCrop(30, 30), A.OneOf([A.VerticalFlip(), A.InvertImg()], p=1), A.Normalize()],
        "floats": [A.CenterCrop(30, 30), A.ToFloat(), A.Normalize(max_pixel_value=1), A.pytorch.ToTensorV2()],
        "own values": [A.Crop(3, 4, 30, 40), A.Normalize(normalization="min_max"), A.pytorch.ToTensorV2()],
    }


@pytest.fixture
def A():
    pytest.importorskip("albumentations.pytorch")
    return pytest.importorskip("albumentations")


@pytest.mark.parametrize("name", ["train", "crop", "padded", "resize", "arrays", "floats", "own values"])
def test_albumentations_gives_its_own_pixels(tmp_path, A, name):
    compose = A.Compose(albumentations_recipes(A)[name], seed=1)  # Seeded alike, its generators stay alike.
    by_hand = lambda picture: compose(image=np.array(picture))["image"]  # noqa: E731
    ours, theirs = (one_batch(dataset_of(tmp_path, FILES, each))[0][0] for each in (compose, by_hand))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    sample = dataset_of(tmp_path, FILES, compose)[0]
    assert default_collate([sample])[0].shape[1:] == ours.shape[1:]


def test_albumentations_is_seeded_for_each_sample_and_decodes_only_its_crop(tmp_path, A, decoded):
    def epoch(workers):
        compose = A.Compose([A.RandomCrop(10, 20), A.ColorJitter(p=1), A.Normalize(), A.pytorch.ToTensorV2()])
        dataset = dataset_of(tmp_path, [encode(photo(0, 90, 90))] * 70, compose)
        loader = dt.DataLoader(dataset, 70, num_workers=workers, seed=4)
        assert "per sample: RandomCrop, ColorJitter | batched: Normalize, ToTensorV2" in repr(loader)
        return next(iter(loader))[0]

    state = random.getstate()
    images = epoch(0)
    assert decoded == [200] * 70 and random.getstate() == state
    assert len(images.unique(dim=0)) == 70 and torch.equal(images, epoch(2))


@pytest.mark.parametrize(
    ("steps", "remark"),
    [
        ([T.Resize((8, 8), T.InterpolationMode.LANCZOS)], "Resize uses the filter lanczos. Use bilinear or bicubic."),
        ([T.ToTensor(), T.Resize((8, 8))], "Resize gets pictures whose sizes may differ. Put it first"),
        ([T.CenterCrop(8), T.ColorJitter(0.2), abs], "ColorJitter could be batched after abs"),
        ([T.RandomApply([T.CenterCrop(8)])], "RandomApply holds CenterCrop, which changes the size"),
        ([abs], "abs is code that we do not know"),
        ([T.CenterCrop(8)], "The host decodes. With a GPU, device='auto' decodes there."),
    ],
)
def test_the_repr_says_why_and_what_to_change(tmp_path, steps, remark):
    assert remark in repr(dt.DataLoader(dataset_of(tmp_path, FILES, T.Compose(steps))))


def test_the_repr_promises_no_gpu_that_could_not_decode(tmp_path, A):
    text = repr(dt.DataLoader(dataset_of(tmp_path, FILES, T.CenterCrop(8)), collate_fn=list))
    assert "A collate_fn needs the samples" in text and "With a GPU" not in text and "Batched" not in text
    text = repr(dt.DataLoader(dataset_of(tmp_path, FILES, A.Compose([A.Resize(8, 8)]))))
    assert "A GPU cannot, because albumentations needs the pixels" in text


def test_the_repr_of_other_peoples_datasets(tmp_path):
    class WithPaths(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index), self.samples[index][0]

    lazy, advice = "only what the transform uses is decoded", "dt.open_image(path) is quicker"
    for dataset, remark in [
        (WithPaths(write_folder(tmp_path, FILES)), lazy),
        (Own(dt.open_image), lazy),
        (Own(with_pillow), advice),
    ]:
        assert remark in repr(dt.DataLoader(dataset)) and remark in repr(dt.DataLoader(dt.from_dataset(dataset)))
    assert "dt.from_dataset(dataset) is faster" in repr(dt.DataLoader([1]))
    assert "Leave loader= out" in repr(dt.DataLoader(dt.ImageFolder(tmp_path, loader=dt.open_image)))
