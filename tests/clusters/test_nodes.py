"""torchrun on two nodes that share a bucket and a checkpoint, and no cache."""

import json
import signal

import pytest

from tests.frameworks.launch import started
from tests.numbered import flat, write_numbered
from tests.s3 import free_port

pytestmark = pytest.mark.s3
SIZE, NODES = 43, ("first", "second")


@pytest.fixture
def node(bucket, tmp_path):
    data = bucket.put("data.tfrecord", write_numbered(tmp_path / "data.tfrecord", SIZE).read_bytes())

    def start(name, options, *arguments):
        launcher = "-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--nproc-per-node=1", *options.split()
        job = "-m", "tests.clusters.job", data, tmp_path, *arguments
        return started(*launcher, *job, NODE=name, DALI_TORCH_CACHE=tmp_path / name / "cache")

    return start


def checked_steps(folder):
    steps = [[json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()] for name in NODES]
    epochs = [flat(step["ids"] for step in flat(steps) if step["epoch"] == epoch) for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(SIZE)) and epochs[0] != epochs[1]
    return steps


def test_two_nodes_with_their_own_caches(node, tmp_path):
    options = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()} --node-rank="
    with node("first", options + "0") as first, node("second", options + "1") as second:
        assert (first.wait(300), second.wait(300)) == (0, 0)
    assert [[step["ranks"] for step in steps] for steps in checked_steps(tmp_path)] == [[2] * 12] * 2
    assert all(any(file.is_file() for file in (tmp_path / name).rglob("*")) for name in NODES)


def test_an_elastic_job_loses_a_node_and_goes_on(node, tmp_path):
    options = f"--nnodes=1:2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()}"
    options += " --rdzv-conf=last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=4,is_host="
    with node("first", options + "1") as first, node("second", options + "0", 8) as second:
        assert (second.wait(300), first.wait(300)) == (-signal.SIGKILL, 0)
    # Two steps of the second epoch leave 27 samples, which one rank takes in 7.
    assert [[step["ranks"] for step in steps] for steps in checked_steps(tmp_path)] == [[2] * 8 + [1] * 7, [2] * 8]
