"""Write test records with protobuf and the `tfrecord` package, so that no test depends on our own writer."""

import struct
from pathlib import Path

import numpy as np
from tfrecord import example_pb2
from tfrecord.tools.tfrecord2idx import create_index
from tfrecord.writer import TFRecordWriter


def feature(value):
    """A Feature of the kind that the value has. None has no kind; an empty list needs to be an array with a dtype."""
    if value is None:
        return example_pb2.Feature()
    values = list(value) if isinstance(value, list | tuple) else [value]
    if values and isinstance(values[0], str | bytes):
        strings = [item.encode() if isinstance(item, str) else item for item in values]
        return example_pb2.Feature(bytes_list={"value": strings})
    array = np.asarray(value)
    kind = {"f": "float_list", "S": "bytes_list"}.get(array.dtype.kind, "int64_list")
    return example_pb2.Feature(**{kind: {"value": array.ravel().tolist()}})


def example(**values):
    """A serialized Example. Write keys with slashes as `example(**{"image/encoded": data})`."""
    features = {key: feature(value) for key, value in values.items()}
    return example_pb2.Example(features={"feature": features}).SerializeToString(deterministic=True)


def sequence_example(context=None, **lists):
    """A serialized SequenceExample. Each list holds one value a step."""
    return example_pb2.SequenceExample(
        context={"feature": {key: feature(value) for key, value in (context or {}).items()}},
        feature_lists={"feature_list": {key: {"feature": map(feature, steps)} for key, steps in lists.items()}},
    ).SerializeToString(deterministic=True)


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + TFRecordWriter.masked_crc(length) + payload + TFRecordWriter.masked_crc(payload)


def write_records(path, payloads):
    """Write a TFRecord file, and the folders above it. Returns its path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(map(frame, payloads))
    return path


def write_index(path, index_path=None):
    """Index a file with tfrecord2idx, by default as `<file>.idx`. Returns the index's path."""
    index_path = Path(index_path or f"{path}.idx")
    index_path.parent.mkdir(parents=True, exist_ok=True)
    create_index(str(path), str(index_path))
    return index_path


def pack(pieces):
    """Byte strings as (buffer, starts, sizes), the form that the kernels take."""
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    return np.frombuffer(bytearray(b"".join(pieces)), np.uint8), np.cumsum(sizes) - sizes, sizes
