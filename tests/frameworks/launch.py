"""Starting jobs that reach only loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.scripts.launch import end_group

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


@contextmanager
def started(*arguments, **variables):
    """Python, in a process group of its own that ends with the block."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    quiet = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "PYTHONWARNINGS": "ignore", "CUDA_VISIBLE_DEVICES": ""}
    env = {name: str(value) for name, value in (inherited | OFFLINE | loopback | quiet | variables).items()}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            end_group(process)
