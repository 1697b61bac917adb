"""Triton's compiler accepts less than its interpreter, which tests/gpu uses where there is no GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks.environments import ROOT

POINTERS = {"space": "*i32", "places": "*i32", "cosines": "*i32", "halves": "*i16", "blocks": "*i16", "out": "*u8"}


def compiled():
    import triton
    from triton.backends.compiler import GPUTarget

    from dali_torch.images.gpu import kernels as gpu_kernels
    from dali_torch.images.gpu.decoder import LANES

    for name, warps, constants in [
        ("read_coefficients", 1, {"LANES": LANES["tiles"]}),
        ("inverse_dct", 4, {"LANES": LANES["rows"]}),
        ("to_pixels", 4, {"LANES": LANES["pixels"]}),
        ("resize", 4, {"LANES": LANES["pixels"], "CHANNELS": 3, "CHANNELS_LAST": False}),
    ]:
        kernel = getattr(gpu_kernels, name)
        types = {each: "constexpr" if each in constants else POINTERS.get(each, "i32") for each in kernel.arg_names}
        aligned = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(types) if each in POINTERS}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        yield name, triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})


def test_the_kernels_compile_for_a_gpu(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["read_coefficients", "inverse_dct", "to_pixels", "resize"], done.stderr


if __name__ == "__main__":
    print(*(name for name, kernel in compiled() if kernel.asm["cubin"]))
