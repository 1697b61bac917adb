"""Without a GPU, Triton's interpreter runs the kernels. It has to be chosen before anything imports Triton."""

import os

import torch

if os.environ.get("DALI_TORCH_TEST_DEVICE") == "cpu" or not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"
