"""The CPU's kernels for bytes agree with the torch operations that run on other devices."""

import pytest
import torch

from dali_torch.batch.op import run
from dali_torch.images.ops import erasing, host
from dali_torch.images.ops.sample_type import SampleType
from tests.images.cases import CASES, draws_for, name_of, op_of, pictures

BYTES = [case for case in CASES if case[1] is not SampleType.FLOAT and "v2" in name_of(case[0])]
WARPS = ("Rotation", "Affine", "Augment", "AugMix", "Choice")


@pytest.mark.parametrize(("transform", "sample_type"), BYTES, ids=name_of)
@pytest.mark.parametrize(("channels", "height", "width"), [(3, 67, 70), (1, 9, 41)])
def test_a_kernel_agrees_with_its_twin(transform, sample_type, channels, height, width, monkeypatch):
    if (op := op_of(transform, sample_type, channels)) is None:
        op, channels = op_of(transform, sample_type), 3  # It has a colour.
    images = pictures(sample_type, 24, channels, height, width)
    images[0], images[1] = 255, 31
    images[2].random_(generator=torch.Generator().manual_seed(0))
    fast = run(op, images.clone(), draws_for(24))
    monkeypatch.setattr(host, "takes", lambda images: False)
    monkeypatch.setattr(erasing, "_WORTH_A_LOOP", 1 << 30)
    error = (fast.int() - run(op, images, draws_for(24))).abs()
    if any(name in name_of(transform) for name in WARPS):  # Later steps may enlarge a warp's error of one level.
        assert (error > 1).float().mean() < 0.01 and error.float().mean() < 0.15
    else:
        assert error.max() == 0
