"""AVX2's instructions and the code for other CPUs both give what NumPy does."""

import numba
import numpy as np
import pytest

from dali_torch.native import packed
from dali_torch.native.vector import traced


@pytest.mark.parametrize("avx2", {False, packed.cpu_has("avx2")})
def test_each_operation(avx2, monkeypatch):
    monkeypatch.setattr(packed, "cpu_has", lambda feature: avx2)

    @traced
    def operations(values, out):
        left, right = values.load(0, 16), values.load(16, 16)
        out.store(0, packed.multiply_pairs(left, right))
        out.store(32, packed.multiply_fraction(left, -7471))
        out.store(64, packed.narrow(left, right))
        out.store(96, packed.narrow(left.view(np.int32), right.view(np.int32)))

    run, rng, out = (
        numba.njit(lambda values, out: operations(values, out)),
        np.random.default_rng(0),
        np.empty(128, "u1"),
    )
    for _ in range(200):
        values = (rng.integers(-32767, 32768, 32) >> rng.integers(0, 20, 32)).astype(np.int16)
        run(values, out)
        left, right = values.astype(np.int64).reshape(2, 16)
        assert np.array_equal(out[:32].view(np.int32), (left * right).reshape(8, 2).sum(1))
        assert np.array_equal(out[32:64].view(np.int16), np.floor(left * -7471 / 32768 + 0.5))
        shorts, ints = (each.reshape(2, 2, -1).swapaxes(0, 1).ravel() for each in (values, values.view(np.int32)))
        assert np.array_equal(out[64:96], shorts.clip(0, 255))
        assert np.array_equal(out[96:].view(np.int16), ints.clip(-32768, 32767))
