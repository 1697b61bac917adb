"""Has TFDS itself write the folders beside this file, and record what it reads from them. It needs TensorFlow:

python -m tests.tfds.write
"""

import gzip
import json
from pathlib import Path

import numpy as np

from benchmarks.contenders.offline_tfds import prepare, tf, tfds

HERE, F = Path(__file__).parent, tfds.features
SPLITS = ["train", "all", "train[:50%]", "train[33.3%:-20%]", "train[2:5]+test", "train[-3:]", "train[1shard]"]
SPLITS += ["train[:2shard]", "train[-1shard:] + train[:1]", "train[25%:75%]"]
random = np.random.default_rng(0)


def smooth(*shape):
    return np.linspace(random.integers(99), 100 + random.integers(99), np.prod(shape)).reshape(shape).astype(np.uint8)


def numbers(dtype, *shape):
    return (random.integers(-40, 80, shape) / 4).astype(np.int64 if dtype[0] == "u" else dtype).astype(dtype)


def box():
    return F.BBox(*sorted(random.integers(0, 4, 2) / 8), *sorted(random.integers(5, 9, 2) / 8))


def zoo(n):
    """Each name with its feature, and a value for record `n`."""
    count = n % 3
    tensors = {
        f"{dtype}-{encoding}": (F.Tensor(shape=(2, 1), dtype=np.dtype(dtype), encoding=encoding), numbers(dtype, 2, 1))
        for dtype in ("bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64")
        for encoding in ("none", "bytes", "zlib")
        if encoding != "bytes" or dtype == "float64"
    }
    objects = F.Sequence({"bbox": F.BBoxFeature(), "label": F.ClassLabel(names=["a", "b", "c"]), "name": F.Text()})
    return tensors | {
        "id": (np.int64, n),
        "label": (F.ClassLabel(names=["cat", "dog"]), n % 2),
        "a/b": (F.ClassLabel(num_classes=3), count),
        "image": (F.Image(encoding_format="jpeg"), smooth(16, 16, 3)),
        "grey": (F.Image(shape=(2, 3, 1)), smooth(2, 3, 1)),
        "rgba": (F.Image(shape=(2, 3, 4)), smooth(2, 3, 4)),
        "depth": (F.Image(shape=(2, 3, 1), dtype=np.uint16), numbers("uint16", 2, 3, 1)),
        "distance": (F.Image(shape=(2, 3, 1), dtype=np.float32), numbers("float32", 2, 3, 1)),
        "mask": (F.LabeledImage(labels=["sky", "road"]), smooth(16, 16, 1) % 2),
        "video": (F.Video(shape=(None, 2, 3, 3)), list(smooth(count + 1, 2, 3, 3))),
        "text": (F.Text(), f"größe {n}"),
        "blob": (F.Tensor(shape=(2,), dtype=np.str_), ["x" * n, "y"]),
        "pair": (F.Translation(["de", "en"]), {"de": "ja", "en": "yes" * count}),
        "many": (F.TranslationVariableLanguages(["de", "en"]), {"de": ["ja"] * count, "en": "yes"}),
        "sound": (F.Audio(), numbers("int64", count)),
        "objects": (objects, [{"bbox": box(), "label": at, "name": f"o{at}"} for at in range(count)]),
        "three": (F.Sequence(np.int32, length=3), numbers("int32", 3)),
        "rows": (F.Tensor(shape=(None, 2), dtype=np.int16), numbers("int16", count, 2)),
        "columns": (F.Tensor(shape=(2, None), dtype=np.int64), numbers("int64", 2, 2)),
        "packed_rows": (F.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"), numbers("int16", count + 1, 2)),
        "any": (F.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"), numbers("int32", 2, 3)),
        "packed_list": (F.Sequence(F.Tensor(shape=(2,), dtype=np.int8, encoding="bytes")), numbers("int8", count, 2)),
        "lists": (F.Sequence(F.Sequence(np.int32)), [numbers("int32", at) for at in range(count + 1)]),
        "deep": (F.Sequence(F.Sequence(F.Sequence(F.Text()))), [[["a"] * at, []] for at in range(count)]),
        "maybe": (F.Scalar(np.int32, optional=True), n if count else None),
    }


def step(episode, at):
    return {
        "observation/image": (F.Image(shape=(16, 16, 3), encoding_format="jpeg"), smooth(16, 16, 3)),
        "observation/wrist": (F.Image(shape=(2, 3, 3)), smooth(2, 3, 3)),
        "observation/depth": (F.Image(shape=(2, 3, 1), dtype=np.float32), numbers("float32", 2, 3, 1)),
        "observation/state": (F.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"), numbers("float64", 3)),
        "observation/cloud": (F.Tensor(shape=(70,), dtype=np.float32), numbers("float32", 70)),
        "observation/seen": (F.Sequence(np.int32), numbers("int32", at % 3)),
        "observation/task": (F.Text(), "push" * (episode % 3)),
        "action": (F.Tensor(shape=(7,), dtype=np.float32), numbers("float32", 7)),
        "is_first": (np.bool_, at == 0),
        "reward": (np.float32, at / 2),
        "id": (np.int64, 100 * episode + at),
        "words": (F.Sequence(F.Text()), ["w"] * (at % 2)),
    }


def nested(pairs, part):
    seen = {key.partition("/")[2]: pair[part] for key, pair in pairs.items() if "/" in key}
    return {"observation": seen} | {key: pair[part] for key, pair in pairs.items() if "/" not in key}


def robot(n):
    steps = [nested(step(n, at), 1) for at in range((5, 1, 9, 2, 4, 3)[n % 6])]
    about = {"file": F.Text(), "number": np.int32, "tags": F.Sequence(np.int64)}
    return {
        "steps": (F.Dataset(nested(step(0, 0), 0)), steps),
        "episode_metadata": (F.FeaturesDict(about), {"file": f"e{n}", "number": n, "tags": [n] * (n % 3)}),
    }


def write(name, make, counts):
    splits = {
        split: ({key: value for key, (_, value) in make(n).items()} for n in own) for split, own in counts.items()
    }
    return prepare(HERE / name / "1.0.0", {key: feature for key, (feature, _) in make(0).items()}, splits, 3)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tf.data.Dataset):
        return list(map(plain, value))
    listed = value.to_list() if isinstance(value, tf.RaggedTensor) else np.asarray(value.numpy(), object).tolist()
    return json.loads(
        json.dumps(listed, default=lambda each: each.decode() if isinstance(each, bytes) else each.item())
    )


def read(builder, split="train"):
    return builder.as_dataset(split, read_config=tfds.ReadConfig(interleave_cycle_length=1))


if __name__ == "__main__":
    pets = write("pets", zoo, {"train": range(10), "test": range(10, 13)})
    robots = write("robot", robot, {"train": range(6)})
    recorded = {
        "pets": list(map(plain, read(pets))),
        "dtypes": tf.nest.map_structure(lambda spec: spec.dtype.name, read(pets).element_spec),
        "splits": {split: [int(each["id"]) for each in read(pets, split)] for split in SPLITS},
        "robot": list(map(plain, read(robots))),
        "old features": pets.info.features.to_json(),
    }
    (HERE / "recorded.json.gz").write_bytes(gzip.compress(json.dumps(recorded).encode(), mtime=0))
