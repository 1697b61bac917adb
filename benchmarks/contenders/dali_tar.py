"""DALI's reader of tar shards on the CPU, with its own indexes."""

from nvidia import dali
from nvidia.dali import fn, types

from benchmarks.batches import Run, buffered, shuffle_buffer
from benchmarks.contenders import dali as records
from benchmarks.suites.shards import ShardJob

VERSION, variants = records.VERSION, records.variants


def build(job: ShardJob, threads: int) -> Run:
    pipeline = dali.Pipeline(batch_size=job.batch, num_threads=threads, device_id=None)
    with pipeline:
        encoded, text = fn.readers.webdataset(
            paths=job.files(),
            index_paths=[f"{file}.idx" for file in job.files()],
            ext=["jpg", "txt" if job.captions else "cls"],
            random_shuffle=True,
            initial_fill=shuffle_buffer(job),
            tensor_init_bytes=1024,
        )
        last = fn.pad(text) if job.captions else fn.cast(text, dtype=types.INT64)
        pipeline.set_outputs(records.pictures(encoded, job), last)
    pipeline.build()
    return Run(records.endless(pipeline), [buffered(shuffle_buffer(job)), "leaves labels and captions as bytes"])
