import os

os.environ["DALI_TORCH_BACKGROUND_COMPILE"] = "0"  # Otherwise stand-ins would be fuzzed, and not the kernels.
