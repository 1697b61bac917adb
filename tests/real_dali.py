"""Run by an interpreter that has DALI: prints what its iterator gives for each case on the standard input."""

import json
import sys

if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # For torch.
    from nvidia.dali import Pipeline, fn, tfrecord
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    def pipeline(path, batch_size, shard, shards):
        built = Pipeline(batch_size, num_threads=1, device_id=None)
        with built:
            features = {"id": tfrecord.FixedLenFeature((), tfrecord.int64, -1)}
            options = {"shard_id": shard, "num_shards": shards, "pad_last_batch": True, "name": "Reader"}
            built.set_outputs(
                fn.readers.tfrecord(path=path, index_path=f"{path}.idx", features=features, **options)["id"]
            )
        return built

    results = []
    for path, batch_size, shards, policy in json.load(sys.stdin):
        pipelines = [pipeline(path, batch_size, shard, shards) for shard in range(shards)]
        iterator = DALIGenericIterator(
            pipelines, ["id"], reader_name="Reader", last_batch_policy=LastBatchPolicy[policy]
        )
        steps = [[part["id"].flatten().tolist() for part in step] for step in iterator]
        results.append({"size": int(iterator.size), "len": len(iterator), "steps": steps})
    print(json.dumps(results))
