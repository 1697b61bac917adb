"""The reader that `tfds.load` builds. Pictures stay encoded until they are shuffled, and only the crop is decoded."""

from typing import Any

from benchmarks.batches import CHANNELS_LAST, Batch, Run, buffered, shuffle_buffer
from benchmarks.contenders.offline_tfds import tf, tfds
from benchmarks.contenders.tfdata import endless, picture
from benchmarks.jobs import Job
from benchmarks.suites.tfds import CAMERAS, HISTORY, HORIZON, SHUFFLE_STEPS, StepsJob, folder

VERSION = f"tensorflow-datasets {tfds.__version__} on tensorflow {tf.__version__}"
PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}


def variants(job: Job) -> list[dict[str, Any]]:
    return [{}]


def windows(episode: Any) -> Batch:
    """All the samples of an episode, whose steps are the first axis."""
    steps = episode["steps"]
    count = tf.shape(steps["action"])[0]
    past = tf.maximum(tf.range(count)[:, None] + tf.range(1 - HISTORY, 1), 0)
    coming = tf.minimum(tf.range(count)[:, None] + tf.range(HORIZON), count - 1)
    return *(tf.gather(steps["observation"][key], past) for key in (*CAMERAS, "state")), tf.gather(
        steps["action"], coming
    )


def frames(encoded: tf.Tensor, job: Job) -> tf.Tensor:
    shape, size = tf.image.extract_jpeg_shape(encoded[0])[:2], tf.constant([job.size] * 2)
    if job.recipe == "resize":
        area, ratio = tf.random.uniform([], 0.8, 1), tf.random.uniform([], 0.9, 1.1)
        size = tf.minimum(tf.cast(tf.cast(shape, tf.float32) * tf.sqrt([area / ratio, area * ratio]), tf.int32), shape)
    corner = tf.cast(tf.random.uniform([2]) * tf.cast(shape - size + 1, tf.float32), tf.int32)
    box = tf.concat([corner, size], 0)
    crops = tf.stack([tf.image.decode_and_crop_jpeg(encoded[at], box, channels=3) for at in range(HISTORY)])
    if job.recipe == "resize":
        crops = tf.cast(tf.image.resize(crops, (job.size, job.size), antialias=True) + 0.5, tf.uint8)
    return crops


def build(job: Job) -> Run:
    stepped, skip = isinstance(job, StepsJob), tfds.decode.SkipDecoding()
    dataset = tfds.builder_from_directory(folder(job.data)).as_dataset(
        "train",
        shuffle_files=True,
        decoders={"steps" if stepped else "image": skip},
        read_config=tfds.ReadConfig(try_autocache=False, assert_cardinality=False),
    )
    size = min(SHUFFLE_STEPS, job.data.count) if stepped else shuffle_buffer(job)
    if stepped:
        dataset = dataset.repeat().map(windows, **PARALLEL).unbatch().shuffle(size)
        dataset = dataset.map(lambda a, b, *rest: (frames(a, job), frames(b, job), *rest), **PARALLEL)
    else:
        dataset = (
            dataset.repeat().shuffle(size).map(lambda each: (picture(each["image"], job), each["label"]), **PARALLEL)
        )
    return Run(endless(dataset.batch(job.batch, drop_remainder=True).prefetch(2)), [buffered(size), CHANNELS_LAST])
