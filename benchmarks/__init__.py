import os

os.environ.setdefault("DALI_TORCH_BACKGROUND_COMPILE", "0")  # No clock may run while stand-ins do the kernels' work.
