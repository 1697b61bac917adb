import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_fuzzers_find_nothing_with_bounds_checks_on():
    pytest.importorskip("pyarrow")
    settings = {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_OPT": "0",
    }  # Unoptimised code has the same checks, and compiles sooner.
    command = [sys.executable, "-m", "tests.fuzz.shards", "1500"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"[1-9]\d* accepted", done.stdout)) == 4, done.stdout
