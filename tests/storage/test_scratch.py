import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from dali_torch.storage.scratch import PrivateMemory, Scratch
from dali_torch.storage.shared import SharedMemory


@pytest.fixture(params=[PrivateMemory, SharedMemory])
def scratch(request):
    return Scratch(request.param)


def test_a_thread_reuses_its_own_memory(scratch):
    (address,) = {scratch.take(size).ctypes.data for size in (1000, 900, 1100)}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scratch.take, 1000).result().ctypes.data != address


def test_memory_is_not_reused_while_a_view_of_it_lives(scratch):
    kept = scratch.take(1000)[10:20][2:]
    kept[:] = 7
    scratch.take(1000)[:] = 0
    assert (kept == 7).all()


def test_an_outliers_memory_is_dropped(scratch):
    scratch.take(100 << 20)
    large = weakref.ref(scratch.memory)
    assert len(scratch.take(1 << 20)) == 1 << 20
    assert large() is None
