"""Read-ahead over stand-ins for objects, so that many layouts can be tried."""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import pytest

from dali_torch.cache.blocks import BlockCache
from dali_torch.formats.tfrecord.framing import TFRecord
from dali_torch.sources import records
from dali_torch.sources.shards import Shard
from dali_torch.storage.readahead import BLOCK_BYTES, ReadAhead


@dataclass
class Stored:
    uri: str
    data: bytes
    remote: bool
    version = "1"

    @property
    def size(self):
        return len(self.data)

    def read_into(self, offset, view):
        view[:] = self.data[offset : offset + len(view)]


@dataclass(eq=False)
class Listed:
    """A schedule of one step."""

    ids: np.ndarray
    length: int
    steps = 1

    def bound(self, steps):
        return len(self.ids) * steps

    def window(self, first):
        return self.ids[first : first + self.length]


def source(random, shard_sizes, cache=None, remote=lambda shard: True):
    """The records, and the bytes of each."""
    contents = [[random.bytes(size) for size in sizes] for sizes in shard_sizes]
    shards = [
        Shard("", Stored(str(shard), b"".join(own), remote(shard)), np.cumsum([0, *map(len, own)]), TFRecord())
        for shard, own in enumerate(contents)
    ]
    return records.Records(shards, cache), [record for own in contents for record in own]


@pytest.mark.parametrize("seed", range(20))
def test_every_claimed_place_holds_its_record(seed, tmp_path):
    random = np.random.default_rng(seed)
    sizes = [random.integers(16, random.choice([40, 200_000]), random.integers(40)) for _ in range(6)]
    cache = BlockCache(tmp_path, 10**9) if seed % 2 else None
    data, contents = source(random, sizes, cache, lambda shard: shard != 2)
    first, second, third = (Listed(random.integers(data.count, size=100), random.integers(1, 100)) for _ in range(3))
    staging = np.zeros(random.choice([100_000, 2_000_000, 50_000_000]), np.uint8)

    def submit(task):
        wanted, at = task
        assert at + wanted.size <= len(staging)
        wanted.read_into(staging[at : at + wanted.size])
        future = Future()
        future.set_result(None)
        return future

    ahead = ReadAhead(data, len(staging), submit)
    for present, forecast in [(first, second), (second, first), (third, None)]:  # The second forecast is wrong.
        ahead.start(present, 0)
        for number, sample in enumerate(present.ids):
            ahead.release(number, forecast)
            (place,), fetches = ahead.claim(number, number + 1)
            size = data.remote_sizes(np.array([sample]))[0]
            assert (place >= 0) == len(fetches) == (0 < size <= len(staging) // 2)
            assert place < 0 or staging[place : place + size].tobytes() == contents[sample]


def test_blocks_are_bounded_and_the_same_whatever_is_wanted(tmp_path):
    random = np.random.default_rng(0)
    data, _ = source(random, [[16] * 20_000, [1 << 20] * 30], BlockCache(tmp_path, 10**9))

    def blocks(ids):
        return {(wanted.file.uri, wanted.offset, wanted.length) for wanted in data.ranges(ids)}

    whole = blocks(np.arange(data.count))
    assert max(length for *_, length in whole) <= 5 * BLOCK_BYTES
    assert sum(length for *_, length in whole) == sum(file.size for file in data.files)
    assert blocks(np.arange(3, data.count, 7)) <= whole
