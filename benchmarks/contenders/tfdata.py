"""tf.data, with batched parsing and the crop inside the JPEG decoder."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from benchmarks.batches import CHANNELS_LAST, Batch, Run, buffered, shuffle_buffer
from benchmarks.jobs import MEAN, STD, Field, Job

VERSION = f"tensorflow {tf.__version__}"


def feature(field: Field) -> Any:
    dtype = {"int": tf.int64, "float": tf.float32, "byte": tf.string}[field.kind]
    if field.sequence:
        return tf.io.FixedLenSequenceFeature([], dtype)
    return tf.io.RaggedFeature(dtype) if field.ragged else tf.io.FixedLenFeature(field.shape, dtype)


def parse(records: tf.Tensor, fields: tuple[Field, ...]) -> Batch:
    context = {field.key: feature(field) for field in fields if not field.sequence}
    if lists := {field.key: feature(field) for field in fields if field.sequence}:
        columns, padded, lengths = tf.io.parse_sequence_example(records, context, lists)
        columns |= {key: tf.RaggedTensor.from_tensor(padded[key], lengths[key]) for key in lists}
    else:
        columns = tf.io.parse_example(records, context)
    return tuple(columns[field.key] for field in fields)


def random_box(shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return begin[:2], size[:2]


def centre_box(shape: tf.Tensor, job: Job) -> tuple[tf.Tensor, tf.Tensor]:
    side = tf.reduce_min(shape[:2]) * job.size // job.short_side
    return (shape[:2] - side) // 2, tf.stack([side, side])


def picture(encoded: tf.Tensor, job: Job) -> tf.Tensor:
    if job.data.pictures == "png":
        whole = tf.io.decode_png(encoded, channels=3)
        begin, size = random_box(tf.shape(whole))
        crop = whole[begin[0] : begin[0] + size[0], begin[1] : begin[1] + size[1]]
    else:
        shape = tf.image.extract_jpeg_shape(encoded)
        box = random_box(shape) if job.recipe == "train" else centre_box(shape, job)
        crop = tf.image.decode_and_crop_jpeg(encoded, tf.concat(box, 0), channels=3)
    if job.recipe == "train":
        crop = tf.image.random_flip_left_right(crop)
    resized = tf.image.resize(crop, (job.size, job.size), antialias=True)
    # Constants as long as a row: broadcasting over three channels is several times slower.
    scale = tf.constant([[1 / (255 * std) for std in STD]] * job.size)
    shift = tf.constant([[-mean / std for mean, std in zip(MEAN, STD, strict=True)]] * job.size)
    return resized * scale + shift


def endless(dataset: tf.data.Dataset) -> Iterator[Batch]:
    """Makes the iterator, which starts the work, only when the first batch is asked for."""
    yield from dataset


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"readers": 1}] if job.recipe else [{"readers": 1}, {"readers": 2}]


def build(job: Job, readers: int) -> Run:
    def read(files: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(files, "GZIP" if job.data.gzip else "").repeat()
        if job.shuffle:
            records = records.shuffle(shuffle_buffer(job))
        return records if job.recipe else records.batch(job.batch, drop_remainder=True)

    def sample(record: tf.Tensor) -> Batch:
        encoded, label = parse(record, job.data.fields)
        return picture(encoded, job), label

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    if readers == 1:
        dataset = read(job.data.records)
    else:  # whole batches are interleaved, since handing over single records costs more than reading them
        shares = tf.data.Dataset.from_tensor_slices([job.data.records[n::readers] for n in range(readers)])
        dataset = shares.interleave(read, readers, num_parallel_calls=readers, deterministic=False)
    if job.recipe:
        dataset = dataset.map(sample, **parallel).batch(job.batch, drop_remainder=True)
    else:
        dataset = dataset.map(lambda records: parse(records, job.data.fields), **parallel)
    notes = [buffered(shuffle_buffer(job))] * job.shuffle + [CHANNELS_LAST] * bool(job.recipe)
    return Run(endless(dataset.prefetch(2)), notes)
