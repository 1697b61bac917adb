import codecs
import textwrap
from dataclasses import dataclass

import pytest
import torch
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch import config as module
from dali_torch.config import ConfigError, build_dataset, build_loader, load_config
from tests import cifar
from tests.cli.conftest import picture
from tests.records import example, write_records

EXAMPLE = textwrap.dedent(module.__doc__.split("\n\n")[1]) + "\n"


@dataclass
class Settings:
    root: str
    epochs: int = 1
    rate: float = 0.1


@pytest.fixture
def path(tmp_path):
    records = [example(**{"image/encoded": picture(number), "image/class/label": number + 1}) for number in range(6)]
    write_records(tmp_path / "train-0", records)
    (tmp_path / "config.yaml").write_text(EXAMPLE.replace("/data/imagenet", str(tmp_path)))
    return tmp_path / "config.yaml"


def test_the_example_gives_the_batches_of_the_same_python(path):
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(32),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4)], 0.8),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    features = dt.Image("image/encoded", transform), dt.Int64("image/class/label", offset=-1)
    dataset = dt.TFRecordDataset(path.parent / "train-*", features=features)
    expected = list(dt.DataLoader(dataset, 4, True, seed=3, num_workers=0))
    config = load_config(path, ["data.train.transforms.0.RandomResizedCrop.size=32", "data.train.loader.batch_size=4"])
    batches = list(build_loader(config, "train", seed=3, num_workers=0, device=None))
    torch.testing.assert_close(batches, expected)
    assert batches[0][0].is_contiguous(memory_format=torch.channels_last)


def test_a_mix_gives_its_transforms_to_sources_without_their_own(path, tmp_path):
    (tmp_path / "photos" / "ant").mkdir(parents=True)
    (tmp_path / "photos" / "ant" / "0.jpg").write_bytes(picture(0))
    cifar.write_archive(tmp_path, "CIFAR100")
    folder = f"{{type: folder, root: {tmp_path}/photos}}"
    hundred = f"{{type: cifar100, root: {tmp_path}, verify: false, transforms: [{{AutoAugment: {{policy: cifar10}}}}]}}"
    mix = build_dataset(load_config(path, [f"data.mixed.source.datasets=[{folder}, {hundred}]"]), "mixed")
    assert [len(each.transform.transforms) for each in mix.datasets] == [6, 1]
    assert mix.datasets[1].transform.transforms[0].policy is v2.AutoAugmentPolicy.CIFAR10
    assert mix.counts == [38, 13]


def test_named_features_two_views_and_a_batch_transform(path):
    path.write_text(f"""
        data:
          train:
            source:
              type: tfrecord
              path: {path.parent}/train-0
              features:
                large: {{type: Image, key: image/encoded}}
                small: {{type: Image, key: image/encoded, mode: L, transforms: [{{CenterCrop: {{size: [4, 6]}}}}]}}
                label: {{type: Int64, key: image/class/label}}
                image/class/label: int
            transforms: [{{Resize: {{size: [8, 8], interpolation: NEAREST_EXACT}}}}]
            loader: {{batch_size: 2, num_workers: 0, batch_transform: [{{CenterCrop: {{size: 4}}}}]}}
        """)
    config = load_config(path)
    shapes = {
        name: each.shape for name, each in next(iter(build_loader(config, "train", batch_transform=None))).items()
    }
    assert shapes == {"large": (2, 3, 8, 8), "small": (2, 1, 4, 6), "label": (2,), "image/class/label": (2, 1)}
    assert next(iter(build_loader(config, "train")))["large"].shape == (2, 3, 4, 4)


def test_settings_follow_the_dataclass_or_are_left_alone(path):
    assert load_config(path, ["settings.rate=1e-3"], Settings).settings == Settings(str(path.parent), 90, 0.001)
    config = load_config(path, ["settings.root=/other"])
    assert config.settings == {"root": "/other", "epochs": 90}
    assert config.data["train"]["source"]["path"] == "/other/train-*"
    with pytest.raises(ConfigError, match=r"settings\.epochs"):
        load_config(path, ["settings.epochs=many"], Settings)
    path.write_text("settings: {epochs: 2}")
    with pytest.raises(ConfigError, match="root"):
        load_config(path, [], Settings)


WORDS = """settings epochs data source type path features key offset transforms RandomResizedCrop size
RandomHorizontalFlip ColorJitter brightness loader batch_size weights datasets bilinear float32 channels_last tfrecord
Int64"""


@pytest.mark.parametrize("key", WORDS.split())
def test_a_misspelt_word_anywhere_in_the_file_is_named(key, path):
    lines = [line.partition(" #")[0] for line in EXAMPLE.splitlines()]
    text = (
        "\n".join(lines).replace("/data/", "/").replace("${settings.root}", "").replace("${data.train.transforms}", "")
    )
    path.write_text(text.replace(key, f"{key}zz", 1).replace("settingszz", "settings: {root: a}\nsettingszz"))
    with pytest.raises(ConfigError, match=f"{key}zz") as caught:
        load_config(path, [], Settings)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("settings", [None, Settings])
@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("epochs=1", "epochs"),
        ("settings.epoch=1", "epoch"),
        ("data.trian.loader.batch_size=1", "trian"),
        ("data.train.loader.batchsize=1", "batchsize"),
        ("data.train.loader.collate_fn=print", "collate_fn"),
        ("data.train.loader.shuffle=sometimes", "shuffle"),
        ("data.train.transforms.9=ToImage", r"transforms\[9\]"),
        ("data.train.transforms.first=ToImage", "first"),
        ("data.mixed.source.datasets.1.trian=false", "trian"),
        ("data.train.source.features=null", "Add a feature"),
        ("data.train.transforms=[Resize]", "size"),
        ("settings.epochs", "key.sub=value"),
        ("settings.root=${nowhere}", "nowhere"),
        ("settings.root=[", "settings.root"),
    ],
)
def test_a_bad_override_is_named(override, named, settings, path):
    with pytest.raises(ConfigError, match=named):
        load_config(path, [override], settings)


@pytest.mark.parametrize("name", ["Lambda", "Transform", "functional", "InterpolationMode", "os.system", "__class__"])
def test_only_transforms_can_be_named(name, path):
    with pytest.raises(ConfigError, match="unknown transform"):
        load_config(path, [f"data.train.transforms=[{name}]"])


@pytest.mark.parametrize(
    "text",
    ["data: !!python/object/apply:builtins.dict []", "3", "[1]", "data: 3", "data: {}\ndata: {}", "a: &a [*a]", "\0"],
)
def test_what_is_no_config_is_refused(text, path):
    path.write_text(text)
    with pytest.raises(ConfigError, match=r"config\.yaml"):
        load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_line_ends_and_encodings_do_not_matter(encoding, path):
    expected = load_config(path)
    path.write_bytes(codecs.encode(path.read_text().replace("\n", "\r\n"), encoding))
    assert load_config(path) == expected


@pytest.mark.parametrize(("size", "cause"), [(10240, "is not text"), (1 << 40, "over the limit of 64 MiB")])
def test_a_shard_in_place_of_a_config(tmp_path, size, cause):
    with open(tmp_path / "train.tar", "wb") as file:
        file.truncate(size)
    with pytest.raises(ConfigError, match=f"train.tar: it .*{cause}.* names the data"):
        load_config(tmp_path / "train.tar")
