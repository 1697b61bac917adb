"""RLDS folders of any size, in the layout that TFDS writes."""

import json
from pathlib import Path

import numpy as np

from tests.records import example, write_records


def _dict(**features):
    return {"featuresDict": {"features": features}}


def _tensor(dtype, *shape):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": "none"}}


def write_episodes(folder, lengths, frame=None, cameras=("image",), shards=2):
    """A step's "id" is its number in the dataset, and so is each value of its action. `frame(id)` gives a picture."""
    folder, firsts, cameras = Path(folder), np.cumsum([0, *lengths]), cameras if frame else ()

    def episode(number):
        ids = np.arange(firsts[number], firsts[number + 1])
        steps = {"id": ids, "action": np.repeat(ids, 7) * 1.0, "observation/state": np.repeat(ids, 2) * -1.0}
        steps |= {f"observation/{camera}": [frame(each) for each in ids] or None for camera in cameras}
        return example(number=number, **{f"steps/{key}": value for key, value in steps.items()})

    parts = np.array_split(np.arange(len(lengths)), shards)
    for shard, part in enumerate(parts):
        write_records(folder / f"arm-train.tfrecord-{shard:05}-of-{shards:05}", map(episode, part))
    picture = {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}}
    observation = _dict(state=_tensor("float32", 2), **dict.fromkeys(cameras, picture))
    step = _dict(id=_tensor("int64"), action=_tensor("float32", 7), observation=observation)
    features = _dict(number=_tensor("int64"), steps={"sequence": {"feature": step, "length": "-1"}})
    split = {"name": "train", "shardLengths": [str(len(part)) for part in parts]}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": [split]}))
    return folder
